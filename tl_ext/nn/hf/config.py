"""What transformers takes as `quantization_config`, and writes to config.json."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from ...formats import GroupSize, format_named
from ..layers import Filter, require_filter

METHOD = "tl_ext"


@dataclass(repr=False)
class TlExtConfig(QuantizationConfigMixin):
    """Has `from_pretrained` convert each linear layer as it loads. The arguments are those of `tl_ext.nn.convert`."""

    scheme: str | None = None
    _: KW_ONLY
    filter: Filter | None = None
    group_size: GroupSize = "auto"
    symmetric: bool = True
    target: str | None = None
    quant_method: str = field(default=METHOD, init=False)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        require_filter(self.filter)
        if self.scheme is not None:
            format_named(self.scheme)

    def to_dict(self) -> dict[str, Any]:
        """A folder needs no more, since each packed weight describes itself."""
        return {"quant_method": METHOD}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        options = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(options, return_unused_kwargs, **kwargs)  # type: ignore[no-untyped-call]
