"""What ``compare`` returns."""

from dataclasses import dataclass, field
from typing import Any

from lightning_glorot._utils.files import strict
from lightning_glorot._utils.text import printable

FORMAT_VERSION = 1
_MOST_SETTINGS, _LENGTH_OF_A_COMMIT = 12, 7


@dataclass(frozen=True, repr=False)
class Comparison:
    """Where two runs first part. It prints itself.

    Attributes:
        step, stage: Both are ``None`` if the runs are the same. A stage is "weights", "data",
            "forward", "loss", "gradients", "update" or "validation".
        layers: The layers or parameters that differ there. The one to look at comes first.
        source: ``"path:line"`` in the second run's code, or ``None`` where that is not known.
        settings: For each setting or fact that has changed, its two values.
        results: The last loss and the last metrics of validation, likewise.
        headline, rows: The text, as a sentence and as pairs of a label and a line.
    """

    step: int | None
    stage: str | None
    headline: str
    layers: tuple[str, ...] = ()
    source: str | None = None
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    results: dict[str, tuple[float, float]] = field(default_factory=dict)
    details: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def same(self) -> bool:
        """Whether nothing but rounding differs, over the steps that both runs have."""
        return self.stage is None

    @property
    def rows(self) -> list[tuple[str, str]]:
        changes = [
            f"{name}: {_text(name, a)} → {_text(name, b)}" for name, (a, b) in self.settings.items()
        ]
        if rest := changes[_MOST_SETTINGS:]:
            changes[_MOST_SETTINGS:] = [f"and {len(rest):,} more"]
        results = [f"{name} {a:.3g} → {b:.3g}" for name, (a, b) in self.results.items()]
        groups = {"changed": changes, "result": results, "note": self.notes}
        later = [
            ("" if n else label, text)
            for label, texts in groups.items()
            for n, text in enumerate(texts)
        ]
        return [*self.details, *later]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, fit for strict JSON."""
        names = "same", "step", "stage", "layers", "source", "settings", "results", "notes"
        return strict(
            {
                "version": FORMAT_VERSION,
                **{name: getattr(self, name) for name in names},
                "text": str(self),
            }
        )

    def __str__(self) -> str:
        return "\n".join(
            [self.headline, *(f"  {label:<9}{printable(text)}" for label, text in self.rows)]
        )

    __repr__ = __str__


def _text(name: str, value: Any) -> str:
    if isinstance(value, list):
        return " and ".join(map(str, value))
    return (
        "none" if value is None else str(value)[: _LENGTH_OF_A_COMMIT if name == "commit" else None]
    )
