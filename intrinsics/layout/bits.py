"""Maps between named indices that are linear over GF(2)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from operator import xor
from typing import Any, TypeAlias

Index: TypeAlias = Any
"""An int, a tensor of ints or a TIR expression."""

Point: TypeAlias = tuple[int, ...]


def powers(size: int, start: int = 1) -> list[int]:
    """The powers of two from `start` up to, but without, `size`."""
    return [1 << bit for bit in range(start.bit_length() - 1, (size - 1).bit_length())]


def power_of_two_in(number: int) -> int:
    """The largest power of two that divides `number`."""
    return number & -number


def ceil_div(number: Index, by: Index) -> Index:
    return (number + by - 1) // by


def rank(vectors: Sequence[int]) -> int:
    """The dimension of the space that these bit vectors span."""
    basis: list[int] = []
    for vector in vectors:
        for known in basis:
            vector = min(vector, vector ^ known)
        if vector:
            basis.append(vector)
    return len(basis)


@dataclass(frozen=True)
class BitLayout:
    """Says, for each bit of each input, which point it reaches. Any other input reaches the XOR of its bits' points.

    >>> quad = BitLayout.of(("row", "col"), lane=[(0, 2), (1, 0)], reg=[(0, 1)])
    >>> quad(lane=3, reg=1)
    (1, 3)
    """

    outputs: tuple[str, ...]
    inputs: tuple[tuple[str, tuple[Point, ...]], ...]

    @classmethod
    def of(cls, outputs: Sequence[str], /, **inputs: Sequence[Point]) -> "BitLayout":
        for name, bases in inputs.items():
            if any(len(point) != len(outputs) or min(point) < 0 for point in bases):
                raise ValueError(f"each basis of {name!r} needs one coordinate >= 0 for each of {outputs}, not {bases}")
        return cls(tuple(outputs), tuple((name, tuple(bases)) for name, bases in inputs.items()))

    @property
    def bases(self) -> dict[str, tuple[Point, ...]]:
        return dict(self.inputs)

    @property
    def points(self) -> list[Point]:
        """The bases of all inputs."""
        return [point for _, bases in self.inputs for point in bases]

    @property
    def shape(self) -> Point:
        """The extent of each output: the power of two that bounds it."""
        return tuple(1 << max((p[axis] for p in self.points), default=0).bit_length() for axis in self._axes)

    def size(self, name: str) -> int:
        """The extent of an input."""
        return 1 << len(self.bases.get(name, ()))

    def __call__(self, **indices: Index) -> tuple[Index, ...]:
        """Evaluates the map. An input that is left out is 0, and one past its extent wraps around.

        Neighbouring bits that move together become one `x // a % b * c`: TileLang recognises
        vectors and swizzles only in that spelling.
        """
        return tuple(sum(self._fields(axis, indices)) for axis in self._axes)

    def _fields(self, axis: int, indices: dict[str, Index]) -> Iterator[Index]:
        def feeds(bit: int) -> list[tuple[str, int]]:
            """The input bits that reach this output bit, each as its input and its distance from that bit."""
            given = [(name, bases) for name, bases in self.inputs if name in indices]
            return [(name, i - bit) for name, bases in given for i, p in enumerate(bases) if p[axis] >> bit & 1]

        for sources, run in groupby(range(self.shape[axis].bit_length() - 1), feeds):
            bits = list(run)
            if sources:
                terms = (indices[name] // (1 << bits[0] + shift) % (1 << len(bits)) for name, shift in sources)
                yield reduce(xor, terms) * (1 << bits[0])

    def compose(self, first: "BitLayout") -> "BitLayout":
        """Applies `first`, then this layout. Outputs of `first` feed the inputs of the same name."""
        for name, extent in zip(first.outputs, first.shape, strict=True):
            if extent > self.size(name):
                raise ValueError(f"cannot compose: {name!r} reaches {extent}, past its extent of {self.size(name)}")
        return BitLayout.of(
            self.outputs,
            **{
                name: [self(**dict(zip(first.outputs, point, strict=True))) for point in bases]
                for name, bases in first.inputs
            },
        )

    def invert(self) -> "BitLayout":
        """From a point to an input that reaches it; where several do, the one without repeated bits."""
        names = list(self.bases)
        # Gaussian elimination on pairs: a point, and the input that reaches it.
        pivots: list[tuple[Point, Point]] = []

        def eliminate(point: Point, source: Point) -> tuple[Point, Point]:
            for pivot, pivot_source in pivots:
                if _xor(point, pivot) < point:
                    point, source = _xor(point, pivot), _xor(source, pivot_source)
            return point, source

        for axis, (_, bases) in enumerate(self.inputs):
            for bit, point in enumerate(bases):
                pair = eliminate(point, _along(axis, 1 << bit, len(names)))
                if any(pair[0]):
                    pivots.append(pair)

        def preimage(point: Point) -> Point:
            rest, source = eliminate(point, (0,) * len(names))
            if any(rest):
                raise ValueError(f"cannot invert: no input reaches {dict(zip(self.outputs, point, strict=True))}")
            return source

        return BitLayout.of(
            names,
            **{
                output: [preimage(_along(axis, step, len(self.outputs))) for step in powers(self.shape[axis])]
                for axis, output in enumerate(self.outputs)
            },
        )

    def tile(self, count: int, *, along: str, by: str) -> "BitLayout":
        """Lays `count` copies side by side `along` an output. New high bits of the input `by` choose the copy."""
        if count < 1 or count != power_of_two_in(count):
            raise ValueError(f"a bit layout tiles by powers of two, not by {count}")
        axis = self.outputs.index(along)
        more = tuple(_along(axis, self.shape[axis] * step, len(self.outputs)) for step in powers(count))
        return BitLayout.of(self.outputs, **{**self.bases, by: self.bases.get(by, ()) + more})

    def transpose(self) -> "BitLayout":
        """The same map onto the transposed matrix."""
        return BitLayout.of(self.outputs, **{name: [point[::-1] for point in bases] for name, bases in self.inputs})

    @property
    def _axes(self) -> range:
        return range(len(self.outputs))


def _xor(left: Point, right: Point) -> Point:
    return tuple(map(xor, left, right))


def _along(axis: int, value: int, dimensions: int) -> Point:
    return tuple(value if other == axis else 0 for other in range(dimensions))


def lane_map(**inputs: Sequence[Point]) -> BitLayout:
    """A layout onto the rows and columns of a matrix."""
    return BitLayout.of(("row", "col"), **inputs)


def rows(size: int, start: int = 1) -> list[Point]:
    """Bases that walk down `size` rows, in steps of `start`."""
    return [(step, 0) for step in powers(size, start)]


def cols(size: int, start: int = 1) -> list[Point]:
    """Bases that walk along `size` columns, in steps of `start`."""
    return [(0, step) for step in powers(size, start)]
