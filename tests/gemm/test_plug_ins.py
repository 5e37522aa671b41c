"""A weight format and an epilogue from outside the package, and the seams that allow them."""

import ast
from pathlib import Path

import pytest
import tilelang.language as T
import torch
from calls import BF16, GPUS, K, N, assert_product, poisoned, random
from cases import sampled
from schemes import varied

import tl_ext
from tl_ext.formats import FORMATS, Header, Parts, WeightFormat
from tl_ext.formats.groups import GroupFormat
from tl_ext.gemm import ACTIVATIONS, Activation
from tl_ext.weights.shards import shard

PACKAGE = Path(tl_ext.__file__).parent


class PowersOfTwo(GroupFormat):
    """A code is a sign and three bits of exponent, so a weight is ±2^e times its group's scale."""

    scheme = "w4a16_powers"

    @classmethod
    def quantize(cls, weight, target, group_size, symmetric):
        (n, k), dtype = weight.shape, str(weight.dtype).removeprefix("torch.")
        groups = torch.nn.functional.pad(weight.float(), (0, -k % group_size)).unflatten(1, (-1, group_size))
        scales = (groups.abs().amax(-1) / 128).to(weight.dtype)
        codes = (groups.abs() / scales[..., None]).log2().round().clamp(0, 7) + 8 * (groups < 0)
        return Parts(codes.flatten(1)[:, :k].byte(), scales), Header(cls.of(dtype, group_size), n, k, dtype)

    def dequantize(self, parts, header, rows):
        codes, scales = parts.values[rows], parts.scales[rows].repeat_interleave(self.group, 1)[:, : header.k]
        return torch.where(codes < 8, 1, -1) * 2.0 ** (codes % 8) * scales

    def decode_pair(self, codes, scale, zero):
        bits = (codes & 0x80008) << 12 | ((codes & 0x70007) + 0x7F007F) << 7
        return T.reinterpret(bits, "bfloat16x2") * T.Broadcast(scale, 2)


class UnitRows(WeightFormat):
    """Each row is stored over a power of two, which the epilogue applies."""

    scheme = "w16a16_rows"

    @classmethod
    def quantize(cls, weight, target, group_size, symmetric):
        scales = weight.abs().amax(1).float().log2().ceil().exp2()
        return Parts((weight / scales[:, None]).to(BF16), scales), Header(cls(), *weight.shape, "bfloat16")


class LeakyRelu(Activation):
    def function(self, x):
        return T.Select(x < 0, x * 0.25, x)

    def reference(self, x):
        return torch.nn.functional.leaky_relu(x, 0.25)

    def derivative(self, x):
        return torch.where(x < 0, 0.25, 1)


class AlternateSigns(Activation):
    """Of the odd columns."""

    def apply(self, values, position, args):
        for i in range(int(values.shape[0])):
            T.buffer_store(values, values[i] * (1 - position(i)[1] % 2 * 2), [i])

    def reference(self, x):
        return x * self.derivative(x)

    def derivative(self, x):
        return 1 - torch.arange(x.shape[-1]) % 2 * 2


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for format in (PowersOfTwo, UnitRows):
        monkeypatch.setitem(FORMATS, format.scheme, format)
    monkeypatch.setitem(ACTIVATIONS, "leaky", LeakyRelu())
    monkeypatch.setattr(torch.nn.functional, "leaky", LeakyRelu().reference, raising=False)  # For `assert_product`.


def assert_right(scheme, m, k):
    w = tl_ext.quantize(varied(N, k), scheme) if scheme else tl_ext.pack(random(N, k))
    x, bias, out = random(m, k), random(N), poisoned(m, N)
    tl_ext.linear(x, w, bias, activation="leaky", out=out)
    assert_product(out, x, w.unpack().T, bias, "leaky")
    assert (out < 0).any() and (out > 0).any()


SIZES = (3, K), (300, K), (3, 16000)  # The decode kernel, the persistent or the tiled one, and split K.
SCHEMES = PowersOfTwo.scheme, UnitRows.scheme, None
CASES = [(target, scheme, *size) for target in ("sm_90a", "sm_80", "gfx942") for scheme in SCHEMES for size in SIZES]


@pytest.mark.parametrize(("target", "scheme", "m", "k"), sampled(CASES, [CASES[1], CASES[21]]))
def test_they_run_through_linear(target, scheme, m, k):
    with tl_ext.emulation(target):
        assert_right(scheme, m, k)


@pytest.mark.parametrize("place", GPUS, indirect=True)
@pytest.mark.parametrize("scheme", SCHEMES[:2])
@pytest.mark.parametrize(("m", "k"), SIZES)
def test_and_on_a_gpu(place, scheme, m, k):
    assert_right(scheme, m, k)


@pytest.mark.parametrize("scheme", SCHEMES[:2])
def test_a_format_gets_files_shards_and_other_targets_for_nothing(scheme, tmp_path):
    w = tl_ext.quantize(weight := varied(N, 512), scheme, target="sm_90a")
    assert ((w.unpack() - weight).abs() <= weight.abs() / 2 + weight.abs().amax(1, keepdim=True) / 100).all()
    tl_ext.save({"w": w}, tmp_path / "w.safetensors")
    loaded = tl_ext.load(tmp_path / "w.safetensors")["w"]
    loaded._repack(tl_ext.intrinsics.isa.TARGETS["gfx942"])
    assert loaded.layout != w.layout and torch.equal(loaded.unpack(), w.unpack())
    for axis in (0, 1):
        assert torch.equal(torch.cat([shard(w, axis, rank, 2).unpack() for rank in (0, 1)], axis), w.unpack())


@pytest.mark.parametrize(("target", "m"), sampled([("gfx942", 3), ("sm_90a", 300), ("sm_100a", 300)], [("gfx942", 3)]))
def test_an_epilogue_may_use_positions(target, m, monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "signs", op := AlternateSigns())
    x, weight = random(m, K), random(N, K)
    with tl_ext.emulation(target):
        assert_product(op.reference(tl_ext.linear(x, tl_ext.pack(weight), activation="signs")), x, weight.T)


def test_a_format_that_does_not_convert_takes_only_its_own_dtype():
    with tl_ext.emulation("gfx942"):
        w, x = tl_ext.quantize(varied(N, K), UnitRows.scheme), random(3, K, dtype=torch.float16)
        with pytest.raises(TypeError, match="must have the weight's dtype, bfloat16"):
            tl_ext.linear(x, w)
        assert_product(tl_ext.linear(x, w := w.to(torch.float16)), x, w.unpack(torch.float32).T)


def test_only_the_formats_know_their_names():
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("formats/*")):
        texts = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
        theirs = {"w4a16_nvfp4"} if path.stem == "modelopt" else set()  # One of its algorithms has that name too.
        assert not texts - theirs & {*FORMATS, "int4"}, path


def test_no_mainloop_is_longer_than_80_lines():
    """With every macro of its class."""
    classes = [
        node
        for path in PACKAGE.glob("gemm/kernels/*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and any(getattr(each, "name", "") == "mainloop" for each in node.body)
    ]
    for node in classes:
        macros = [each for each in node.body if "macro_method" in map(ast.unparse, getattr(each, "decorator_list", ()))]
        assert sum(each.end_lineno - each.lineno + 1 for each in macros) <= 80
    assert len(classes) == 5
