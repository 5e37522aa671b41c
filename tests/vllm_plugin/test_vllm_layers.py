"""vLLM's own layers, as its models build them and its loader fills them."""

from pathlib import Path

import pytest
import torch
from cards import CARDS, assert_cached
from folders import KINDS

import tl_ext

WRITTEN = Path(__file__).parents[1] / "checkpoints" / "models"
NOT_FOR_VLLM = {"compressed-mixed", "gptq-8", "gptq-mixtral", "modelopt-nvfp4", "compressed-gpt-oss"}
"""It merges layers that the first two quantise differently, and does not know some of the next two's tensors."""
SPLITS = {"one rank": (1, False), "tensor": (2, False), "expert": (2, True)}
every_split = pytest.mark.parametrize(("count", "by_expert"), SPLITS.values(), ids=SPLITS)


@every_split
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "mxfp4"])
def test_each_rank_has_its_share_and_multiplies_it(kind, count, by_expert, ranks, folder_of):
    method = KINDS[kind]["quant_method"] if KINDS[kind] else "plain"
    for (line,) in ranks(count)("rank.check_layers", folder_of(kind), enable_expert_parallel=by_expert):
        assert f"6 linear layers are packed, from {method} weights" in line
        assert f"1 layers of experts are packed, from {method} weights" in line


@every_split
@pytest.mark.parametrize("kind", ["plain", "mxfp4"])
def test_gpt_oss(kind, count, by_expert, ranks, folder_of):
    for (line,) in ranks(count)("rank.check_layers", folder_of(kind, "gpt_oss"), enable_expert_parallel=by_expert):
        assert f"2 layers of experts are packed, from {kind} weights" in line


@pytest.mark.parametrize("kind", KINDS)
def test_each_rank_finds_its_kernels_in_a_shipped_cache(kind, ranks, folder_of, warm):
    folder = folder_of(kind, "gpt_oss" if kind == "mxfp4" else "qwen3_moe")
    found = [ranks(2)("rank.headers", folder.path, enable_expert_parallel=each) for each in (False, True)]
    warm(f"{folder.path} --target sm_90a --tensor-parallel 2")
    assert_cached(set().union(*found[0], *found[1]), folder.model.dtype, CARDS[1:2])


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["plain", "gptq-1", "compressed", "fp8", "mxfp4"])
def test_on_a_gpu(kind, ranks, folder_of):
    folder = folder_of(kind, "gpt_oss" if kind == "mxfp4" else "qwen3_moe")
    ((line,),) = ranks(1, "cuda")("rank.check_layers", folder)
    assert "layers of experts are packed" in line


@pytest.mark.parametrize("kind", ["plain", "compressed", "fp8"])
def test_compiled_and_in_graphs(kind, device, ranks, folder_of):
    ranks(1, device)("rank.check_compiled", folder_of(kind).path)


def test_vllms_batch_invariance_is_ours(device, ranks, folder_of):
    ranks(1, device, VLLM_BATCH_INVARIANT="1")("rank.check_invariance", folder_of("compressed").path)


@pytest.mark.parametrize("kind", [("plain", "qwen3_moe"), ("compressed zeros", "qwen3_moe"), ("mxfp4", "gpt_oss")])
def test_new_weights_take_the_place_of_the_old(kind, ranks, folder_of):
    ranks()("rank.check_reloaded", folder_of(*kind), folder_of(*kind, 1))


@pytest.mark.parametrize("name", sorted({each.name for each in WRITTEN.iterdir() if each.is_dir()} - NOT_FOR_VLLM))
def test_other_packages_models_get_the_weights_that_from_pretrained_gives(name, ranks):
    model = tl_ext.nn.from_pretrained(WRITTEN / name, target="sm_90a", device="cpu")
    ours = [each.unpack(torch.float32) for each in model.model.modules() if isinstance(each, tl_ext.PackedWeight)]
    routing = {"topk_method": "noaux_tc"}  # vLLM's DeepSeek has no default for it.
    (theirs,) = ranks()("rank.unpacked", str(WRITTEN / name), hf_overrides=routing)
    assert len(theirs) >= 3
    for weight in (each for weights in theirs.values() for each in weights):
        rows = torch.cat([each.flatten(0, -2) for each in ours if each.shape[-1] == weight.shape[-1]])
        weight = weight.flatten(0, -2)
        starts = (rows == weight[0]).all(1).nonzero()[:, 0]
        assert any(torch.equal(rows[start : start + len(weight)], weight) for start in starts)


@pytest.mark.parametrize("kind", ["plain", "gptq symmetric", "awq", "fp8", "modelopt fp8", "compressed nvfp4"])
def test_dummy_weights_load(kind, ranks, folder_of):
    (weights,) = ranks()("rank.unpacked", folder_of(kind).path, load_format="dummy")
    assert len(weights) == 7 and all(x.isfinite().all() for each in weights.values() for x in each)
