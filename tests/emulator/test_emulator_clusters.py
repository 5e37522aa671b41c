"""Clusters: right kernels, in the emulator, under `check` and on a GPU, and faults that fail under emulation."""

from functools import partial

import cluster_kernels as kernels
import pytest
import torch
from cases import sampled, skip_unless_runs

import tl_ext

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
    "global": (kernels.through_global, lambda x: [x, x.flip(0)]),
    "to rank 1": (kernels.hand_over, lambda x: [x]),
    "to rank 0": (partial(kernels.hand_over, sender=1), lambda x: [x]),
    "split in 4": (kernels.split_sum, summed),
    "split in 1": (partial(kernels.split_sum, ranks=1), summed),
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


@pytest.mark.parametrize("name", cases(RIGHT, "cubes", "split in 4", "halves", "matmul by rows"))
def test_a_right_kernel(name):
    program = RIGHT[name][0]()
    assert is_right(name, tl_ext.compile(program, TARGET).emulate, program)


@pytest.mark.parametrize("name", cases(RIGHT, "split in 4"))
def test_a_right_kernel_has_no_faults(name):
    tl_ext.assert_no_faults(RIGHT[name][0](), TARGET)


@pytest.mark.cuda
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_on_a_gpu(name):
    skip_unless_runs(TARGET)
    program = RIGHT[name][0]()
    assert is_right(name, tl_ext.compile(program, TARGET), program, "cuda")
