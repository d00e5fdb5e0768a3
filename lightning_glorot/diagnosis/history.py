"""What a run remembers between measurements."""

from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_glorot.errors import check_version

STATE_VERSION = 1


@dataclass
class History:
    """Plain values only, since checkpoints load with ``weights_only``.

    Attributes:
        start: Each layer's mean, saturation and dead units at the first measurement.
        born_with: The rules that held then.
        from_zero: Parameters that began at zero, so that any update is large beside them.
        told: The rules that the user has heard of, each with the gravest severity told.
        first_rate: The largest learning rate at the first measurement.
        large_updates, tiny_updates: For how many measurements in a row they have been so. The
            second is −1 once any update was of a usual size, or the rate has moved.
    """

    measurements: int = 0
    start: dict[str, dict[str, float]] = field(default_factory=dict)
    born_with: list[str] = field(default_factory=list)
    from_zero: list[str] = field(default_factory=list)
    told: dict[str, str] = field(default_factory=dict)
    first_rate: float | None = None
    large_updates: int = 0
    tiny_updates: int = 0

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, **asdict(self)}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "History":
        check_version("GlorotMonitor's state", state.get("version"), STATE_VERSION)
        return cls(**{name: value for name, value in state.items() if name != "version"})
