"""``nn.init.orthogonal_``, with one working copy of the matrix where torch holds three."""

import torch
from torch import Tensor


def orthogonal_(tensor: Tensor, generator: torch.Generator | None) -> Tensor:
    """Fill ``[rows, ...]`` with the values that torch's function would draw, and return it."""
    if tensor.is_meta or not tensor.numel():
        return tensor
    matrix = tensor.contiguous().view(len(tensor), -1).normal_(generator=generator)
    is_wide = matrix.shape[0] < matrix.shape[1]
    # LAPACK works in place on a tall matrix whose columns are contiguous.
    q = (matrix if is_wide else matrix.T.contiguous()).T
    reflectors = q.new_empty(q.shape[1])
    torch.geqrf(q, out=(q, reflectors))
    signs = q.diagonal().sign()  # Those of R, which make Q uniform (Mezzadri, 2007).
    torch.linalg.householder_product(q, reflectors, out=q).mul_(signs)
    return tensor.copy_((q.T if is_wide else q).unflatten(1, tensor.shape[1:]))
