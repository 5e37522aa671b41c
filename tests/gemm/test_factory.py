"""What tl_matmul and compile take and refuse. No GPU needed."""

from itertools import product

import pytest
import tilelang.language as T
import torch
from cases import FLAGS, dtypes, flagged

import tl_ext
from tl_ext import Config, tl_matmul
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.runtime import toolchain


def make(**changes):
    arguments = {"M": 64, "N": 96, "K": 128, "in_dtype": "fp16", "out_dtype": "fp16", "accum_dtype": "fp32"}
    return tl_matmul(**{**arguments, "target": "sm_90a", **changes})


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "tf32", "int8", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_every_combination_of_flags_makes_a_program(target, dtype):
    if dtype not in dtypes(target):
        with pytest.raises(ValueError, match=r"no .* instruction"):
            flagged(target, (1, 1, 1), dtype, False, True, 1, "plain").program()
        return
    for shape, *flags in product([(1, 1, 1), (2048, 2048, 2048)], *FLAGS):
        program = flagged(target, shape, dtype, *flags).program()
        assert [program.buffer_map[parameter].name for parameter in program.params] == ["A", "B", "C"]


def test_dtypes_and_targets_have_several_spellings():
    spelled = [make(), make(in_dtype=torch.float16, out_dtype=T.float16, accum_dtype="float32", target="sm_90")]
    assert len({program.script() for program in spelled}) == 1


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"M": 0}, ValueError, "M must be from 1"),
        ({"K": 2**31}, ValueError, "K must be from 1 to 2147479552"),
        ({"M": 2**30, "N": 2**30}, ValueError, "elements"),
        ({"N": 64.0}, TypeError, "N must be an int"),
        ({"in_dtype": "float32"}, ValueError, '"tf32"'),
        ({"in_dtype": "int4"}, ValueError, "unsupported dtype 'int4'"),
        ({"in_dtype": 16}, TypeError, "a dtype is"),
        ({"in_dtype": "e4m3", "target": "sm_86"}, ValueError, "targets that have one: sm_89"),
        ({"in_dtype": "e4m3", "target": "gfx942"}, ValueError, r"computes in float8_e4m3fnuz: convert with"),
        ({"in_dtype": "e5m2fnuz", "target": "gfx950"}, ValueError, r"x.float\(\).to\(torch.float8_e5m2\)"),
        ({"in_dtype": "float32", "target": "gfx942"}, ValueError, '"tf32"'),
        ({"in_dtype": "int8"}, ValueError, "accumulates in int32"),
        ({"out_dtype": "int8"}, ValueError, "out_dtype must be one of"),
        ({"k_pack": 4}, ValueError, "k_pack must be 1 or 2"),
        ({"b_g2l_load": True}, ValueError, "needs b_preshuffle"),
        ({"a_transposed": "no"}, TypeError, "True or False"),
        ({"target": "sm_75"}, ValueError, "use one of sm_80"),
        ({"config": {"stages": 2}}, TypeError, "tl_ext.Config"),
        ({"config": Config(tile=(128, 256, 64), stages=9)}, ValueError, "bytes of shared memory"),
        ({"config": Config(tile=(100, 64, 64))}, ValueError, "M must be a multiple"),
        ({"config": Config(schedule="persistent"), "target": "sm_80"}, ValueError, "no wgmma"),
        ({"config": Config(schedule="persistent"), "K": 100}, ValueError, "multiples of 16 bytes"),
        ({"config": Config(schedule="tiled", blocks=4)}, ValueError, "persistent schedule"),
    ],
)
def test_the_factory_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        make(**changes)


@pytest.mark.parametrize(
    ("fields", "error"),
    [({"schedule": "fast"}, ValueError), ({"stages": 1}, ValueError), ({"tile": (64, 64)}, TypeError)],
)
def test_a_config_checks_its_fields(fields, error):
    with pytest.raises(error, match=next(iter(fields))):
        Config(**fields)


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines without a GPU")
def test_without_a_gpu_a_target_must_be_named():
    with pytest.raises(RuntimeError, match="name a target"):
        make(target=None)


def test_compile_refuses_what_is_no_program_or_is_for_another_target():
    with pytest.raises(TypeError, match="PrimFunc"):
        tl_ext.compile(make)
    with pytest.raises(ValueError, match="made for sm_90a"):
        tl_ext.compile(make(), "sm_80")


@pytest.fixture(scope="module")
def kernel():
    return tl_ext.compile(make(b_preshuffle=True))


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


A, B, C = half(64, 128), half(12, 4, 256), half(64, 96)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((A, B), TypeError, r"3 arguments \(A, B, C\)"),
        ((A.numpy(), B, C), TypeError, "A must be a torch tensor"),
        ((A, B, C.float()), TypeError, "C must be torch.float16"),
        ((A[:32], B, C), ValueError, r"A must have the shape \[64, 128\]"),
        ((A, half(96, 128), C), ValueError, r"pass shuffle_weight\(B, k_pack=1, is_transpose=True\)"),
        ((A, tl_ext.shuffle_weight(half(128, 96), target="sm_90a"), C), ValueError, "is_transpose=True"),
        ((half(128, 64).T, B, C), ValueError, r"strides \[1, 64\]; try .contiguous"),
        ((half(64 * 128 + 1)[1:].view(64, 128), B, C), ValueError, "aligned to 16 bytes"),
        ((A, B, A.flatten()[: 64 * 96].view(64, 96)), ValueError, "C overlaps A"),
        ((A, B, C), ValueError, "A is on cpu"),
    ],
)
def test_a_wrong_call_is_refused_before_the_launch(kernel, arguments, error, message):
    with pytest.raises(error, match=message):
        kernel(*arguments)


def test_a_missing_nvcc_comes_with_its_remedy(kernel, monkeypatch):
    monkeypatch.setattr(toolchain, "find_nvcc", lambda: None)
    assert "__global__" in kernel.get_kernel_source()
    with pytest.raises(RuntimeError, match=r"tilelang\[nvcc\]"):
        kernel.get_assembly()
