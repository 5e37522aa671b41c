"""Modules on packed weights, and whole models of them."""

from .adapters.hook import watch_for_peft
from .conversion import convert
from .experts import Experts
from .module import Linear
from .parallel import ColumnParallelLinear, ExpertParallelExperts, RowParallelLinear, TensorParallelExperts
from .pretrained import from_pretrained

__all__ = [
    "ColumnParallelLinear",
    "ExpertParallelExperts",
    "Experts",
    "Linear",
    "RowParallelLinear",
    "TensorParallelExperts",
    "convert",
    "from_pretrained",
]

# Pickles name a class by its public path, which outlasts its module's.
Linear.__module__ = ColumnParallelLinear.__module__ = RowParallelLinear.__module__ = __name__
Experts.__module__ = TensorParallelExperts.__module__ = ExpertParallelExperts.__module__ = __name__

watch_for_peft()
