"""The targets and their limits."""

from dataclasses import dataclass

from ..layout.banks import Banks

_KB = 1024


@dataclass(frozen=True)
class Target:
    """`shared_bytes` is the most that one block may use. `processors` counts the SMs of a typical card."""

    name: str
    capability: tuple[int, int]
    shared_bytes: int
    processors: int
    features: frozenset[str]
    warp_size: int = 32
    banks: Banks = Banks(count=32, width=4)  # noqa: RUF009 (frozen)
    max_threads: int = 1024
    registers: int = 64 * _KB
    thread_registers: int = 255

    def __str__(self) -> str:
        return self.name

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """Whether source for this target builds for a card. Instructions of an `a` target exist on that one alone."""
        return capability == self.capability or (capability > self.capability and not self.name.endswith("a"))


_AMPERE = frozenset({"mma", "ldmatrix", "cp_async"})
_ADA = _AMPERE | {"fp8"}
_TMA = _ADA | {"stmatrix", "tma"}

TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", (8, 0), 163 * _KB, 108, _AMPERE),
        Target("sm_86", (8, 6), 99 * _KB, 84, _AMPERE),
        Target("sm_89", (8, 9), 99 * _KB, 128, _ADA),
        Target("sm_90a", (9, 0), 227 * _KB, 132, _TMA | {"wgmma"}),
        Target("sm_100a", (10, 0), 227 * _KB, 148, _TMA),
        Target("sm_120", (12, 0), 99 * _KB, 170, _TMA),
    )
}


def target_named(name: object) -> Target:
    if not isinstance(name, str):
        raise TypeError(f"a target is a string such as 'sm_90a', not {name!r}")
    target = TARGETS.get(name) or TARGETS.get(name + "a")
    if target is None:
        raise ValueError(f"unsupported target {name!r}; use one of {', '.join(TARGETS)}")
    return target


def target_for(capability: tuple[int, int]) -> Target | None:
    """The newest target that a card runs."""
    return max((t for t in TARGETS.values() if t.runs_on(capability)), key=lambda t: t.capability, default=None)
