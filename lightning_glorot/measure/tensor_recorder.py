"""Reduce a tensor for every statistic that reads it."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from lightning_glorot._utils.tensors import local_values
from lightning_glorot.statistics.catalog import STATISTICS
from lightning_glorot.statistics.reduce import Measure, SummaryBatch
from lightning_glorot.statistics.sketch import sample, sketch
from lightning_glorot.statistics.statistic import Reads

Reductions = dict[Reads | str, Any]
_SKETCHED = (Reads.ACTIVATIONS, Reads.WEIGHTS, Reads.WEIGHT_GRADIENTS, Reads.UPDATE)


def sketch_key(reads: Reads) -> str:
    return f"sketch of {reads.value}"


class TensorRecorder:
    """Holds a few numbers of each tensor on the device, until ``fetch`` copies all to the host."""

    def __init__(self, exact_histograms: bool, *, sketches: bool = False) -> None:
        self._sketched = _SKETCHED if sketches else ()
        self._batch = SummaryBatch(exact_histograms)
        self.borrowing = self._batch.borrowing
        self._readers = {
            reads: {name: s for name, s in STATISTICS.items() if reads in s.reads}
            for reads in Reads
        }

    def record(
        self, owner: Hashable, reads: Reads, tensor: Tensor, factor: Any = None, **options: Any
    ) -> None:
        """Record ``tensor * factor`` for a layer or parameter. The options are SummaryBatch's."""
        statistics = self._readers[reads]
        if reads in self._sketched and (values := sample(tensor)).numel():
            scale = (
                factor.to(values.device, non_blocking=not values.is_cpu)
                if isinstance(factor, Tensor)
                else factor
            )
            self.measure(
                owner, sketch_key(reads), sketch, values if scale is None else values * scale
            )
        if not all(statistic.reduce for statistic in statistics.values()):
            self._batch.summarize((owner, reads), tensor, factor=factor, **options)
        for name, statistic in statistics.items():
            if statistic.reduce:
                values = local_values(tensor)
                self.keep(
                    owner, name, statistic.reduce(values if factor is None else values * factor)
                )

    def record_measured(
        self, owner: Hashable, reads: Reads, measure: Measure, tensor: Tensor
    ) -> None:
        """Give the statistics that read it the tensor's row of a measure, as it is."""
        for name in self._readers[reads]:
            self.measure(owner, name, measure, tensor)

    def keep(self, owner: Hashable, key: Hashable, vector: Tensor) -> None:
        """Keep a small vector as it is."""
        self._batch.keep((owner, key), vector)

    def measure(self, owner: Hashable, key: Hashable, measure: Measure, tensor: Tensor) -> None:
        """Keep the tensor's row of a measure that takes a stack of tensors."""
        self._batch.measure((owner, key), measure, tensor)

    def fetch(self) -> dict[Any, dict[Any, Any]]:
        """For each owner, its summaries and vectors. This is the one wait for the device."""
        summaries, vectors = self._batch.fetch()
        found: dict[Any, dict[Any, Any]] = defaultdict(dict)
        for (owner, key), value in (summaries | vectors).items():
            found[owner][key] = value
        return found
