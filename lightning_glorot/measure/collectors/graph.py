"""How the layers and the modules with weights connect."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_glorot._utils.source import user_line
from lightning_glorot._utils.tensors import is_signal
from lightning_glorot.capture.layer_finder import LayerCall, nearest
from lightning_glorot.measure.collectors.collector import Collector, Kept
from lightning_glorot.measure.collectors.diversity import (
    ExampleDiversity,
    diversities,
    examples_first,
    sample_of,
)


@dataclass(frozen=True)
class LayerPosition:
    """Where a layer lies in the network.

    Attributes:
        after: The layer before it, on the most direct path from the input.
        source: The module whose weights it follows.
        hidden: Whether more weights read it. A gate or a final sigmoid is not hidden.
        levels: How many layers it stands for, which is more than 1 in a stacked RNN.
        width: Its units or channels.
        positions: How many pixels or tokens an example has there.
        weights: A number that is the same for layers that follow the same weights.
    """

    after: str | None
    source: str | None
    hidden: bool
    levels: int
    width: int
    positions: float
    weights: int | None
    diversity: ExampleDiversity | None


@dataclass(frozen=True)
class LayerGraph:
    """
    Attributes:
        last: The last layer on the most direct path to the loss.
        feeds: For each module with weights, the modules whose weights act directly before it.
        branch_ends: The last module with weights in each residual branch.
        lines: For each layer and each module, the user's line that called it.
        outputs: The last layer of each network that was called from outside the model.
        entry_points: The model and its outermost parts that ran, each with the shape of its input
            if that was one floating-point tensor.
    """

    positions: dict[str, LayerPosition]
    last: str | None
    feeds: dict[str, set[str]]
    branch_ends: set[str]
    lines: dict[str, str | None]
    outputs: set[str]
    entry_points: dict[str, tuple[int, ...] | None]

    def upstream_of(self, modules: set[str]) -> set[str]:
        """The modules whose weights act before any of these, directly or not."""
        found: set[str] = set()
        waiting = list(modules)
        while waiting:
            new = self.feeds.get(waiting.pop(), set()) - found
            found |= new
            waiting += new
        return found


class GraphCollector(Collector[LayerGraph]):
    subject = "diversity"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._shapes: dict[LayerCall, tuple[int, float, int | None]] = {}
        self._feeds: dict[str, set[str]] = {}
        self._last: LayerCall | None = None
        self._outputs: list[LayerCall | None] = []
        self._lines: dict[LayerCall | str, str | None] = {}
        self._entry_points: dict[str, tuple[int, ...] | None] = {}

    def on_entry(self, module: str, args: Sequence[Any]) -> None:
        shape = tuple(args[0].shape) if len(args) == 1 and is_signal(args[0]) else None
        self._entry_points.setdefault(module, shape)

    def on_outermost_output(self, module: str, z: Tensor) -> None:
        self._outputs.append(self.finder.dataflow[z].layer)

    def on_module(self, module: str) -> None:
        if module not in self._lines:
            self._lines[module] = user_line()

    def on_output(self, layer: LayerCall, z: Tensor) -> None:
        dataflow, examples = self.finder.dataflow, self.finder.examples
        width = z.shape[dataflow.unit_axis(z)]
        positions = max(z.numel() / width / (examples or len(z)), 1)
        self._shapes[layer] = width, positions, dataflow[z].weights
        self._lines[layer] = user_line()
        if (rows := examples_first(z, examples)) is not None:
            self.keep_row(layer, diversities, rows, sample_of)

    def on_weights(self, module: str, tensors: Sequence[Tensor], owner: nn.Module) -> None:
        for tensor in tensors:
            source = self.finder.known_name(self.finder.dataflow[tensor].source)
            if source is not None and source != module:
                self._feeds.setdefault(module, set()).add(source)

    def on_loss(self, loss: Tensor) -> None:
        self._last = self.finder.dataflow[loss].layer

    def result(self, kept: Kept) -> LayerGraph:
        finder, layers = self.finder, self.finder.layers()
        names: dict[LayerCall | None, str] = {layer: name for name, layer in layers.items()}
        positions = {
            name: LayerPosition(
                names.get(nearest(layer.after, names)),
                finder.known_name(layer.source),
                layer in finder.hidden,
                getattr(layer.source, "num_layers", 1) if layer.kind == "recurrent" else 1,
                *self._shapes[layer],
                ExampleDiversity(*kept[layer]) if layer in kept else None,
            )
            for name, layer in layers.items()
        }
        branch_ends = set(filter(None, map(finder.known_name, finder.branch_ends)))
        lines = {key: line for key, line in self._lines.items() if isinstance(key, str)}
        lines |= {name: self._lines[layer] for name, layer in layers.items()}
        last = names.get(nearest(self._last, names))
        outputs = {names[layer] for layer in self._outputs if layer in names}
        return LayerGraph(
            positions, last, self._feeds, branch_ends, lines, outputs, self._entry_points
        )
