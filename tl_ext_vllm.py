"""vLLM's entry point. Each of its processes loads this, so it stays outside `tl_ext`, whose import takes seconds."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

NAME = "tl_ext"


def register() -> None:
    register_quantization_config(NAME)(TlExtConfig)


class TlExtConfig(QuantizationConfig):
    """`--quantization tl_ext`, until vLLM names the model. Then it turns into the config that serves that."""

    def __init__(self, settings: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.settings = settings

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TlExtConfig":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: object, user_quant: object, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        """vLLM's own, for a plain checkpoint."""
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        from tl_ext.integrations.vllm.config import take_over

        take_over(self, model_name, hf_config, revision)
