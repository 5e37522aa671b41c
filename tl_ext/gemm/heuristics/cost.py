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
    miss: float
    tensor: float
    word: float
    shared: float
    pause: float
    exchange: float
    overlap: float
    """The order of the norm that joins what goes on at once, so that each part holds the slowest up a little."""


FITTED = Constants(
    launch=646.0,
    wave=1210.0,
    memory=0.987,
    reread=0.241,
    round_trip=336.0,
    load=0.307,
    miss=0.5,
    tensor=0.461,
    word=2.45,
    shared=0.671,
    pause=157.0,
    exchange=5.63,
    overlap=2.34,
)


def nanoseconds(demand: Demand, c: Constants = FITTED) -> Any:
    at_once = (
        c.memory * demand.memory + c.reread * demand.reread,
        c.load * demand.loads + c.miss * demand.misses,
        c.load * demand.uncoalesced,
        c.tensor * demand.tensor + c.word * demand.words,
        c.shared * demand.shared,
        c.round_trip * demand.round_trips + c.load * demand.awaited_loads + c.word * demand.awaited_words,
        c.pause * demand.pauses + c.word * demand.own_words,
    )
    in_turn = c.launch * demand.launches + c.wave * demand.waves + c.exchange * demand.exchanged
    return in_turn + sum(part**c.overlap for part in at_once) ** (1 / c.overlap)
