"""`tl-ext check`."""

import inspect
import json as json_text
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

from typer import Argument, Exit, Option

from ..diagnostics.check import check as run_check
from ..diagnostics.probe import probe as run_probe
from ..intrinsics.device import can_run, gpu_arch
from ..intrinsics.isa import Target, target_named
from ..runtime._tilelang.ir import PrimFunc
from ..runtime._tilelang.jit import MissingArguments, required, tensors_in
from ..runtime.frontend import Factory, KernelLike, is_kernel, resolve, targeting
from ..runtime.pretend import emulated, pretending
from . import options


def check(
    kernel: Annotated[str, Argument(help="file.py:name, of a kernel or of a function that returns one.")],
    target: options.Target = None,
    arg: Annotated[
        list[str] | None, Option(help="name=value, for that function, or for a scalar or an extent of the kernel.")
    ] = None,
    json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    probe: Annotated[bool, Option("--probe", help="Instead, find where a matmul's epilogue puts each value.")] = False,
) -> None:
    """Run any kernel in the emulator, and report races, stray accesses, unset memory, bank conflicts and deadlocks."""
    values = dict(map(_named_value, arg or ()))
    notes: list[str] = []
    with redirect_stdout(sys.stderr):
        program, target, held = _program(kernel, target_named(target) if target else None, values, notes.append)
    result: Any
    if probe:
        if values:
            raise ValueError(f"{kernel} takes no {next(iter(values))}, and the probe takes only tensors")
        sys.stderr.writelines(f"{note}\n" for note in notes)
        result = run_probe(program, target)
        fields, fails = {"patterns": result.patterns, "is_emulated": result.is_emulated}, bool(result.patterns)
    else:
        result = run_check(program, target, inputs=held | values)
        result.notes[:0] = notes
        fields, fails = asdict(result), bool(result.findings if strict else result.faults)
    print(json_text.dumps(fields, indent=1) if json else result)
    raise Exit(int(fails))


def _named_value(text: str) -> tuple[str, Any]:
    """The value is JSON, or else a string."""
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise ValueError(f"--arg takes name=value, not {text!r}")
    try:
        return name, json_text.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except (ValueError, RecursionError):
        return name, value


def _program(
    place: str, target: Target | None, values: dict[str, Any], note: Callable[[str], object]
) -> tuple[PrimFunc, str, dict[str, Any]]:
    """With its target, and the inputs that it came with. Takes the function's own arguments out of `values`."""
    file, colon, name = place.rpartition(":")
    if not colon or not name:
        raise ValueError(f"name the kernel as file.py:function, not as {place!r}")
    if not Path(file).is_file():
        raise ValueError(f"there is no file {file}")
    call, launch = partial(_called, place, target, values), partial(_launch, file, name)
    with (
        patch.object(sys, "path", [str(Path(file).resolve().parent), *sys.path]),
        patch.object(sys, "argv", [file]),
        pretending(target, launch) if target and not can_run(target) else targeting(target),
    ):
        try:
            names = _as_user(partial(runpy.run_path, file), file, target)
        except _Launched as stop:
            names, line = stop.args
            note(f"Ran {file} up to the launch at line {line}.")
        if name not in names:
            known = [key for key, each in names.items() if is_kernel(each) or inspect.isfunction(each)]
            raise ValueError(f"{file} has no {name}; it has {', '.join(known) or 'no functions'}")
        found = names[name]
        if callable(found) and not is_kernel(found):
            found = call(found)
        if not is_kernel(found):
            raise TypeError(f"{place} must be a PrimFunc or return one, not {type(found).__name__}")
        program, chosen = resolve(found, target.name if target else None, call, note)
    return program, chosen.name, tensors_in(found)


class _Launched(BaseException):
    """With the file's names and its line."""


def _launch(file: str, name: str, program: PrimFunc, target: Target, arguments: Sequence[Any]) -> Any:
    """What a file launches may be far too large to emulate, so it stops here if it has defined the kernel."""
    for frame, line in traceback.walk_stack(None):
        if (frame.f_code.co_filename, frame.f_code.co_name) == (file, "<module>") and name in frame.f_globals:
            raise _Launched(dict(frame.f_globals), line)
    return emulated(program, target, arguments)


def _called(place: str, target: Target | None, values: dict[str, Any], function: Factory) -> KernelLike:
    signature = inspect.signature(function)
    given = {name: values.pop(name) for name in signature.parameters if name in values}
    if target and "target" in signature.parameters:
        given["target"] = target.name
    try:
        if missing := [name for name in required(signature) if name not in given]:
            raise MissingArguments(missing)
        return _as_user(partial(function, **given), place, target)
    except MissingArguments as error:
        raise ValueError(
            f"{place} lacks arguments; add {' '.join(f'--arg {name}=...' for name in error.names)}"
        ) from None


def _as_user(action: Callable[[], Any], what: str, target: Target | None) -> Any:
    try:
        return action()
    except MissingArguments:
        raise
    except (Exception, SystemExit) as error:
        remedy = "" if target or gpu_arch() else "; if it needs a GPU, name one with --target"
        raise ValueError(f"{what} raised {type(error).__name__}: {error}{remedy}") from None
