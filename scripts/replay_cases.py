"""What `replay.py` compares, by name. A name's first word is its kind, and each case gives a text."""

import hashlib
from dataclasses import replace
from functools import partial
from itertools import cycle, product

import cases
import torch
import user_kernels
from schemes import KINDS, quantised

import tl_ext
from tl_ext.gemm.desc import Shape
from tl_ext.gemm.heuristics.candidates import candidates
from tl_ext.gemm.heuristics.choose import fastest
from tl_ext.gemm.kernels import gemm_kernel
from tl_ext.intrinsics.isa.dtypes import BF16
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.kernels.monarch import Stage
from tl_ext.ops.layer import layer_of
from tl_ext.ops.prologue import prologue_kernel
from tl_ext.ops.tensors import describe, output_dtype
from tl_ext.runtime.build import Build
from tl_ext.runtime.context import context_of
from tl_ext.runtime.host_program import HostProgram
from tl_ext.weights.header import parse
from tl_ext.weights.shards import shard

PLAIN = {"plain bf16": torch.bfloat16, "plain int8": torch.int8, "plain fp8": torch.float8_e4m3fn}
LAYERS = (4096, 4096), (28672, 4096), (256, 16384), (50257, 768), (2880, 2880), (1, 1)
ROWS = 1, 2, 8, 9, 16, 17, 33, 48, 64, 100, 129, 200, 256, 300, 512, 700, 1024, 4096, 10**5
SHAPES = (1, 4096, 4096), (48, 4096, 4096), (4096, 4096, 4096), (1, 256, 16384), (200, 257, 16384)
ARGUMENTS = {"m": 300, "n": 392, "k": 648, "batches": 2, "splits": 3, "cluster": 3, "row_tiles": 6, "width": 16}
"""For which the launches are shown. Every other number is 96."""


def weight(kind, n=8, k=128):
    torch.manual_seed(0)
    return tl_ext.pack((torch.randn(n, k) * 9).to(PLAIN[kind])) if kind in PLAIN else quantised(kind, n, k)


def exists(target, kind):
    features = TARGETS[target].features
    return "fp8" in features or ("fnuz" in features and kind not in PLAIN) or not ("fp8" in kind or "block" in kind)


def lowered(program, target):
    """The source, and each launch's grid, threads, shared memory and tensor maps."""
    result = Build(program, TARGETS[target]).lowered
    sizes = [size for buffer in program.buffer_map.values() for size in buffer.shape if hasattr(size, "name")]
    values = {each.name: ARGUMENTS.get(each.name, 96) for each in (*program.params, *sizes) if each.dtype != "handle"}
    launches = HostProgram(result, values, TARGETS[target].warp_size).launches
    maps = [sorted((each.span, each.axes) for each in launch.arguments if hasattr(each, "axes")) for launch in launches]
    shapes = [(launch.grid, launch.block, launch.shared_bytes) for launch in launches]
    return f"{result.source}\n// {shapes}\n// {maps}\n// {result.flags}"


def context(target):
    return context_of(torch.device("cpu"), target)


def layer(target, kind, n, k):
    w = weight(kind)
    return layer_of(replace(parse(w._header), n=n, k=k), context(target), w.dtype, output_dtype(w.dtype, None))


def chosen(desc, config):
    shared = gemm_kernel(desc, config).shared_bytes
    return f"{config}: {shared}"


def linear_choices(target, kind):
    layers = {sizes: layer(target, kind, *sizes) for sizes in LAYERS}
    return "\n".join(
        f"{m} {sizes}: {chosen(each.desc, each.choose(m))}" for sizes, each in layers.items() for m in ROWS
    )


def matmul_choice(target, a_transposed, b_transposed, shape):
    desc = describe(
        context(target), BF16, torch.bfloat16, shape[1], a_transposed=a_transposed, b_transposed=b_transposed
    )
    return desc, fastest(desc, candidates(desc), Shape(*shape))


def matmul_choices(target, *flags):
    shapes = [(m, n, k, batches) for m, (n, k), batches in product(ROWS, LAYERS, (1, 12))]
    return "\n".join(f"{shape}: {chosen(*matmul_choice(target, *flags, shape))}" for shape in shapes)


def linear(target, kind, shape):
    found = layer(target, kind, *shape[1:])
    return lowered(gemm_kernel(found.desc, found.choose(shape[0])).trace(), target)


def matmul(target, a_transposed, b_transposed, shape):
    return lowered(gemm_kernel(*matmul_choice(target, a_transposed, b_transposed, shape)).trace(), target)


def prologue(target, kind):
    w = weight(kind, k=256)
    return lowered(prologue_kernel(parse(w._header), context(target), w.dtype).trace(), target)


def monarch(target, r, role, batch):
    return lowered(Stage.of(TARGETS[target], BF16, r, role, batch).trace(), target)


def factory(target, case):
    return lowered(case.program(), target)


def own(target, name, kind):
    return lowered(user_kernels.KERNELS[name](kind, target), target)


def packed(target, kind):
    whole, ragged = weight(kind, 256, 512), weight(kind, 139, 421)
    weights = [whole, ragged, shard(whole, 0, 1, 2), shard(whole, 1, 1, 2)]
    if whole.dtype.itemsize == 2:
        weights.append(ragged.to(torch.float16))
    tensors = [(w._header, w._data, w.unpack().view(torch.uint8)) for w in weights]
    return "\n".join(f"{text} {[hashlib.sha256(x.numpy()).hexdigest() for x in both]}" for text, *both in tensors)


def _cases():
    """Each as its kind, its function, its target and its other arguments."""
    shapes, flags = cycle(SHAPES), cycle(product((False, True), repeat=2))
    for target, kind in product(TARGETS, (*PLAIN, *KINDS)):
        if exists(target, kind):
            yield "bytes", packed, target, kind
            yield "choices", linear_choices, target, kind
            if "order" not in kind:
                for _ in range(len(SHAPES) if target == "sm_90a" else 1):
                    yield "source", linear, target, kind, next(shapes)
            if kind in ("int4 act-order", "int8", "block") and target in ("sm_90a", "gfx942"):
                yield "source", prologue, target, kind
    for target in TARGETS:
        yield "choices", matmul_choices, target, *next(flags)
        yield "source", matmul, target, *next(flags), (300, 392, 648, 5)
        yield "source", matmul, target, *next(flags), next(shapes)
    sizes = cycle([(128, 1), (64, 256), (33, 100), (16, 8)])
    for target, role, (r, batch) in ((*each, next(sizes)) for each in product(("sm_90a", "sm_80", "gfx942"), ROLES)):
        yield "source", monarch, target, r, role, batch
    for name, kind, target in user_kernels.CASES[::4]:
        yield "source", own, target, name, kind
    for case in dict.fromkeys([*cases.CONFIGURED, *cases.STAGED_SAMPLE, *cases.CASES[::8]]):
        yield "source", factory, case.target, case


ROLES = "alone", "first", "second"
CASES = {
    " ".join([kind, function.__name__, target, *(cases.label(x) if hasattr(x, "m") else str(x) for x in rest)]): (
        target,
        partial(function, target, *rest),
    )
    for kind, function, target, *rest in _cases()
}


def run(name):
    target, case = CASES[name]
    with tl_ext.emulation(target):
        return case()
