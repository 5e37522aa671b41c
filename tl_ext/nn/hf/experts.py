"""A checkpoint's experts, read one at a time as linear layers, under whichever names it has them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch

from ...formats.blocks import BLOCK
from ...formats.ranges import narrowed
from ...weights.configs import MARKS
from ..experts import PROJECTIONS, Layout
from ..fused import fused_experts, layout_of
from ..module import is_notice
from .checkpoint import Stored

Tensor = torch.Tensor
Members = dict[str, Stored]
Layer = tuple[str, dict[str, Tensor]]
"""Its name in the checkpoint, and its tensors under the names that a linear layer's have."""

_GATE_UP, _DOWN = PROJECTIONS
_PARTS = {"gate_proj": (_GATE_UP, 0), "up_proj": (_GATE_UP, 1), "down_proj": (_DOWN, 0)}
_PARTS |= {"w1": (_GATE_UP, 0), "w3": (_GATE_UP, 1), "w2": (_DOWN, 0)}
_FUSED = {"": "weight", "_bias": "bias", "_blocks": "blocks", "_scales": "scales"}
_FUSED |= {"_scale_inv": "weight_scale_inv", "_activation_scale": "activation_scale"}
_SAVED = {".data": "weight.data", ".header": "weight.header", "_bias": "bias"}
_NAMES = re.compile(
    rf"(?P<module>.+?)\.(?:(?P<expert>0|[1-9]\d{{0,9}})\.(?P<part>{'|'.join(_PARTS)})\.(?P<member>\w+)"
    rf"|(?P<name>gate_up|down)(?:_proj(?P<fused>{'|'.join(_FUSED)}|\.(weight|input)_\w+)|(?P<saved>{'|'.join(_SAVED)})))"
)


class StoredExperts:
    """The tensors for one of a model's modules of fused experts."""

    def __init__(self, name: str, module: Any) -> None:
        self.name, self.module = name, module
        self.tensors: dict[Stored, str] = {}
        """Each with its projection."""
        self.saved: dict[str, Members] = defaultdict(dict)
        """Of each projection that we packed."""
        self._fused: dict[str, Members] = defaultdict(dict)
        self._apart: dict[tuple[str, int, int], Members] = defaultdict(dict)
        """By projection, half and expert."""

    def add(self, stored: Stored, name: re.Match[str]) -> None:
        if name["part"]:
            (projection, half), member = _PARTS[name["part"]], name["member"]
            members = self._apart[projection, half, int(name["expert"])]
        else:
            projection, suffix = f"{name['name']}_proj", name["saved"] or name["fused"]
            member = (_SAVED if name["saved"] else _FUSED).get(suffix, suffix[1:])
            members = (self.saved if name["saved"] or is_notice(stored.meta) else self._fused)[projection]
        if member in members:
            raise ValueError(f"the checkpoint holds {stored.key} twice, once as {members[member].key}")
        members[member], self.tensors[stored] = stored, projection

    def is_packed(self, projection: str) -> bool:
        """By us, or quantised by another package."""
        groups = self._fused[projection], *(each for key, each in self._apart.items() if key[0] == projection)
        return projection in self.saved or any(members.keys() & MARKS for members in groups)

    def require_whole(self) -> None:
        """That each expert has one weight, and a bias if the model has one."""
        count = len(self.module.down_proj)
        if any(expert >= count for *_, expert in self._apart):
            raise ValueError(f"the config gives it {count} experts, and the checkpoint has more")
        for projection in PROJECTIONS:
            fused, saved = self._fused[projection], self.saved.get(projection, {})
            for stored in (*fused.values(), *([saved["bias"]] if "bias" in saved else [])):
                if stored.meta.shape[:1] != (count,):
                    raise ValueError(f"the config gives it {count} experts, and {stored.key} is {[*stored.meta.shape]}")
            for half, expert in product(range(1 + (projection == _GATE_UP)), range(count)):
                groups = saved, fused, self._apart.get((projection, half, expert), {})
                what = f"expert {expert}'s {('gate', 'up')[half] if projection == _GATE_UP else 'down'}"
                weights, biases = [x for x in groups if x.keys() - {"bias"}], [x["bias"] for x in groups if "bias" in x]
                if len(weights) != 1:
                    raise ValueError(f"the checkpoint has {len(weights)} weights for {what}")
                if hasattr(self.module, f"{projection}_bias"):
                    if len(biases) != 1:
                        raise ValueError(f"the checkpoint has {len(biases)} biases for {what}")
                elif spare := [bias.key for bias in biases if bias[...].any()]:  # GPTQ's writers give each layer one.
                    raise ValueError(f"the model has no place for {spare[0]}")

    def layers(self, projection: str, expert: int) -> list[Layer]:
        """Its gate and up, or its down, without their biases. The tensors lie in the files' pages."""
        return self._layers(projection, expert, lambda member: member != "bias")

    def plain(self, member: str, device: torch.device) -> Iterator[Tensor]:
        """Each expert's weight or bias, in the model's dtype, as `pack` and `moe` take it."""
        projection, like = member.removesuffix("_bias"), getattr(self.module, member)
        wanted, layout = "weight" if projection == member else "bias", layout_of(self.module)
        shape = layout.parts(projection, layout.by_row(like[0]))[0].shape
        for expert in range(len(like)):
            parts = []
            for name, tensors in self._layers(projection, expert, lambda each: (each == "bias") == (wanted == "bias")):
                if tensors.keys() != {wanted} or (x := tensors[wanted]).itemsize < 2 or not x.is_floating_point():
                    raise ValueError(f"cannot load {name}: it is neither plain, nor has a scale that tl-ext knows")
                if x.shape != shape:
                    raise ValueError(f"the config gives another shape: {name}.{wanted}")
                parts.append(narrowed(x.to(device), like.dtype, f"{name}.{wanted}"))
            yield torch.cat(parts)

    def _layers(self, projection: str, expert: int, is_wanted: Callable[[str], bool]) -> list[Layer]:
        layers: list[Layer] = []
        for half in range(1 + (projection == _GATE_UP)):
            name, tensors = f"expert {expert} of {self.name}.{projection}", {}
            for member, stored in self._apart.get((projection, half, expert), {}).items():
                if is_wanted(member):
                    name, tensors[member] = stored.key.rpartition(".")[0], stored[...]
            for member, stored in self._fused[projection].items():
                if is_wanted(member):
                    tensors[member] = self._cut(projection, member, stored[...][expert])[half]
            if (bias := self.saved.get(projection, {}).get("bias")) and is_wanted("bias"):
                tensors["bias"] = Layout().parts(projection, bias[...][expert])[half]
            layers.append((name, tensors))
        return layers

    def _cut(self, projection: str, member: str, x: Tensor) -> tuple[Tensor, ...]:
        """What the gate and up, or down, have of one expert's part of a fused tensor."""
        if member not in _FUSED.values():  # llmcompressor joins the gate's and up's, whatever the model does.
            return Layout().parts(projection, x.reshape(x.shape or 1))
        layout, like = layout_of(self.module), getattr(self.module, projection)[0]
        if member in ("weight", "weight_scale_inv") and x.dim() == 2:
            weight = self._fused[projection].get("weight")
            is_turned = weight is not None and weight.meta.shape[1:] != like.shape  # As Qwen3-VL's are.
            x = layout.by_row(x.T if is_turned else x)
        if x.shape[:1] in ((), (1,)):
            return x, x
        if member == "weight_scale_inv" and projection == _GATE_UP:
            if layout.is_interleaved or (len(layout.by_row(like)) // 2 % BLOCK and x.numel() > 2):
                raise ValueError("the gate and up share blocks of its weight_scale_inv")
        return layout.parts(projection, x)


def stored_experts(model: Any, renamed: dict[Stored, str]) -> list[StoredExperts]:
    """For each of the model's modules of fused experts, from the tensors under the model's names."""
    found = [StoredExperts(name, module) for name, module in fused_experts(model).items()]
    prefix = f"{model.base_model_prefix}."
    by_name = {each.name.removeprefix(prefix): each for each in found}
    for stored, key in renamed.items():
        if (name := _NAMES.fullmatch(key)) and (experts := by_name.get(name["module"].removeprefix(prefix))):
            experts.add(stored, name)
    return found
