"""Write the tables of docs/reproduction.md from the saved results."""

import re
from pathlib import Path

from lightning_glorot.experiments.paper.saved import Saved
from lightning_glorot.experiments.paper.tables import ON_THE_PAGE

ROOT = Path(__file__).parents[1]
PAGE, RESULTS = ROOT / "docs" / "reproduction.md", ROOT / "results" / "glorot"


def page() -> str:
    """The page as it is, with a new table after each marker such as ``<!-- table: side -->``."""
    saved = Saved(RESULTS)
    return re.sub(
        r"(<!-- table: (\w+) -->\n)\n*(\|.*\n)*\n*",
        lambda match: f"{match[1]}\n{ON_THE_PAGE[match[2]](saved)}\n\n",
        PAGE.read_text("utf-8"),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
