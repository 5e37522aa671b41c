"""Checksums, what cannot be stored, and the stored forms of every version."""

import copy
import errno
import io
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import xxhash
from calls import BF16, bits, random
from schemes import quantised
from test_packed import pattern
from test_quantize import patterned

import tl_ext
from tl_ext.weights import digests, seals, storage
from tl_ext.weights.packed import from_state

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(autouse=True)
def ampere():
    with tl_ext.emulation("sm_89"):
        yield


def flipped(content):
    for bit in range(8 * len(content)):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        yield damaged


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, wanted in expected.items():
        found = got[name]
        assert (type(found), found.shape, found.dtype) == (type(wanted), wanted.shape, wanted.dtype)
        if isinstance(wanted, tl_ext.PackedWeight):
            assert (found.scheme, found.layout, found.version) == (wanted.scheme, wanted.layout, wanted.version)
            found, wanted = (w.unpack(torch.float32 if w.scheme else None) for w in (found, wanted))
        assert torch.equal(bits(found.flatten()), bits(wanted.flatten()))


@pytest.mark.parametrize("packed", [False, True])
def test_every_flipped_bit_of_a_file_is_refused(tmp_path, packed):
    weights = {"b": random(3), "none": torch.empty(0, 2), "i": torch.tensor(5, dtype=torch.int8)}
    if packed:
        weights = {"w": tl_ext.quantize(random(1, 1), "w8a8_int8", target="gfx90a"), "b": random(1)}
    tl_ext.save(weights, path := tmp_path / "w")
    assert_same(tl_ext.load(path), weights)
    with path.open("r+b", buffering=0) as file:
        for content in flipped(path.read_bytes()):
            os.pwrite(file.fileno(), content, 0)
            with pytest.raises(ValueError):
                tl_ext.load(path)


@pytest.mark.parametrize("make", [lambda: tl_ext.pack(random(2, 3)), lambda: quantised("int4", 2, 3)])
@pytest.mark.parametrize("key", ["data", "header"])
def test_every_flipped_bit_of_a_state_is_refused(make, key):
    state = make().state_dict()
    for content in flipped(state[key].numpy().tobytes()):
        with pytest.raises(ValueError):
            from_state(state | {key: torch.frombuffer(content, dtype=torch.uint8)}, "")


def torch_saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("dump", "load", "error"),
    [
        (pickle.dumps, lambda content, w: pickle.loads(content), ValueError),
        (torch_saved, lambda content, w: torch.load(io.BytesIO(content), weights_only=True), ValueError),
        (
            lambda w: torch_saved(w.state_dict()),
            lambda content, w: w.load_state_dict(torch.load(io.BytesIO(content))),
            RuntimeError,
        ),
    ],
)
def test_damage_in_torchs_files_and_pickles_is_refused(dump, load, error):
    w = tl_ext.pack(weight := random(8, 32))
    content = bytearray(dump(w))
    content[content.index(w._data.numpy().tobytes()) + 100] ^= 4
    with pytest.raises(error, match="checksum"):
        load(content, w)
    assert torch.equal(w.unpack(), weight)


def test_a_file_is_checked_for_any_device(tmp_path):
    tl_ext.save({"w": tl_ext.pack(random(8, 32))}, path := tmp_path / "w")
    assert tl_ext.load(path, device="meta")["w"].device.type == "meta"
    path.write_bytes(next(flipped(path.read_bytes()[::-1]))[::-1])
    with pytest.raises(ValueError, match=r"'w'.*checksum"):
        tl_ext.load(path, device="meta")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("threads", [1, 3])
def test_large_tensors_are_hashed_in_pieces(tmp_path, monkeypatch, device, threads):
    def as_documented(data):
        pieces = [xxhash.xxh3_64_hexdigest(data[at : at + 2**20]) for at in range(0, len(data), 2**20)]
        return xxhash.xxh3_64_hexdigest(data if len(pieces) < 2 else "".join(pieces).encode())

    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    sizes = 2**20, 0, 2**26 + 2**20 + 3, 5, 2**20 + 1
    tensors = {str(size): torch.randint(256, (size,), dtype=torch.uint8, device=device) for size in sizes}
    for x in tensors.values():
        assert digests.digest_of(x) == as_documented(x.cpu().numpy().tobytes())
    tl_ext.save(tensors, path := tmp_path / "w")
    assert_same(tl_ext.load(path, device=device), tensors)
    with path.open("r+b", buffering=0) as file:
        for at in (2**19, 2**25, path.stat().st_size - 1):
            (byte,) = os.pread(file.fileno(), 1, at)
            os.pwrite(file.fileno(), bytes([byte ^ 16]), at)
            with pytest.raises(ValueError, match="checksum"):
                tl_ext.load(path, device=device)
            os.pwrite(file.fileno(), bytes([byte]), at)


@pytest.mark.exhaustive
def test_a_forked_or_exiting_process_loads_and_saves(tmp_path):
    program = """
import atexit, os, sys, torch, tl_ext
torch.set_num_threads(2)
tl_ext.save(weights := {"w": torch.arange(2**21)}, sys.argv[1] + "/first")
if not os.fork():
    tl_ext.save(tl_ext.load(sys.argv[1] + "/first"), sys.argv[1] + "/forked")
    os._exit(0)
os.wait()
atexit.register(tl_ext.save, weights, sys.argv[1] + "/last")
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=120)
    for name in "forked", "last":
        assert_same(tl_ext.load(tmp_path / name), {"w": torch.arange(2**21)})


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_a_checksum_is_never_stale(kind):
    w, second, third = (quantised(kind, 19, 200) for _ in range(3))
    earlier = w.state_dict()
    w.cpu().load_state_dict(earlier)
    w.load_state_dict(second.state_dict())
    assert_same({"w": from_state(earlier, "")}, {"w": second})
    earlier["data"].copy_(third._data)
    assert_same({"w": from_state(w.state_dict(), ""), "p": pickle.loads(pickle.dumps(w))}, {"w": third, "p": third})
    assert len({len(each.state_dict()["header"]) for each in (w, second, w.to("meta"))}) == 1
    assert pickle.loads(pickle.dumps(w.to("meta"))).shape == from_state(w.to("meta").state_dict(), "").shape


def test_nothing_but_storing_takes_a_checksum(monkeypatch):
    monkeypatch.delattr(seals, "xxhash")
    w = copy.deepcopy(tl_ext.pack(weight := random(8, 32), target="gfx942").to(torch.float16))
    tl_ext.quantize(weight, "w4a16").to(torch.float16)
    assert tl_ext.linear(random(0, 32, dtype=torch.float16), w).shape == (0, 8)
    assert "swizzled" in w.layout


def test_torchs_legacy_format_is_refused_before_anything_is_lost():
    w = tl_ext.pack(random(8, 32))
    with pytest.raises(ValueError, match="legacy format"):
        torch_saved(w, _use_new_zipfile_serialization=False)
    state = torch.load(io.BytesIO(torch_saved(w.state_dict(), _use_new_zipfile_serialization=False)))
    assert_same({"w": from_state(state, "")}, {"w": w})


def test_views_are_saved_by_value(tmp_path):
    x = torch.randn(3, 4, dtype=torch.complex64)
    views = {"conj": x.conj(), "neg": x.conj().imag, "T": x.mH, "one": x.conj()[1, 2].imag, "x": x, "cell": x[1:2, 3]}
    tl_ext.save(views, tmp_path / "x")
    loaded = tl_ext.load(tmp_path / "x")
    assert all(torch.equal(loaded[name], view) for name, view in views.items())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda x: x.to_sparse(), "sparse_coo.*to_dense"),
        (lambda x: x.to_sparse_csr(), "sparse_csr.*to_dense"),
        (lambda x: x.to_mkldnn(), "mkldnn.*to_dense"),
        (lambda x: torch.nested.nested_tensor(list(x)), "nested"),
        (lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged), "nested"),
        (lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), "qint8.*dequantize"),
        (lambda x: torch.masked.masked_tensor(x, x > 0), "MaskedTensor"),
        (lambda x: torch.nn.UninitializedParameter(), "uninitialised"),
        (lambda x: x.to(torch.complex128), "complex128"),
        (lambda x: x.to(torch.complex32), "complex32"),
    ],
)
def test_a_tensor_that_cannot_be_stored_is_named(tmp_path, make, cause):
    x = make(torch.randn(8, 8))
    for call in (
        lambda: tl_ext.save({"x": x}, tmp_path / "x"),
        lambda: tl_ext.pack(x),
        lambda: tl_ext.quantize(x, "w4a16"),
        lambda: tl_ext.shuffle_weight(x, (4, 4)),
        lambda: tl_ext.unshuffle_weight(x, (8, 8), (4, 4)),
    ):
        with pytest.raises(TypeError, match=cause):
            call()
    assert not list(tmp_path.iterdir())


FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("module", "step", "error"),
    [
        *((os, step, FULL) for step in ("mkdir", "fsync", "replace")),
        (os, "fsync", OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))),
        (storage, "save_file", safetensors.SafetensorError(f"I/O error: {FULL.strerror} (os error 28)")),
    ],
)
def test_a_full_disk_is_named(tmp_path, monkeypatch, module, step, error):
    def fail(*_):
        raise error

    (path := tmp_path / "w").write_bytes(b"old")
    monkeypatch.setattr(module, step, fail)
    with pytest.raises(OSError, match=f"cannot write {path}: the disk is full") as caught:
        tl_ext.save({"x": random(3)}, path)
    assert caught.value.errno == getattr(error, "errno", errno.ENOSPC)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def released_weights():
    weights = {name: patterned("sm_90a", name) for name in ("int4", "int4 order", "int8", "fp8", "block")}
    return weights | {"plain": tl_ext.pack(pattern(BF16), target="sm_90a")}


def released_tensors():
    return {"bias": pattern(BF16)[0], "step": torch.tensor(7), "none": torch.empty(0, 3)}


def test_version_3_still_opens():
    """These files are what a released tl-ext wrote. They are never made again."""
    assert_same(tl_ext.load(RELEASED / "weights-3.safetensors"), released_weights() | released_tensors())


@pytest.mark.parametrize("version", [2, 3])
def test_released_states_and_pickles_still_open(version):
    """Version 2's also hold a plain weight, of version 1."""
    expected = {name: w for name, w in released_weights().items() if name in ("plain", "int4", "block")}
    state = torch.load(RELEASED / f"state-{version}.pt", weights_only=True)
    assert json.loads(bytes(state["int4.header"]))["version"] == version
    model = torch.nn.ModuleDict(copy.deepcopy(expected))
    for w in model.values():
        w._data.zero_()
    model.load_state_dict(state)
    assert_same(dict(model), expected)
    assert_same(torch.load(RELEASED / f"pickle-{version}.pt", weights_only=True), expected)
