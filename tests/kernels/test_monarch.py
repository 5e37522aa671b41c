"""monarch against the einsums, emulated and on a GPU."""

import re
from itertools import product

import pytest
import torch
from calls import BF16, assert_product, on_gpus, on_one_target, poisoned, random
from cases import sampled
from schemes import FP16

import tl_ext
from tl_ext.intrinsics.isa.dtypes import as_dtype
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.kernels.monarch import Stage
from tl_ext.runtime.build import Build

R = 20


def operands(batch, r=R, dtype=BF16):
    return random(batch, r * r, dtype=dtype), *(random(r, r, r, dtype=dtype) / r**0.5 for _ in range(2))


def einsums(x, w1, w2=None):
    y = torch.einsum("bij,ijk->bik", x.view(-1, *w1.shape[1:]), w1)
    return (y if w2 is None else torch.einsum("bik,kil->blk", y, w2)).reshape(x.shape)


def on_poison(x, *weights):
    """A GPU's allocator hands out the memory that was freed last."""
    [poisoned(*x.shape) for _ in weights]
    return tl_ext.monarch(x, *weights)


def assert_right(x, w1, w2):
    """The second stage gets the first one's rounded result, so each has the bound of one product."""
    y, z = (on_poison(x, *weights).view(-1, *w1.shape[1:]) for weights in [(w1,), (w1, w2)])
    assert_product(y.transpose(0, 1), x.view(y.shape).transpose(0, 1), w1)
    assert_product(z.permute(2, 0, 1), y.permute(2, 0, 1), w2)
    expected = einsums(x.double(), w1.double(), w2.double())
    assert (z.view(x.shape) - expected).norm() <= torch.finfo(x.dtype).eps * expected.norm()


SIZES = [(17, R, BF16), (3, 37, FP16), (70, 72, BF16), (16, 128, BF16), (1, 1, FP16), (130, 6, FP16), (2, 136, FP16)]
EMULATED = [(target, *size) for size in SIZES for target in ("sm_80", "gfx942", "sm_90a")]


@pytest.mark.parametrize(("target", "batch", "r", "dtype"), sampled(EMULATED, EMULATED[:3]), ids=str)
def test_one_stage_and_two_emulated(target, batch, r, dtype):
    with tl_ext.emulation(target):
        assert_right(*operands(batch, r, dtype))


@pytest.mark.parametrize("target", sampled(product(TARGETS), [("sm_80",)]))
def test_a_large_batch_on_every_target(target):
    with tl_ext.emulation(target):
        assert_right(*operands(70, 72))


@on_gpus
@pytest.mark.parametrize(("batch", "r", "dtype"), [*SIZES, (1000, 128, BF16)], ids=str)
def test_one_stage_and_two_on_a_gpu(place, batch, r, dtype):
    assert_right(*operands(batch, r, dtype))


@on_gpus
def test_offsets_past_2_to_the_31(place, whole_gpu):
    with whole_gpu():
        (_, w1, w2), x = operands(1, 128), torch.randn(2**17 + 70, 128**2, dtype=BF16)
        assert torch.equal(tl_ext.monarch(x, w1, w2)[-140:], tl_ext.monarch(x[-140:].clone(), w1, w2))
        del x


@on_gpus
def test_a_graph_replays_a_chain_whose_weights_change_on_the_way(place):
    (x, w1, w2), graph = operands(16, 128), torch.cuda.CUDAGraph()

    def chain(settle):
        y = x
        for _ in range(4):
            y = tl_ext.monarch(tl_ext.monarch(y, -w1, w2.flip(0)), w2, w1)
            settle()
        return y

    chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        y = chain(lambda: None)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(y, chain(torch.cuda.synchronize))
    assert_right(x, w1, w2)


@on_one_target
def test_views_and_leading_dimensions(place):
    x, w1, w2 = operands(6)
    expected = tl_ext.monarch(x, w1, w2)
    shifted = poisoned(x.numel() + 1)[1:].view(x.shape).copy_(x)
    for view in (shifted, x.T.contiguous().T, torch._neg_view(-x)):
        assert torch.equal(tl_ext.monarch(view, w1.mT.contiguous().mT, torch._neg_view(-w2)), expected)
    assert torch.equal(tl_ext.monarch(x.view(2, 3, -1), w1, w2), expected.view(2, 3, -1))
    assert torch.equal(tl_ext.monarch(x[0], w1, w2), expected[0])
    tl_ext.monarch(x.view(2, 3, -1).requires_grad_(), w1).relu_()  # It would raise on a view.


@on_one_target
def test_nothing_to_multiply(place):
    assert tl_ext.monarch(*operands(0)).shape == (0, R * R)
    assert tl_ext.monarch(random(3, 0), random(0, 0, 0)).shape == (3, 0)


@on_one_target
def test_a_nan_stays_in_its_row(place):
    x, w1, w2 = operands(3)
    x[1, R - 1] = torch.nan
    assert tl_ext.monarch(x, w1).isnan().nonzero().tolist() == [[1, k] for k in range(R)]
    assert tl_ext.monarch(x, w1, w2).isnan().sum(1).tolist() == [0, R * R, 0]


@on_one_target
@pytest.mark.parametrize("count", [2, 3])
def test_gradients(place, count):
    """Each has been rounded to 16 bits at most twice."""
    inputs = operands(8)[:count]
    leaves, exact = ([x.to(dtype).requires_grad_() for x in inputs] for dtype in (BF16, torch.float64))
    seed = random(8, R * R)
    wanted = torch.autograd.grad(einsums(*exact), exact, seed.double())
    for got, expected in zip(torch.autograd.grad(tl_ext.monarch(*leaves), leaves, seed), wanted, strict=True):
        assert got.dtype == BF16
        assert (got - expected).norm() <= torch.finfo(BF16).eps * expected.norm()


@on_one_target
def test_opcheck_and_torch_compile(place):
    x, w1, w2 = operands(8)
    leaves = tuple(each.clone().requires_grad_() for each in (x, w1, w2))
    for arguments in (leaves, (*leaves[:2], None)):
        assert set(torch.library.opcheck(torch.ops.tl_ext.monarch.default, arguments).values()) == {"SUCCESS"}
    torch.compiler.reset()
    backend = "inductor" if place in ("cuda", "rocm") else "aot_eager"
    function = torch.compile(tl_ext.monarch, fullgraph=True, dynamic=True, backend=backend)
    assert torch.equal(function(x, w1, w2), tl_ext.monarch(x, w1, w2))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = random(3, R * R)
        assert torch.equal(function(x, w1, w2), tl_ext.monarch(x, w1, w2))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"x": [1.0]}, TypeError, "x must be a dense"),
        (lambda: {"w2": 1}, TypeError, "w2 must be a dense"),
        (lambda: {"w1": None}, TypeError, "w1 must be a dense"),
        (lambda: {"x": random(2, R * R).float()}, TypeError, "float16 or bfloat16"),
        (lambda: {"w2": random(R, R, R).half()}, TypeError, "w2 must have x's dtype"),
        (lambda: {"x": random(2, R, R)}, ValueError, r"x must be \[batch, 400\]"),
        (lambda: {"w1": random(R, R, 2 * R)}, ValueError, r"w1 must be \[r, r, r\]"),
        (lambda: {"w2": random(R, R)}, ValueError, "w2 must have w1's shape"),
        (lambda: {"w2": random(R, R, R).to("meta")}, ValueError, "w2 on meta"),
        (lambda: {"x": random(1, R * R).expand(2**31, -1)}, ValueError, "must be from 1 to"),
        (lambda: {"x": random(1, R * R).expand(2**25, -1)}, ValueError, "more than a launch's 2097151 blocks"),
    ],
)
def test_bad_arguments(change, error, message):
    with tl_ext.emulation("gfx942"), pytest.raises(error, match=message):
        tl_ext.monarch(**dict(zip(("x", "w1", "w2"), operands(2), strict=True)) | change())


def test_a_cpu_tensor_needs_emulation():
    with pytest.raises(ValueError, match=r"with tl_ext\.emulation"):
        tl_ext.monarch(*operands(2))


BUILDS = [
    (target, *size, role)
    for target, size, role in product(TARGETS, [(128, 16), (128, 1000), (37, 1000)], ["first", "second"])
]
SAMPLE = [("sm_90a", 128, 16, "first"), ("sm_90a", 128, 16, "second"), ("gfx942", 128, 1000, "second")]


@pytest.mark.parametrize(("target", "r", "batch", "role"), sampled(BUILDS, SAMPLE))
def test_it_builds_without_spills_and_permutes_in_vectors(target, r, batch, role):
    target = TARGETS[target]
    assembly = Build(Stage.of(target, as_dtype(BF16), r, role, batch), target).assembly
    assert assembly.resources.spill_bytes == 0
    assert assembly.resources.shared_bytes <= target.shared_bytes
    if r == 128:
        stores = set(re.findall(r"st\.global\S*|global_store\w*", assembly.text))
        words = 2 if (role, batch) == ("second", 16) else 4
        assert stores in ({f"st.global.v{words}.u32"}, {f"global_store_dwordx{words}"}, {f"global_store_b{32 * words}"})
    if "pdl" in target.features:
        before_waiting = assembly.text.split("griddepcontrol.wait")[0]
        assert role == "second" or not re.search(r"ld\.global|cp\.async|launch_dependents", before_waiting)
        assert "ld.global.nc" not in assembly.text
