"""The adapter in a model's folder, for `tl_ext.nn.from_pretrained`."""

from dataclasses import dataclass
from typing import Any, Self

from safetensors import SafetensorError
from safetensors.torch import load_file

from .checkpoint import ADAPTER, ADAPTER_WEIGHTS, require_peft
from .hub import Source

_PREFIX = "base_model.model."


@dataclass(frozen=True)
class Adapter:
    source: Source
    values: dict[str, Any]

    @classmethod
    def of(cls, source: Source) -> Self | None:
        if (values := source.json(ADAPTER)) is None:
            return None
        require_peft(source.name)
        if (kind := values.get("peft_type")) != "LORA":
            raise ValueError(f"the adapter in {source.name} is {kind}, not LORA; move it away, and open it with PEFT")
        if values.get("megatron_config"):
            raise ValueError(f"the adapter in {source.name} has a megatron_config, which names code to import")
        if source.file(ADAPTER_WEIGHTS) is None:
            raise ValueError(f"{source.name} has no {ADAPTER_WEIGHTS}; weights are read only from safetensors files")
        return cls(source, values)

    def base(self) -> Source:
        """Its own folder if that holds a model, or else the one that it names."""
        if self.source.file("config.json"):
            return self.source
        name, revision = self.values.get("base_model_name_or_path"), self.values.get("revision")
        if not name or not isinstance(name, str):
            raise ValueError(f"{self.source.name} has no config.json, and its adapter names no base model")
        if (base := Source(name, revision)).file(ADAPTER):
            raise ValueError(f"the base of {self.source.name}, {name}, has an adapter of its own; move that away")
        return base

    def add_to(self, model: Any) -> None:
        """The model is then as after transformers' `load_adapter`, which would only log a tensor that is amiss."""
        import peft

        try:
            state = load_file(path := str(self.source.file(ADAPTER_WEIGHTS)))
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated, damaged or no safetensors file: {error}") from None
        model.add_adapter(peft.LoraConfig.from_peft_type(**self.values | {"inference_mode": True}))
        try:
            found: Any = peft.set_peft_model_state_dict(
                model, {key.removeprefix(_PREFIX): x for key, x in state.items()}
            )
        except (RuntimeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} does not fit the model: {error}") from None
        if missing := [key for key in found.missing_keys if "default" in key.split(".")]:
            raise ValueError(f"{path} lacks {', '.join(missing[:4])}")
        if found.unexpected_keys:
            raise ValueError(
                f"{path} has tensors that the model has no place for: {', '.join(found.unexpected_keys[:4])}"
            )
        model.eval().requires_grad_(False)
