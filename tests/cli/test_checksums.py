"""A file whose tensors have been damaged does not load."""

from pathlib import Path

import pytest
import torch
from torch.utils.serialization import config

from lightning_glorot._utils.files import load_checkpoint

WEIGHTS = torch.arange(1.0, 100)


def test_zeroed_bytes_inside_a_tensor_are_noticed():
    torch.save({"weight": WEIGHTS}, path := Path("a.ckpt"))
    path.write_bytes(path.read_bytes().replace(WEIGHTS[50:52].numpy().tobytes(), bytes(8)))
    with pytest.raises(ValueError, match=r"a\.ckpt\. It is damaged.*checksum"):
        load_checkpoint(path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_without_checksums_loads(is_zip):
    with config.patch({"save.compute_crc32": False}):
        torch.save({"weight": WEIGHTS}, "a.ckpt", _use_new_zipfile_serialization=is_zip)
    assert torch.equal(load_checkpoint("a.ckpt")["weight"], WEIGHTS)
