"""The linear layers of a transformer's blocks, from its config.json, as one rank of a server runs them."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..bench.experts import Experts
from ..gemm.desc import MAX_EXTENT
from ..kernels.routing import MOST_EXPERTS
from .text import text_of

Layers = dict[str, tuple[int, int]]
"""N and K, by name."""

_GATED = """
    cohere cohere2 deepseek_v2 deepseek_v3 dots1 ernie4_5 exaone4 gemma gemma2 gemma3_text glm glm4 glm4_moe gpt_oss
    granite granitemoe granitemoeshared kimi_k2 llama llama4_text minimax_m2 ministral ministral3 mistral mixtral olmo
    olmo2 olmo3 olmoe phi3 phimoe qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_moe qwen2_vl qwen2_vl_text qwen3 qwen3_moe
    qwen3_vl_moe_text qwen3_vl_text seed_oss smollm3 stablelm
"""
_FOURFOLD = "bloom", "falcon", "gpt2", "gpt_bigcode", "gptj"
"""Their MLP has no gate, and is four times as wide as the model unless the config gives a width."""
_UNGATED = *_FOURFOLD, "apertus", "arcee", "gpt_neox", "nemotron", "opt", "persimmon", "phi", "starcoder2"
FAMILIES = *_GATED.split(), *_UNGATED
_OMITTED = (
    ("head_dim", 64, "gpt_oss"),
    ("head_dim", 128, "ernie4_5 glm glm4 llama4_text minimax_m2 ministral3 qwen3 qwen3_vl_text seed_oss"),
    ("head_dim", 256, "gemma gemma2 gemma3_text"),
    ("hidden_size", 4096, "llama mistral"),
    ("intermediate_size", 11008, "llama"),
    ("intermediate_size", 14336, "mistral"),
    ("multi_query", True, "falcon gpt_bigcode"),
    ("num_attention_heads", 8, "gemma3_text"),
    ("num_attention_heads", 32, "llama mistral"),
    ("num_key_value_heads", 2, "ernie4_5 glm glm4 starcoder2"),
    ("num_key_value_heads", 4, "gemma2 gemma3_text qwen3_moe smollm3"),
    ("num_key_value_heads", 8, "glm4_moe gpt_oss llama4_text minimax_m2 ministral ministral3 mistral mixtral phimoe"),
    ("num_key_value_heads", 8, "qwen2_5_vl qwen2_5_vl_text qwen2_vl qwen2_vl_text seed_oss"),
    ("num_key_value_heads", 16, "gemma qwen2_moe qwen3_vl_moe_text"),
    ("num_key_value_heads", 32, "dots1 exaone4 qwen2 qwen3 qwen3_vl_text stablelm"),
)
"""transformers' defaults for fields that configs leave out, each with its families."""
_EXPERT_COUNTS = "n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"
_UNLIKE_LLAMA = re.compile(r"expert|moe|mamba|ssm|state_size|^linear_|^conv_|block_configs")


def layers_of(path: Path, ranks: int) -> Layers:
    """Without the routed experts, their router and the output head."""
    with _fields_in(path) as fields:
        model = _Model(fields, ranks)
        layers = model.layers()
    if model.family not in FAMILIES:
        print(f"warning: {path}: model_type {model.family!r:.80} is unknown, and is read as a Llama", file=sys.stderr)
    return layers


def every_layer_of(path: Path, ranks: int) -> Layers:
    """Also those that a model may hold apart or whole. An unknown family is read as a Llama, whatever else it has."""
    with _fields_in(path) as fields:
        model = _Model(fields, ranks, guesses=True)
        layers = model.layers()
        rows = {name[:-3]: n // 2 for name, (n, _) in layers.items() if name.endswith("gate_up")}
        rows |= {"head": model.size("vocab_size", default=0), "router": model.size(*_EXPERT_COUNTS, default=0)}
        rows["shared_router"] = int(bool(fields.get("shared_expert_intermediate_size")))
    return layers | {name: (n, model.hidden) for name, n in rows.items() if n}


def has_experts(path: Path) -> bool:
    with _fields_in(path) as fields:
        return any(map(fields.get, _EXPERT_COUNTS))


def experts_of(path: Path, ranks: int) -> Experts:
    """The routed ones. Each rank has a part of every expert."""
    with _fields_in(path) as fields:
        config = _Config(fields, ranks)
        if not (count := config.size(*_EXPERT_COUNTS, default=0)):
            raise ValueError("it has no experts, or counts them in no field named num_experts or the like")
        top_k = config.size("num_experts_per_tok", "experts_per_token", "num_experts_per_token", "moe_k")
        if count > MOST_EXPERTS or top_k > count:
            raise ValueError(f"a token cannot take {top_k} of {count} experts, of which there may be {MOST_EXPERTS}")
        inner = config.shard(config.size("moe_intermediate_size", "intermediate_size"), "channels of an expert")
        return Experts(count, top_k, config.size("hidden_size"), inner)


def nested_in(path: Path) -> list[dict[str, Any]]:
    """A JSON file's object and, if it is the config of a model with several parts, those down to its text model's."""
    text = text_of(path)
    try:
        found = [json.loads(text)]
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is no JSON: {error}") from None
    while isinstance(found[-1], dict) and (inner := found[-1].get("text_config") or found[-1].get("llm_config")):
        found.append(inner)
    if not isinstance(found[-1], dict):
        raise ValueError(f"{path} must hold a JSON object, as a model's config.json does")
    return found


@contextmanager
def _fields_in(path: Path) -> Iterator[dict[str, Any]]:
    """An error in the block gets the file's name."""
    fields = nested_in(path)[-1]
    try:
        yield fields
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


class _Config:
    def __init__(self, fields: dict[str, Any], ranks: int) -> None:
        self.family, self.ranks = str(fields.get("model_type")), ranks
        self.fields = {name: value for name, value, families in _OMITTED if self.family in families.split()} | fields

    def size(self, *names: str, default: int | None = None) -> int:
        """The first of these fields that is set. Only one that defaults to 0 may be 0."""
        for name in names:
            if (value := self.fields.get(name)) is not None:
                least = int(default != 0)
                if type(value) not in (int, float) or not least <= value <= MAX_EXTENT or value % 1:
                    raise ValueError(f"{name} must be a whole number from {least} to {MAX_EXTENT}, not {value!r:.80}")
                return int(value)
        if default is None:
            raise ValueError(f"it has no {names[0]}; add that field, or list the layers for --shapes")
        return default

    def shard(self, count: int, what: str) -> int:
        if count % self.ranks:
            raise ValueError(f"{count} {what} cannot be shared among {self.ranks} ranks; take a size that divides them")
        return count // self.ranks


class _Model(_Config):
    def __init__(self, fields: dict[str, Any], ranks: int, guesses: bool = False) -> None:
        super().__init__(fields, ranks)
        unlike = [key for key in fields if fields[key] and _UNLIKE_LLAMA.search(key)]
        if self.family not in FAMILIES and unlike and not guesses:
            raise ValueError(
                f"model_type {self.family!r:.80} is unknown, and {unlike[0]:.80} shows that it is no Llama; "
                "list its layers for --shapes"
            )
        self.hidden = self.size("hidden_size", "n_embd", "n_embed")
        self.heads = self.size("num_attention_heads", "n_head")
        self.own_heads = self.shard(self.heads, "attention heads")

    def layers(self) -> Layers:
        return (self.latent_attention() if self.fields.get("kv_lora_rank") else self.attention()) | self.mlps()

    def attention(self) -> Layers:
        head = self.size("head_dim", default=None if self.hidden % self.heads else self.hidden // self.heads)
        if self.fields.get("multi_query") and not self.fields.get("new_decoder_architecture"):
            kv_heads = 1
        else:
            kv_heads = self.size("num_key_value_heads", "num_kv_heads", default=self.heads)
        own_kv_heads = 1 if self.ranks % kv_heads == 0 else self.shard(kv_heads, "KV heads")  # A few are replicated.
        return {
            "qkv": ((self.own_heads + 2 * own_kv_heads) * head, self.hidden),
            "o": (self.hidden, self.own_heads * head),
        }

    def latent_attention(self) -> Layers:
        """DeepSeek's. Every rank computes the whole of the low-rank projections."""
        q_rank, kv_rank = self.size("q_lora_rank", default=0), self.size("kv_lora_rank")
        plain, rotary, value = map(self.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        return {
            "qkv_a" if q_rank else "kv_a": (q_rank + kv_rank + rotary, self.hidden),
            "q_b" if q_rank else "q": (self.own_heads * (plain + rotary), q_rank or self.hidden),
            "kv_b": (self.own_heads * (plain + value), kv_rank),
            "o": (self.hidden, self.own_heads * value),
        }

    def mlps(self) -> Layers:
        has_experts = self.size(*_EXPERT_COUNTS, default=0)
        layers: Layers = {}
        if not has_experts or self._has_dense_blocks():
            names = "intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size"
            if self.family == "llama4_text":
                layers |= self._mlp("", self.size("intermediate_size_mlp"))
            else:
                layers |= self._mlp(
                    "", self.size(*names, default=4 * self.hidden if self.family in _FOURFOLD else None)
                )
        if has_experts and (width := self._shared_width()):
            layers |= self._mlp("shared_", width)
        return layers

    def _has_dense_blocks(self) -> bool:
        step = self.size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
        return bool(self.size("first_k_dense_replace", default=0) or self.fields.get("mlp_only_layers") or step > 1)

    def _shared_width(self) -> int:
        if self.family == "llama4_text":
            return self.size("intermediate_size")
        if count := self.size("n_shared_experts", default=0):
            return count * self.size("moe_intermediate_size")
        return self.size("shared_expert_intermediate_size", "shared_intermediate_size", default=0)

    def _mlp(self, prefix: str, width: int) -> Layers:
        own = self.shard(width, "MLP channels")
        name, n = ("up", own) if self.family in _UNGATED else ("gate_up", 2 * own)
        return {prefix + name: (n, self.hidden), prefix + "down": (self.hidden, own)}
