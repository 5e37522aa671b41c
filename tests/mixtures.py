"""A tiny mixture of experts of each family. All have experts of one shape, so that they share their kernels."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

E, H, I = 4, 64, 128  # noqa: E741
_SIZES = {"hidden_size": H, "intermediate_size": I, "num_hidden_layers": 1, "vocab_size": 24, "num_experts_per_tok": 2}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16}
_GROUPS = {"n_routed_experts": E, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
FAMILIES = {
    "qwen3_moe": _HEADS | {"num_experts": E, "moe_intermediate_size": I, "norm_topk_prob": True},
    "mixtral": _HEADS | {"num_local_experts": E},
    "deepseek_v3": _LATENT | _GROUPS | {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": I},
    "gpt_oss": _HEADS | {"num_local_experts": E},
}


def mixture(family, dtype=torch.bfloat16, **changes):
    """Its experts make most of its logits. gpt-oss's are large enough to be clamped."""
    config = AutoConfig.for_model(family, **_SIZES | FAMILIES.get(family, _HEADS) | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
    for name, x in model.eval().requires_grad_(False).named_parameters():
        if x.dim() == 1 or name.endswith("bias"):
            x.add_(torch.randn_like(x) / 8)
        else:
            x.copy_(torch.randn_like(x) / 8 * (0.5 + torch.rand(*x.shape[:-1], 1)))
            x.mul_(4 if family == "gpt_oss" and name.endswith("gate_up_proj") else 1)
    for x in model.buffers():
        x.data = x.data.float()  # As transformers loads DeepSeek's routing biases.
    model.config.architectures = [type(model).__name__]
    return model
