"""The checkpoint's own quantisation config, with our methods for the layers that we serve."""

import os
from collections import Counter
from copy import copy
from functools import cache, partial
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, QuantizationConfig, get_quantization_config
from vllm.model_executor.layers.quantization.online.requantization import (
    is_requantization_source,
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from ...ops.mode import set_batch_invariant
from ...weights.configs import settings_of
from ...weights.configs.members import Settings
from .experts import TlExtMoEMethod
from .kinds import as_vllm_takes, has_act_order, is_quantised, kind_of
from .linear import TlExtLinearMethod

_logger = init_logger("vllm.tl_ext")
_own_load_weights = DefaultModelLoader.load_weights


def take_over(config: Any, model: str, hf_config: Any, revision: str | None) -> None:
    """Makes it an instance of the class that vLLM would have chosen, which model code asks for by type and by name."""
    settings = settings_of(config.settings, partial(get_hf_file_to_dict, model=model, revision=revision))
    if settings and settings.get("quant_method") == config.get_name():
        raise ValueError(f"{model} holds packed weights, which vLLM cannot shard; serve the original model")
    own = config
    if settings is not None:
        own = _own_class(settings, hf_config).from_config(as_vllm_takes(settings))
        own.maybe_update_config(model, hf_config=hf_config, revision=revision)
    vars(config).update(vars(own) | {"tl_ext_settings": settings, "tl_ext_counts": Counter()})
    config.__class__ = _serving(own.__class__)


def _own_class(settings: Settings, hf_config: Any) -> Any:
    """The config for a special case claims a checkpoint ahead of its method's, and is listed after it."""
    for name in reversed(QUANTIZATION_METHODS):
        if claimed := get_quantization_config(name).override_quantization_method(settings, None, hf_config):
            return get_quantization_config(claimed)
    return get_quantization_config(str(settings.get("quant_method")).lower())


class _Serving(QuantizationConfig):
    tl_ext_settings: Settings | None
    tl_ext_counts: Counter[str]
    """Of the layers that are not logged yet."""

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if is_requantization_source() or not isinstance(layer, LinearBase | RoutedExperts):
            return self._own_method(layer, prefix, "it is left to vLLM")
        is_plain = self._is_plain(layer, prefix)
        try:
            kind = None if is_plain else kind_of(self, self.tl_ext_settings, layer, prefix)
            method = (TlExtLinearMethod if isinstance(layer, LinearBase) else TlExtMoEMethod)(layer, kind)
        except ValueError as error:
            obstacle = str(error)
        else:
            vars(layer).pop("scheme", None)  # compressed-tensors' method leaves it, and vLLM would report it as in use.
            _prepare_worker()
            self._count(layer, f"are packed, from {kind['quant_method'] if kind else 'plain'} weights")
            return method
        self._count(layer, f"keep vLLM's method, as {obstacle}")
        return self._own_method(layer, prefix, obstacle)

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:
        """vLLM's drops g_idx, and does not know transformers' names for the scales of a whole tensor."""
        settings, mapper = self.tl_ext_settings or {}, super().get_checkpoint_weight_mapper()
        if settings.get("quant_method") == "fp8" and not settings.get("weight_block_size"):
            names = {".weight_scale_inv": ".weight_scale", ".activation_scale": ".input_scale"}
            return mapper | WeightsMapper(orig_to_new_suffix=names)
        return WeightsMapper() if has_act_order(settings) else mapper

    def maybe_update_config(self, *_: object, **__: object) -> None:
        """It has had its model."""

    def __reduce__(self) -> tuple[object, ...]:
        return _blank, (type(self).__bases__[1],), vars(self)

    def _is_plain(self, layer: torch.nn.Module, prefix: str) -> bool:
        """Only vLLM's choice of a method tells. Though told to seek no kernel, some fail for want of one."""
        try:
            with skip_checkpoint_backend_selection():
                return not is_quantised(super().get_quant_method(layer, prefix))
        except (ValueError, AssertionError) as error:
            if isinstance(error, ValueError) and "capability" not in str(error):
                raise
            return False

    def _own_method(self, layer: torch.nn.Module, prefix: str, obstacle: str) -> Any:
        settings = self.tl_ext_settings
        has_weight = isinstance(layer, LinearBase | RoutedExperts | VocabParallelEmbedding)
        if settings and has_weight and as_vllm_takes(settings) != settings and not self._is_plain(layer, prefix):
            raise ValueError(
                f"tl_ext cannot serve {prefix}, as {obstacle}, and vLLM has no act-order or asymmetric GPTQ"
            )
        return super().get_quant_method(layer, prefix)

    def _count(self, layer: Any, outcome: str) -> None:
        """vLLM calls a module's own hook once every layer is loaded."""
        layers = "linear layers" if isinstance(layer, LinearBase) else "layers of experts"
        self.tl_ext_counts[f"{layers} {outcome}"] += 1
        if not hasattr(layer, "process_weights_after_loading"):
            layer.process_weights_after_loading = partial(_log, self.tl_ext_counts)


def _prepare_worker() -> None:
    # By default vLLM would reload weights into the tensors that it loaded first, which packing frees.
    os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")
    DefaultModelLoader.load_weights = _load_weights
    if envs.VLLM_BATCH_INVARIANT:
        set_batch_invariant(True)


def _load_weights(loader: object, model: torch.nn.Module, model_config: Any) -> None:
    """With any `--quantization`, vLLM would stop checking that a plain checkpoint has every tensor."""
    configs = (getattr(each, "quant_config", None) for each in model.modules())
    if any(isinstance(each, _Serving) and each.tl_ext_settings is None for each in configs):
        model_config = copy(model_config)
        model_config.quantization = None
    _own_load_weights(loader, model, model_config)


def _log(counts: Counter[str]) -> None:
    if counts:
        _logger.info("tl_ext: %s", "; ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        counts.clear()


@cache
def _serving(own: type) -> type:
    return type(own.__name__, (_Serving, own), {})


def _blank(own: type) -> object:
    """A pickle cannot name a class that was made at run time."""
    return object.__new__(_serving(own))
