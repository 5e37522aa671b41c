"""The run-time arguments of a GEMM that serves every shape."""

from typing import Annotated, Any, NamedTuple, get_type_hints

from ..intrinsics.isa import DType

Int32 = Annotated[Any, "int32"]
Int64 = Annotated[Any, "int64"]


class GemmArgs(NamedTuple):
    """Addresses and ints on the host, and variables in the kernel, which leaves out those that it does not use."""

    A: Annotated[Any, "*{a}"] = None
    B: Annotated[Any, "*{b}"] = None
    C: Annotated[Any, "*{out}"] = None
    Partials: Annotated[Any, "*{accum}"] = None
    """Of split K."""
    m: Int32 = 0
    n: Int32 = 0
    k: Int32 = 0
    outputs: Int32 = 0
    """The columns of C, if B is gated. Then `n` counts B's stored rows."""
    batches: Int32 = 1
    splits: Int32 = 1
    row_tiles: Int32 = 1
    width: Int32 = 0
    """The tiles along M, and the rows of the widest."""
    cluster: Int32 = 1
    """Its blocks, on Hopper's persistent schedule. They split K, or else multicast B."""
    blocks: Int32 = 1
    """The most in a persistent schedule's grid, which follows from the GPU's SMs."""
    a_batches: Int32 = 1
    """1 if one A serves every batch."""
    a_batch: Int64 = 1
    """A's and B's strides count 16-byte vectors. A preshuffled B has no rows, and its batches are experts."""
    a_row: Int64 = 1
    b_batches: Int32 = 1
    b_batch: Int64 = 1
    b_row: Int64 = 1
    c_row: Int64 = 1
    """In vectors if C is aligned, and else in elements."""
    AScales: Annotated[Any, "*float32"] = None
    a_scales_row: Int64 = 0
    a_scales_group: Int64 = 0
    BScales: Annotated[Any, "*{scale}"] = None
    RowScales: Annotated[Any, "*float32"] = None
    """B's that change along K, and those that hold for a whole row."""
    Bias: Annotated[Any, "*{out}"] = None
    WideBias: Annotated[Any, "*{wide}"] = None
    bias: Int32 = 0
    """Which of those two there is, or 0."""
    activation: Int32 = 0
    """Which of the GEMM's `activations` to apply, from 1, or 0."""
    Tiles: Annotated[Any, "*int32"] = None
    """From here on, they are a grouped kernel's. This is the table that `gemm.grouping` describes."""
    Tokens: Annotated[Any, "*int32"] = None
    """The row of A for each of C's, if gathered."""
    waits: Int32 = 1
    """0 if the kernel before it has let it start only once those are written."""
    expert: Int32 = 0
    """No argument: an epilogue finds its work tile's here."""


def signature(is_grouped: bool, **dtypes: DType) -> dict[str, str]:
    """Each argument's type, given the dtypes that the pointers name."""
    names = {name: dtype.storage for name, dtype in dtypes.items()}
    hints = get_type_hints(GemmArgs, include_extras=True)
    fields = GemmArgs._fields[: GemmArgs._fields.index("expert" if is_grouped else "Tiles")]
    return {name: hints[name].__metadata__[0].format(**names) for name in fields}
