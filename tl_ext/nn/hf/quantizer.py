"""Our quantiser in transformers."""

from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from ...weights.configs import Importer, importer_for
from ..layers import HALVES
from .awq import make_room_for_scales
from .checkpoint import HEADER, Checkpoint
from .config import METHOD, TlExtConfig
from .loading import Loading
from .matching import Matching
from .saving import prepare_for_saving

register_quantization_config(METHOD)(TlExtConfig)


@dataclass(repr=False, kw_only=True)
class OpenedConfig(TlExtConfig):
    """From `tl_ext.nn.from_pretrained`, which has opened the files, and read any other method's settings."""

    checkpoint: Checkpoint
    settings: dict[str, Any] | None
    device: torch.device

    def __deepcopy__(self, _: object) -> Self:
        return self


@register_quantizer(METHOD)
class TlExtQuantizer(HfQuantizer):
    """Its methods stand in the order in which transformers calls them."""

    quantization_config: TlExtConfig
    is_trainable = is_compileable = True
    _loading: Loading | None = None
    _begun: tuple[Any, list[str] | None] | None = None
    """The model and its files, until its names are known."""

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        """It is called again once "auto" has become a map."""
        self._device_map = device_map
        if self._loading:
            self._loading.place(device_map)

    def update_device_map(self, device_map: Any) -> Any:
        """Given as an argument, even one device would need accelerate."""
        config = self.quantization_config
        self._device_map = {"": config.device} if isinstance(config, OpenedConfig) else device_map
        return self._device_map

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype in HALVES else torch.bfloat16

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("tl-ext does not follow transformers' parallel plans; see tl_ext.nn.ColumnParallelLinear")
        self._begun = model, options["checkpoint_files"]

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """One tensor of each layer that is packed already passes for its weight. transformers skips the others."""
        if self._begun is None:  # It is loading an adapter.
            return weight_conversions
        (model, files), config, self._begun = self._begun, self.quantization_config, None
        importer: Importer
        if isinstance(config, OpenedConfig):
            checkpoint, settings, importer = config.checkpoint, config.settings or {}, importer_for(config.settings)
        else:
            checkpoint, settings, importer = Checkpoint(files or ()), {}, _refuse
        if settings.get("quant_method", "").lower() == "awq" or any(key.endswith(HEADER) for key in checkpoint.tensors):
            for key in checkpoint.tensors:
                make_room_for_scales(model, key)
        matching = Matching(model, checkpoint, weight_conversions)
        self._loading = Loading(model, matching, importer, config, converts=not self.pre_quantized)
        self._loading.place(self._device_map)
        self.pre_quantized = False  # Or transformers would read ahead, and keep the weights from us.
        self._ignored, model._keys_to_ignore_on_load_unexpected = model._keys_to_ignore_on_load_unexpected, {"."}
        self._renamings = [
            WeightRenaming(r"\.(qweight|weight_packed|weight\.header)$", ".weight"),
            # An adapter in the folder is read with these too, and transformers would skip DoRA's magnitudes.
            WeightRenaming(r"(lora_magnitude_vector\.[^.]+)$", r"\1.weight"),
        ]
        return [*self._renamings, *matching.conversions]

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return self._loading.bytes_for(param_name, param) / max(1, param.numel()) if self._loading else param.itemsize

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._loading is not None and self._loading.takes(param_name)

    def get_quantize_ops(self) -> Loading | None:
        return self._loading

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        """The model keeps this quantiser, which must not keep the checkpoint or the filter."""
        assert self._loading
        self._loading.finish()
        model._keys_to_ignore_on_load_unexpected = self._ignored
        model._weight_conversions = [
            each for each in model._weight_conversions if all(each is not ours for ours in self._renamings)
        ]
        model.config.quantization_config = self.quantization_config = TlExtConfig(self.quantization_config.scheme)
        self._loading = None
        prepare_for_saving(model)

    def is_serializable(self) -> bool:
        return True


def _refuse(layer: str, tensors: dict[str, torch.Tensor], target: str | None) -> NoReturn:
    raise ValueError(f"it is quantised, with {', '.join(tensors)}; open this folder with tl_ext.nn.from_pretrained")
