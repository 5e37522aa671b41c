"""A model of the machine's time for a launch. `scripts/fit-cost-model.py` fits its constants.

Its arithmetic also takes tensors, which hold many launches at once.
"""

from typing import Any, NamedTuple

from .demand import Demand


class Constants(NamedTuple):
    """Each is the nanoseconds for one of a `Demand`'s units, but for the last."""

    launch: float
    wave: float
    memory: float
    round_trip: float
    tensor_clock: float
    power: float
    shared_clock: float
    loaded_clock: float
    uncoalesced_clock: float
    decoded_word: float
    pause: float
    exchanged_clock: float
    peer: float
    overlap: float
    """The order of the norm that joins what goes on at once. Parts that are nearly the slowest hold it up a little."""


FITTED = Constants(900, 1200, 0.56, 1000, 0.476, 0.23, 0.85, 0.35, 0.7, 2.2, 170, 4.1, 300, 4.3)


def nanoseconds(demand: Demand, c: Constants = FITTED) -> Any:
    at_once = (
        c.memory * demand.memory,
        c.round_trip * demand.round_trips,
        c.tensor_clock * demand.tensor + c.decoded_word * demand.words,
        c.tensor_clock * demand.own_tensor + c.pause * demand.pauses,
        c.power * demand.mean_tensor,
        c.shared_clock * demand.shared,
        c.loaded_clock * demand.loaded,
        c.uncoalesced_clock * demand.uncoalesced,
    )
    in_turn = c.launch * demand.launches + c.wave * demand.waves + c.exchanged_clock * demand.exchanged
    return in_turn + c.peer * demand.peers + sum(part**c.overlap for part in at_once) ** (1 / c.overlap)
