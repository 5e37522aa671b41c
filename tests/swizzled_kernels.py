"""Kernels before and after AutoSwizzle. Run as a script, it launches them in order, for a profiler."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from pass_kernels import emitter_mma, raw_mma, transpose, vector_transpose
from tilelang import tvm

import tl_ext
from tl_ext.runtime._tilelang.ir import parameters

BY_NAME = {
    "transpose": transpose,
    "vector_transpose": vector_transpose,
    "emitter_mma": partial(emitter_mma, shape=(128, 128, 256), depth=64),  # Shorter rows cost cp.async more wavefronts.
    "raw_mma": raw_mma,
}


def before_and_after(name, target):
    program = BY_NAME[name](target)
    return program, tl_ext.passes.AutoSwizzle(target=target)(tvm.IRModule({"main": program}))["main"]


if __name__ == "__main__":
    programs = [each for name in BY_NAME for each in before_and_after(name, "sm_80")]
    kernels = ThreadPoolExecutor().map(lambda program: tl_ext.compile(program, "sm_80"), programs)
    for program, kernel in zip(programs, kernels, strict=True):
        kernel(*(torch.zeros(each.shape, dtype=each.dtype).cuda() for each in parameters(program)[0]))
    torch.cuda.synchronize()
