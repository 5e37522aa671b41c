"""One file for each weight format, which owns all of it: its quantiser, its bytes, its slicing and its decoding."""

from .base import FORMATS, PLAIN, GroupSize, MainloopStep, Parts, ScaleTile, WeightFormat
from .fp4 import Mxfp4, Nvfp4
from .fp8 import WeightOnlyFp8
from .fp8_block import Fp8Block
from .header import Header
from .integers import Int4, WeightOnlyInt8
from .w8a8 import Fp8, Int8

FORMATS.update({each.scheme: each for each in (Int4, Mxfp4, Nvfp4, WeightOnlyInt8, WeightOnlyFp8, Int8, Fp8, Fp8Block)})


def format_named(scheme: object) -> type[WeightFormat]:
    if not isinstance(scheme, str) or scheme not in FORMATS:
        raise ValueError(f"scheme must be one of {', '.join(FORMATS)}, not {scheme!r}")
    return FORMATS[scheme]
