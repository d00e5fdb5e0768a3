"""The study's tables, in Markdown."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, stdev

from lightning_glorot.experiments.mcnemar import mcnemar
from lightning_glorot.experiments.paper.claims import verdicts
from lightning_glorot.experiments.paper.protocol import DATA, FIXED, ROWS, SIDE, published
from lightning_glorot.experiments.paper.saved import Saved
from lightning_glorot.experiments.paper.watch import unpack

SIGNIFICANT = 0.005
_SIDE_ROWS = {f"depth {n}": f"Depth {n}" for n in range(1, 6)} | {
    "growing": "Widths that grow",
    "shrinking": "Widths that shrink",
    "hessian": "Learning rates from the Hessian's diagonal",
    "variance": "Learning rates from the gradient's variance",
    "quadratic": "The quadratic cost",
}


def table_1(saved: Saved) -> str:
    return _markdown(["", *DATA], ([row, *(_marked(saved, d, row) for d in DATA)] for row in ROWS))


def errors(saved: Saved) -> str:
    """Table 1, with the paper's errors in brackets and our own row."""
    rows = [
        [row, *(f"{_marked(saved, d, row)} ({published(d, row):.2f})" for d in DATA)]
        for row in ROWS
    ]
    return _markdown(["", *DATA], [*rows, [FIXED, *(_error(saved, f"{d}/{FIXED}") for d in DATA)]])


def settings(saved: Saved) -> str:
    rows = ([row, *(_setting(saved, f"{d}/{row}") for d in DATA)] for row in (*ROWS, FIXED))
    return _markdown(["", *DATA], rows)


def side(saved: Saved) -> str:
    def cells(trial: str) -> list[str]:
        return [_error(saved, f"{SIDE}/{trial}"), _setting(saved, f"{SIDE}/{trial}")]

    rows = [
        [title, *cells(f"Tanh, {v}"), *cells(f"Tanh N, {v}")] for v, title in _SIDE_ROWS.items()
    ]
    rows.append(["Pre-trained by denoising", "", "", *cells("Tanh, pre-trained")])
    return _markdown(["", "Tanh", "Its learning rate", "Tanh N", "Its learning rate"], rows)


def claims(saved: Saved) -> str:
    header = ["The paper", "Verdict", "Our result. Lists of layers start at the first"]
    return _markdown(header, verdicts(saved))


def origins(saved: Saved) -> str:
    """A result may be older than the fields for its commit and its device."""
    counts = Counter(
        (
            (result.get("commit") or "Not recorded")[:12],
            result.get("device", "Not recorded"),
            *(result["libraries"][name] for name in ("torch", "lightning")),
        )
        for result in saved.every_result()
    )
    rows = ([*origin, str(count)] for origin, count in sorted(counts.items()))
    return _markdown(["Commit", "Device", "torch", "Lightning", "Runs"], rows)


def searches(saved: Saved) -> str:
    def span(trial: str) -> str:
        rates = [[*result["values"].values()][-1] for result in saved.tuning(trial)]
        return f"{min(rates):g} to {max(rates):g}" if rates else "–"

    rows = [
        [trial, _setting(saved, trial), span(trial), result.get("first_finding") or ""]
        for trial, result in saved.results.items()
    ]
    return _markdown(["Trial", "Chosen", "Tried", "The monitor's first warning"], rows)


# Those that docs/reproduction.md shows, by the names of their markers there.
ON_THE_PAGE: dict[str, Callable[[Saved], str]] = {
    table.__name__: table for table in (errors, settings, side, claims, origins)
}


def _marked(saved: Saved, data: str, row: str) -> str:
    found = {r: error for r in ROWS if (error := saved.errors(f"{data}/{r}"))}
    text = _error(saved, f"{data}/{row}")
    if row not in found:
        return text
    best = min(found, key=found.__getitem__)
    mistakes = (unpack(saved.recorded(f"{data}/{r}", "mistakes")) for r in (row, best))
    return f"**{text}**" if mcnemar(*mistakes) >= SIGNIFICANT else text


def _error(saved: Saved, trial: str) -> str:
    """The mean and the standard deviation over the seeds, or why there is none."""
    if not (seeds := saved.errors(trial)):
        statuses = (result["status"] for result in saved.seeds(trial))
        return next((status for status in statuses if status != "finished"), "–")
    return f"{fmean(seeds):.2f}" + (f" ± {stdev(seeds):.2f}" if len(seeds) > 1 else "")


def _setting(saved: Saved, trial: str) -> str:
    if trial not in saved.results:
        return "–"
    *pixels, rate = saved.results[trial]["values"].values()
    return f"{rate:g}" + ", on [0, 1]" * (pixels == ["unit"])


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
