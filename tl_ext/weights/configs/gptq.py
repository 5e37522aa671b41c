"""The `quant_method` "gptq"."""

import torch

from ..importers.integers import BITS, from_gptq, gptq_bits_and_k
from ..packed import PackedWeight
from ..zero_points import FORMATS, fields
from .dynamic import LayerSettings
from .section import Importers, Section

Tensor = torch.Tensor


def importers(config: Section) -> Importers:
    version, quantizer = version_of(config), _quantizer(config)
    settings = LayerSettings(config, BITS, lambda section: version_of(section, FORMATS[version]))

    def imported(
        layer: str, target: str | None, /, qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None = None
    ) -> PackedWeight:
        bits, k = gptq_bits_and_k(qweight, qzeros, scales, g_idx)
        if bits not in settings.choices["bits"]:
            raise ValueError(f"its tensors have {bits} bits, which the config's bits gives no layer")
        if g_idx is None and len(scales) > 1 and settings.is_on("desc_act", layer):
            raise ValueError("it has no g_idx, and the config's desc_act needs one")
        zero, middle = _only_zero_point(qzeros, scales.shape[1], bits, version), 2 ** (bits - 1)
        if zero not in (None, middle) and settings.is_on("sym", layer):
            if zero == (middle + 1 if version == 1 else middle - 1):
                form = FORMATS[version]
                raise ValueError(
                    f"its qzeros are those of version {3 - version}, and the checkpoint_format is {form!r}"
                )
            raise ValueError(f"its zero points are all {zero}, and the config's sym says that they are {middle}")
        size = settings.group_size(layer, k, scales, has_index=g_idx is not None)
        return from_gptq(
            qweight, qzeros, scales, g_idx, version=version, group_size=size, quantizer=quantizer, target=target
        )

    return {"qweight": imported}


def version_of(config: Section, *only: str) -> int:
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


def _only_zero_point(qzeros: Tensor, n: int, bits: int, version: int) -> int | None:
    """Zero points that vary are what the codes were rounded against, whatever `sym` says."""
    low, high = map(int, fields(qzeros, bits)[:, :n].aminmax())
    return (low + (version == 1)) % (1 << bits) if low == high else None
