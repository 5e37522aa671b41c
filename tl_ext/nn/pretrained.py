"""Loads a Hugging Face model onto packed weights, and runs no code that its folder brings or names."""

import os
from importlib.util import find_spec
from typing import Any

import torch

from ..formats import GroupSize
from ..intrinsics.device import EMULATED, gpu_arch
from ..weights.configs import importer_for, settings_of
from .conversion import packer
from .layers import HALVES, Filter


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    scheme: str | None = None,
    *,
    filter: Filter | None = None,
    group_size: GroupSize = "auto",
    symmetric: bool = True,
    target: str | None = None,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
) -> Any:
    """A transformers model, with quantised layers imported as they are, and plain ones converted as by `convert`.

    A LoRA adapter in the folder is added to it.
    `dtype=None` is the config's if that has 16 bits, and else bfloat16. `device=None` is the current GPU, if any.
    """
    if not find_spec("transformers"):
        raise RuntimeError("from_pretrained needs transformers: run `pip install 'tl-ext[transformers]'`")
    from .hf.adapter import Adapter
    from .hf.checkpoint import Checkpoint
    from .hf.hub import Source
    from .hf.quantizer import OpenedConfig
    from .hf.skeleton import class_and_config, require_model

    if dtype not in (None, *HALVES):
        raise TypeError(f"dtype must be torch.float16 or torch.bfloat16, not {dtype!r}")
    device = torch.device(device or ("cuda" if gpu_arch() and not EMULATED.get() else "cpu"))
    packer(scheme, group_size, symmetric, target, device)
    source = Source(os.fspath(name_or_folder), revision)
    if adapter := Adapter.of(source):
        source = adapter.base()
    if (values := source.json("config.json")) is None:
        raise ValueError(f"cannot find a config.json for {source.name}")
    if (declared := _take_quantization_config(values)) is not None:
        importer_for(settings_of(declared, source.json))  # Before any weight is downloaded.

    with torch.device("cpu"):
        kind, config = class_and_config(values)
        checkpoint = Checkpoint(source.weight_files())
        require_model(kind, config, len(checkpoint.tensors))
        settings = settings_of(declared, source.json) if checkpoint.is_quantised else None
        options: dict[str, Any] = {"filter": filter, "group_size": group_size, "symmetric": symmetric, "target": target}
        ours = OpenedConfig(scheme, **options, checkpoint=checkpoint, settings=settings, device=device)
        model = kind.from_pretrained(
            None,
            config=config,
            state_dict=checkpoint.tensors,
            dtype=dtype or config.dtype or torch.bfloat16,
            quantization_config=ours,
            use_kernels=False,
        )
    model.is_quantized = False  # As after `convert`. transformers would refuse to cast it, or to train any part.
    del model.hf_quantizer
    model.config.name_or_path = model.name_or_path = source.name
    if model.can_generate():
        kind, saved = type(model.generation_config), source.json("generation_config.json")
        model.generation_config = kind.from_dict(saved) if saved else kind.from_model_config(values)
    if adapter:
        adapter.add_to(model)
    return model


def _take_quantization_config(values: dict[str, Any]) -> object:
    """Removes the config's word on quantisation, or transformers would act on it. A folder of ours needs none."""
    sections = values, *(value for value in values.values() if isinstance(value, dict))
    configs = [section.pop(key, None) for section in sections for key in ("quantization_config", "compression_config")]
    config = next((config for config in configs if config is not None), None)
    return None if config == {"quant_method": "tl_ext"} else config
