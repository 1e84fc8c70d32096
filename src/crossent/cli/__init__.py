"""The `crossent` command. `_commands` has one module per subcommand."""

import argparse
import atexit
import gc
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from crossent._extras import format_install_hint
from crossent.cli._commands import autoencode, derive, neuron, predict, score, train
from crossent.cli._report import escape_unprintable

_COMMANDS = {
    "train": train,
    "predict": predict,
    "score": score,
    "neuron": neuron,
    "autoencode": autoencode,
    "derive": derive,
}
_CLI_EXTRA_PACKAGES = {
    "chardet",
    "duckdb",
    "matplotlib",
    "pandas",
    "rich",
    "safetensors",
    "scipy",
    "sklearn",
    "sympy",
    "threadpoolctl",
}
_EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_format_one_line(message)} (see --help)\n")


def _format_one_line(message: object) -> str:
    return escape_unprintable(" ".join(str(message).split()))


def _build_parser() -> _Parser:
    parser = _Parser(
        prog="crossent",
        description="Train networks, predict classes and score forecasts with cross-entropy.",
    )
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        description = module.__doc__ or ""
        command = commands.add_parser(
            name, help=description.partition("\n")[0], description=description
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the results as JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, printing results to standard output and errors to standard error.

    Args:
        argv: The arguments after the program name. None means `sys.argv[1:]`, and also tunes the
            garbage collector for a short-lived process.

    Returns:
        The exit status: 0 on success, 1 on error, 130 after Ctrl-C, and 141 on a closed pipe.

    Raises:
        SystemExit: With status 2 for invalid options, and 0 after `--help`.

    Examples:
        >>> main(["derive", "exp"])  # doctest: +ELLIPSIS
        1. Start from the activation:
        ...
        L is the Poisson loss.
        0
    """
    if argv is None:
        # Running as the main program. Garbage collection during imports and at exit would take a
        # fifth of a short run.
        gc.set_threshold(20_000)
        atexit.register(gc.freeze)
    parser = _build_parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return 0
    message: object
    status = 1
    try:
        _COMMANDS[arguments.command].run_command(arguments).print_results(as_json=arguments.json)
        return 0
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _CLI_EXTRA_PACKAGES:
            raise
        message = format_install_hint(package, "cli")
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Redirect so that the flush at exit succeeds.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else error
    except ValueError as error:
        message = error
    except MemoryError as error:
        message = f"out of memory. {error}"
    except KeyboardInterrupt:
        message, status = "interrupted", _EXIT_INTERRUPTED
    print(f"crossent {arguments.command}: {_format_one_line(message)}", file=sys.stderr)
    return status
