"""A model of the machine's time for a launch. `scripts/fit-cost-model.py` fits its constants.

Its arithmetic also takes tensors, which hold many launches at once.
"""

from typing import Any, NamedTuple

from .demand import Demand


class Constants(NamedTuple):
    """Each but the last is the nanoseconds for one unit of a `Demand`'s count."""

    launch: float
    wave: float
    memory: float
    reread: float
    round_trip: float
    load: float
    tensor: float
    word: float
    shared: float
    pause: float
    exchange: float
    rank: float
    transpose: float
    overlap: float
    """The order of the norm that joins what goes on at once, so that each part holds the slowest up a little."""


FITTED = Constants(
    launch=804.0,
    wave=1080.0,
    memory=1.01,
    reread=0.186,
    round_trip=250.0,
    load=0.346,
    tensor=0.484,
    word=2.47,
    shared=0.599,
    pause=181.0,
    exchange=3.1,
    rank=190.0,
    transpose=1.24,
    overlap=2.41,
)


def nanoseconds(demand: Demand, c: Constants = FITTED) -> Any:
    at_once = (
        c.memory * demand.memory + c.reread * demand.reread,
        c.load * demand.loads,
        c.load * demand.uncoalesced,
        c.tensor * demand.tensor + c.word * demand.words,
        c.shared * demand.shared,
        c.round_trip * demand.round_trips + c.load * demand.awaited_loads + c.word * demand.awaited_words,
        c.pause * demand.pauses + c.word * demand.own_words,
    )
    at_the_end = c.exchange * demand.exchanged + c.rank * demand.ranks + c.transpose * demand.transposed
    in_turn = c.launch * demand.launches + c.wave * demand.waves + at_the_end
    return in_turn + sum(part**c.overlap for part in at_once) ** (1 / c.overlap)
