"""Takes the program out of a jit function or a compiled kernel."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from inspect import Parameter, Signature
from typing import Any

from tilelang.autotuner.tuner import AutoTuneImpl as AutoTuneImpl
from tilelang.jit import JITImpl as JITImpl
from tilelang.jit import JITKernel as JITKernel
from tilelang.transform.pass_config import normalize_pass_configs

from .ir import OWN_CONFIGS, OWN_FLAGS, RESULTS, PrimFunc, listed


class MissingArguments(TypeError):
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        values = ", ".join(f"{name}=..." for name in names)
        super().__init__(f"the kernel's function lacks arguments; pass functools.partial(function, {values})")


def tracer(kernel: partial[Any], note: Callable[[str], object]) -> Callable[..., PrimFunc]:
    """For a jit or an autotuned function: a function of the arguments that it lacks, by name, which gives its program
    with its settings. An eager-style function takes the sizes of its tensors in their place.
    """
    function = jit_in(kernel.func).func
    sizes = _sizes(jit_in(kernel.func).func_source)

    def trace(**more: Any) -> PrimFunc:
        hashable = {name: tuple(value) if isinstance(value, list) else value for name, value in more.items()}
        jit, keywords = jit_in(kernel.func), kernel.keywords | hashable
        if isinstance(kernel.func, AutoTuneImpl):
            jit, config = configured(kernel.func, kernel.args, keywords)
            keywords |= config
            if config:
                note(f"Took {', '.join(f'{name} = {value}' for name, value in config.items())} from the first config.")
        given = _named(jit, kernel.args, keywords)
        needed = [name for name in required(jit.signature) if name not in function.tensor_args]
        if missing := [name for name in needed + sizes * (not tensors_in(kernel)) if name not in given]:
            raise MissingArguments(missing)
        program = replace(uncached(jit), target=None).get_tir(*kernel.args, **keywords)
        if jit.out_idx is not None and RESULTS in program.attrs:
            raise ValueError(f"{function.__name__} returns tensors of its own, so it takes no out_idx; remove that")
        configs = {**program.attrs.get(OWN_CONFIGS, {}), **normalize_pass_configs(jit.pass_configs)}
        flags = listed(program.attrs.get(OWN_FLAGS)) + listed(jit.compile_flags)
        return _with_settings(program, jit.out_idx, configs, flags)

    taken = _named(kernel.func, kernel.args, function.tensor_args)
    names = dict.fromkeys(name for name in [*function.signature.parameters, *sizes] if name not in taken)
    trace.__signature__ = Signature([Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in names])  # type: ignore[attr-defined]
    return trace


def uncached(jit: Any) -> Any:
    """A copy. A jit function caches by its arguments alone, so what we make for one target must not stay in it."""
    return replace(jit, func=replace(jit.func))


def required(signature: Signature) -> list[str]:
    is_variadic = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
    return [p.name for p in signature.parameters.values() if p.default is p.empty and p.kind not in is_variadic]


def tensors_in(kernel: Any) -> dict[str, Any]:
    """The arguments of its kernel that a `partial` of an eager-style function holds."""
    names = _kernels_parameters(kernel)
    given = _named(kernel.func, kernel.args, kernel.keywords) if names and isinstance(kernel, partial) else {}
    return {name: given[name] for name in names if name in given}


def with_inputs(kernel: Any, inputs: Any) -> Any:
    """An eager-style function, given the tensors among its kernel's inputs. Anything else stays."""
    if not (names := _kernels_parameters(kernel)) or not isinstance(inputs, Sequence | Mapping):
        return kernel
    kernel, named = partial(kernel), inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=False))
    taken = _named(kernel.func, kernel.args, {})
    return partial(kernel, **{k: x for k, x in named.items() if k in names and k not in taken and hasattr(x, "shape")})


def _kernels_parameters(kernel: Any) -> list[str]:
    jit = jit_in(kernel.func if isinstance(kernel, partial) else kernel)
    return list(jit.func.tensor_args) if isinstance(jit, JITImpl) else []


def configured(tuned: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """An autotuned function's jit function, and the arguments that its first config adds to these.

    As in TileLang, a call that gives one of a config's values keeps the defaults of the others.
    """
    jit, configs = tuned.jit_impl, tuned.configs(*arguments, **keywords) if callable(tuned.configs) else tuned.configs
    config, given = dict(next(iter(configs), {})), _named(jit, arguments, keywords)
    own = config.pop("pass_configs", None)
    if config.keys() & given.keys():
        kept = {name for name, each in jit.signature.parameters.items() if each.default not in (each.empty, None)}
        return jit, {name: value for name, value in config.items() if name not in kept | given.keys()}
    return replace(jit, pass_configs={**(jit.pass_configs or {}), **own}) if own else jit, config


def jit_in(function: Any) -> Any:
    return function.jit_impl if isinstance(function, AutoTuneImpl) else function


def _named(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {**jit_in(function).signature.bind_partial(*arguments).arguments, **keywords}


def _sizes(source: str) -> list[str]:
    """The names that a function declares with `T.const`. TileLang learns them only once it has the other arguments."""
    found = re.findall(r"""^\s*([\w, ]+?)\s*=\s*[\w.]*\bconst\(\s*["']""", source, re.MULTILINE)
    return re.findall(r"\w+", " ".join(found))


def program_in(compiled: Any) -> PrimFunc:
    """With the settings that it was built with, which include the program's own."""
    return _with_settings(compiled.prim_func, compiled.out_idx, compiled.pass_configs, compiled.compile_flags)


def _with_settings(program: PrimFunc, out_idx: Any, configs: Any, flags: Any) -> PrimFunc:
    """As if it had annotated them itself."""
    results, count = [out_idx] if isinstance(out_idx, int) else list(map(int, out_idx or ())), len(program.params)
    if any(not -count <= index < count for index in results) or len({i % count for i in results}) < len(results):
        raise ValueError(f"out_idx={out_idx} must name different ones of the kernel's {count} parameters")
    program = program.with_attr({OWN_CONFIGS: normalize_pass_configs(configs), OWN_FLAGS: listed(flags)})
    return program.with_attr(RESULTS, results) if results else program
