"""What is known against some of the kernels, by the start of their file:line."""

LEFT_OUT = {
    "ascend/": "written for Ascend NPUs",
    "bitnet-1.58b/kernel_benchmark/tilelang_bitnet_158_int8xint2_prefill.py": "imports an emitter that TileLang lacks",
    "gemm_fp8/example_tilelang_gemm_fp8_sm100.py": "names a pass config that TileLang lacks",
    **{
        f"flash_attention_sm100/{site}": "calls T.tcgen05_gemm without the barrier that it requires"
        for site in ("gqa_bwd_bshd.py:38", "gqa_bwd_bshd.py:177", "mha_bwd_bshd.py:33", "mha_bwd_bshd.py:168")
    },
    "deepseek_nsa/example_tilelang_nsa_bwd.py:220": "assigns numbers to its parameters K and V",
}
"""Those that TileLang cannot lower for any of our targets."""
FAULTY = {
    "aws/flash_attention.py:202": "reads past the end of scale_shared",
    "attention_sink/example_gqa_sink_bwd_varlen.py:349": "reads lse and Delta where nothing wrote them",
    "blocksparse_attention/example_tilelang_sparse_gqa_decode_varlen_mask.py:122": "gives an empty split a weight",
    "dsa_sparse_finetune/indexer_bwd.py:66": "adds to a result that it never cleared",
    "dsa_sparse_finetune/sparse_mla_bwd.py:148": "adds to a result that it never cleared",
    "gdn/example_chunk_delta_bwd.py:242": "on Hopper, reads its state before the wait for its copy",
    "gdn/example_chunk_delta_h.py:148": "reads its state before the wait for its copy, or with none, uncleared",
    "gdn/example_chunk_o_bwd.py:173": "takes 0 for a chunk's last gate, and lacks two masks",
    **{f"gemm_sp/sparse_utils.py:{line}": "reads and writes one past the end of nz_idx" for line in (45, 117)},
    "kda/chunk_delta_h_fwd.py:126": "on Hopper, reads its state before the wait for its copy",
    "gemm_tcgen05/gemm_tcgen5mma.py:37": "refills a stage before the wait for the product that reads it",
    "warp_specialize/example_warp_specialize_gemm_copy_gemm_0_1.py:17": "has no barrier before it refills A",
}
"""Those whose own source explains why they differ from their references."""
