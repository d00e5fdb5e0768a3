"""``glorot run``."""

from argparse import REMAINDER, ArgumentParser

from lightning_glorot._utils.errors import InputError, local_folder
from lightning_glorot._utils.text import printable
from lightning_glorot.launch.launcher import SEVERITIES, launch
from lightning_glorot.launch.program import Program, ProgramError


def run_program(args: list[str]) -> None:
    parser = ArgumentParser(
        "glorot run",
        usage="%(prog)s [--log-dir DIR] [--fail-on SEVERITY] (SCRIPT | -m MODULE) [ARGS]",
        description="Run a program as python would, and say what its training did.",
        allow_abbrev=False,
    )
    parser.add_argument("--log-dir", metavar="DIR", help="The default is glorot_logs/version_N.")
    parser.add_argument(
        "--fail-on",
        type=str.lower,
        choices=SEVERITIES,
        help="Exit with status 1 after a finding that is at least this severe.",
    )
    parser.add_argument("-m", action="store_true", help="The program is a module.")
    parser.add_argument("program", nargs=REMAINDER, help="All that follows it is its own.")
    given = parser.parse_args(args)
    words = given.program[given.program[:1] == ["--"] :]
    if not words:
        parser.error("Name a script, or a module after -m.")
    try:
        log_dir = None if given.log_dir is None else local_folder("--log-dir", given.log_dir)
    except InputError as error:
        parser.error(str(error))
    try:
        launch(Program(words[0], given.m, words[1:]), log_dir, given.fail_on)
    except ProgramError as error:
        parser.exit(2, f"glorot: error: {printable(str(error))}\n")
