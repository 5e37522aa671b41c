"""A weight in the order that the kernels read."""

import copy
import operator
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn, Self
from weakref import WeakSet, WeakValueDictionary

import torch

from ..formats import PLAIN, Header
from ..formats.ranges import has_values, narrowed, require_range
from ..intrinsics.device import resolve_target
from ..intrinsics.isa import Target, as_dtype
from .dense import require_dense
from .encoding import examined, matrices_in, repacked, stacked, to_bytes, unpacked
from .header import operand_dtype, parse
from .seals import opened, sealed

FROZEN = "a packed weight is frozen and has no gradient; train the plain weight, and pack it again"
_HALVES = torch.float16, torch.bfloat16
_REPACKING = threading.Lock()
_WEIGHTS: "WeakSet[PackedWeight]" = WeakSet()
"""All that live, since `to` and `assign=True` may leave several on the same bytes."""


def pack(weight: torch.Tensor, *, gated: bool = False, target: str | None = None) -> "PackedWeight":
    """A packed copy of an [N, K] or [E, N, K] weight, on its device. `target=None` is its GPU, or else the current one.

    A `gated` one has the gate's rows and then up's, and `linear` gives `activation(gate) * up`.
    """
    require_plain(weight, gated)
    (*experts, n, k), dtype = weight.shape, str(operand_dtype(weight.dtype, "the weight"))
    header = Header(PLAIN, n // (1 + gated), k, dtype, experts=sum(experts)).on(target_of(weight, target))
    header = header.with_up() if gated else header
    return PackedWeight(to_bytes(weight, header), header.text)


def require_plain(weight: torch.Tensor, gated: bool) -> None:
    if isinstance(weight, PackedWeight):
        raise TypeError("this weight is packed already, and is repacked by itself for another target")
    require_dense(weight, "a weight")
    if getattr(weight, "is_shuffled", False):
        raise ValueError("weight.is_shuffled is True; tl_ext.from_aiter takes a weight that AITER has shuffled")
    if weight.dim() != 2 and not (weight.dim() == 3 and len(weight)):
        raise ValueError(
            f"a weight is [N, K], or [E, N, K] with E above 0, not {list(weight.shape)}; give it before any shuffling"
        )
    require_halves(weight.shape[-2], gated)


def require_halves(n: int, gated: bool) -> None:
    require_flag("gated", gated)
    if gated and n % 2:
        raise ValueError(f"a gated weight has the gate's rows and as many of up's, so N cannot be {n}")


def require_flag(name: str, value: object) -> None:
    if type(value) is not bool:
        raise TypeError(f"{name} must be True or False, not {value!r}")


def target_of(weight: torch.Tensor, target: str | None) -> Target:
    return resolve_target(target, weight.device if weight.is_cuda else None)


class PackedWeight(torch.nn.Module):
    """Comes from `pack`, `quantize`, an importer or `load`. As a module, it moves and saves with one that holds it."""

    shape: torch.Size
    """[N, K], or [E, N, K]."""
    dtype: torch.dtype
    """Of the plain weight."""
    scheme: str | None
    gated: bool
    layout: str
    version: int
    """Of the bytes' format: 1, 2 or 4."""
    _data: torch.Tensor
    _plain: torch.nn.Parameter | None
    """Empty. It stands among a model's parameters for the one that was packed, to be frozen as they are."""
    _seals: WeakValueDictionary[int, torch.Tensor]
    """The headers in state dicts that share its data."""

    def __init__(self, data: torch.Tensor, header: str) -> None:
        if not isinstance(header, str) or not isinstance(data, torch.Tensor):
            raise TypeError("a PackedWeight comes from tl_ext.pack or tl_ext.load")
        self._begin(*opened(data, header))

    @classmethod
    def _of(cls, data: torch.Tensor, header: Header) -> Self:
        """From what `opened` gave, or another weight holds."""
        weight = cls.__new__(cls)
        weight._begin(data, header)
        return weight

    def _begin(self, data: torch.Tensor, header: Header) -> None:
        super().__init__()
        self.register_buffer("_data", None, persistent=False)
        self.register_parameter("_plain", None)
        self._hold(data, header)
        _WEIGHTS.add(self)

    def _hold(self, data: torch.Tensor, fields: Header) -> None:
        """The data comes first, so that a thread which sees the new header finds its bytes."""
        if self._data is None or data.untyped_storage() is not self._data.untyped_storage():
            self._seals = WeakValueDictionary()
        self._data, self._header = data, fields.text
        self.shape, self.dtype = torch.Size(fields.shape), getattr(torch, fields.dtype)
        self.layout, self.version = fields.layout, fields.version
        self.scheme, self.gated = fields.format.scheme or None, bool(fields.format.gated)
        if self._plain is not None and (self._plain.device, self._plain.dtype) != (self.device, self.dtype):
            self._stand_for(self._plain)

    def _stand_for(self, plain: torch.Tensor | None) -> Self:
        """From now on it requires grad if that parameter does, until it is frozen."""
        if plain is not None:
            with torch.inference_mode(False):
                self._plain = torch.nn.Parameter(self._data.new_empty(0, dtype=self.dtype), plain.requires_grad)
        return self

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        return self._data.nbytes

    @property
    def input_scale(self) -> torch.Tensor | None:
        """A copy of the scale by which x is quantised, if that is static. Experts have one each."""
        header = parse(self._header)
        scales = self._data.view(*header.shape[:-2], header.stride)[..., header.sections.input_scale]
        return scales.view(torch.float32)[..., 0].clone() if header.static else None

    def unpack(self, dtype: object = None) -> torch.Tensor:
        """The plain weight. A quantised one is scaled in fp32, and rounded to `dtype` or else its own."""
        if dtype is not None and not isinstance(dtype, torch.dtype):
            dtype = getattr(torch, as_dtype(dtype).storage)
        if self.scheme and dtype and not dtype.is_floating_point:
            raise TypeError(f"a {self.scheme} weight unpacks to floats, not to {dtype}")
        header = parse(self._header)
        if dtype is None and header.format.has_fp32_scales and self.dtype == torch.float16:
            name = "the weight, which unpack(torch.float32) gives whole,"  # `to` left its scales in fp32.
            return narrowed(unpacked(self._data, header, torch.float32), self.dtype, name)
        return unpacked(self._data, header, dtype)

    def __getitem__(self, index: int | slice) -> "PackedWeight":
        """A copy of an expert, or of a run of them."""
        header = parse(self._header)
        if not header.experts:
            raise TypeError(f"only a weight of [E, N, K] can be indexed, and this is {list(self.shape)}")
        matrices, one = matrices_in(self._data, header), replace(header, experts=0)
        if not isinstance(index, slice):
            if not -header.experts <= (index := operator.index(index)) < header.experts:
                raise IndexError(f"there is no expert {index} among {header.experts}")
            return PackedWeight(matrices[index].clone(), one.text)
        if not matrices[index]:
            raise IndexError(f"{index} takes none of the {header.experts} experts")
        data, header = stacked(((each, one) for each in matrices[index]), len(matrices[index]))
        return PackedWeight(data, header.text)

    def to(self, *arguments: Any, **options: Any) -> "PackedWeight":
        """As a tensor's, it leaves this one as it is. It casts only to float16 and bfloat16."""
        wanted = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **options)
        if wanted.dtype != self.dtype and not self._casts_to(wanted.dtype):
            raise TypeError(f"a packed {self.dtype} cannot become {wanted.dtype}; unpack it, convert it, and pack that")
        return self._of(*self._converted(lambda data: data.to(*arguments, **options), wanted.dtype))

    def cuda(self, device: int | str | torch.device | None = None) -> "PackedWeight":
        return self.to("cuda" if device is None else device)

    def cpu(self) -> "PackedWeight":
        return self.to("cpu")

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise ValueError(FROZEN)
        return super().requires_grad_(False)

    requires_grad = property(lambda self: self._plain is not None and self._plain.requires_grad, requires_grad_)

    @property
    def grad(self) -> None:
        warnings.warn(FROZEN, stacklevel=2)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        if function in (torch.autograd.grad, torch.autograd.backward):
            raise ValueError(FROZEN)
        raise TypeError(
            "torch's functions take no packed weight; call tl_ext.linear, .unpack() it, or keep the layer out of "
            "tl_ext.nn.convert with its filter"
        )

    def extra_repr(self) -> str:
        scheme = f", scheme={self.scheme!r}" if self.scheme else ""
        scheme += ", gated=True" * self.gated
        return f"{list(self.shape)}, {self.dtype}{scheme}, layout={self.layout!r}, device='{self.device}'"

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedWeight, (self._data, sealed(self._data, parse(self._header))), {"_parameters": self._parameters}

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        """With no checksum, which would take a GPU's bytes through the host twice."""
        other = PackedWeight(copy.deepcopy(self._data, memo), self._header)
        other._parameters = copy.deepcopy(self._parameters, memo)
        return other

    def _like(self, weight: torch.Tensor) -> "PackedWeight":
        """Another weight, packed in this one's layout. A 16-bit one takes other floats too."""
        require_dense(weight, "a weight")
        if self.scheme:
            raise TypeError(f"cannot load a plain weight into a {self.scheme} one; quantize it first")
        if weight.dtype != self.dtype and not (self.dtype in _HALVES and weight.is_floating_point()):
            raise TypeError(f"cannot load {weight.dtype} into a packed weight of {self.dtype}")
        require_plain(weight, self.gated)
        *experts, n, k = weight.shape
        header = replace(parse(self._header), n=n, k=k, experts=sum(experts))
        return PackedWeight(to_bytes(narrowed(weight, self.dtype, "the weight"), header), header.text)

    def _repack(self, target: Target) -> None:
        """In place, unless it has that target's layout. When it returns, any stream may read it."""
        with _REPACKING, torch.inference_mode(False):
            old = parse(self._header)
            if (new := old.on(target)) == old:
                return
            if self._data.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("this weight was packed for another target; call tl_ext.warmup before the capture")
            data = repacked(self._data, old, new)
            if data.is_cuda:
                torch.cuda.synchronize(data.device)
            self._hold(data, new)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """What the `to` of an enclosing module calls. It ignores the casts that `to` refuses."""
        probe = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if self._casts_to(probe.dtype):
            self._hold(*self._converted(fn, probe.dtype))
        else:
            keeps_bytes = fn(self._data.new_empty(0)).dtype == torch.uint8  # All but `type` do.
            self._hold(fn(self._data) if keeps_bytes else self._data.to(probe.device), parse(self._header))
        return self

    def _casts_to(self, dtype: torch.dtype) -> bool:
        return dtype in _HALVES and (self.dtype in _HALVES or self.scheme is not None)

    def _converted(self, fn: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype) -> tuple[torch.Tensor, Header]:
        """The data and the header after a function that moves a tensor, and casts one of this dtype to `dtype`."""
        old = parse(self._header)
        new, data, seen_as = old.cast(str(dtype).removeprefix("torch.")), self._data, self.dtype
        if not self.scheme:
            require_range(data.view(seen_as), dtype, "the packed weight")
        elif new != old:
            (data, new), seen_as = examined(repacked(data, old, new), new), dtype
            if new.excess and dtype == torch.float16:
                raise ValueError(f"a group of this {self.scheme} weight {new.excess} float16; keep it in bfloat16")
        return fn(data.view(seen_as)).view(torch.uint8), new

    def _refuse_swapping(self, value: object) -> NoReturn:
        raise TypeError("a packed weight's state changes only through load_state_dict")

    data = header = property(None, _refuse_swapping)
    """The keys of its state, which `torch.func.functional_call` would set to no effect."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        seal = self._seal()
        destination[prefix + "data"], destination[prefix + "header"], self._seals[id(seal)] = self._data, seal, seal

    def _seal(self) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.tensor(list(sealed(self._data, parse(self._header)).encode()), dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Into its own memory and layout, so that a captured graph sees the new values."""
        keys = prefix + "data", prefix + "header"
        missing += [key for key in keys if key not in state]
        unexpected += [key for key in state if key.startswith(prefix) and key not in keys]
        if not all(key in state for key in keys):
            return
        try:
            new = from_state(state, prefix)
            if new.shape != self.shape:
                raise ValueError(f"the weight is {list(new.shape)}, and this module's is {list(self.shape)}")
            if new.gated != self.gated:
                raise ValueError(f"the weight has gated={new.gated}, and this module's gated={self.gated}")
            if metadata.get("assign_to_params_buffers"):
                self._hold(new._data, parse(new._header))
            elif self._data.is_meta and not new._data.is_meta:
                raise ValueError("this module is on the meta device and cannot hold it; pass assign=True")
            else:
                self._overwrite(new if new._header == self._header else self._adapted(new))
        except (ValueError, TypeError) as error:
            errors.append(f"{keys[0]}: {error}")

    def _overwrite(self, other: "PackedWeight") -> None:
        """With what follows from the bytes: the range in each header over them, and the checksums."""
        self._data.copy_(other._data)
        if (old := self._header) != other._header and not self._data.is_meta:
            for weight in list(_WEIGHTS):
                if (
                    weight._header == old
                    and has_values(weight._data)
                    and weight._data.data_ptr() == self._data.data_ptr()
                ):
                    weight._header = other._header
        if seals := list(self._seals.values()):
            fresh = other._seal()
            for seal in seals:
                seal.copy_(fresh)

    def _adapted(self, other: "PackedWeight") -> "PackedWeight":
        """Another weight, in bytes that lie as this one's."""
        ours, theirs = parse(self._header), parse(other._header)
        if not other.scheme:
            return self._like(other.unpack())
        message = "the weight has {}, and this module's {}; pass assign=True"
        require_alike(theirs, ours, (), TypeError, message)
        wanted = ours.with_zeros(ours.format.zeros or theirs.format.zeros)
        data, header = examined(repacked(other._data, theirs, wanted), wanted)
        require_alike(header, ours, ("zeros",), TypeError, message)
        return self._of(data, header)


def require_alike(one: Header, other: Header, more: Iterable[str], error: type[Exception], message: str) -> None:
    """In what repacking cannot change, and in `more` fields. The message has a place for each one's."""
    both = [
        vars(each.format) | vars(each) | {"scheme": each.format.scheme or None, "gated": bool(each.format.gated)}
        for each in (one, other)
    ]
    for name in ("scheme", "group", "columns", "static", "gated", *more):
        if both[0][name] != both[1][name]:
            raise error(message.format(*(f"{name}={each[name]}" for each in both)))


def from_state(state: Mapping[str, Any], prefix: str, digest: str | None = None) -> PackedWeight:
    data, header = state.get(prefix + "data"), state.get(prefix + "header")
    if not isinstance(data, torch.Tensor) or not isinstance(header, torch.Tensor) or header.dim() != 1:
        raise TypeError("a packed weight's state is two flat tensors, data and header")
    return PackedWeight._of(*opened(data, bytes(header.tolist()).decode(errors="replace"), digest))


# Pickles name the class by its public path, which outlasts this module's.
PackedWeight.__module__ = "tl_ext"
torch.serialization.add_safe_globals([PackedWeight])
