"""Ways for one warp to address shared memory. Run as a script, it launches them in order, for a profiler."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import tilelang.language as T
import torch

import tl_ext

WORDS = 2048
FILLING = WORDS // 32
"""The wavefronts of the kernel's first loop."""

PATTERNS = {  # The access, its bytes, each lane's place in units of those (-1 stays out), and the wavefronts.
    "words in a row": ("read", 4, lambda lane: lane, 1),
    "every other word": ("read", 4, lambda lane: 2 * lane, 2),
    "a column": ("read", 4, lambda lane: 32 * lane, 32),
    "a padded column": ("read", 4, lambda lane: 33 * lane, 1),
    "one word": ("read", 4, lambda lane: 7, 1),
    "squares": ("read", 4, lambda lane: lane * lane, 8),
    "a column, by five lanes": ("read", 4, lambda lane: 32 * lane if lane % 7 == 0 else -1, 5),
    "halves in a row": ("read", 2, lambda lane: lane, 1),
    "halves down a column": ("read", 2, lambda lane: 16 * lane, 8),
    "pairs in a row": ("read", 8, lambda lane: lane, 2),
    "every other pair": ("read", 8, lambda lane: 2 * lane, 4),
    "each pair by two neighbours": ("read", 8, lambda lane: lane // 2, 1),
    "each pair by both half-warps": ("read", 8, lambda lane: lane % 16, 2),
    "pairs, by half a warp": ("read", 8, lambda lane: lane if lane < 16 else -1, 1),
    "vectors in a row": ("read", 16, lambda lane: lane, 4),
    "vectors down a column": ("read", 16, lambda lane: 8 * lane, 32),
    "vectors, swizzled": ("read", 16, lambda lane: 8 * lane + lane % 8, 4),
    "one vector": ("read", 16, lambda lane: 3, 2),
    "each vector by lanes two apart": ("read", 16, lambda lane: lane // 4 * 2 + lane % 2, 2),
    "shared vectors down a column": ("read", 16, lambda lane: lane // 2 * 8, 16),
    "each vector by every quarter": ("read", 16, lambda lane: lane % 8, 4),
    "vectors, by a quarter": ("read", 16, lambda lane: lane if lane < 8 else -1, 1),
    "writing a column": ("write", 4, lambda lane: 16 * lane, 16),
    "writing pairs": ("write", 8, lambda lane: 4 * lane, 8),
    "writing vectors in a row": ("write", 16, lambda lane: lane, 4),
    "writing every other vector": ("write", 16, lambda lane: 2 * lane, 8),
    "matrices of 128-byte rows": ("ldmatrix", 16, lambda lane: 8 * lane, 32),
    "matrices of 64-byte rows": ("ldmatrix", 16, lambda lane: lane % 16 * 4 + lane // 16, 16),
    "swizzled matrices": ("ldmatrix", 16, lambda lane: 8 * lane + lane % 8, 4),
}


def overhead(access):
    """After a write, the kernel reads a row, so that the compiler keeps the write."""
    return FILLING + (access == "write")


@cache
def program(access, size):
    """The places are data, so that the compiler cannot merge or split the accesses."""
    dtype, count = ("int16", 1) if size == 2 else ("int32", size // 4)

    @T.prim_func
    def pattern(Places: T.Tensor((32,), "int32"), X: T.Tensor((2 * WORDS,), dtype), Y: T.Tensor((32, count), dtype)):
        with T.Kernel(1, threads=32):
            lane, values = T.get_thread_binding(), T.alloc_local((count,), dtype)
            memory, per_word = T.alloc_shared((WORDS * (1 + (size == 2)),), dtype), 1 + (size == 2)
            for row in T.serial(FILLING):
                for v in T.vectorized(per_word):
                    memory[(row * 32 + lane) * per_word + v] = X[(row * 32 + lane) * per_word + v]
            for v in T.vectorized(count):
                values[v] = X[lane * count + v]
            T.sync_threads()
            place = Places[lane]
            if access == "ldmatrix":
                T.ptx_ldmatrix(
                    T.bool(False),
                    4,
                    T.access_ptr(memory[place * 4], "r", extent=4),
                    T.access_ptr(values[0], "w", extent=4),
                )
            elif place >= 0:
                for v in T.vectorized(count):
                    if access == "read":
                        values[v] = memory[place * count + v]
                    else:
                        memory[place * count + v] = values[v]
            if access == "write":
                T.sync_threads()
                values[0] = memory[lane]
            for v in T.vectorized(count):
                Y[lane, v] = values[v]

    return pattern


def arguments(size, place):
    dtype = torch.int16 if size == 2 else torch.int32
    places = torch.tensor([place(lane) for lane in range(32)], dtype=torch.int32)
    return [places, torch.arange(2 * WORDS, dtype=dtype), torch.zeros(32, max(1, size // 4), dtype=dtype)]


if __name__ == "__main__":
    programs = {pattern[:2]: program(*pattern[:2]) for pattern in PATTERNS.values()}
    built = ThreadPoolExecutor().map(lambda program: tl_ext.compile(program, "sm_80"), programs.values())
    kernels = dict(zip(programs, built, strict=True))
    for access, size, place, _ in PATTERNS.values():
        kernels[access, size](*(tensor.cuda() for tensor in arguments(size, place)))
    torch.cuda.synchronize()
