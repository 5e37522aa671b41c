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
    overlap: float
    """The order of the norm that joins what goes on at once, so that each part holds the slowest up a little."""


FITTED = Constants(
    launch=609.0,
    wave=1320.0,
    memory=0.994,
    reread=0.257,
    round_trip=343.0,
    load=0.307,
    tensor=0.488,
    word=2.45,
    shared=0.657,
    pause=156.0,
    exchange=5.64,
    overlap=2.46,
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
    in_turn = c.launch * demand.launches + c.wave * demand.waves + c.exchange * demand.exchanged
    return in_turn + sum(part**c.overlap for part in at_once) ** (1 / c.overlap)
