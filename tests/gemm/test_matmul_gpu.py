"""tl_matmul on a GPU, against torch."""

import pytest
import tilelang
import torch
from cases import CASES, CONFIGURED, EVERY_FLAG, STAGED, STAGED_SAMPLE, one_in, pairwise, params, skip_unless_runs

import tl_ext
from tl_ext import Config
from tl_ext.bench.case import Case
from tl_ext.bench.reference import summation_error
from tl_ext.intrinsics.isa.dtypes import FP16

SAMPLE = [case for case in CASES if case not in STAGED or case in STAGED_SAMPLE or case.target == "sm_90a"]
AGREEING = pairwise(None) + pairwise("sm_90a") + [case for case in CONFIGURED if case.target == "sm_90a"]


@pytest.mark.parametrize("case", params(SAMPLE[::5] + AGREEING[::5], CASES + EVERY_FLAG, on_gpu=True))
def test_product(case):
    skip_unless_runs(case.target)
    kernel = tl_ext.compile(case.program())
    for whole in (False, True):
        verdict = case.check(kernel, whole=whole)
        assert not verdict.wrong, verdict


@pytest.mark.parametrize("case", params(AGREEING[::5], AGREEING, on_gpu=True))
def test_the_emulator_agrees_with_the_gpu(case):
    """They may differ in the rounding of the sums and of the result, but must cut tf32's factors alike."""
    skip_unless_runs(case.target)
    kernel, (a, b) = tl_ext.compile(case.program()), case.operands()
    on_gpu = case.arguments(a, b)
    on_cpu = [tensor.cpu() for tensor in on_gpu]
    kernel(*on_gpu)
    kernel.emulate(*on_cpu)
    real, emulated, (dtype, _, accum) = on_gpu[2].double(), on_cpu[2].cuda().double(), case.dtypes
    if case.dtype == "int8":
        assert torch.equal(real, emulated)
    else:
        sums = summation_error(dtype if case.dtype != "tf32" else FP16, accum, case.k, case.config.fast_accum)
        bound = sums * (a.double().abs() @ b.double().abs()) + torch.finfo(on_gpu[2].dtype).eps * real.abs()
        assert ((real - emulated).abs() <= bound).all()


HUGE = [
    ((32769, 65536, 32), "int32"),
    ((32769, 65536, 32), "bf16"),
    ((2**21 + 8, 8, 1024), "int32"),
    ((8, 2**21 + 8, 1024), "int32"),
]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("target", "shape", "out"), one_in(3, [(target, *each) for target in ("sm_80", "sm_90a") for each in HUGE]), ids=str
)
def test_offsets_past_2_to_the_31(target, shape, out, whole_gpu):
    flags = {"b_preshuffle": True, "b_g2l_load": target == "sm_80"} if shape[0] == 8 else {}
    case = Case(*shape, "int8", out, target=target, **flags)
    skip_unless_runs(target)
    kernel = tl_ext.compile(case.program())
    with whole_gpu():
        verdict = case.check(kernel)
    assert not verdict.wrong, verdict


@pytest.mark.cuda
@pytest.mark.parametrize(("k", "k_pack"), [(512, 2), (256, 1)])
@pytest.mark.parametrize("b_transposed", [True, False])
def test_tilelang_compiles_it_as_any_prim_func(k, k_pack, b_transposed):
    program = tl_ext.tl_matmul(
        256, 256, k, "int8", "int32", "int32", b_transposed=b_transposed, k_pack=k_pack, b_preshuffle=True
    )
    kernel = tilelang.compile(program)
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8, device="cuda") for shape in [(256, k), (k, 256)])
    c = torch.full((256, 256), -(2**31), dtype=torch.int32, device="cuda")
    kernel(a, tl_ext.shuffle_weight(b.T if b_transposed else b, k_pack=k_pack, is_transpose=b_transposed), c)
    assert torch.equal(c.double(), a.double() @ b.double())
    assert "__global__" in kernel.get_kernel_source()
    assert kernel.get_profiler().do_bench() > 0


@pytest.mark.cuda
@pytest.mark.parametrize("target", ["sm_90a", "sm_89"])
def test_fp8_sums_are_promoted(target):
    """All-positive products never cancel, so a truncating accumulator falls steadily behind."""
    skip_unless_runs(target)
    a, b = (torch.rand(128, 32768, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
    expected = a.double() @ b.double().T

    def error(config):
        c = torch.full((128, 128), torch.nan, device="cuda")
        tl_ext.compile(tl_ext.tl_matmul(128, 128, 32768, "e4m3", "fp32", "fp32", target=target, config=config))(a, b, c)
        return ((c - expected).abs() / expected).max()

    assert error(None) < 32768 * 2**-24
    if target == "sm_90a":
        assert error(Config(fast_accum=True)) > 32768 * 2**-24


@pytest.mark.cuda
def test_each_launch_sees_its_predecessors_output():
    """The persistent kernel starts before the one ahead of it has ended. Here each reads what that one writes."""
    skip_unless_runs("sm_90a")
    size, steps = 2048, 24
    kernel = tl_ext.compile(tl_ext.tl_matmul(size, size, size, "bf16", "bf16", "fp32"))
    order = torch.randperm(size, device="cuda")
    permutation = torch.eye(size, device="cuda", dtype=torch.bfloat16)[order]
    x, y = (torch.empty(size, size, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    kernel(x, permutation, y)
    with torch.cuda.graph(graph):
        for _ in range(steps // 2):
            kernel(x, permutation, y)
            kernel(y, permutation, x)
    for _ in range(3):
        expected = x.normal_().clone()
        graph.replay()
        for _ in range(steps):
            expected = expected[:, order]
        assert torch.equal(x, expected)


@pytest.mark.cuda
def test_it_runs_on_the_current_stream():
    case = Case(512, 512, 512, "bf16")
    kernel, stream = tl_ext.compile(case.program()), torch.cuda.Stream()

    def run_late(a, b, c):
        late = torch.zeros_like(a)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            kernel(late.copy_(a), b, c)
        stream.synchronize()

    assert not case.check(run_late, whole=True).wrong
