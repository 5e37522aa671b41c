"""Packs a model's layers while transformers loads it.

transformers goes on to tie, initialise and place parameters. So until it is done, each packed layer keeps a stand-in
for its weight, which takes no memory, and experts wait to be read.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps
from transformers.integrations.accelerate import get_device

from ...formats.ranges import require_range
from ...progress import progress
from ...weights.configs import Importer
from ...weights.packed import PackedWeight
from ..conversion import convert_with, packer
from ..layers import reason_to_leave, replace_layers, tied_layers, weight_of
from ..module import PackedModule
from .config import TlExtConfig
from .importing import Importing
from .matching import Matching, require_shapes
from .mixture import ExpertsLoading

Tensor = torch.Tensor


class Loading(ConversionOps):
    _device_map: Any = None

    def __init__(self, model: Any, matching: Matching, importer: Importer, config: TlExtConfig, converts: bool) -> None:
        """Unless it `converts`, plain layers stay plain."""
        self._model, self._matching, self._config = model, matching, config
        self._importing = Importing(importer, config.target)
        self._weights: dict[str, PackedWeight] = {}
        self._layers = {f"{name}.weight": name for names, _ in tied_layers(model) for name in names}
        self._layers |= {f"{name}.weight": name for name in matching.packed}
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
        self._experts = {
            stored.name: ExpertsLoading(stored, self._importing, self._packer)
            for stored in (*matching.experts, *matching.plain_experts * converts)
        }

    def takes(self, key: str) -> bool:
        name = self._layers.get(key)
        return name is not None and (name in self._plain or key not in self._matching.sources)

    def bytes_for(self, key: str, plain: Tensor) -> float:
        """That a parameter will take. The filter is asked only if a device map depends on it."""
        name = self._layers.get(key, "")
        if name in self._matching.packed:
            return sum(each.meta.nbytes for each in self._matching.packed[name][1].values())
        filter = self._config.filter if isinstance(self._device_map, str) else None
        module, _, member = key.rpartition(".")
        if module in self._experts:
            return self._experts[module].bytes_for(member, filter)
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
        """It is called last with None or a dict, which settles the experts that we read."""
        self._device_map = device_map
        packed = [f"{name}.weight" for name in self._matching.packed]
        packed += [f"{each.name}.down_proj" for each in self._matching.experts]
        if offloaded := [key.rpartition(".")[0] for key in packed if self._is_offloaded(key)]:
            raise ValueError(f"the device_map offloads {offloaded[0]}, and a packed layer must stay where it runs")
        if not isinstance(device_map, str):
            for name in list(self._experts):
                if self._is_offloaded(f"{name}.down_proj"):
                    del self._experts[name]
                else:
                    self._experts[name].hide()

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
                weight = self._weights.pop(name) if name in self._weights else self._imported(name)
                with self._replacing(names):
                    replace_layers(model, names, weight)
        self._finish_mixtures()
        if self._packer:
            convert_with(model, self._packer, self._config.scheme, self._config.filter)
        _own_memory(model)

    def _finish_mixtures(self) -> None:
        """A quantised router that is no linear layer multiplies by its weight itself, and needs it plain."""
        for name in self._matching.packed:
            if not isinstance(router := self._model.get_submodule(name), PackedModule):
                router.weight = torch.nn.Parameter(self._imported(name).unpack(router.weight.dtype))
        for name in progress(list(self._experts), "Importing experts"):
            device = torch.device(get_device(self._device_map or {"": "cpu"}, f"{name}.down_proj"))
            if experts := self._experts.pop(name).finish(device, self._config.filter):
                with self._replacing([name]):
                    self._model.set_submodule(name, experts)

    def _imported(self, name: str) -> PackedWeight:
        (layer, members), stand_in = self._matching.packed[name], weight_of(self._model.get_submodule(name))
        tensors = {member: stored[...] for member, stored in members.items()}
        weight = self._importing(layer, tensors, stand_in.dtype, stand_in.device)
        require_shapes([f"{name}.weight"] * (weight.shape != stand_in.shape))
        return weight

    @contextmanager
    def _replacing(self, names: list[str]) -> Iterator[None]:
        """Where a model spans devices, accelerate's hook brings each layer its input."""
        hooks = {name: getattr(self._model.get_submodule(name), "_hf_hook", None) for name in names}
        yield
        _release_free_pages()
        for name in filter(hooks.get, hooks):
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(self._model.get_submodule(name), hooks[name])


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
