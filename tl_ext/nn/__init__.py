"""Modules on packed weights, and whole models of them."""

from .conversion import convert
from .module import Linear
from .parallel import ColumnParallelLinear, RowParallelLinear
from .pretrained import from_pretrained

__all__ = ["ColumnParallelLinear", "Linear", "RowParallelLinear", "convert", "from_pretrained"]

# Pickles name a class by its public path, which outlasts its module's.
Linear.__module__ = ColumnParallelLinear.__module__ = RowParallelLinear.__module__ = __name__
