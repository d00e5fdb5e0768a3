"""``glorot diagnose FILE``: show an incident file."""

import json
import sys
from argparse import ArgumentParser
from pathlib import Path

from lightning_glorot.writers.incident import Incident


def show_incident(args: list[str]) -> None:
    """The exit status is 1, as for any fault."""
    parser = ArgumentParser("glorot diagnose", description="Show an incident file.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--json", action="store_true", help="Print the finding as JSON.")
    given = parser.parse_args(args)
    incident = Incident.load(given.file)
    summary = {"healthy": False, "findings": [incident.finding.to_dict()]}
    print(json.dumps(summary, indent=2) if given.json else incident)
    sys.exit(1)
