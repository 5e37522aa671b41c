"""linear on a gated weight."""

from itertools import product

import pytest
import torch
from calls import BF16, K, assert_product, gated_output, on_gpus, on_one_target, poisoned, random
from cases import gpu_mark, sampled, skip_unless_runs
from schemes import KINDS, PLAIN, activations, assert_linear, weight

import tl_ext
from tl_ext.gemm import ACTIVATIONS, GemmConfig
from tl_ext.intrinsics.isa import TARGETS

EVERY_KIND = [*PLAIN, *KINDS]


def checked(w, m, activation="silu", dtype=BF16):
    """Into rows with a gap between them, which must stay as it is."""
    x, bias, width = activations(w, m), random(w.shape[0]), w.shape[0] // 2
    room = poisoned(m, width + 8, dtype=dtype)
    tl_ext.linear(x, w, bias, activation=activation, out_dtype=dtype, out=room[:, :width])
    assert_linear(room[:, :width], x, w, bias, activation)
    assert room[:, width:].isnan().all()


@pytest.mark.parametrize(
    ("target", "kind", "m"),
    sampled(
        [
            (target, kind, (7, 150)[(i + j) % 2])
            for (i, target), (j, kind) in product(*map(enumerate, (TARGETS, EVERY_KIND)))
        ],
        [("sm_90a", "bf16", 150), ("gfx942", "block", 7), ("gfx1100", "bf16", 150)],
    ),
)
def test_emulated(target, kind, m):
    with tl_ext.emulation(target):
        checked(weight(kind, 2 * 139, 421, gated=True), m)


@on_gpus
@pytest.mark.parametrize(("kind", "n"), sampled(product(EVERY_KIND, (1096, 1001)), [("bf16", 1096)]))
def test_on_a_gpu(place, kind, n):
    tl_ext.warmup(w := weight(kind, 2 * n, 1416, gated=True), out_dtype=BF16)
    for m in (*range(1, 301, 7), 16, 1000, 4099):
        checked(w, m)


SCHEDULES = [
    ("sm_90a", "bf16", GemmConfig("persistent", (128, 144, 64), (8, 1), 3)),
    ("sm_90a", "mxfp4", GemmConfig("persistent", (32, 256, 128), (1, 8), 3, 2)),
    ("sm_90a", "block", GemmConfig("persistent", (64, 96, 128), (4, 1), 3, 2)),
    ("sm_90a", "block", GemmConfig("persistent", (64, 128, 128), (1, 8), 3)),
    ("sm_90a", "int8", GemmConfig("decode", (16, 32, 128), (1, 1), 3, 5)),
    ("sm_100a", "fp8", GemmConfig("persistent", (128, 96, 128), (4, 1), 3)),
    ("sm_80", "bf16", GemmConfig("tiled", (64, 64, 32), (2, 2), 3)),
    ("sm_80", "w8 block", GemmConfig("tiled", (64, 96, 64), (2, 2), 3, 5)),
    ("gfx942", "nvfp4", GemmConfig("decode", (16, 32, 128), (1, 1), 2, 5)),
    ("gfx1100", "w8 fp8", GemmConfig("tiled", (32, 64, 64), (2, 2), 2)),
]


@pytest.fixture
def assert_right(force_linear):
    def check(kind, config):
        force_linear(config)
        for (m, n), dtype in zip([(1, 8), (37, 200), (150, 392), (9, 43)], [BF16] * 3 + [torch.float32], strict=True):
            checked(weight(kind, 2 * n, 648, gated=True), m, "gelu_tanh", dtype)

    return check


@pytest.mark.parametrize(("target", "kind", "config"), sampled(SCHEDULES, SCHEDULES[-2:-1]), ids=str)
def test_each_schedule_emulated(target, kind, config, assert_right):
    with tl_ext.emulation(target):
        assert_right(kind, config)


@pytest.mark.parametrize(
    ("target", "kind", "config"), [pytest.param(*c, marks=gpu_mark(c[0])) for c in SCHEDULES], ids=str
)
def test_each_schedule_on_a_gpu(target, kind, config, assert_right):
    skip_unless_runs(target)
    with torch.device("cuda"):
        assert_right(kind, config)


@on_one_target
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_each_activation_and_its_gradient(place, activation):
    plain = random(2 * 44, K) / 16
    x, bias, seed = random(4, K).requires_grad_(), random(88, dtype=torch.float32).requires_grad_(), random(4, 44)
    y = tl_ext.linear(x, tl_ext.pack(plain, gated=True), bias, activation=activation)
    assert_product(y.detach(), x.detach(), plain.T, bias.detach(), activation, gated=True)
    y.backward(seed)
    sums = (x.double() @ plain.double().T + bias).detach().requires_grad_()
    gated_output(sums, activation).backward(seed.double())
    assert (bias.grad - sums.grad.sum(0)).norm() <= 2**-8 * bias.grad.norm()
    assert (x.grad - sums.grad @ plain.double()).norm() <= 2**-7 * x.grad.float().norm()


@on_one_target
def test_torch_compile(place):
    w, bias = weight("nvfp4", 2 * 200, K, gated=True), random(400)
    torch.compiler.reset()
    layer = tl_ext.nn.Linear.from_packed(w, bias, activation="silu")
    x, y = (random(4, K).requires_grad_() for _ in range(2))
    y.data = x.data
    (got := torch.compile(layer, fullgraph=True, backend="aot_eager")(x)).sum().backward()
    layer(y).sum().backward()
    assert_linear(got.detach(), x.detach(), w, bias, "silu")
    assert torch.equal(x.grad, y.grad)


def test_nothing_to_multiply_and_refusals():
    with tl_ext.emulation("gfx942"):
        bias, w = random(6), weight("bf16", 6, 0, gated=True)
        assert_product(
            tl_ext.linear(x := random(2, 0), w, bias, activation="silu"), x, w.unpack().T, bias, "silu", gated=True
        )
        with pytest.raises(ValueError, match=r"the bias must be \[6\]"):
            tl_ext.linear(x, w, bias[:3])
        with pytest.raises(ValueError, match="a gated weight gives floats"):
            tl_ext.linear(random(2, 8, dtype=torch.int8), weight("plain int8", 6, 8, gated=True))
