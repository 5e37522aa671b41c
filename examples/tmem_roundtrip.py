"""Writes a pattern to Blackwell's tensor memory with tcgen05.st, and reads it back with tcgen05.ld.

There is no MMA here, so a wrong result can only be a wrong address. A thread owns one lane of
tensor memory, and the 32x32b shape moves 64 of its columns through 64 registers.
"""

import tilelang.language as T
import torch
from tilelang import tvm

import tl_ext

COLUMNS = 64


def move(instruction, address, registers):
    operation = tvm.tirx.op.Op.get(f"tl.tcgen05_{instruction}")
    T.evaluate(
        T.call_intrin("handle", operation, 32, COLUMNS, T.bool(False), address, 0, T.access_ptr(registers, "rw"))
    )


def roundtrip(lanes=32, lane_offset=0):
    """`lanes` is 32 for each warp, up to 128. A `lane_offset` makes the load start at the wrong lane."""

    @T.prim_func
    def main(Pattern: T.Tensor((lanes, COLUMNS), "float32"), Out: T.Tensor((lanes, COLUMNS), "float32")):
        with T.Kernel(1, threads=lanes):
            tmem = T.alloc_tmem((128, COLUMNS), "float32")
            T.annotate_layout({tmem: T.Layout((128, COLUMNS), lambda lane, column: [lane, column])})
            written, read = T.alloc_local((COLUMNS,), "float32"), T.alloc_local((COLUMNS,), "float32")
            lane = T.get_thread_binding()
            first = lane // 32 * 32  # A warp gives one address: that of its first lane.
            for column in T.unroll(COLUMNS):
                written[column] = Pattern[lane, column]
            move("st", tmem[first, 0], written)
            move("ld", tmem[first + lane_offset, 0], read)
            for column in T.unroll(COLUMNS):
                Out[lane, column] = read[column]
            T.sync_threads()  # Then TileLang frees the tensor memory.

    return main


def check(run, lanes=32, device="cpu"):
    pattern = torch.arange(lanes * COLUMNS, device=device).view(lanes, COLUMNS) - 999.5  # No two are alike.
    run(pattern, out := torch.full_like(pattern, torch.nan))
    assert torch.equal(out, pattern)


if __name__ == "__main__":
    kernel = tl_ext.compile(roundtrip(), "sm_100a")
    print(kernel.get_kernel_source())
    device = "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() == (10, 0) else "cpu"
    check(kernel if device == "cuda" else kernel.emulate, device=device)
    print(f"On {device}, the result equals the pattern.")
