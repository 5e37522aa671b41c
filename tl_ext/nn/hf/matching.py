"""Matches a checkpoint to a model by names and shapes, before a weight is read or allocated.

transformers would only warn of a tensor that is missing or left over, and fill in a random one.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    dot_natural_key,
    rename_source_key,
)

from ..experts import PROJECTIONS
from ..fused import MEMBERS, reasons_to_leave
from ..layers import is_linear, is_router
from ..module import overrides
from .checkpoint import KV_CACHE, Checkpoint, Stored
from .experts import StoredExperts, stored_experts
from .importing import loading
from .saving import sparing

MOST_COMPUTED_BYTES = 2**30
"""Of the tables and masks that a model computes from its config, beyond the size of its checkpoint."""
_HARMLESS = (
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$",  # Older models stored what they now compute.
    r"(^|\.)(position_ids|num_batches_tracked)$",
    r"\.(attn|attention)\.(masked_)?bias$",
    r"(^|\.)(pooler\.dense|cls\.seq_relationship)\.(weight|bias)$",  # BERT's head for its other task of pretraining.
    KV_CACHE,
)


class Matching:
    conversions: list[Any]
    """transformers' renamings and converters, as they apply to this checkpoint."""
    packed: dict[str, tuple[str, dict[str, Stored]]]
    """For each layer that is packed or quantised already, its name in the checkpoint and its tensors."""
    experts: list[StoredExperts]
    """Those that transformers cannot read, as when they are packed or quantised already."""
    plain_experts: list[StoredExperts]
    """Those that either of us can. Their tensors are among the `sources` too."""
    sources: dict[str, list[Stored]]
    """For each other key of the model's state, the tensors that it is made from."""

    def __init__(self, model: Any, checkpoint: Checkpoint, conversions: list[Any]) -> None:
        self._model, self._state, self.packed, self.sources = model, model.state_dict(), {}, {}
        layers = checkpoint.packed_layers()
        self._renamings = deepcopy([each for each in conversions if not isinstance(each, WeightConverter)])
        ours = [layer for layer, members in layers.items() if "weight.data" in members]
        self.conversions = sparing([self._renamed(f"{layer}.weight", [])[0] for layer in ours], conversions)
        converters = deepcopy([each for each in self.conversions if isinstance(each, WeightConverter)])

        self._place_experts(checkpoint, converters)
        taken = {stored for each in self.experts for stored in each.tensors}
        layers = {layer: members for layer, members in layers.items() if taken.isdisjoint(members.values())}
        taken |= {stored for members in layers.values() for stored in members.values()}
        spare = self._place_layers(layers, converters)
        spare += self._place([each for each in checkpoint.tensors.values() if each not in taken], converters)
        self._require_whole()
        spare = [each for each in (*spare, *checkpoint.strays.values()) if not self._is_harmless(each)]
        _refuse("the model has no place for", [f"{each.key} (in {each.file.name})" for each in spare])
        self._require_small_buffers(sum(each.meta.nbytes for each in checkpoint.tensors.values()))

    def _renamed(self, key: str, converters: list[Any]) -> tuple[str, Any]:
        """The model's name for it, and the pattern of the converter that it goes through, if any."""
        prefix = self._model.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, converters, prefix, self._state)
        return (key, None) if name not in self._state and key in self._state else (name, pattern)

    def _place_experts(self, checkpoint: Checkpoint, converters: list[Any]) -> None:
        """Plain ones that we cannot read or run are left to transformers."""
        self.experts, self.plain_experts = [], []
        if not (reasons := reasons_to_leave(self._model, None)):
            return
        tied = {key.rpartition(".")[0] for pair in self._model.all_tied_weights_keys.items() for key in pair}
        unusual = {pattern for each in converters if not _only_joins(each) for pattern in each.source_patterns}
        names = {stored: self._renamed(key, [])[0] for key, stored in checkpoint.tensors.items()}
        for each in stored_experts(self._model, names):
            reason = "the experts' weights are tied to others" if each.name in tied else reasons[each.name]
            is_packed = any(map(each.is_packed, PROJECTIONS))
            places = [] if is_packed or reason else [self._renamed(stored.key, converters) for stored in each.tensors]
            if is_packed or any(key not in self._state for key, _ in places):
                with loading(each.name):
                    if reason:
                        raise ValueError(f"its experts are quantised, and tl-ext cannot run them: {reason}")
                    each.require_whole()
                self.experts.append(each)
            elif not reason and unusual.isdisjoint(pattern for _, pattern in places):
                with suppress(ValueError):  # Under other names, transformers may yet find them all.
                    each.require_whole()
                    self.plain_experts.append(each)

    def _place_layers(self, layers: dict[str, dict[str, Stored]], converters: list[Any]) -> list[Stored]:
        """Gives the tensors that are left over."""
        spare: list[Stored] = []
        fault: str | None
        for layer, members in layers.items():
            key, pattern = self._renamed(f"{layer}.weight", converters)
            name, _, member = key.rpartition(".")
            if key not in self._state:
                spare += members.values()
                continue
            if pattern or member != "weight" or not self._may_be_quantised(name):
                fault = "it is quantised, and no linear layer's own weight"
            elif name in self.packed:
                fault = f"{self.packed[name][0]} is the same layer"
            elif not (fault := _computes_more(self._model.get_submodule(name))):
                if members.keys() - {"weight", "weight.header"}:  # Tied bytes are saved once, and each header.
                    self.packed[name] = layer, members
                continue
            if not all(map(self._is_harmless, members.values())):
                raise ValueError(f"cannot load {layer}: {fault}")
        return spare

    def _may_be_quantised(self, name: str) -> bool:
        return is_linear(self._model.get_submodule(name)) or is_router(self._model, name)

    def _place(self, tensors: list[Stored], converters: list[Any]) -> list[Stored]:
        """Gives those that are left over. The converters run on the meta device, which gives their results' shapes."""
        groups: dict[str, list[tuple[Any, Stored]]] = defaultdict(list)
        for stored in sorted(tensors, key=lambda stored: dot_natural_key(stored.key)):
            name, pattern = self._renamed(stored.key, converters)
            groups[name].append((pattern, stored))
        spare, misfits = [], []
        for name, group in groups.items():
            sources = [stored for _, stored in group]
            if name not in self._state:
                spare += sources
                continue
            for key, x in self._converted(name, group, converters).items():
                if key in self.sources or key.removesuffix(".weight") in self.packed:
                    raise ValueError(f"the checkpoint holds {key} twice, once as {sources[0].key}")
                wanted, self.sources[key] = self._state.get(key, x), sources
                if wanted.is_floating_point() and x.dim() > 1 and (x.itemsize == 1 or not x.is_floating_point()):
                    if x.dtype != torch.bool and key.endswith(("weight", "proj")):
                        raise ValueError(f"cannot load {key}: it is {x.dtype}, and has no scale that tl-ext knows")
                misfits += [key] * (x.shape != wanted.shape)
        require_shapes(misfits)
        return spare

    def _converted(self, name: str, group: list[tuple[Any, Stored]], converters: list[Any]) -> dict[str, torch.Tensor]:
        if not all(pattern for pattern, _ in group):
            if len(group) > 1:
                raise ValueError(f"the checkpoint holds {name} twice, as {group[0][1].key} and {group[1][1].key}")
            return {name: group[0][1].meta}
        converter = deepcopy({pattern: each for each in converters for pattern in each.source_patterns}[group[0][0]])
        for pattern, stored in group:
            converter.add_tensor(name, stored.key, pattern, stored.meta)
        try:
            results = converter.convert(name, model=self._model, config=self._model.config)
        except Exception as error:  # Each operation checks its tensors in its own way.
            raise ValueError(f"the checkpoint's tensors do not make up {name}: {error!r:.300}") from error
        return {key: x[0] if isinstance(x, list) else x for key, x in results.items()}

    def _require_whole(self) -> None:
        """One tensor serves all the keys that are tied to it."""
        ties, optional = self._model.all_tied_weights_keys, self._model._keys_to_ignore_on_load_missing or ()
        ours = [f"{each.name}.{member}" for each in self.experts for member in MEMBERS]
        found = {ties.get(key, key) for key in (*self.sources, *ours, *(f"{name}.weight" for name in self.packed))}
        missing = [key for key in self._state if ties.get(key, key) not in found and not _matches(optional, key)]
        _refuse("the model needs, and the checkpoint lacks", missing)

    def _is_harmless(self, stored: Stored) -> bool:
        model, key = self._model, stored.key
        if _matches((*_HARMLESS, *(model._keys_to_ignore_on_load_unexpected or ())), key, self._renamed(key, [])[0]):
            return True
        if model is model.base_model and type(model).__name__ not in (model.config.architectures or ()):
            if key.partition(".")[0] not in (model.base_model_prefix, *model._modules):
                return True  # The caller asked for the model without its head.
        weight = self._renamed(key.removesuffix("bias") + "weight", [])[0]  # GPTQ's writers give each layer a bias.
        return key.endswith(".bias") and weight in self._state and not stored[...].any()

    def _require_small_buffers(self, stored_bytes: int) -> None:
        sizes = {key: x.nbytes for key, x in self._model.named_buffers() if key not in self.sources}
        if (total := sum(sizes.values())) > MOST_COMPUTED_BYTES + stored_bytes:
            raise ValueError(
                f"the config asks for {total} bytes of buffers such as {max(sizes, key=sizes.__getitem__)}, "
                f"and may ask for {MOST_COMPUTED_BYTES} more than the checkpoint has"
            )


def _only_joins(converter: Any) -> bool:
    """Or transposes what has not the model's shape, as `StoredExperts` does."""
    usual = MergeModulelist, Concatenate
    return all(isinstance(each, usual) or getattr(each, "check_dims", False) for each in converter.operations)


def _computes_more(layer: torch.nn.Module) -> str | None:
    """Falcon's layers only add their bias apart."""
    is_subclass = isinstance(layer, torch.nn.Linear) and type(layer).__name__ != "FalconLinear"
    return overrides(layer) if is_subclass else None  # type: ignore[arg-type]


def _matches(patterns: Iterable[str], *keys: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns for key in keys)


def require_shapes(misfits: Collection[str]) -> None:
    _refuse("the config gives another shape", misfits)


def _refuse(fault: str, keys: Collection[str]) -> None:
    if keys:
        raise ValueError(f"{fault}: {', '.join(sorted(keys)[:5])}" + f" and {len(keys) - 5} more" * (len(keys) > 5))
