"""From the tensors of a layer that is packed or quantised already to its weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ...formats.ranges import narrowed
from ...intrinsics.device import EMULATED, gpu_arch
from ...ops.prologue import require_fit
from ...weights.configs import Importer
from ...weights.digests import copied
from ...weights.header import parse
from ...weights.importers.scaled import runnable
from ...weights.packed import PackedWeight, from_state
from ..layers import HALVES
from .checkpoint import HEADER

Tensor = torch.Tensor


class _LoadingError(ValueError):
    """It names its layer."""


@contextmanager
def loading(layer: str) -> Iterator[None]:
    """An error inside it names the innermost layer."""
    try:
        yield
    except _LoadingError:
        raise
    except (ValueError, TypeError) as error:
        raise _LoadingError(f"cannot load {layer}: {error}") from None


@dataclass(frozen=True)
class Importing:
    importer: Importer
    target: str | None

    def __call__(
        self, layer: str, tensors: dict[str, Tensor], dtype: torch.dtype, device: torch.device
    ) -> PackedWeight:
        """For a model of this dtype."""
        with loading(layer):
            if dtype not in HALVES:
                raise ValueError(f"it is packed where the model wants {dtype}; try dtype=torch.bfloat16")
            if HEADER in tensors:
                weight = _saved(tensors, device)
                if self.target or EMULATED.get() or gpu_arch():
                    weight = runnable(weight, self.target)
            else:
                tensors = {member: x.to(device, copy=True) for member, x in tensors.items()}
                weight = self.importer(layer, _with_narrow_scales(tensors, dtype), self.target)
            # A cast would round the scales of integers, which take either x.
            if weight.scheme is None or parse(weight._header).format.has_fp32_scales:
                weight = weight.to(dtype)
            require_fit(parse(weight._header), dtype, "pass dtype=torch.bfloat16")
        return weight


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
