"""`tl-ext check`."""

import inspect
import json as json_text
import runpy
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ..diagnostics.check import check as run_check
from ..diagnostics.probe import probe as run_probe
from ..intrinsics.isa import target_named
from ..runtime._tilelang.ir import PrimFunc
from ..runtime.frontend import Factory, KernelLike, is_kernel, resolve, targeting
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
    with redirect_stdout(sys.stderr):
        program, target = _program(kernel, target and target_named(target).name, values)
    result: Any
    if probe:
        if values:
            raise ValueError(f"{kernel} takes no {next(iter(values))}, and the probe takes only tensors")
        result = run_probe(program, target)
        fields, fails = {"patterns": result.patterns, "is_emulated": result.is_emulated}, bool(result.patterns)
    else:
        result = run_check(program, target, inputs=values)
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


def _program(place: str, target: str | None, values: dict[str, Any]) -> tuple[PrimFunc, str]:
    """Takes from `values` those that the function has parameters for."""
    file, colon, name = place.rpartition(":")
    if not colon or not name:
        raise ValueError(f"name the kernel as file.py:function, not as {place!r}")
    if not Path(file).is_file():
        raise ValueError(f"there is no file {file}")
    sys.path.insert(0, str(Path(file).resolve().parent))
    asked, call = target_named(target) if target else None, partial(_called, place, target, values)
    try:
        with targeting(asked):
            names = _as_user(partial(runpy.run_path, file), file)
        if name not in names:
            known = [key for key, each in names.items() if is_kernel(each) or inspect.isfunction(each)]
            raise ValueError(f"{file} has no {name}; it has {', '.join(known) or 'no functions'}")
        found = names[name]
        if callable(found) and not is_kernel(found):
            with targeting(asked):
                found = call(found)
        if not is_kernel(found):
            raise TypeError(f"{place} must be a PrimFunc or return one, not {type(found).__name__}")
        program, chosen = resolve(found, target, call)
    finally:
        sys.path.pop(0)
    return program, chosen.name


def _called(place: str, target: str | None, values: dict[str, Any], function: Factory) -> KernelLike:
    signature = inspect.signature(function)
    given = {name: values.pop(name) for name in signature.parameters if name in values}
    if target and "target" in signature.parameters:
        given["target"] = target
    try:
        signature.bind(**given)
    except TypeError as error:
        raise ValueError(f"{place} is {error}; give it with --arg name=value") from None
    return _as_user(partial(function, **given), place)


def _as_user(action: Callable[[], Any], what: str) -> Any:
    try:
        return action()
    except (Exception, SystemExit) as error:
        raise ValueError(f"{what} raised {type(error).__name__}: {error}") from None
