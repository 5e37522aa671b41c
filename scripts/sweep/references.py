"""Cases for the kernels that their examples never launch, or never compare. Each gives pairs of tensors."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

Pairs = list[tuple[Tensor, Tensor]]
_FP8 = torch.float8_e4m3fn


def matmul(kernel: Any, dtype: torch.dtype = torch.float16) -> Pairs:
    """Of 256 × 256 matrices, with B as [N, K]."""
    a, b = torch.randn(2, 256, 256).to(dtype)
    return [(kernel(a, b), a.double() @ b.double().T)]


def convolution(example: Any) -> Pairs:
    x, weights = torch.randn(1, 16, 16, 64).half(), torch.randn(3, 3, 64, 128).half()
    expected = torch.conv2d(x.double().permute(0, 3, 1, 2), weights.double().permute(3, 2, 0, 1), padding=1)
    return [(example.kernel(x, weights, 1, 1, 1, 64, 128, 32, 3, 256), expected.permute(0, 2, 3, 1))]


def profiled(v: Any) -> Pairs:
    """For a variant that the example never runs, and that its tolerance is not for."""
    inputs = v.profiler._get_inputs()  # noqa: SLF001
    return [(v.kernel(*inputs), v.ref_program(*(x.double() for x in inputs)))]


def indexer_gradients(v: Any) -> Pairs:
    """The example's reference, in float32."""
    index_score, *expected = v.ref_indexer_bwd(
        *(x.detach().float() for x in (v.q, v.w, v.k)), v.topk_indices, v.attn_score, v.offsets
    )
    found = v.indexer_bwd_interface(v.q, v.w, v.k, v.attn_score, index_score.detach(), v.topk_indices, v.offsets)
    return list(zip(found, expected, strict=True))


def gemvs(example: Any) -> Pairs:
    matrix, vector = torch.randn(128, 512).half(), torch.randn(512).half()
    return [(example.get_autotuned_kernel(vector, matrix), matrix.double() @ vector.double())]


def rms_norm(example: Any) -> Pairs:
    x = torch.randn(4, 1024)
    return [(example.rms_norm_splitk(x, 1, 512), example.ref_program(x))]


def around_blackwells_backward_pass(example: Any) -> Pairs:
    """The gradient's memory holds tiles of 8 × 8, as the lanes of an mma do."""
    (out, d_out), d_q = torch.randn(2, 1, 128, 2, 64).bfloat16(), torch.randn(1, 128, 2, 64)
    tiled = d_q.view(16, 8, 2, 8, 4, 2).permute(0, 2, 3, 5, 1, 4).reshape(d_q.shape)
    deltas = (out.double() * d_out.double()).sum(-1).mT
    before, after = example.flashattn_bwd_preprocess(1, 2, 128, 64), example.flashattn_bwd_postprocess(1, 2, 128, 64)
    return [(before(out, d_out), deltas), (after(tiled), d_q)]


def around_a_backward_pass(example: Any) -> Pairs:
    (out, d_out), d_kv = torch.randn(2, 64, 16, 512).bfloat16(), torch.randn(64, 1, 576)
    deltas = (out.double() * d_out.double()).sum(-1)
    return [(example.preprocess(out, d_out), deltas), (example.postprocess(d_kv, 512, 64), d_kv)]


def casts(kernel: Any, *shapes: tuple[int, ...]) -> Pairs:
    """Of gradients to half precision. They come with their heads before their tokens."""
    inputs = [torch.randn(shape) for shape in shapes]
    expected = [x.view(*x.shape[:-3], x.shape[-2], x.shape[-3], -1).transpose(-2, -3) for x in inputs]
    return list(zip(kernel(*inputs), expected, strict=True))


def fp8_cache(v: Any) -> Pairs:
    q, q_pe, kv, k_pe = (
        torch.randn(shape).half() for shape in ((1, 64, 512), (1, 64, 64), (1, 256, 1, 512), (1, 256, 1, 64))
    )
    kv = kv.to(_FP8)
    return [(v.kernel(q, q_pe, kv, k_pe), v.ref_program(q, q_pe, kv.half(), k_pe))]


def retention(v: Any) -> Pairs:
    q, k, values = (x.double().transpose(1, 2) for x in (v.q, v.k, v.v))
    distance = torch.arange(v.S)[:, None] - torch.arange(v.S)
    decay = (1 - 2.0 ** (-5 - torch.arange(v.H).double()))[:, None, None] ** distance
    return [(v.kernel(v.q, v.k, v.v).sum(0), ((q @ k.mT * decay).tril() @ values).transpose(1, 2) / v.D**0.5)]


def deepseek_inference(example: Any) -> Pairs:
    x = torch.randn(64, 256).bfloat16()
    codes, scales = example.act_quant(x)
    pairs = [(codes.double() * scales.repeat_interleave(128, 1), x)]
    (a, b), a_scales, b_scales = torch.randn(2, 128, 256).to(_FP8), torch.rand(128, 2), torch.rand(1, 2)
    left, right = a.double() * a_scales.repeat_interleave(128, 1), b.double() * b_scales.repeat_interleave(128, 1)
    torch.set_default_dtype(torch.bfloat16)
    pairs.append((example.fp8_gemm(a, a_scales, b, b_scales), left @ right.T))
    torch.set_default_dtype(torch.float32)
    q, k = torch.randn(1, 2, 64, 128).to(_FP8), torch.randn(1, 512, 128).to(_FP8)
    q_scales, k_scales = torch.randn(1, 2, 64), torch.rand(1, 512)
    expected = ((q.double() @ k.double().mT).relu() * q_scales[..., None]).sum(2) * k_scales
    return [*pairs, (example.fp8_index(q, q_scales, k, k_scales), expected)]


def int4_conversion(example: Any) -> Pairs:
    codes = torch.randint(0, 256, (64, 64), dtype=torch.uint8)
    nibbles = torch.stack((codes & 15, codes >> 4), -1).flatten(1).int()
    return [(example._convert_test(64, 128, 64, 64, "int8")(codes), (nibbles ^ 8) - 8)]  # noqa: SLF001


def compression(example: Any) -> Pairs:
    x = example.randn_semi_sparse(32, 128, torch.float32)
    return [(example.compress(x)[0], x[x != 0].view(32, 64))]


def selections(example: Any) -> Pairs:
    """With each of its three kernels."""
    pairs = []
    for width, k, strategy in ((4096, 32, "hierarchical"), (8192, 32, "stream"), (64, 64, "auto")):
        x = torch.randn(2, width)
        values, indices = example.deep_select(x, k, strategy=strategy, splits=1)
        pairs += zip((values.sort().values, indices.sort().values), (y.sort().values for y in x.topk(k)), strict=True)
    return pairs


def block_selection(example: Any) -> Pairs:
    """Each token sees the first 32."""
    q, k, v = (torch.randn(1, 64, heads, 32).half() for heads in (16, 1, 1))
    blocks, mask = torch.zeros(1, 64, 1, 1, dtype=torch.int32), torch.ones(64, 64).tril() * (torch.arange(64) < 32)
    out = example.tilelang_sparse_attention(q, k, v, blocks, 32, True, block_size=32, groups=16, selected_blocks=1)
    return [(out, _attention(q, k, v, attn_mask=mask.bool()))]


def unpipelined_solve(example: Any) -> None:
    """TileLang cannot plan the pipeline that it asks for."""
    example.tilelang_chunk_kda_fwd_inter_fused = partial(example.tilelang_chunk_kda_fwd_inter_fused, num_stages=0)
    example.main()


def lower_triangles(v: Any) -> Pairs:
    """The example's reference writes nothing else."""
    return [(x[~y.isnan()], y[~y.isnan()]) for x, y in ((v.Aqk_tilelang, v.Aqk_ref), (v.Akk_tilelang, v.Akk_ref))]


def sparse_matmul(example: Any) -> None:
    """Without the kernel that compresses."""
    example.compress = import_module("sparse_utils").torch_compress
    example.main(128, 128, 256)


def int4_gemv(example: Any) -> Pairs:
    """The example's own reference takes the interleaved weights for plain ones."""
    x, codes, y = torch.randn(1, 1024).half(), torch.randint(0, 256, (64, 512)), torch.empty(1, 64).half()
    interleaved = import_module("quantize.utils").interleave_weight(codes.char(), 4, "float16")
    example.dequantize_gemv(1, 64, 1024, "float16", "float16", "float16", fast_decoding=True)(x, interleaved, y)
    return [(y, x.double() @ torch.stack((codes & 15, codes >> 4), -1).flatten(1).double().T)]


def fp4_rounding(example: Any) -> Pairs:
    """The example's own reference rounds a tie towards zero, and not to even."""
    x, steps = torch.randn(64, 256).bfloat16(), torch.tensor([0, 1, 2, 4, 0.5, 1.5, 3, 6])
    (codes, scales), (_, expected_scales) = example.fp4_act_quant(x), example.fp4_act_quant_ref(x)
    each = expected_scales.repeat_interleave(32, 1)
    expected = steps[((x / each).abs()[..., None] - steps).abs().argmin(-1)] * x.sign() * each
    return [(example.fp4_dequant_to_float(codes, scales, 256), expected)]


def verticals_and_slashes(example: Any) -> Pairs:
    """Each block of 64 queries sees the keys of its own block, and all but the first see keys 0 to 39."""
    q, k, v = torch.randn(3, 1, 1, 256, 64).half()
    starts, tokens = torch.arange(0, 256, 64).int().view(1, 1, 4), torch.arange(256)
    columns = torch.ones_like(starts), starts[..., None], 40 * (starts > 0).int(), tokens[:64].int().repeat(1, 1, 4, 1)
    mask = ((tokens[:, None] // 64 == tokens // 64) | (tokens < 40)).tril()
    expected = _attention(*(x.transpose(1, 2) for x in (q, k, v)), attn_mask=mask).transpose(1, 2)
    return [(example._tl_vs_sparse_flashattn(1, 1, 256, 64, 64, 1)(q, k, v, *columns), expected)]  # noqa: SLF001


def _attention(*qkv: Tensor, **options: Any) -> Tensor:
    """Of [batch, tokens, heads, features]."""
    tensors = (x.double().transpose(1, 2) for x in qkv)
    return torch.nn.functional.scaled_dot_product_attention(*tensors, enable_gqa=True, **options).transpose(1, 2)
