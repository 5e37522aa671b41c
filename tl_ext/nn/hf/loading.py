"""Packs a model's layers while transformers loads it.

transformers goes on to tie, initialise and place parameters. So until it is done, each packed layer keeps a stand-in
for its weight, which takes no memory.
"""

import ctypes
from contextlib import suppress
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps
from transformers.integrations.accelerate import get_device

from ...formats.ranges import narrowed, require_range
from ...intrinsics.device import EMULATED, gpu_arch
from ...ops.prologue import require_fit
from ...progress import progress
from ...weights.configs import Importer
from ...weights.digests import copied
from ...weights.header import parse
from ...weights.importers.scaled import runnable
from ...weights.packed import PackedWeight, from_state
from ..conversion import convert_with, packer
from ..layers import HALVES, reason_to_leave, replace_layers, tied_layers, weight_of
from .checkpoint import HEADER
from .config import TlExtConfig
from .matching import Matching, require_shapes

Tensor = torch.Tensor


class Loading(ConversionOps):
    _device_map: Any = None

    def __init__(self, model: Any, matching: Matching, importer: Importer, config: TlExtConfig, converts: bool) -> None:
        """Unless it `converts`, plain layers stay plain."""
        self._model, self._matching, self._importer, self._config = model, matching, importer, config
        self._weights: dict[str, PackedWeight] = {}
        self._layers = {f"{name}.weight": name for names, _ in tied_layers(model) for name in names}
        self._plain: set[str] = set()
        """The layers that can be packed as they arrive. Those that may be tied must wait until they are."""
        self._packer = None
        if converts:
            self._packer = packer(
                config.scheme, config.group_size, config.symmetric, config.target, torch.device("cpu")
            )
            tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
            free = (names for names, others in tied_layers(model) if not reason_to_leave(model, names, others, None))
            self._plain = {name for name, *twins in free if not twins and f"{name}.weight" not in tied}

    def takes(self, key: str) -> bool:
        name = self._layers.get(key)
        return name is not None and (name in self._plain or key not in self._matching.sources)

    def bytes_for(self, key: str, plain: Tensor) -> float:
        """That a parameter will take. The filter is asked only if a device map depends on it."""
        name = self._layers.get(key, "")
        if name in self._matching.packed:
            return sum(each.meta.nbytes for each in self._matching.packed[name][1].values())
        filter = self._config.filter if isinstance(self._device_map, str) else None
        if self._packer and name in self._plain and not reason_to_leave(self._model, [name], [], filter):
            with suppress(ValueError):
                return self._packer(weight_of(self._model.get_submodule(name))).nbytes
        return plain.nbytes

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        """transformers calls it with tensors on their device. The header of a tied layer is no weight."""
        return {
            key: self._arrived(key, x[0] if isinstance(x, list) else x)
            for key, x in input_dict.items()
            if key in self._matching.sources or self._layers.get(key) in self._matching.packed
        }

    def _arrived(self, key: str, x: Tensor) -> Tensor:
        name = self._layers.get(key, "")
        if name in self._plain and name not in self._matching.packed and not self._is_offloaded(key):
            self._model.get_submodule(name).weight = torch.nn.Parameter(x)
            if self._packer and not reason_to_leave(self._model, [name], [], self._config.filter):
                with suppress(ValueError):  # `convert_with` will name it.
                    self._weights[name] = self._packer(weight_of(self._model.get_submodule(name)))
                _release_free_pages()
        if name in self._weights or name in self._matching.packed:
            # A NaN equals nothing, so transformers does not take two layers' stand-ins for one tied weight.
            return x.new_full((), torch.nan).expand(self._model.get_parameter(key).shape)
        return x

    def _is_offloaded(self, key: str) -> bool:
        """accelerate fetches such a weight for each call, as a plain tensor."""
        if not isinstance(self._device_map, dict):
            return False
        hosts = {"disk"} if set(map(str, self._device_map.values())) <= {"cpu", "disk"} else {"cpu", "disk"}
        return str(get_device(self._device_map, key)) in hosts

    def place(self, device_map: Any) -> None:
        self._device_map = device_map
        if offloaded := [name for name in self._matching.packed if self._is_offloaded(f"{name}.weight")]:
            raise ValueError(f"the device_map offloads {offloaded[0]}, and a packed layer must stay where it runs")

    def finish(self) -> None:
        model, state = self._model, self._model.state_dict()
        for key, sources in self._matching.sources.items():
            for stored in sources if key in state else ():
                if stored.meta.dtype != state[key].dtype:
                    require_range(stored[...], state[key].dtype, stored.key)
        del state
        for names, others in progress(list(tied_layers(model)), "Importing layers"):
            if name := next((name for name in names if name in self._weights or name in self._matching.packed), None):
                if others:
                    raise ValueError(f"cannot load {name}: it is packed, and tied to {others[0]}, which needs it plain")
                self._replace(names, self._weights.pop(name) if name in self._weights else self._imported(name))
                _release_free_pages()
        if self._packer:
            convert_with(model, self._packer, self._config.scheme, self._config.filter)
        _own_memory(model)

    def _imported(self, name: str) -> PackedWeight:
        (layer, members), stand_in = self._matching.packed[name], weight_of(self._model.get_submodule(name))
        try:
            if stand_in.dtype not in HALVES:
                raise ValueError(f"it is packed where the model wants {stand_in.dtype}; try dtype=torch.bfloat16")
            tensors = {member: stored[...] for member, stored in members.items()}
            if HEADER in tensors:
                weight = _saved(tensors, stand_in.device)
                if self._config.target or EMULATED.get() or gpu_arch():
                    weight = runnable(weight, self._config.target)
            else:
                tensors = {member: x.to(stand_in.device, copy=True) for member, x in tensors.items()}
                weight = self._importer(layer, _with_narrow_scales(tensors, stand_in.dtype), self._config.target)
            # A cast would round the scales of integers, which take either x.
            if weight.scheme is None or parse(weight._header).format.has_fp32_scales:
                weight = weight.to(stand_in.dtype)
            require_fit(parse(weight._header), stand_in.dtype, "pass dtype=torch.bfloat16")
        except (ValueError, TypeError) as error:
            raise ValueError(f"cannot load {layer}: {error}") from None
        require_shapes([f"{name}.weight"] * (weight.shape != stand_in.shape))
        return weight

    def _replace(self, names: list[str], weight: PackedWeight) -> None:
        """Where a model spans devices, accelerate's hook brings each layer its input."""
        hooks = {name: getattr(self._model.get_submodule(name), "_hf_hook", None) for name in names}
        replace_layers(self._model, names, weight)
        for name in filter(hooks.get, hooks):
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(self._model.get_submodule(name), hooks[name])


def _saved(tensors: dict[str, Tensor], device: torch.device) -> PackedWeight:
    spare = [
        name for name, x in tensors.items() if not name.startswith("weight.") and (name != "weight" or x.dim() > 1)
    ]
    if spare:
        raise ValueError(f"it is packed, and has a {spare[0]} too")
    data, digests = copied({name: x for name, x in tensors.items() if name == "weight.data"}, device)
    return from_state(tensors | data, "weight.", digests.get("weight.data"))


def _with_narrow_scales(tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Those of integers that are packed into words have 16 bits."""
    has_words = any(tensors[name].dtype == torch.int32 for name in tensors.keys() & {"qweight", "weight_packed"})
    return {
        name: narrowed(x, dtype, name) if has_words and x.dtype == torch.float32 else x for name, x in tensors.items()
    }


def _release_free_pages() -> None:
    """glibc keeps the holes that temporaries leave between packed weights, and they add up to as much again."""
    ctypes.CDLL(None).malloc_trim(0)


def _own_memory(model: torch.nn.Module) -> None:
    """What is plain and on the CPU may lie in the files' pages. Setting `data` keeps ties."""
    for module in model.modules():
        if not isinstance(module, PackedWeight):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if tensor.is_cpu:
                    tensor.data = tensor.data.clone()
