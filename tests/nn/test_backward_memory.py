"""A backward pass makes one plain copy of a weight, a band of rows at a time."""

import pytest
import torch
from calls import random
from cases import one_in
from schemes import KINDS, weight
from torch.profiler import ProfilerActivity, profile

import tl_ext
from tl_ext.ops.tensors import in_float16


@pytest.fixture(autouse=True, params=["sm_90a", pytest.param("gfx942", marks=pytest.mark.exhaustive)])
def small_bands(request, monkeypatch):
    """Of 128 rows."""
    monkeypatch.setattr("tl_ext.formats.rounding._CHUNK_ELEMENTS", 1)
    with tl_ext.emulation(request.param):
        yield


@pytest.mark.parametrize("kind", one_in(4, ["bf16", *KINDS, "plain int8"]))
def test_bands_give_the_whole_weight(kind):
    one, gated = weight(kind, 300, 384), weight(kind, 300, 384, gated=True)
    for w in one, gated, tl_ext.stack([one, weight(kind, 300, 384)]):
        assert torch.equal(torch.ops.tl_ext.unpack(w._data, w._header), w.unpack())
        if w.dtype == torch.float16:
            plain, units = torch.ops.tl_ext.unpack_in_float16(w._data, w._header)
            wide = w.scheme in ("w8a8_fp8", "w8a16_fp8", "w4a16_mxfp4", "w4a16_nvfp4")
            wanted = in_float16(w.unpack(torch.float32) if wide else w.unpack())
            assert torch.equal(plain, wanted[0]) and torch.equal(units[..., None], wanted[1])


def peak_of(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as found:
        call()
    events = [each for each in found.profiler.kineto_results.events() if each.name() == "[memory]"]
    return torch.tensor([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]).cumsum(0).max()


@pytest.mark.parametrize("kind", ["bf16", "int4", "fp8"])
def test_the_peak_is_one_copy_and_a_band(kind, monkeypatch):
    """A band's temporaries are at most four fp32 tensors and its packed bytes. The product is not what is measured."""
    w, (n, k) = weight(kind, 4096, 128), (4096, 128)
    monkeypatch.setattr("tl_ext.ops.gradient.matmul", lambda a, b, out_dtype: a.new_zeros(1, k, dtype=out_dtype))
    product, gradient = tl_ext.ops.gradient.Product(w._data, w._header, None, None), random(1, n, dtype=w.dtype)
    assert 2 * n * k <= peak_of(lambda: product.of_x(gradient, w.dtype)) <= 2 * n * k + 18 * 128 * k + 4 * n
