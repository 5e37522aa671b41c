"""What the examples ask of a GPU beyond `pretend_gpu`: timing, streams, the AutoTuner class, Triton and fla."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch

from . import delta_rule

_FLA_MODULES = """
    modules modules.l2norm ops ops.common ops.common.chunk_delta_h ops.common.chunk_o ops.common.chunk_scaled_dot_kkt
    ops.gated_delta_rule ops.gated_delta_rule.wy_fast ops.linear_attn ops.utils ops.utils.cumsum utils
"""


@contextmanager
def stand_ins() -> Iterator[None]:
    generator, event = torch.Generator, MagicMock(**{"elapsed_time.return_value": 1.0})
    replacements = {
        "tilelang.profiler.do_bench": _untimed,
        "tilelang.profiler.Profiler.do_bench": _untimed,
        "tilelang.autotuner.AutoTuner.run": _first_config,
        "torch.cuda.Event": lambda **_: event,
        "torch.cuda.stream": nullcontext,
        "torch.random.fork_rng": lambda **_: nullcontext(),
        "torch.compile": lambda function: function,
        "torch.Generator": type("Generator", (generator,), {"__new__": lambda _, device=None: generator()}),
        **{f"torch.cuda.{name}": MagicMock() for name in ("Stream", "default_stream", "profiler")},
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        sys.modules.update(dict.fromkeys(("fla", *(f"fla.{name}" for name in _FLA_MODULES.split())), _fla()))
        yield


def interpret_triton() -> None:
    """Call it before anything imports Triton, if that is installed. Its interpreter has no arithmetic for bfloat16."""
    os.environ["TRITON_INTERPRET"] = "1"
    with suppress(ModuleNotFoundError):
        import triton
        from triton.language.extra import libdevice
        from triton.runtime.interpreter import GridExecutor

        execute, autotune = GridExecutor.__call__, triton.autotune

        def in_float32(executor: Any, *arguments: Any, **keywords: Any) -> None:
            narrow = [x for x in (*arguments, *keywords.values()) if getattr(x, "dtype", None) is torch.bfloat16]
            wide = {id(x): x.detach().float() for x in narrow}
            execute(
                executor,
                *(wide.get(id(x), x) for x in arguments),
                **{k: wide.get(id(x), x) for k, x in keywords.items()},
            )
            for x in narrow:
                x.data.copy_(wide[id(x)])

        GridExecutor.__call__ = in_float32
        for name, plain in {"fast_expf": "exp", "exp2": "exp2", "fast_logf": "log", "fast_log2f": "log2"}.items():
            setattr(libdevice, name, lambda x, plain=plain: getattr(triton.language, plain)(x))
        triton.autotune = lambda configs, *_, **__: autotune(configs[:1], key=[])


def _fla() -> SimpleNamespace:
    """All of it that the examples import."""

    def prepare_token_indices(offsets: torch.Tensor) -> torch.Tensor:
        return torch.tensor([(i, j) for i, count in enumerate(offsets.diff().tolist()) for j in range(count)])

    return SimpleNamespace(
        **{name: value for name, value in vars(delta_rule).items() if not name.startswith("_")},
        **dict.fromkeys(("autocast_custom_bwd", "autocast_custom_fwd", "contiguous"), lambda function: function),
        __version__="0.3",
        __file__="",
        chunk_local_cumsum_scalar=delta_rule.chunk_local_cumsum,
        fused_chunk_linear_attn=lambda *_, **__: (None, None),  # It is only timed.
        l2norm_fwd=lambda x: (torch.nn.functional.normalize(x.detach(), dim=-1), None),
        prepare_token_indices=prepare_token_indices,
    )


def _untimed(*_: Any, **__: Any) -> float:
    return 1.0


def _first_config(tuner: Any, *_: Any, **__: Any) -> Any:
    config = {name: value for name, value in tuner.configs[0].items() if name != "pass_configs"}
    kernel = tuner.compile_args.compile_program(tuner.fn(**config))
    return SimpleNamespace(kernel=kernel, config=config, latency=1.0, ref_latency=1.0)
