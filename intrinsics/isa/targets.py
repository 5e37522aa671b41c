"""The targets and their limits."""

from dataclasses import dataclass, replace

from ..layout.banks import Banks

MAX_CLUSTER = 8
"""The most blocks that every Hopper GPU takes in a cluster."""
_KB = 1024
_NVIDIA_BANKS = Banks(count=32, pairs=True)


@dataclass(frozen=True)
class Target:
    """`shared_bytes` is the most that one block may use. `processors` counts the SMs or CUs of a typical GPU.

    A GPU's architecture is named as a target is, without NVIDIA's suffix: "sm_90", "gfx942".
    """

    name: str
    shared_bytes: int
    processors: int
    features: frozenset[str]
    warp_size: int = 32
    banks: Banks = _NVIDIA_BANKS
    max_threads: int = 1024
    registers: int = 64 * _KB
    thread_registers: int = 255
    chiplets: int = 1
    """Each has an L2 of its own, and they take a grid's blocks in turn."""
    clusters: tuple[tuple[int, ...], ...] = ()
    """How many run at once: with one block to an SM and with two, for each size from 1."""
    bandwidth: int = 36
    """The gigabytes a second that memory has for each processor, at its peak."""
    mma_slowdown: int = 1
    """Against the architecture's tensor cores at their full rate."""

    def __repr__(self) -> str:
        return self.name

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def max_blocks(self) -> int:
        """In a launch. AMD counts a grid in threads."""
        return (2**31 - 1) // (self.max_threads if self.is_amd else 1)

    @property
    def arch(self) -> str:
        return self.name if self.is_amd else self.name.removesuffix("a")

    def runs_on(self, arch: str) -> bool:
        """Whether source for this target builds for a GPU. Only NVIDIA's without an `a` carry over to newer ones."""
        if self.is_amd or self.name.endswith("a") or not arch.startswith("sm_"):
            return arch == self.arch
        return int(arch[3:]) >= int(self.arch[3:])


_AMPERE = frozenset({"mma", "ldmatrix", "cp_async"})
_ADA = _AMPERE | {"fp8"}
_TMA = _ADA | {"stmatrix", "tma", "pdl"}
_H200_CLUSTERS = (132, 66, 39, 30, 22, 17, 15, 15), (264, 132, 79, 62, 47, 39, 32, 30)

# A 16-byte read serves lanes 0-3 with 20-23 (AMD's Composable Kernel manual). gfx950 adds 12-15 and 24-27, and
# has 64 banks for reads alone (measured in the HipKittens paper).
_AMD_BANKS = Banks(count=32, wide_read=(1, 2, 20))
_CDNA4_BANKS = Banks(count=64, wide_read=(1, 2, 12, 20), write_count=32)
_CDNA = Target("", 64 * _KB, 0, frozenset(), 64, _AMD_BANKS, registers=128 * _KB, thread_registers=512)
_RDNA = Target("", 64 * _KB, 0, frozenset(), 32, _AMD_BANKS, registers=96 * _KB, thread_registers=256)

TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 163 * _KB, 108, _AMPERE),
        Target("sm_86", 99 * _KB, 84, _AMPERE),
        Target("sm_89", 99 * _KB, 128, _ADA),
        Target("sm_90a", 227 * _KB, 132, _TMA | {"wgmma"}, clusters=_H200_CLUSTERS),
        Target("sm_100a", 227 * _KB, 148, _TMA | {"tcgen05"}),
        Target("sm_120", 99 * _KB, 170, _TMA),
        replace(_CDNA, name="gfx90a", processors=110, features=frozenset({"cdna2"})),
        replace(_CDNA, name="gfx942", processors=304, features=frozenset({"cdna3", "xf32", "fnuz"}), chiplets=8),
        replace(
            _CDNA,
            name="gfx950",
            shared_bytes=160 * _KB,
            processors=256,
            features=frozenset({"cdna3", "cdna4", "fp8"}),
            banks=_CDNA4_BANKS,
            chiplets=8,
        ),
        replace(_RDNA, name="gfx1100", processors=96, features=frozenset({"rdna3"})),
        replace(_RDNA, name="gfx1201", processors=64, features=frozenset({"rdna4", "fp8"}), banks=Banks(count=32)),
    )
}


def target_named(name: object) -> Target:
    if not isinstance(name, str):
        raise TypeError(f"a target is a string such as 'sm_90a', not {name!r}")
    target = TARGETS.get(name) or next((target for target in TARGETS.values() if target.arch == name), None)
    if target is None:
        raise ValueError(f"unsupported target {name!r}; use one of {', '.join(TARGETS)}")
    return target


def target_for(arch: str) -> Target | None:
    """The newest target that a GPU runs."""
    return next((target for target in reversed(TARGETS.values()) if target.runs_on(arch)), None)
