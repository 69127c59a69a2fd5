"""The `shunter` command. Web and plotting libraries are imported only by the commands that use them."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from shunter.serving import OPS, ArgumentError, ShunterError
from shunter_service.cli.bench import bench
from shunter_service.cli.devices import devices
from shunter_service.cli.export import export
from shunter_service.cli.flags import spell_switches
from shunter_service.cli.op_help import help_of, list_of_ops
from shunter_service.cli.output import note
from shunter_service.cli.repeated_flags import StrictCommand
from shunter_service.cli.run import run
from shunter_service.cli.serve import serve
from shunter_service.cli.tune import tune

_FAILED, _WRONG_USAGE = 1, 2


def _with_short_errors(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(**arguments: Any) -> None:
        try:
            command(**arguments)
            sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
            raise typer.Exit(_FAILED) from None
        except (ShunterError, OSError, MemoryError, ImportError, KeyboardInterrupt) as error:
            note(f"shunter: {'interrupted' if isinstance(error, KeyboardInterrupt) else str(error) or repr(error)}")
            raise typer.Exit(_WRONG_USAGE if isinstance(error, ArgumentError) else _FAILED) from None

    return guarded


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from shunter_service.cli.version import version_text

        print(version_text())
        raise typer.Exit


def _top_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and the commit.")
    ] = False,
) -> None:
    """Runs tensor ops on whichever backend is fastest for them."""


def main() -> None:
    words = sys.argv[1:]
    if words[:1] == ["run"] and {"-h", "--help"} & {*words} and (op := OPS.get(words[1])):
        print(help_of(op))
        return
    # Kubernetes sets this in every pod beside a Service named shunter.
    if os.environ.get("SHUNTER_PORT", "").startswith("tcp://"):
        del os.environ["SHUNTER_PORT"]
    app = typer.Typer(
        callback=_top_flags,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in (serve, devices, run, tune, bench, export):
        app.command(cls=StrictCommand, epilog=list_of_ops() if command is run else None)(_with_short_errors(command))
    app(args=spell_switches(words), prog_name="shunter")
