"""Writes table1.md, report.md and the figures of a study."""

from pathlib import Path

from lightning_glorot._utils.files import write_text
from lightning_glorot.experiments.paper import tables
from lightning_glorot.experiments.paper.figures import FIGURES
from lightning_glorot.experiments.paper.protocol import DATA
from lightning_glorot.experiments.paper.saved import Saved


def write(folder: Path) -> str:
    """Returns Table 1, and where the rest is."""
    saved = Saved(folder)
    table = _table_1(saved)
    write_text(folder / "table1.md", table + "\n")
    pictures = []
    for number, (title, draw) in enumerate(FIGURES.items(), 1):
        draw(saved).savefig(folder / (name := f"figure_{number:02}.png"))
        pictures.append(f"### {number}. {title}\n\n![{title}]({name})")
    width, steps = saved.budget["side_width"], saved.budget["side_steps"]
    sections = {
        "Test error in %, with the paper's in brackets": tables.errors(saved),
        f"Test error in % on Shapeset, at width {width:,} after {steps:,} updates": tables.side(
            saved
        ),
        "The claims": tables.claims(saved),
        "Chosen on validation": tables.searches(saved),
        "Where the results come from": tables.origins(saved),
        "Figures": "\n\n".join(pictures),
    }
    parts = [_head(saved), *(f"## {title}\n\n{text}" for title, text in sections.items())]
    write_text(folder / "report.md", "\n\n".join(parts) + "\n")
    return f"{table}\n\nThe report is {folder / 'report.md'}."


def _table_1(saved: Saved) -> str:
    notes = [
        "Test error in %, with five hidden layers. N is the normalized initialization.",
        "Bold: the best of a column, and those that McNemar's test cannot tell from it at",
        f"p = {tables.SIGNIFICANT}.",
        *(f"Left out: {name}." for name in saved.left_out if name in DATA),
    ]
    return f"{tables.table_1(saved)}\n\n{' '.join(notes)}"


def _head(saved: Saved) -> str:
    budget = saved.budget
    lines = [
        f"# Glorot and Bengio (2010), at the {budget['name']} budget\n",
        f"Five hidden layers of {budget['width']:,}, batches of 10, one seed; "
        f"{budget['steps'][0]:,} updates on Shapeset and {budget['steps'][1]:,} on the others, "
        f"where the paper has 5,000,000. Errors are over {budget['evaluated']:,} test examples. "
        f"{len(saved.results)} of the {len(saved.trials)} trials have a result.",
        *(f"\nLeft out: {name}; {why}." for name, why in saved.left_out.items()),
    ]
    return "\n".join(lines)
