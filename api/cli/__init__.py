"""The `millstream` command.

A subcommand is a module with `configure(parser)` and `run(args) -> int`, whose docstring is its
help. It imports what is heavy inside `run`, so that the others start quickly.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from millstream.base.errors import MillstreamError
from millstream.cli import demo, diff, run, summary, view
from millstream.tracing.text import printable

COMMANDS: tuple[ModuleType, ...] = (demo, view, summary, diff, run)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = args.command.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (MillstreamError, OSError) as error:
        print(f"millstream: {printable(_describe(error))}", file=sys.stderr)
        return 1
    except BaseExceptionGroup as group:
        # Ctrl-C comes wrapped when it lands inside a nursery.
        if group.subgroup(KeyboardInterrupt) is None:
            raise
        return 130
    return status


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).split("\n"))


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"millstream {version('millstream')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="millstream", description="Device streams for async Python."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        description = command.__doc__ or ""
        subparser = subparsers.add_parser(
            command.__name__.rpartition(".")[2],
            help=description.partition("\n")[0],
            description=description,
        )
        command.configure(subparser)
        subparser.set_defaults(command=command)
    return parser
