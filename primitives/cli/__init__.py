"""The ``primkey`` command.

The exit code is 0 for success, 1 for a negative result (keys differ, a kernel is missing, a check
failed), and 2 for an error.
"""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

import typer

from primkey.primitives import settings
from primkey.primitives.cache import CacheError
from primkey.primitives.errors import DeviceError

from . import output
from .problems import TAKES_PROBLEMS

# Each is a module of this package, holding a function or a `typer.Typer` of the same name.
COMMANDS = (
    "run",
    "warm",
    "explain",
    "tune",
    "cache",
)


def make_app(commands: Sequence[str] = COMMANDS) -> typer.Typer:
    """Create the typer app, importing only the modules of `commands`."""
    app = typer.Typer(
        name="primkey",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_parse_global_options)
    for name in commands:
        command = getattr(importlib.import_module(f"{__name__}.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, context_settings=TAKES_PROBLEMS)(command)
    return app


def main() -> None:
    """Run this process's command line, and exit."""
    sys.exit(run_command(sys.argv[1:]))


def run_command(arguments: Sequence[str]) -> int:
    """Run the command line `arguments`, and return its exit code."""
    try:
        settings.require_supported_platform()
    except NotImplementedError as error:
        output.print_error(error)
        return output.EXIT_ERROR
    # Importing only the command that is named keeps NumPy out of `primkey cache`.
    app = make_app([name for name in COMMANDS if name in arguments[:1]] or COMMANDS)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: output.print_warning(str(message))
        try:
            try:
                app(list(arguments), prog_name="primkey")
            finally:
                sys.stdout.flush()
        except SystemExit as exit_request:
            return int(exit_request.code or 0)
        except BrokenPipeError:  # the reader, such as `head`, closed the pipe
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (
            CacheError,
            OSError,
            ValueError,
            NotImplementedError,
            ImportError,
            DeviceError,
        ) as error:
            output.print_error(error)
            return output.EXIT_ERROR
    return 0


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        output.print_line(f"primkey {version('primkey')}")
        raise typer.Exit


def _parse_global_options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Fused normalization kernels, and the cache that holds them."""
