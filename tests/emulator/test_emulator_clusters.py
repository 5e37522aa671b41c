"""Clusters: right kernels and planted faults, in the emulator and under `check`. The right ones also run on a GPU."""

from dataclasses import replace
from functools import partial

import cluster_kernels as kernels
import pytest
import tilelang.language as T
import torch
from cases import sampled, skip_unless_runs
from faults import edited

import tl_ext
from tl_ext.runtime._tilelang.ir import intrinsic, tir

TARGET = "sm_90a"


def rotated(cluster, x):
    """Ranks count along x first."""
    shape = [size for blocks, each in zip(x.shape, cluster, strict=False) for size in (blocks // each, each)]
    by_rank = x.view(*shape, -1).permute(5, 3, 1, 0, 2, 4, 6)
    return by_rank.flatten(0, 2).roll(1, 0).view(by_rank.shape).permute(3, 2, 4, 1, 5, 0, 6).reshape(x.shape)


def rotation(cluster, grid):
    return partial(kernels.rotate, cluster=cluster, grid=grid), lambda x: [rotated(cluster, x)]


def summed(x):
    return [x.float().sum(0).view(4, 64, 4)]


RIGHT = {  # The kernel, and its outputs for its inputs.
    "pairs": rotation((2, 1, 1), (4, 1, 1)),
    "cubes": rotation((2, 2, 2), (4, 2, 4)),
    "threes": rotation((1, 3, 1), (2, 6, 1)),
    "sixteen": rotation((4, 4, 1), (4, 4, 1)),
    "load by rank 0": (kernels.peek, lambda x: [x]),
    "load by rank 1": (partial(kernels.peek, reader=1), lambda x: [x]),
    "global": (kernels.through_global, lambda x: [x, x.flip(0)]),
    "to rank 1": (kernels.hand_over, lambda x: [x]),
    "to rank 0": (partial(kernels.hand_over, sender=1), lambda x: [x]),
    "split in 4": (kernels.split_sum, summed),
    "split in 2": (partial(kernels.split_sum, ranks=2), summed),
    "halves": (kernels.halves, lambda x: [x.sum(0).expand(2, -1)]),
    "matmul by rows": (kernels.matmul, lambda a, b: [a.float() @ b.float().T]),
    "matmul by columns": (lambda: kernels.matmul("column"), lambda a, b: [a.float() @ b.float().T]),
}


def is_right(name, run, program, device="cpu"):
    """On small whole numbers, whose sums are exact."""
    buffers = [program.buffer_map[each] for each in program.params][: 2 if "matmul" in name else 1]
    inputs = [torch.randint(-9, 10, [*map(int, each.shape)]).to(each.dtype.as_torch()) for each in buffers]
    expected = RIGHT[name][1](*inputs)
    outputs = [torch.full(each.shape, torch.nan, device=device) for each in expected]
    run(*(each.to(device) for each in inputs), *outputs)
    return all(torch.equal(got.cpu(), wanted) for got, wanted in zip(outputs, expected, strict=True))


def cases(names, *always):
    return sampled([(name,) for name in names], [(name,) for name in always])


@pytest.mark.parametrize("name", cases(RIGHT, "cubes", "split in 4", "matmul by rows"))
def test_a_right_kernel(name):
    program = RIGHT[name][0]()
    assert is_right(name, tl_ext.compile(program, TARGET).emulate, program)


@pytest.mark.parametrize("name", cases(RIGHT, "split in 4", "halves"))
def test_a_right_kernel_has_no_faults(name):
    tl_ext.assert_no_faults(RIGHT[name][0](), TARGET)


@pytest.mark.cuda
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_on_a_gpu(name):
    skip_unless_runs(TARGET)
    program = RIGHT[name][0]()
    assert is_right(name, tl_ext.compile(program, TARGET), program, "cuda")


@pytest.mark.exhaustive
def test_each_block_has_its_own_tensor_memory():
    program = kernels.own_tmem()
    assert is_right("matmul by rows", tl_ext.compile(program, "sm_100a").emulate, program)


WRONG, UNSEEN = "gives a wrong result", "only check sees it"
FAULTS = {  # What emulation gives or raises, and a finding's kind, buffer and words.
    ("load by rank 0", "owner exits"): (
        r"thread \d+ of block \(0, 0, 0\): it reads line\[\d+\] of block \(1, 0, 0\), and that block may exit first",
        ("lifetime", "line", "of block (1, 0, 0), and that block may exit first"),
    ),
    ("load by rank 1", "owner exits"): (UNSEEN, ("lifetime", "line", "of block (0, 0, 0), and that block may exit")),
    ("to rank 1", "sender exits"): (r"copies from own\[0\] .* may exit", ("lifetime", "own", "copies from own[0]")),
    ("split in 4", "not landed"): ("stores to partials.* may exit", ("lifetime", "partials", "may exit first")),
    ("halves", "no drain"): (r"arrives at empty\[0\] .* may exit", ("lifetime", "empty", "arrives at empty[")),
    ("pairs", "no start"): ("may not have started", ("lifetime", "got", "may not have started")),
    ("split in 4", "unfenced init"): (UNSEEN, ("uninitialised", "ready", "only a relaxed one and no fence")),
    ("pairs", "half"): (WRONG, ("uninitialised", "got", "reads got[32], which nothing has written")),
    ("pairs", "early read"): (WRONG, ("race", "got", "writes got[0] of block (1, 0, 0), which thread 0 of block (1,")),
    ("pairs", "relaxed"): (UNSEEN, ("race", "got", "of block (1, 0, 0), at line")),
    ("global", "relaxed"): (UNSEEN, ("race", "Swap", "reads Swap[0, 0], which thread 0 of block (0, 0, 0)")),
    ("split in 4", "not ready"): (WRONG, ("race", "partials", "is still writing it")),
    ("halves", "own release"): (WRONG, ("race", "ring", "writes ring[0] of block (1, 0, 0)")),
    ("split in 4", "lost arrival"): (
        r"threads 0 to 63 of block \(3, 0, 0\): waiting for the mbarrier ready\[0\] .* lacks 8 of 8 arrivals",
        ("deadlock", "landed", "threads 64 to 95 of block (3, 0, 0): ended"),
    ),
    ("pairs", "rank"): ("of rank 2, in a cluster of 2", ("out_of_bounds", "got", "of rank 2")),
    ("halves", "mask"): ("the mask 0x7, in a cluster of 2", ("out_of_bounds", "ring", "the mask 0x7")),
}


@pytest.mark.parametrize(("name", "fault"), sampled(FAULTS, [("halves", "no drain"), ("split in 4", "not ready")]))
def test_a_fault_under_emulation(name, fault):
    program, outcome = RIGHT[name][0](fault), FAULTS[name, fault][0]
    run = tl_ext.compile(program, TARGET).emulate
    if outcome in (WRONG, UNSEEN):
        assert is_right(name, run, program) == (outcome == UNSEEN)
    else:
        with pytest.raises(RuntimeError, match=outcome):
            is_right(name, run, program)


@pytest.mark.parametrize(
    ("name", "fault"), sampled(FAULTS, [("load by rank 1", "owner exits"), ("halves", "own release")])
)
def test_check_finds_a_fault(name, fault):
    kind, buffer, words = FAULTS[name, fault][1]
    report = tl_ext.check(RIGHT[name][0](fault), TARGET)
    (finding,) = (each for each in report.faults if each.kind == kind)
    assert finding.buffer == buffer
    assert words in finding.message
    assert finding.message.startswith("in block (")
    assert f"line {finding.line}" in finding.message
    assert finding.code == report.source.split("\n")[finding.line - 1].strip()
    assert 0 <= min(finding.threads) <= max(finding.threads) < 96


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"ready\[0\]\.init", r"if (blockIdx.x) \g<0>", r"ready\[0\] of block \(0, 0, 0\) before its init"),
        (r"tl::cluster_arrive_relaxed\(\);", "", "waits at the cluster barrier without arriving"),
        (r"tl::cluster_arrive_relaxed\(\);", r"\g<0> \g<0>", "arrives at the cluster barrier twice"),
        (r"tl::cluster_arrive_relaxed", r"if (blockIdx.x == 2) full[0].wait(0); \g<0>", "barrier, which 288 of 384"),
        (r"store_remote\(slot", "store_remote((float*)slot + 1", "misaligned: it stores 16 bytes"),
        (r"store_remote\(slot", "store_remote((float*)slot + 4", "out of bounds: it stores 16 bytes .* of partials"),
    ],
)
def test_an_edited_fault_raises(pattern, replacement, message):
    program = kernels.split_sum()
    with pytest.raises(RuntimeError, match=message):
        is_right("split in 4", edited(program, pattern, replacement, target=TARGET).emulate, program)


def test_st_async_needs_a_second_block():
    """An H200 stops this kernel with an illegal instruction."""
    program = kernels.split_sum(ranks=1)
    with pytest.raises(RuntimeError, match="illegal in a cluster of 1"):
        is_right("split in 4", tl_ext.compile(program, TARGET).emulate, program)


def test_the_launch_gives_the_clusters_size():
    blocks = T.dynamic("blocks")

    @T.prim_func
    def main(Ranks: T.Tensor((blocks,), "int32"), size: T.int32):
        with T.ClusterKernel(blocks, cluster_dims=2, threads=1) as block:
            Ranks[block] = T.block_rank_in_cluster()

    def resized(call):
        if intrinsic(call) == "tvm_call_packed" and call.args[0].value == "main_kernel":
            return tir.Call(call.dtype, call.op, [*call.args[:3], tir.Var("size", "int32"), *call.args[4:]])
        return None

    kernel = tl_ext.compile(main, TARGET)
    build = kernel._build  # noqa: SLF001
    host = build.lowered.host
    build.lowered = replace(build.lowered, host=host.with_body(tir.stmt_functor.ir_transform(host.body, None, resized)))
    for size in 1, 3, 16:
        kernel.emulate(ranks := torch.full((48,), -1, dtype=torch.int32), size)
        assert ranks.tolist() == [block % size for block in range(48)]
    for size, message in (5, r"grid \(48, 1, 1\) is no multiple"), (24, "from 1 to 16 blocks"), (0, "from 1 to 16"):
        with pytest.raises(ValueError, match=message):
            kernel.emulate(ranks, size)
