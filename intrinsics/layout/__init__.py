"""Where elements live: in registers, in shared memory and in a preshuffled weight. No TileLang here."""

from .banks import VECTOR_BYTES, Access, Banks
from .bits import BitLayout, Index, ceil_div, powers, rows
from .partition import Partition
from .preshuffle import Codes, Preshuffle, code_blocks, contiguous_k, renumbered
from .swizzle import CORE_ROWS, HARDWARE_SPANS, Swizzle, hardware_swizzle, row_major_copy, solve
