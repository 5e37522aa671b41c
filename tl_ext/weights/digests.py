"""Hashes tensors' bytes in pieces, so that every core can take a share."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from ..formats.ranges import has_values

Tensor = torch.Tensor
Piece = NDArray[np.uint8]
_PIECE_BYTES = 2**20
"""Part of the format. A piece that was just copied is still in its core's cache."""
_TRANSFER_BYTES = 64 * _PIECE_BYTES


def digest_of(x: Tensor) -> str:
    """Of a contiguous tensor's bytes. Those on a GPU come to the host a part at a time."""
    if x.is_cpu or not has_values(x):
        return _digests([x])[0]
    parts = _bytes(x).split(_TRANSFER_BYTES)
    return _joined([digest for part in parts for digest in _hashed(_pieces(part.cpu()))])


def copied(mapped: Mapping[str, Tensor], device: torch.device) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Copies of a file's tensors, whose own pages would change or vanish with it, and their digests."""
    sources = list(mapped.values())
    if device.type == "cpu":
        copies = [_empty_like(x) for x in sources]
        digests = _digests(sources, copies)
    else:
        beside = _started(_digests, [sources], 1)
        copies, digests = [x.to(device) for x in sources], next(beside)
    return dict(zip(mapped, copies, strict=True)), dict(zip(mapped, digests, strict=True))


def _empty_like(x: Tensor) -> Tensor:
    """NumPy asks for huge pages, which halves a copy's time."""
    if not x.numel():
        return torch.empty_like(x)
    return torch.from_numpy(np.empty(x.nbytes, np.uint8)).view(x.dtype).view(x.shape)


def _digests(tensors: Sequence[Tensor], copies: Sequence[Tensor] = ()) -> list[str]:
    """Of contiguous tensors on the host. It fills their `copies` on the way, so memory is read once."""
    pieces = [_pieces(x) for x in tensors]
    digests = iter(_hashed(list(chain(*pieces)), list(chain(*map(_pieces, copies)))))
    return [_joined(list(islice(digests, len(each)))) for each in pieces]


def _bytes(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def _pieces(x: Tensor) -> list[Piece]:
    if not x.numel() or not has_values(x):
        return [np.empty(0, np.uint8)]
    data = _bytes(x).numpy()
    return [data[start : start + _PIECE_BYTES] for start in range(0, data.size, _PIECE_BYTES)]


def _hashed(pieces: Sequence[Piece], copies: Sequence[Piece] = ()) -> list[str]:
    def hashed(index: int) -> str:
        if copies:
            copies[index][:] = pieces[index]
        digest = xxhash.xxh3_64()
        digest.update((copies or pieces)[index].data)  # Unlike the one-shot call, it lets go of the GIL.
        return digest.hexdigest()

    threads = min(torch.get_num_threads(), sum(piece.size for piece in pieces) // (4 * _PIECE_BYTES))
    if threads < 2:
        return [hashed(index) for index in range(len(pieces))]
    runs = np.array_split(np.arange(len(pieces)), 2 * threads)  # Neighbours share huge pages.
    return list(chain(*_started(lambda run: [hashed(index) for index in run], runs, torch.get_num_threads())))


def _started(function: Callable[[Any], list[str]], items: Sequence[Any], threads: int) -> Iterator[list[str]]:
    try:
        return _pool(os.getpid(), threads).map(function, items)
    except RuntimeError:  # Pools take no work once Python is exiting, when a program may still save.
        return map(function, items)


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """Starting threads takes as long as hashing a layer. A forked process has none of its parent's."""
    return ThreadPoolExecutor(threads)


def _joined(digests: list[str]) -> str:
    return digests[0] if len(digests) == 1 else xxhash.xxh3_64_hexdigest("".join(digests).encode())
