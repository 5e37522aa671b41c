"""Whether the calls are batch invariant."""

from typing import NoReturn

import torch
from torch.compiler import is_dynamo_compiling

is_invariant = False


class set_batch_invariant:
    """While it is on, a row of a call's result has the same bits for every M and in every position.

    It holds for the whole process, from this call on. As a context manager, it restores the previous mode at the end.
    """

    def __init__(self, mode: bool) -> None:
        if type(mode) is not bool:
            raise TypeError(f"mode must be True or False, not {mode!r}")
        self._previous = _exchange(mode)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _exchange(self._previous)

    def __call__(self, _: object) -> NoReturn:
        _exchange(self._previous)
        raise TypeError("set_batch_invariant is no decorator; use it in a with statement")


def _exchange(mode: bool) -> bool:
    global is_invariant
    if is_dynamo_compiling():  # It would put off the change until its graph has run.
        torch._dynamo.graph_break()  # noqa: SLF001
    previous, is_invariant = is_invariant, mode
    return previous
