"""How a fragment travels between a warp's registers and memory, in as few instructions as its lane map allows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Generic, Protocol, TypeVar

from .banks import VECTOR_BYTES, Access
from .bits import BitLayout, cols, lane_map, powers


class Instruction(Protocol):
    """A copy like ldmatrix: `registers` maps (lane, reg) to (addressing lane, column), in 16-bit elements."""

    @property
    def registers(self) -> BitLayout: ...


Copy = TypeVar("Copy", bound=Instruction)


@dataclass(frozen=True)
class Moves(Generic[Copy]):
    """A series of like instructions, each a matrix copy or, where `instruction` is None, a plain vector access."""

    instruction: Copy | None
    address: BitLayout
    """From (lane, move) to the (row, col) that the lane addresses."""
    width: int
    """The elements at each address."""
    registers: BitLayout
    """From (element, move) to the register that the element belongs in."""

    @property
    def count(self) -> int:
        return self.address.size("move")

    @property
    def elements(self) -> int:
        """Of one lane, in one move."""
        return self.registers.size("element")

    @property
    def run(self) -> int:
        """How many of a move's elements belong in consecutive registers."""
        in_place = takewhile(lambda pair: pair[1] == (1 << pair[0],), enumerate(self.registers.bases["element"]))
        return 1 << len(list(in_place))

    def access(self, itemsize: int, *, writes: bool) -> Access:
        return Access(self.address.bases["lane"], self.width * itemsize, writes)


def plan(fragment: BitLayout, itemsize: int, vector: int, instructions: Sequence[Copy] = ()) -> Moves[Copy]:
    """The first instruction that fits the fragment, or else the widest vectors, of at most `vector` elements."""
    if vector * itemsize == VECTOR_BYTES:
        for instruction in instructions:
            if moves := _by_instruction(fragment, itemsize, instruction):
                return moves
    return _by_vectors(fragment, vector)


def _by_instruction(fragment: BitLayout, itemsize: int, instruction: Copy) -> Moves[Copy] | None:
    """It fits if each 16 bytes that it takes from one address are consecutive in the fragment's matrix too."""
    ours, theirs = _in_bytes(fragment, itemsize), _in_bytes(instruction.registers, 2)
    if theirs.size("reg") > ours.size("reg"):
        return None
    memory = ours.compose(theirs.invert()).bases
    further = ours.bases["reg"][len(theirs.bases["reg"]) :]
    if list(memory["col"]) != cols(VECTOR_BYTES) or any(col % VECTOR_BYTES for _, col in memory["row"] + further):
        return None
    lanes, moves = ([(row, col // itemsize) for row, col in bases] for bases in (memory["row"], further))
    registers = [(reg,) for reg in powers(fragment.size("reg"))]
    cut = len(registers) - len(moves)
    return Moves(
        instruction,
        lane_map(lane=lanes, move=moves),
        VECTOR_BYTES // itemsize,
        BitLayout.of(("reg",), element=registers[:cut], move=registers[cut:]),
    )


def _by_vectors(fragment: BitLayout, vector: int) -> Moves[Copy]:
    register_of = {point: (1 << bit,) for bit, point in enumerate(fragment.bases["reg"])}
    along = list(takewhile(register_of.__contains__, cols(vector)))
    rest = [point for point in register_of if point not in along]
    return Moves(
        None,
        lane_map(lane=fragment.bases["lane"], move=rest),
        1 << len(along),
        BitLayout.of(("reg",), element=[register_of[p] for p in along], move=[register_of[p] for p in rest]),
    )


def _in_bytes(fragment: BitLayout, itemsize: int) -> BitLayout:
    lanes, registers = ([(row, col * itemsize) for row, col in fragment.bases[name]] for name in ("lane", "reg"))
    return lane_map(lane=lanes, reg=cols(itemsize) + registers)
