"""A model of the machine's time for a launch. `scripts/fit-cost-model.py` fits its constants.

Its arithmetic also takes tensors, which hold many launches at once.
"""

from typing import Any, NamedTuple

from .demand import Demand


class Constants(NamedTuple):
    """Each but the last is the nanoseconds for one unit of a `Demand`'s count."""

    launch: float
    setup: float
    wave: float
    memory: float
    round_trip: float
    load: float
    tensor: float
    word: float
    shared: float
    pause: float
    exchange: float
    rank: float
    transpose: float
    start: float
    piece: float
    product: float
    fragment: float
    decoding: float
    barrier: float
    overlap: float
    """The order of the norm that joins what goes on at once, so that each part holds the slowest up a little."""


FITTED = Constants(
    launch=881.0,
    setup=178.0,
    wave=858.0,
    memory=0.945,
    round_trip=512.0,
    load=0.406,
    tensor=0.439,
    word=2.07,
    shared=0.629,
    pause=124.0,
    exchange=4.22,
    rank=163.0,
    transpose=0.52,
    start=648.0,
    piece=12.1,
    product=0.302,
    fragment=0.339,
    decoding=2.32,
    barrier=67.3,
    overlap=2.35,
)


def nanoseconds(demand: Demand, c: Constants = FITTED) -> Any:
    beside_products = c.fragment * demand.fragments + c.decoding * demand.decoded
    at_once = (
        c.product * demand.products + beside_products + c.barrier * demand.barriers,
        c.memory * demand.memory,
        c.load * demand.loads,
        c.load * demand.uncoalesced,
        c.tensor * demand.tensor + c.word * demand.words,
        c.shared * demand.shared,
        c.round_trip * demand.round_trips + c.load * demand.awaited_loads + c.word * demand.awaited_words,
        c.pause * demand.pauses + c.word * demand.own_words,
    )
    at_the_end = c.exchange * demand.exchanged + c.rank * demand.ranks + c.transpose * demand.transposed
    at_the_end += c.piece * demand.pieces + c.start * demand.starts
    in_turn = c.launch * demand.launches + c.setup * demand.setups + c.wave * demand.waves + at_the_end
    return in_turn + sum(part**c.overlap for part in at_once) ** (1 / c.overlap)
