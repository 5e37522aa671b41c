"""How to run each of the examples of TileLang 0.1.16 at a small size."""

from itertools import chain
from operator import methodcaller as call

import torch

from . import references
from .known import FAULTY as FAULTY
from .known import LEFT_OUT as LEFT_OUT
from .loading import Case
from .references import matmul

MLA = "--batch 1 --heads 64 --kv_ctx 256"
GQA_BWD = "--batch 1 --h 2 --groups 2 --n_ctx 256 --d_head_qk 64 --d_head_v 64 --causal"
SPARSE_MLA = {"S": 16, "SKV": 128, "H": 64, "topk": 128}
CHUNKS = {"S": 128, "H": 2}
KPOOL = "../testing/python/amd/test_tilelang_hip_glm53_kpool"
FP8 = 0.1
"""The tolerance where one side rounds to fp8, or the two may round a tie apart."""
SM100 = "sm_100a"

CASES = [
    Case(
        "amd/example_amd_flash_attn_bwd.py", "--heads 2 --seq_len 128", target="gfx942", until=("main.dv_close", None)
    ),
    Case("amd/example_amd_flash_attn_fwd.py", "--heads 2 --seq_len 128 --dim 64", target="gfx942"),
    Case("analyze/example_conv_analyze.py", references.convolution),
    Case(
        "analyze/example_gemm_analyze.py",
        lambda m: matmul(lambda a, b: m.kernel(a, b, 128, 128, 32, 3, 128, True)),
        {1024: 256},
    ),
    Case("attention_sink/example_gqa_sink_bwd_bhsd.py", call("main", 1, 2, 256, 64, 2, 128)),
    Case("attention_sink/example_gqa_sink_bwd_varlen.py", call("main", 2, 2, 128, 128, 64, 2)),
    Case("attention_sink/example_gqa_sink_bwd_varlen.py", call("main", 2, 2, 128, 128, 64, 2), {"mode": "full"}),
    Case("attention_sink/example_gqa_sink_fwd_varlen.py", call("main", 2, 2, 192, 192, 64, 2)),
    Case("attention_sink/example_mha_sink_bwd_bhsd.py", call("main", 1, 2, 256, 64)),
    Case("attention_sink/example_mha_sink_fwd_bhsd.py", call("main", dim=64)),
    Case("autodd/tilelang_buggy.py", call("main"), {512: 256, 128: 32}),  # Its bug needs tiles that are not square.
    *(
        Case("aws/flash_attention.py", f"--kernel flash_attention{each} --heads 1 --seq_len 512", target=SM100)
        for each in ("", "_manual", "_ws")
    ),
    *(
        Case("aws/gemm.py", f"--kernel gemm{each} --m 256 --n 4096 --k 128", target=SM100)
        for each in ("", "_manual", "_ws")
    ),
    Case("bitnet-1.58b/kernel_benchmark/tilelang_bitnet_158_int8xint2_decode.py", target="sm_80"),
    Case("block_causal_attention/block_causal_attention.py", call("_run_fixed_case", 1, 256, 1, 64, 16)),
    Case("block_causal_attention/block_causal_attention_varlen.py", call("_run_varlen_case", [128, 256], 1, 64, 16)),
    *(
        Case(
            "blockscaled_gemm_sm100/gemm_mxfp8_blockscaled_1d1d.py",
            "",
            {"M": 256, "N": n, "K": 512, "use_e2e_quant_path": False, "persistent": persistent, "enable_2cta": pairs},
            SM100,
        )
        for n, persistent, pairs in ((256, False, False), (256, False, True), (8192, True, True))
    ),
    Case(
        "blockscaled_gemm_sm100/grouped_gemm_mxfp8_blockscaled_1d1d.py",
        "--batch-sizes 256,256 --N 256 --K 512 --no-persistent",
        target=SM100,
    ),
    Case(
        "blockscaled_gemm_sm100/grouped_gemm_mxfp8_blockscaled_1d1d.py",
        "--batch-sizes 256,256 --N 256 --K 512",
        target=SM100,
    ),
    Case("blocksparse_attention/example_tilelang_block_sparse_attn.py"),
    Case(
        "blocksparse_attention/example_tilelang_sparse_gqa_decode_paged.py",
        "--batch 2 --heads 8 --heads_kv 2 --max_cache_seqlen 512 --sparse_ratio 0.3 --num_pages 4",
        target="sm_80",
        until=(
            "main.output_sparse",
            lambda v: [
                (
                    v.output_sparse,
                    v.ref_program_torch_paged(
                        v.Q,
                        v.K_cache,
                        v.V_cache,
                        v.block_indices,
                        v.cache_seqlens,
                        v.block_table,
                        v.page_block_size,
                        v.block_N,
                    ),
                )
            ],
        ),
    ),
    Case(
        "blocksparse_attention/example_tilelang_sparse_gqa_decode_varlen_indice.py",
        call("main", 2, 8, 2, 1024, sparse_ratio=0.5),
        {100: 1, 10: 0},
    ),
    Case(
        "blocksparse_attention/example_tilelang_sparse_gqa_decode_varlen_mask.py",
        call("main", 2, 8, 2, 512, sparse_ratio=0.5),
        {100: 1, 10: 0},
    ),
    Case(
        "blocksparse_attention/example_tilelang_sparse_gqa_decode_varlen_mask.py",
        call("main", 2, 8, 2, 512, sparse_ratio=0),
        {100: 1, 10: 0},
    ),
    Case("blocksparse_gemm/example_blocksparse_gemm.py", "--m 256 --n 256 --k 256"),
    Case(
        "cast/example_group_per_split_token_cast_to_fp8.py",
        call("main", 256, 256, batch_sizes=[96, 160]),
        tolerance=FP8,
    ),
    Case("cast/example_per_token_cast_to_fp8.py", call("main", 64, 256)),
    Case("convolution/example_convolution.py", "--n 1 --c 64 --h 16 --w 16"),
    Case("convolution/example_convolution_autotune.py", "--n 1 --c 64 --h 16 --w 16"),
    Case("deep_select/example_deep_select.py", references.selections),
    Case("deep_select/test_deep_select.py", call("test_warp_prefix_boundaries", 16)),
    Case("deepseek_deepgemm/example_deepgemm_fp8_2xAcc.py", call("main"), {1024: 128, 8192: 512}),
    Case(
        "deepseek_mhc/example_mhc_bwd.py",
        "",
        {"seqlen": 32, 8192: 1, "repeat": 1},
        until=("main.g2", lambda v: [(v.g2, v.g1)]),
    ),
    Case("deepseek_mhc/example_mhc_post.py", call("test", 4, 1280)),
    Case("deepseek_mhc/example_mhc_pre.py", call("test", 32, 1280, 4)),
    Case("deepseek_mla/amd/benchmark_mla_decode_amd_tilelang.py", MLA, target="gfx942"),
    Case("deepseek_mla/amd/benchmark_mla_decode_amd_tilelang.py", MLA, {4: 1}, "gfx942"),
    *(
        Case(
            "deepseek_mla/example_mla_decode_paged.py",
            "--batch 2 --h_q 64 --cache_seqlen 250",
            {"num_kv_splits": split},
        )
        for split in (1, 2)
    ),
    Case("deepseek_mla/example_mla_decode_persistent.py", f"{MLA} --batch 3", processors=4),
    *(Case(f"deepseek_mla/example_mla_decode{each}.py", f"{MLA} --kv_ctx 2048") for each in ("", "_ws")),
    *(
        Case(
            f"deepseek_mla/example_mla_decode{each}.py",
            MLA,
            {"num_split": 2},
            until=("main.profiler", references.profiled),
        )
        for each in ("", "_ws")
    ),
    Case("deepseek_mla/experimental/example_mla_decode_kv_fp8.py", MLA, until=("kernel", references.fp8_cache)),
    Case("deepseek_nsa/benchmark/benchmark_nsa_fwd.py", references.block_selection),
    Case("deepseek_nsa/example_tilelang_nsa_bwd.py"),
    Case("deepseek_nsa/example_tilelang_nsa_decode.py"),
    Case("deepseek_nsa/example_tilelang_nsa_fwd.py"),
    Case("deepseek_nsa/example_tilelang_nsa_fwd_varlen.py"),
    Case(
        "deepseek_v32/fp8_lighting_indexer.py",
        call("test_fp8_lighting_indexer", 64, 512),
        {"average_q_len": 32},
        until=("test_fp8_lighting_indexer.diff", None),
        tolerance=FP8,
    ),
    Case("deepseek_v32/inference/kernel.py", references.deepseek_inference, tolerance=FP8),
    Case("deepseek_v32/sparse_mla_bwd.py", "", SPARSE_MLA | {"S": 8, "topk": 64}),
    Case("deepseek_v32/sparse_mla_fwd.py", "", SPARSE_MLA),
    Case("deepseek_v32/sparse_mla_fwd_fp8.py", call("test_sparse_mla_fwd_fp8", **SPARSE_MLA), tolerance=FP8),
    *(
        Case(
            f"deepseek_v32/sparse_mla_fwd_{each}.py",
            call("test_sparse_mla_fwd_pipelined", S=2, SKV=512, H=64, topk=256, q_start_s_index=300),
        )
        for each in ("pipelined", "seesaw")
    ),
    Case(
        "deepseek_v32/topk_selector.py",
        call("test_topk_selector", 1, 4096, 256),
        until=("test_topk_selector.indexes_ref", lambda v: [(v.indexes.sort().values, v.indexes_ref.sort().values)]),
    ),
    Case("deepseek_v4/act_quant.py", call("test_fp8_act_quant", 64, 256)),
    Case("deepseek_v4/act_quant.py", references.fp4_rounding, target=SM100),
    Case("deepseek_v4/fp8_fp4_gemm_1d1d_sm100.py", call("check_correctness", 256, 8192, 256), target=SM100),
    Case("deepseek_v4/sparse_attn_fwd_sm90.py", call("test_correctness", 1, 64, 4, 256, 128, 128)),
    Case("dequantize_gemm/example_dequant_gemm_bf16_fp4_hopper.py", call("main", 256, 128, 256)),
    Case("dequantize_gemm/example_dequant_gemm_bf16_mxfp4_cdna4.py", call("main", 128, 128, 256), target="gfx950"),
    Case("dequantize_gemm/example_dequant_gemm_bf16_mxfp4_hopper.py", call("main", 256, 128, 256)),
    Case(
        "dequantize_gemm/example_dequant_gemm_fine_grained.py",
        call("run_gemm", 128, 128, 128, "float16", "float16", "float16", 128, 128, 32),
    ),
    Case("dequantize_gemm/example_dequant_gemm_fp4_hopper.py", call("test_fp4_fp16_convert_close"), {256: 64}),
    *(
        Case("dequantize_gemm/example_dequant_gemm_fp4_hopper.py", "--m 128 --n 128", {"split": split})
        for split in (1, 2)
    ),
    Case("dequantize_gemm/example_dequant_gemm_w4a8.py", "--m 64 --n 64 --k 256"),
    Case("dequantize_gemm/example_dequant_gemm_w4a8.py", references.int4_conversion),
    Case("dequantize_gemm/example_dequant_gemv_fp16xint4.py", references.int4_gemv),
    Case("dsa_hisa/block_sparse_mqa_fp8.py", call("test_fp8_block_sparse_mqa", 128, kv_block_size=64, topk=2)),
    Case("dsa_hisa/clean_and_maintain_logits.py", call("test_clean_and_maintain_logits", 16, 4096, 2)),
    Case("dsa_hisa/fp8_block_mean_pooling.py", call("test_fp8_block_mean_pooling", 512), tolerance=FP8),
    Case("dsa_hisa/pool_mqa_fp8.py", call("test_pool_mqa_fp8", 256, k_block_size=1)),
    Case(
        "dsa_sparse_finetune/indexer_bwd.py",
        call("test_kernel", S=128, D=64),
        {1023: 64},
        until=("test_kernel.dq", references.indexer_gradients),
    ),
    Case(
        "dsa_sparse_finetune/indexer_topk_reducesum.py",
        call("test_kernel", S=96),
        until=("test_kernel.topk_score", lambda v: [(v.topk_score.sort().values, v.ref_topk_score.sort().values)]),
    ),
    Case("dsa_sparse_finetune/sparse_mla_bwd.py", "", {"S": 32, "topk": 32}),
    Case("dsa_sparse_finetune/sparse_mla_bwd.py", references.around_a_backward_pass),
    Case("dsa_sparse_finetune/sparse_mla_fwd.py", "", {"S": 66, "H": 16, "topk": 32, "block_I": 32, "threads": 128}),
    Case("dsa_sparse_finetune/sparse_mla_topk_reducesum.py", call("test_kernel", S=128, topk=64), {1023: 64}),
    Case("dynamic_shape/example_dynamic.py", call("main", 200, 136, 256)),
    Case("elementwise/example_elementwise_add.py", "--m 64 --n 128"),
    Case(
        "flash_attention/example_gqa_bwd_tma_reduce.py",
        lambda m: references.casts(m.flashattn_bwd_postprocess(1, 2, 2, 128, 64, 64), *[(1, 128, 2, 64)] * 3),
    ),
    Case(
        "flash_attention/example_gqa_bwd_tma_reduce_varlen.py",
        lambda m: references.casts(m.flashattn_bwd_postprocess(128, 128, 2, 2, 64, 64), *[(128, 2, 64)] * 3),
    ),
    *(
        Case(f"flash_attention/example_gqa_bwd{each}.py", f"{GQA_BWD} --use_{way}")
        for each in ("", "_tma_reduce", "_tma_reduce_varlen")
        for way in ("atomic", "split")
    ),
    Case("flash_attention/example_gqa_fwd_bshd.py", "--heads 2 --groups 2 --seq_len 192 --dim 64 --is_causal"),
    Case("flash_attention/example_gqa_fwd_varlen.py", call("main", 2, 2, 256, 256, 64, 2)),
    Case("flash_attention/example_mha_bwd_bhsd.py", "--batch 1 --h 2 --n_ctx 128"),
    Case("flash_attention/example_mha_bwd_bshd.py", "--batch 1 --h 2 --n_ctx 128"),
    Case("flash_attention/example_mha_fwd_bhsd.py"),
    Case("flash_attention/example_mha_fwd_bshd.py", call("main", 1, 1, 256, 64, True)),
    Case("flash_attention/example_mha_fwd_varlen.py", call("main", 2, 2, 128, 64)),
    *(
        Case(f"flash_attention_sm100/{each}_bwd_bshd.py", references.around_blackwells_backward_pass, target=SM100)
        for each in ("gqa", "mha")
    ),
    *(
        Case(
            f"flash_attention_sm100/{each}_fwd_bshd.py",
            f"--batch 1 --heads 1 --seq_len 256 --variant {variant}",
            target=SM100,
        )
        for each in ("gqa", "mha")
        for variant in ("ss", "wasp")
    ),
    *(
        Case("flash_decoding/example_gqa_decode.py", "--heads 8 --groups 2 --kv_seqlen 2048", {8: split})
        for split in (1, 8)
    ),
    Case("flash_decoding/example_gqa_decode_varlen_logits.py", call("main"), {8192: 512, "q_heads": 8, "kv_heads": 2}),
    Case("flash_decoding/example_mha_inference.py", call("main", 1, 1, 128, 512)),
    Case("fusedmoe/example_fusedmoe_tilelang.py", call("main", 256, 128, 2, 1, 2, 1, 128)),
    Case("gdn/example_chunk_delta_bwd.py", "", CHUNKS | {"num_stages": 0}, "sm_80"),
    *(Case("gdn/example_chunk_delta_h.py", "", CHUNKS | {"use_initial_state": each}) for each in (False, True)),
    Case("gdn/example_chunk_delta_h.py", "", CHUNKS | {"use_initial_state": True}, "sm_80"),
    *(
        Case(f"gdn/example_{each}.py", "", CHUNKS)
        for each in (
            "chunk_delta_bwd",
            "chunk_o",
            "chunk_o_bwd",
            "chunk_scaled_dot_kkt",
            "cumsum",
            "wy_fast",
            "wy_fast_bwd_split",
        )
    ),
    Case("gemm/example_gemm.py", "", {1024: 256}, "sm_80"),
    Case("gemm/example_gemm_autotune_early_stop.py", lambda m: matmul(m.matmul_early_stop(256, 256, 256))),
    Case(
        "gemm/example_gemm_autotune_early_stop.py",
        call("run_api_mode"),
        {4096: 256},
        until=("run_api_mode.result", lambda v: matmul(v.result.kernel)),
    ),
    Case(
        "gemm/example_gemm_autotune_pass_configs.py",
        lambda m: matmul(m.get_best_config(256, 256, 256).kernel) + matmul(m.matmul_decorator(256, 256, 256)),
    ),
    Case("gemm/example_gemm_intrinsics.py", call("main", 256, 256, 256), target="sm_80"),
    Case("gemm/example_gemm_persistent.py", "--M 256 --N 512 --K 256"),
    *(
        Case(f"gemm/example_gemm{each}_autotune.py", f"--m 256 --n 256 --k 256 {flag}")
        for each in ("", "_advanced")
        for flag in ("", "--use_autotune")
    ),
    Case(
        "gemm_fp8/example_tilelang_gemm_amd.py",
        lambda m: [
            *chain(
                *(matmul(m.fp8_matmul(256, 256, 256, gemm_type=each), torch.float8_e4m3fnuz) for each in ("ss", "rs"))
            )
        ],
        target="gfx942",
    ),
    Case("gemm_fp8/example_tilelang_gemm_amd_fp8_preshuffle.py", "", {512: 256}, "gfx942"),
    Case("gemm_fp8/example_tilelang_gemm_fp8.py", call("test_gemm_fp8", 128, 128, 256, "float8_e4m3fn"), tolerance=FP8),
    Case("gemm_fp8/example_tilelang_gemm_fp8_2xAcc.py", call("test_gemm_fp8", 128, 128, 512, "float8_e4m3fn")),
    Case("gemm_int4/example_tilelang_gemm_int4.py", call("check_int4_gemm_correctness", 128, 128, 256), target="sm_80"),
    Case("gemm_sm120/sm120_nvfp4_blockscaled_gemm.py", "--m 128 --n 128 --k 512 --verify", target="sm_120"),
    Case("gemm_sp/example_gemm_sp.py", call("main", 128, 128, 256)),
    Case("gemm_sp/example_gemm_sp.py", references.sparse_matmul, target="sm_80"),
    Case("gemm_sp/sparse_utils.py", references.compression),
    Case("gemm_splitk/example_tilelang_gemm_splitk.py", "", {1024: 256}),
    Case("gemm_splitk/example_tilelang_gemm_splitk_vectorize_atomicadd.py", "", {1024: 256}),
    Case("gemm_streamk/example_tilelang_gemm_streamk.py", "", {"m": 64, "n": 512, "k": 128, "total_sm": 6}),
    Case("gemm_tcgen05/gemm_mma.py", target=SM100),
    Case("gemm_tcgen05/gemm_tcgen5mma.py", "", {4096: 256, 8192: 384}, SM100),
    Case("gemm_tcgen05/gemm_tcgen5mma_ws.py", "--m 256 --n 256 --k 512", target=SM100),
    Case("gemm_tcgen05/gemm_tcgen5mma_ws.py", "--m 256 --n 256 --k 512 --no-enable_2cta_tcgen5mma", target=SM100),
    Case("gemm_tcgen05/gemm_tcgen5mma_ws_clc.py", "--m 256 --n 512 --k 256 --group_size 1", target=SM100),
    *(
        Case(
            "gemm_tcgen05/gemm_tcgen5mma_ws_persistent.py",
            f"--m 256 --n 1024 --k 256 --group_size 1 {flag}",
            target=SM100,
            processors=4,
        )
        for flag in ("", "--no-enable_2cta_tcgen5mma")
    ),
    Case("gemm_tcgen05/gemm_tcgen5mma_ws_persistent_streamk.py", "--m 256 --n 768 --k 256", target=SM100, processors=4),
    Case("gemv/example_gemv.py", "--n 128 --k 512"),
    Case("gemv/example_gemv.py", references.gemvs),
    Case("grouped_gemm/example_grouped_gemm_bwd.py", "--K 128 --M 128"),
    Case("grouped_gemm/example_grouped_gemm_fwd.py", "--K 128 --M 128 --batch_sizes 63,77"),
    Case("grouped_gemm/example_grouped_gemm_fwd_ptr.py", call("test_grouped_gemm_ptr")),
    Case("hadamard_transform/example_hadamard.py", "--batch 2 --dim 1024"),
    *(Case(f"iket/{each}.py", "--iket-output-dir iket") for each in ("all_features", "minimal", "payload_minimal")),
    Case("kda/chunk_delta_h_fwd.py", "", CHUNKS, "sm_80"),
    Case(
        "kda/chunk_inter_solve_fused.py",
        references.unpipelined_solve,
        CHUNKS,
        until=("run_test.Akk_tilelang", references.lower_triangles),
    ),
    Case(
        "kda/chunk_intra_token_parallel.py",
        "",
        {"S": 64, "H": 2},
        until=("run_test.Akk_tilelang", references.lower_triangles),
    ),
    Case("kda/chunk_o.py", "", CHUNKS),
    Case("kda/example_safe_gated_kda_decode.py", "", {8: 2}),
    *(
        Case(f"kda/{each}.py", "", CHUNKS)
        for each in (
            "chunk_bwd_dqkwg",
            "chunk_bwd_dv",
            "chunk_bwd_gla_dA",
            "chunk_bwd_intra",
            "chunk_delta_bwd",
            "chunk_delta_h_fwd",
            "wy_fast",
            "wy_fast_bwd",
        )
    ),
    Case(f"{KPOOL}_compress.py", call("test_glm53_kpool_compress_reordered_masked_cache_write", True), target="gfx942"),
    Case(f"{KPOOL}_decode_tail.py", call("test_glm53_kpool_seed_tail_cache_multi_request"), target="gfx942"),
    Case(
        f"{KPOOL}_decode_tail.py",
        call("test_glm53_kpool_decode_tail_speculative_order_and_pool_close", True),
        target="gfx942",
    ),
    Case(
        f"{KPOOL}_fp8_mqa_logits.py", call("test_glm53_kpool_fp8_mqa_logits_paged_ragged_bounds", 32), target="gfx942"
    ),
    Case(f"{KPOOL}_topk_transform.py", call("test_glm53_kpool_topk_transform_paged_and_ragged"), target="gfx942"),
    *(Case(f"linear_attention/example_linear_attn_{each}.py", "--B 1 --S 192 --H 2") for each in ("bwd", "fwd")),
    *(
        Case(f"linear_attention/example_mamba_chunk_{each}.py", "--batch 1 --heads 2 --seq_len 512")
        for each in ("scan", "state")
    ),
    Case(
        "linear_attention/example_retention_fwd.py", "--B 1 --S 192 --H 2", until=("main.kernel", references.retention)
    ),
    Case("minference/example_vertical_slash_sparse_attn.py", references.verticals_and_slashes),
    Case("norm/layernorm.py", "", {4096: 64, 8192: 256}),
    Case("norm/rms_norm.py", call("test_rms_norm", 16, 1024)),
    Case("norm/rms_norm.py", references.rms_norm),
    Case("online_softmax/online_softmax.py", "", {"M": 2, "N": 16384}),
    Case("quickstart.py", "", {1024: 256}),
    Case("rand/rand_uint.py", call("test_rand_1d", 256, 42)),
    Case("seer_attention/block_sparse_attn_tilelang.py", call("test_topk_sparse_attention", 1, 1)),
    Case("topk/example_topk.py", "--M 128"),
    Case("visual_layout_inference/visual_layout_inference.py"),
    Case("warp_specialize/example_warp_specialize_flashmla.py", MLA),
    Case("warp_specialize/example_warp_specialize_gemm_copy_gemm_0_1.py", "", {"K": 256}),
    *(
        Case(f"warp_specialize/example_warp_specialize_gemm_{each}.py", call("main", 128, 256, 256))
        for each in ("barrierpipe_stage2", "copy_0_gemm_1", "copy_1_gemm_0", "softpipe_stage2")
    ),
]
