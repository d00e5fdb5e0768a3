"""``glorot compare``."""

import json
from argparse import ArgumentParser

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.text import printable


def compare_folders(args: list[str]) -> None:
    parser = ArgumentParser(
        "glorot compare",
        description="Name the first thing that differs between two runs.",
        epilog="The status is 0 if the runs are the same, 1 if they differ, and 2 after a mistake.",
    )
    parser.add_argument("first", metavar="FIRST", help="The folder of a run's logs.")
    parser.add_argument("second", metavar="SECOND", help="That of the run to compare with it.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    given = parser.parse_args(args)
    from lightning_glorot.viewer.comparison.compare import compare  # It is slow to import.

    try:
        result = compare(given.first, given.second)
    except InputError as error:
        parser.exit(2, f"glorot: error: {printable(str(error))}\n")
    print(json.dumps(result.to_dict(), indent=2) if given.json else result)
    parser.exit(not result.same)
