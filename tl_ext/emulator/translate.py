"""Turns generated source into C++ for the host. Only declarations and assembly change, and lines keep their numbers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from ..portable import without_includes
from .asm import without_assembly

_OWN_HEADER = re.compile(r"^#ifndef TL_EXT_NVIDIA_H$.*?^#endif  // TL_EXT_NVIDIA_H$", re.MULTILINE | re.DOTALL)
"""It is inline assembly, and the runtime has the same functions."""
_KERNEL = re.compile(r'^extern "C" __global__ [^\n]*?(\w+)\([^()]*\) \{$.*?^\}', re.MULTILINE | re.DOTALL)
_ARRAY = re.compile(
    r"^(?P<indent> +)(?:extern )?(?P<shared>__shared__ )?(?:(?:__align__|alignas)\((?P<alignment>\d+)\) )?"
    r"(?P<type>\w[\w: ]*) (?P<name>\w+)\[(?P<count>\d*)\];$",
    re.MULTILINE,
)
_PART = re.compile(r"void\* (?P<name>\w+) = \(\(void\*\)\(\(char\*\)buf_dyn_shmem \+ (?P<offset>\d+)\)\);")
_UNROLL = re.compile(r"^ *#pragma (?:no)?unroll\b.*", re.MULTILINE)
"""clang wants a loop right after it, where a check puts a statement."""
_LOADED_POINTER = re.compile(r"^ *void\* (\w+) = \(\*\(void\* ?\*\)\(&", re.MULTILINE)
"""What T.make_tensor makes of an integer. It would be an address in Python's process."""
_EVERYTHING = 2**30


@dataclass(frozen=True)
class Part:
    """A buffer within a kernel's dynamic shared memory."""

    bytes: int | None
    itemsize: int


@dataclass(frozen=True)
class Translation:
    text: str
    kernels: list[str]
    sites: int
    """The declarations of arrays."""


def translate(source: str, parts: Mapping[str, Sequence[Part]]) -> Translation:
    """Each kernel's `parts` come in the order of its source."""
    source = _OWN_HEADER.sub(lambda found: "\n" * found[0].count("\n"), source)
    if found := _LOADED_POINTER.search(source):
        raise RuntimeError(f"the emulator does not support a tensor at an address that is a number, as {found[1]} is")
    sites, kernels, remaining = count(), list[str](), {name: iter(each) for name, each in parts.items()}

    def array(match: re.Match[str]) -> str:
        site, item = f'{next(sites)}, "{match["name"]}"', f"sizeof({match['type']})"
        if not match["shared"]:
            call = f"registers({site}, {match['count']} * {item}, {item})"
        elif match["count"]:
            call = f"static_shared({site}, {match['count']} * {item}, {item}, {match['alignment'] or item})"
        else:
            call = f"dynamic_shared({site}, 0, {_EVERYTHING}, {item})"
        return f"{match['indent']}auto* const {match['name']} = ({match['type']}*)emu::{call};"

    def part(match: re.Match[str]) -> str:
        known = next(remaining[kernels[-1]])
        place = f"{match['offset']}, {known.bytes or _EVERYTHING}, {known.itemsize}"
        return f'void* {match["name"]} = emu::dynamic_shared({next(sites)}, "{match["name"]}", {place});'

    def kernel(match: re.Match[str]) -> str:
        kernels.append(match[1])
        return _PART.sub(part, _ARRAY.sub(array, match[0])).replace(" return;", " return emu::leave();")

    text = _KERNEL.sub(kernel, without_assembly(without_includes(_UNROLL.sub("", source))))
    calls = "".join(f"  if (kernel == {i}) emu::call(::{name}, arguments);\n" for i, name in enumerate(kernels))
    return Translation(
        f"{text}\nvoid emu::enter(int kernel, void* const* arguments) {{\n{calls}}}\n", kernels, next(sites)
    )
