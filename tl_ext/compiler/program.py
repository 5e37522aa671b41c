"""What our programs remember, as attributes of the PrimFunc."""

import json
from dataclasses import asdict, dataclass, field

from ..intrinsics.isa.targets import Target
from ._tilelang import PrimFunc

_ATTRIBUTE = "tl_ext"


@dataclass(frozen=True)
class Stamp:
    target: str | None = None
    output: str | None = None
    """The parameter that must overlap no other."""
    hints: dict[str, str] = field(default_factory=dict)
    """For a parameter, what to say when it has the wrong shape."""


def stamp(program: PrimFunc, target: Target, *, output: str, hints: dict[str, str]) -> PrimFunc:
    return program.with_attr(_ATTRIBUTE, json.dumps(asdict(Stamp(target.name, output, hints))))


def stamp_of(program: PrimFunc) -> Stamp:
    """Empty for a program that is not ours."""
    return Stamp(**json.loads(str(program.attrs.get(_ATTRIBUTE, "{}"))))
