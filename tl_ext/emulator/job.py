"""Runs a built program in a process of its own, on copies of the tensors, so that no fault can reach Python."""

import os
import re
import subprocess
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch

from .checks import Trace
from .translate import Translation

_LIMIT_VARIABLE = "TL_EXT_EMULATION_LIMIT"
_DEFAULT_LIMIT = 2**32
_SECONDS, _SECONDS_FOR_THE_DEFAULT_LIMIT = 20, 1200
"""After this much processor time, and the second's share for its work, a kernel counts as endless."""
_CHECKING = 3
"""A check gets this many times as long."""
_STOPPED_AT_A_FINDING = 3
_LARGEST_CLUSTER = 16


class Axis(NamedTuple):
    extent: int
    stride: int
    """In bytes."""
    box: int
    step: int
    lower: int
    upper: int
    """im2col walks by `step`, from `lower` to `upper` past the last element."""


@dataclass(frozen=True)
class TensorMap:
    """What TMA knows of a tensor. The innermost axis comes first."""

    tensor: str
    dtype: int
    """The driver's code."""
    is_im2col: bool
    span: int
    axes: tuple[Axis, ...]


Argument = str | bytes | TensorMap
"""A tensor's name, a scalar's bytes, or a map."""


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...]
    shared_bytes: int
    """Dynamic."""
    arguments: tuple[Argument, ...]
    work: int
    """Its multiply-adds and stores, at most."""
    starts_early: bool
    """Whether it is a programmatic dependent launch."""

    def __post_init__(self) -> None:
        if min(self.cluster) < 1 or prod(self.cluster) > _LARGEST_CLUSTER:
            raise ValueError(
                f"a cluster has from 1 to {_LARGEST_CLUSTER} blocks, and {self.kernel}'s is {self.cluster}"
            )
        if any(blocks % each for blocks, each in zip(self.grid, self.cluster, strict=True)):
            raise ValueError(f"{self.kernel}'s grid {self.grid} is no multiple of its cluster {self.cluster}")

    def all_at_once(self) -> "Launch":
        """For T.sync_grid. Only a cluster's blocks run together, so the grid becomes one."""
        if prod(self.cluster) > 1 or prod(self.grid) > _LARGEST_CLUSTER:
            raise RuntimeError(
                f"the emulator supports T.sync_grid only without clusters and in up to {_LARGEST_CLUSTER} blocks, "
                f"and {self.kernel}'s grid is {self.grid}"
            )
        return replace(self, cluster=self.grid) if prod(self.grid) else self


def require_within_limit(work: int) -> None:
    given = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_LIMIT)
    if not given.isdecimal():
        raise ValueError(f"{_LIMIT_VARIABLE} must be a whole number of multiply-adds, not {given!r}")
    if work > int(given):
        raise ValueError(
            f"this is about {work:.2g} multiply-adds, and the emulator takes {int(given):.2g}; "
            f"take a smaller shape, or set {_LIMIT_VARIABLE}={2 * work}"
        )


@dataclass(frozen=True, eq=False)
class Job:
    program: Path
    translation: Translation
    launches: Sequence[Launch]
    tensors: Mapping[str, torch.Tensor]
    work: int
    warp_size: int
    shared_limit: int

    def run(self) -> dict[str, int]:
        """Gives the bytes read of each tensor. They change only if every launch ends well."""
        with self._done(new=None) as (folder, copies):
            for path, part in copies.items():
                if len(part) and not torch.equal(
                    result := torch.from_file(str(path), size=len(part), dtype=torch.uint8), part
                ):
                    part.copy_(result)
            return self._reads(folder)

    def check(self, new: Collection[str]) -> Trace:
        """The `new` tensors hold nothing at the start. None changes."""
        with self._done(new) as (folder, _):
            return Trace.found_in(
                folder, list(self.tensors), self._reads(folder) if (folder / "reads").exists() else None
            )

    def _reads(self, folder: Path) -> dict[str, int]:
        return dict(zip(self.tensors, map(int, (folder / "reads").read_text().split()), strict=True))

    @contextmanager
    def _done(self, new: Collection[str] | None) -> Iterator[tuple[Path, dict[Path, torch.Tensor]]]:
        """Gives the folder that it ran in, and the tensors' files there. Unless `new` is None, it checks."""
        spans = {name: span(tensor) for name, tensor in self.tensors.items()}
        files = _files(spans)
        with tempfile.TemporaryDirectory(prefix="tl-ext-") as folder:
            copies = {Path(folder, str(files[name])): part for name, part in spans.items()}
            for path, part in copies.items():
                path.write_bytes(part.numpy().data)
            text = " ".join(map(str, self._description(spans, files, new)))
            try:
                done = subprocess.run(
                    [self.program], input=text, cwd=folder, stderr=subprocess.PIPE, text=True, check=False
                )
            except OSError as error:
                raise RuntimeError(
                    f"cannot start the emulation ({error}); delete that file, or set TL_EXT_CACHE_DIR"
                ) from None
            if done.returncode not in (0, _STOPPED_AT_A_FINDING):
                raise RuntimeError(done.stderr.strip() or f"the emulation was ended by signal {-done.returncode}")
            yield Path(folder), copies

    def _description(
        self, spans: Mapping[str, torch.Tensor], files: Mapping[str, int], new: Collection[str] | None
    ) -> Iterator[object]:
        """The words that the runtime's `main` reads."""
        checks = new is not None
        seconds = _SECONDS + self.work * _SECONDS_FOR_THE_DEFAULT_LIMIT // _DEFAULT_LIMIT
        yield from (int(checks), self.warp_size, seconds * (_CHECKING if checks else 1), self.shared_limit)
        yield from (self.translation.sites, len(spans))
        for name, tensor in self.tensors.items():
            yield from (re.sub(r"\W", "_", name), files[name], len(spans[name]), tensor.itemsize)
            yield int(name in (new or ()))
        yield len(self.launches)
        for launch in self.launches:
            yield from (self.translation.kernels.index(launch.kernel), *launch.grid, *launch.block, *launch.cluster)
            yield from (int(launch.starts_early), launch.shared_bytes, len(launch.arguments))
            for argument in launch.arguments:
                yield from _words(argument, list(spans))


def _words(argument: Argument, tensors: list[str]) -> Sequence[object]:
    if isinstance(argument, bytes):
        return "bits", int.from_bytes(argument, "little")
    if isinstance(argument, str):
        return "tensor", tensors.index(argument)
    kind = argument.dtype, int(argument.is_im2col), len(argument.axes), argument.span
    return "map", tensors.index(argument.tensor), *kind, *chain(*argument.axes)


def span(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes from a tensor's first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,)).view(torch.uint8)


def _files(spans: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """A tensor that is passed twice gets one file."""
    places = {name: (span.data_ptr(), span.data_ptr() + len(span)) for name, span in spans.items()}
    for name, (start, end) in places.items():
        for other, place in places.items():
            if place != (start, end) and max(start, place[0]) < min(end, place[1]):
                raise ValueError(f"the emulator cannot take {name} and {other}, which partly overlap; clone one")
    return {name: list(places.values()).index(place) for name, place in places.items()}
