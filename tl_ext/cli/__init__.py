"""The `tl-ext` command."""

import gc
import sys

import typer

from .bench import bench
from .check import check
from .doctor import doctor
from .dump import dump
from .layout import layout
from .report import quiet_tilelang
from .run import run
from .tune import tune
from .warmup import warmup

_app = typer.Typer(
    help="Build, read, check and time tensor-core matmuls.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (dump, run, bench, tune, warmup, check, doctor):
    _app.command()(_command)
_app.add_typer(layout, name="layout")


def main(arguments: list[str] | None = None) -> None:
    """Exits with 2 for bad arguments, and with 1 for a wrong result or a missing device or toolchain."""
    quiet_tilelang()
    if arguments is None:  # The process is ours. Collecting what the imports made would add half a second to it.
        gc.freeze()
    try:
        _app(arguments, prog_name="tl-ext")
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError | TypeError) else 1)
