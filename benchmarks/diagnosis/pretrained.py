"""Published models, which are healthy by their record. They are not trained here."""

from pydoc_data.topics import topics
from typing import Any

from torch import nn
from torch.nn import functional as F

from benchmarks.diagnosis.training import examples

NAMES = ("microsoft/resnet-50", "distilbert/distilgpt2", "google/vit-base-patch16-224")


def load(name: str) -> tuple[nn.Module, dict[str, Any]]:
    """The model as for fine-tuning, and a batch of real text or of enlarged CIFAR-10 images."""
    from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

    if "gpt2" in name:
        ids = AutoTokenizer.from_pretrained(name)(topics["types"][:3000], return_tensors="pt")
        ids = ids.input_ids[0, :512].view(8, 64)
        return AutoModelForCausalLM.from_pretrained(name), {"input_ids": ids, "labels": ids}
    images, labels = examples("cifar10", None, slice(8))
    model = AutoModelForImageClassification.from_pretrained(
        name, num_labels=10, ignore_mismatched_sizes=True
    )
    return model, {"pixel_values": F.interpolate(images, 224, mode="bilinear"), "labels": labels}
