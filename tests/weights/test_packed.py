"""PackedWeight and nn.Linear: moving, copying, saving and loading."""

import copy
import io
import json
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from calls import BF16, K, N, bits, checked_linear, layer, on_gpus, on_one_target, random
from hypothesis import given
from hypothesis import strategies as st

import tl_ext
from tl_ext.intrinsics.isa.targets import TARGETS
from tl_ext.weights import packed, storage
from tl_ext.weights.header import parse

RELEASED = Path(__file__).parents[1] / "released"
LAYOUTS = [
    ("sm_90a", BF16),
    ("sm_80", torch.float16),
    ("sm_80", torch.int8),
    ("sm_89", torch.float8_e5m2),
    ("gfx90a", torch.int8),
    ("gfx942", BF16),
    ("gfx942", torch.int8),
    ("gfx942", torch.float8_e4m3fnuz),
    ("gfx950", torch.float16),
    ("gfx950", torch.int8),
    ("gfx950", torch.float8_e4m3fn),
    ("gfx1201", torch.float8_e4m3fn),
]


def pattern(dtype):
    """The same bits in every release of torch, NaNs among them."""
    return (torch.arange(19 * 70 * dtype.itemsize) * 37 % 251).to(torch.uint8).view(dtype).view(19, 70)


def assert_same(w, weight):
    assert isinstance(w, tl_ext.PackedWeight)
    assert (w.shape, w.dtype, w.version) == (weight.shape, weight.dtype, 1)
    assert torch.equal(bits(w.unpack()).cpu(), bits(weight).cpu())


@pytest.mark.parametrize(("target", "dtype"), LAYOUTS, ids=str)
def test_every_bit_survives_every_way_of_copying(target, dtype, tmp_path):
    weight = pattern(dtype)
    w, file = tl_ext.pack(weight.T.contiguous().T, target=target), io.BytesIO()
    tl_ext.save({"w": w, "tied": w, "bias": weight[0]}, tmp_path / "w.safetensors")
    torch.save(w, file)
    loaded = tl_ext.load(tmp_path / "w.safetensors")
    (tmp_path / "w.safetensors").write_bytes(b"")
    copies = copy.deepcopy(w), pickle.loads(pickle.dumps(w)), torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    w.state_dict()["data"].zero_()
    for each in (*copies, loaded["w"], loaded["tied"]):
        assert_same(each, weight)
        assert each.layout == w.layout
    assert torch.equal(bits(loaded["bias"]), bits(weight[0]))


def test_the_bytes_are_as_the_manual_says():
    weight = torch.arange(16 * 64, dtype=torch.int16).view(16, 64)
    blocks = tl_ext.pack(weight.view(BF16), target="sm_90a").state_dict()["data"].view(torch.int16).view(2, 2, 8, 4, 8)
    row, piece = torch.arange(8)[:, None], torch.arange(4)
    assert torch.equal(blocks[:, :, row, piece ^ (row // 2)].transpose(1, 2).reshape(16, 64), weight)


def test_version_1_still_opens():
    """This file is what a released tl-ext wrote. It is never made again."""
    loaded = tl_ext.load(RELEASED / "weights-1.safetensors")
    assert len(loaded) == len(LAYOUTS)
    for target, dtype in LAYOUTS:
        assert_same(loaded[f"{target} {dtype}"], pattern(dtype))


@pytest.mark.parametrize(
    ("n", "k"), [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (7168, 16384), (2112, 7168)]
)
@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_it_takes_no_more_memory(target, n, k):
    assert tl_ext.pack(torch.empty(n, k, dtype=BF16, device="meta"), target=target).nbytes == 2 * n * k


def test_a_weight_for_another_target_is_repacked_once(place, monkeypatch):
    weight, native = layer()
    w = tl_ext.pack(weight, target="gfx950" if "swizzled" in native.layout else "sm_80")
    checked_linear(random(3, K), weight, w)
    monkeypatch.delattr(packed, "to_bytes")
    checked_linear(random(3, K), weight, w)
    assert w.layout == native.layout


@on_gpus
def test_to_and_from_the_gpu(place, tmp_path):
    weight = random(N, K)
    on_cpu = tl_ext.pack(weight.cpu(), target="gfx90a")
    tl_ext.save({"w": on_cpu.cuda()}, tmp_path / "w")
    for w in (on_cpu.to("cuda"), tl_ext.load(tmp_path / "w", device="cuda")["w"]):
        checked_linear(random(3, K), weight, w)
        assert_same(w.cpu(), weight)
    assert on_cpu.device.type == "cpu"


def test_casts():
    weight = random(N, K)
    w, small = tl_ext.pack(weight, target="sm_80"), tl_ext.pack(weight.to(torch.int8), target="sm_80")
    assert_same(w.to(torch.float16), weight.half())
    with pytest.raises(TypeError, match="unpack it"):
        w.to(torch.float32)
    model = torch.nn.ModuleList([w, small]).float()
    assert_same(w, weight)
    model.type(torch.float32)
    assert_same(w, weight)
    model.type(torch.float16)
    assert_same(w, weight.half())
    assert_same(small, weight.to(torch.int8))
    assert model.to("meta")[0].device.type == "meta"


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda w: tl_ext.pack(w), TypeError, "packed already"),
        (lambda w: tl_ext.pack(tl_ext.shuffle_weight(w.unpack())), ValueError, "before any shuffling"),
        (lambda w: tl_ext.pack(w.unpack().float()), TypeError, r"convert it with \.to"),
        (lambda w: tl_ext.pack(w.unpack().to(torch.float8_e4m3fn), target="gfx942"), ValueError, "e4m3fnuz"),
        (lambda w: tl_ext.pack([[1.0]]), TypeError, "torch tensor"),
        (lambda w: torch.nn.functional.linear(random(2, K), w), TypeError, "tl_ext.linear"),
        (lambda w: w.requires_grad_(), ValueError, "frozen"),
        (lambda w: setattr(w, "requires_grad", True), ValueError, "frozen"),
        (lambda w: torch.func.functional_call(w, w.state_dict(), ()), TypeError, "load_state_dict"),
        (lambda w: torch.autograd.grad(random().requires_grad_(), [w]), ValueError, "frozen"),
        (lambda w: tl_ext.save(w, "unused"), TypeError, "names and weights"),
        (lambda w: tl_ext.save({1: w}, "unused"), TypeError, "under strings"),
        (lambda w: tl_ext.load("missing"), FileNotFoundError, "missing"),
    ],
)
def test_misuse(misuse, error, message):
    with tl_ext.emulation("sm_80"), pytest.raises(error, match=message):
        misuse(layer()[1])


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("disk full")

    (path := tmp_path / "w").write_bytes(b"old")
    monkeypatch.setattr(storage, "save_file", fail)
    with pytest.raises(OSError, match="disk full"):
        tl_ext.save({"w": tl_ext.pack(random(8, 8), target="sm_80")}, path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file(tmp_path, kept):
    (tmp_path / "w").write_bytes((RELEASED / "weights-1.safetensors").read_bytes()[:kept])
    with pytest.raises(ValueError, match="truncated"):
        tl_ext.load(tmp_path / "w")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 5, "new": 1}, "version 5.*upgrade"),
        ({"version": 3}, "damaged"),
        ({"n": 400}, "needs .* bytes"),
        ({"layout": "4x4"}, "layout '4x4'"),
        ({"k": "8"}, "damaged"),
    ],
)
def test_a_newer_or_damaged_header(tmp_path, change, message):
    w = tl_ext.pack(random(N, K), target="sm_80")
    safetensors.torch.save_file(
        {"w": w._data}, tmp_path / "w", {"tl_ext:w": json.dumps(json.loads(w._header) | change)}
    )
    with pytest.raises(ValueError, match=f"cannot load 'w'.*{message}"):
        tl_ext.load(tmp_path / "w")


FIELDS = st.sampled_from(["n", "k", "dtype", "layout", "version"])
VALUES = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=5), st.lists(st.integers(), max_size=1)
)


@given(st.dictionaries(FIELDS, VALUES, max_size=2))
def test_any_header_gives_a_size_or_an_error(change):
    fields = {"n": 8, "k": 8, "dtype": "int8", "layout": "16x32", "version": 1} | change
    try:
        header = parse(json.dumps(fields))
    except ValueError:
        return
    assert header.nbytes >= fields["n"] * fields["k"] >= 0


@on_one_target
def test_linear_loads_its_own_state_another_targets_and_torchs(place, tmp_path):
    plain = torch.nn.Linear(K, N, dtype=BF16)
    x, ours = random(3, K), tl_ext.nn.Linear.from_linear(plain, activation="gelu")
    expected = checked_linear(x, plain.weight.detach(), ours.weight, plain.bias.detach(), "gelu")
    foreign = tl_ext.nn.Linear.from_linear(plain, target="gfx950")
    for source in (ours, foreign, plain):
        safetensors.torch.save_file(torch.nn.Sequential(source).state_dict(), tmp_path / "state")
        state = safetensors.torch.load_file(tmp_path / "state", str(x.device))
        for device in (None, "meta"):
            model = torch.nn.Sequential(tl_ext.nn.Linear(K, N, activation="gelu", device=device))
            model.load_state_dict(state, assign=device == "meta")
            assert torch.equal(model(x), expected)
    model = tl_ext.nn.Linear(K, N, activation="gelu")
    model.load_state_dict({"weight": foreign.weight, "bias": plain.bias})
    with torch.autocast(x.device.type, BF16):
        assert torch.equal(copy.deepcopy(model)(x.float()), expected)


def test_a_module_on_the_meta_device():
    with tl_ext.emulation("sm_80"):
        module, state = tl_ext.nn.Linear(K, N, False, "meta"), {"weight": random(N, K, dtype=torch.float16)}
        with pytest.raises(ValueError, match="on meta"):
            module(random(2, K))
    with pytest.raises(RuntimeError, match="assign=True"):
        module.load_state_dict(state)
    module.load_state_dict(state, assign=True)
    assert_same(module.weight, state["weight"])
    with pytest.warns(UserWarning, match="frozen"):
        assert module.weight.grad is None


def test_threads_repack_a_weight_once(monkeypatch):
    weight, calls, repacked = random(N, K), [], packed.repacked
    w = tl_ext.pack(weight, target="gfx942")
    monkeypatch.setattr(packed, "repacked", lambda *given: calls.append(time.sleep(0.05)) or repacked(*given))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(w._repack, [TARGETS["sm_80"]] * 4))
    assert len(calls) == 1
    assert_same(w, weight)


def test_a_wrong_state_is_named():
    with tl_ext.emulation("sm_80"):
        module, wider, small = (
            tl_ext.nn.Linear(64, n, False, dtype=d) for n, d in [(8, BF16), (16, BF16), (8, torch.int8)]
        )
    for state, message in [
        (wider.state_dict(), r"is \[16, 64\]"),
        (small.state_dict(), "cannot load torch.int8"),
        ({}, "weight.data"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(state)
