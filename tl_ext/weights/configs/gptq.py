"""The `quant_method` "gptq"."""

import torch

from .. import checkpoint as check
from ..importers import from_gptq
from ..packed import PackedWeight
from ..zero_points import FORMATS, nibbles
from .dynamic import LayerSettings, rows
from .section import Importers, Section

Tensor = torch.Tensor


def importers(config: Section) -> Importers:
    version, quantizer = _version(config), _quantizer(config)
    settings = LayerSettings(config, lambda section: _version(section, FORMATS[version]))

    def imported(
        layer: str, target: str | None, /, qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None = None
    ) -> PackedWeight:
        if g_idx is None and rows(scales) > 1 and settings.is_on("desc_act", layer):
            raise ValueError("it has no g_idx, and the config's desc_act needs one")
        if (zero := _only_zero_point(qzeros, scales, version)) not in (None, 8) and settings.is_on("sym", layer):
            if zero == (9 if version == 1 else 7):
                form = FORMATS[version]
                raise ValueError(
                    f"its qzeros are those of version {3 - version}, and the checkpoint_format is {form!r}"
                )
            raise ValueError(f"its zero points are all {zero}, and the config's sym says that they are 8")
        size = settings.group_size(layer, 8 * rows(qweight), scales, has_index=g_idx is not None)
        return from_gptq(
            qweight, qzeros, scales, g_idx, version=version, group_size=size, quantizer=quantizer, target=target
        )

    return {"qweight": imported}


def _version(config: Section, *only: str) -> int:
    config.without("is_marlin_format")
    forms = only or FORMATS.values()
    form = config.one_of("checkpoint_format", *forms, default=config.values.get("format") or "gptq")
    config.one_of("format", form, default=form)
    return 2 if form == FORMATS[2] else 1


def _quantizer(config: Section) -> str | None:
    """It is one "package:version", or a list of them."""
    meta = config.values.get("meta")
    names = meta.get("quantizer") if isinstance(meta, dict) else None
    return str(names) if names else None


def _only_zero_point(qzeros: Tensor, scales: Tensor, version: int) -> int | None:
    """Zero points that vary are what the codes were rounded against, whatever `sym` says."""
    check.tensors({"qzeros": qzeros, "scales": scales})
    check.matrix("qzeros", qzeros, (torch.int32,))
    check.int4_scales("scales", scales)
    low, high = map(int, nibbles(qzeros)[:, : scales.shape[1]].aminmax())
    return (low + (version == 1)) % 16 if low == high else None
