"""from_mxfp4 and from_nvfp4: against the layers that other packages wrote and read, and on bad input."""

import pytest
import torch
from importing import SPOILED, written

from tl_ext.weights.importers import from_mxfp4, from_nvfp4

FP32, E4M3, E8M0 = torch.float32, torch.float8_e4m3fn, torch.float8_e8m0fnu
MX, NV, EXPERTS = NAMES = "mxfp4-compressed", "nvfp4-modelopt", "mxfp4-experts"

pytestmark = pytest.mark.filterwarnings("error")
every_file = pytest.mark.parametrize("name", NAMES)
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def imported(tensors, **changes):
    importer = from_nvfp4 if "tensor_scale" in tensors else from_mxfp4
    return importer(**{"target": "sm_90a"} | tensors | changes)


def assert_reads(weight, expected):
    """ModelOpt rounds the product of its two scales to fp32, and then the product with the code."""
    rtol = 3 * 2**-24 * (weight.scheme == "w4a16_nvfp4")
    torch.testing.assert_close(weight.unpack(FP32), expected.float(), rtol=rtol, atol=0)


@every_file
@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@every_device
def test_as_their_makers_read_them(name, device, target):
    tensors, expected = written(name, device)
    weight = imported(tensors, target=target)
    assert (weight.scheme, weight.dtype) == (f"w4a16_{name[:5]}", torch.bfloat16)
    assert_reads(weight, expected)
    for tensor in tensors.values():
        tensor.view(-1).view(torch.uint8).zero_()
    assert_reads(weight, expected)


@every_device
def test_other_dtypes_shapes_and_strides(device):
    tensors, expected = written(EXPERTS, device)
    codes, scales = tensors.values()
    assert_reads(imported(tensors, codes=codes.flatten(2).view(torch.float4_e2m1fn_x2)), expected)
    assert_reads(imported(tensors, scales=scales.view(E8M0)), expected)
    assert_reads(imported(tensors, codes=codes[1, ::2], scales=scales[1, ::2]), expected[1, ::2])
    assert_reads(imported(tensors, codes=codes[:1], scales=scales[:1]), expected[:1])
    assert_reads(imported(tensors, codes=codes.flatten(2)[..., :35]), expected[..., :70])


@every_device
def test_a_tensor_scale_for_all_experts_or_for_each(device):
    tensors, expected = written(NV, device)
    whole, factors = tensors["tensor_scale"], torch.tensor([1, 0.25, -2], device=device)
    assert_reads(imported(tensors, tensor_scale=float(whole)), expected)
    assert_reads(imported(tensors, tensor_scale=torch.nn.Parameter(whole[None])), expected)
    tensors |= {name: tensors[name].expand(3, -1, -1) for name in ("codes", "scales")}
    assert_reads(imported(tensors), expected.expand(3, -1, -1))
    assert_reads(imported(tensors, tensor_scale=whole * factors), expected.float() * factors[:, None, None])
    with pytest.raises(ValueError, match=r"^tensor_scale is \[2\], but should be \[3\]"):
        imported(tensors, tensor_scale=factors[:2])


@every_file
def test_gate_and_up(name):
    tensors, expected = written(name)
    weight = imported(tensors, gated=True)
    assert weight.gated and not imported(tensors).gated
    assert_reads(weight, expected)


@every_file
@pytest.mark.parametrize(("error", "spoil"), SPOILED)
def test_each_bad_tensor_is_named(name, error, spoil):
    tensors, _ = written(name)
    for key, tensor in tensors.items():
        with pytest.raises(error, match=f"^{key} "):
            imported(tensors, **{key: spoil(tensor)})


@pytest.mark.parametrize(
    ("name", "key", "shape", "message"),
    [
        (MX, "codes", (48,), r"^codes must be \[N, K/2\]"),
        (MX, "codes", (12, 96), r"^scales is \[12, 3\], but should be \[12, 6\]"),
        (MX, "scales", (3, 12), r"^scales is \[3, 12\], but should be \[12, 3\]"),
        (EXPERTS, "codes", (2, 12, 6, 8), r"^codes must be .* not \[2, 12, 6, 8\]"),
        (EXPERTS, "codes", (3, 12, 3, 16), r"^scales is \[2, 12, 3\], but should be \[3, 12, 3\]"),
        (NV, "scales", (128, 8), r"^scales is \[128, 8\], but should be \[12, 5\]"),
        (NV, "tensor_scale", (12,), r"^tensor_scale is \[12\], but should be \[\]: one number"),
    ],
)
def test_each_wrong_shape_is_named(name, key, shape, message):
    tensors, _ = written(name)
    with pytest.raises(ValueError, match=message):
        imported(tensors, **{key: torch.ones(shape).to(tensors[key].dtype)})


def test_the_other_formats_scales():
    for name, dtype in (MX, E4M3), (NV, E8M0), (NV, torch.uint8):
        tensors, _ = written(name)
        with pytest.raises(TypeError, match=r"^scales must be .* importer for its format"):
            imported(tensors, scales=tensors["scales"].view(dtype))


@pytest.mark.parametrize(("name", "byte"), [(MX, 255), (EXPERTS, 255), (NV, 0x7F), (NV, 0xFF)])
@every_device
def test_a_scale_that_is_nan(name, byte, device):
    tensors, _ = written(name, device)
    tensors["scales"].view(torch.uint8)[..., -1, 1] = byte
    with pytest.raises(ValueError, match=r"^scales holds a NaN"):
        imported(tensors)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.tensor(torch.inf), 1e39, 1e-60, True, None])
def test_a_tensor_scale_that_is_no_float32(value):
    with pytest.raises(TypeError if value in (True, None) else ValueError, match=r"^tensor_scale "):
        imported(written(NV)[0], tensor_scale=value)


@pytest.mark.cuda
@every_file
def test_tensors_on_two_devices(name):
    tensors, _ = written(name)
    for key, tensor in tensors.items():
        with pytest.raises(ValueError, match=f"(?=.*{key} ).*one device"):
            imported(tensors, **{key: tensor.cuda()})
