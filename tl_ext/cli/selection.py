"""The shapes that the options of `bench` and `tune` ask for."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..bench.bands import PER_BAND, draw_ms
from ..bench.experts import Experts
from ..gemm import Shape
from . import shapes
from .models import Layers, experts_of, layers_of

LARGE = [Shape(*[size] * 3) for size in (2048, 4096, 8192)] + [Shape(4096, 28672, 4096), Shape(8192, 8192, 1024)]
MODELS: dict[str, Layers] = {
    "llama-3-8b": {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)},
    "llama-3-70b:8": {"qkv": (1280, 8192), "o": (8192, 1024), "gate_up": (7168, 8192), "down": (8192, 3584)},
    "qwen2.5-1.5b": {"qkv": (2048, 1536), "o": (1536, 1536), "gate_up": (17920, 1536), "down": (1536, 8960)},
    "deepseek-v3": {"qkv_a": (2112, 7168), "o": (7168, 16384)},
}
"""`linear`'s default. Their configs are in benchmarks/models."""

Named = dict[Shape, str]
"""Each with the name of its layer, which may be empty."""


@dataclass(frozen=True)
class Selection:
    """None stands for an option that was not given."""

    m: int | None
    n: int | None
    k: int | None
    file: Path | None
    models: Sequence[str] | None
    tensor_parallel: int | None
    seed: int | None
    per_band: int | None

    def named(self) -> Named:
        """Empty, if the options name no shapes."""
        missing = (self.m, self.n, self.k).count(None)
        if missing not in (0, 3) or sum(map(bool, (not missing, self.file, self.models))) > 1:
            raise ValueError("give all of -m, -n and -k, or --shapes, or --model, or none of them")
        if self.tensor_parallel and not self.models:
            raise ValueError("--tensor-parallel shards a model; name one with --model")
        if self.models:
            return self._swept((name, layers_of(path, ranks)) for name, path, ranks in map(self._model, self.models))
        if self.file:
            return dict.fromkeys(shapes.read(self.file, self._draw if self._asks_to_draw else None), "")
        return {} if missing else self._fixed([Shape(self.m, self.n, self.k)])

    def experts(self) -> dict[str, tuple[Experts, list[int]]]:
        """By each model's name, with the counts of tokens."""
        if not self.models or self.file or (self.n, self.k) != (None, None):
            raise ValueError("moe takes its layers from --model, and may have one count of tokens from -m")
        if self.m is not None and (self._asks_to_draw or self.m < 1):
            raise ValueError("-m must be at least 1, and leaves nothing for --seed and --per-band to draw")
        found = {name: experts_of(path, ranks) for name, path, ranks in map(self._model, self.models)}
        return {name: (e, [self.m] if self.m else self._draw(e.inner, e.hidden)) for name, e in found.items()}

    def default_layers(self) -> Named:
        return self._swept(MODELS.items())

    def default_large(self) -> Named:
        return self._fixed(LARGE)

    @property
    def _asks_to_draw(self) -> bool:
        return (self.seed, self.per_band) != (None, None)

    def _draw(self, n: int, k: int) -> list[int]:
        return draw_ms(n, k, self.seed or 0, self.per_band or PER_BAND)

    def _fixed(self, chosen: Sequence[Shape]) -> Named:
        if self._asks_to_draw:
            raise ValueError("--seed and --per-band draw Ms for layers; name those with --model or --shapes")
        for shape in chosen:
            shape.require_within_limits()
        return dict.fromkeys(chosen, "")

    def _swept(self, models: Iterable[tuple[str, Layers]]) -> Named:
        """Layers of one shape are taken once."""
        found: Named = {}
        for model, layers in models:
            for name, (n, k) in layers.items():
                for m in self._draw(n, k):
                    (shape := Shape(m, n, k)).require_within_limits()
                    found.setdefault(shape, f"{model} {name}")
        return found

    def _model(self, given: str) -> tuple[str, Path, int]:
        """Its name, its config and its ranks, from PATH or PATH:RANKS."""
        place, colon, count = given.rpartition(":")
        if not (colon and count.isdecimal()) or os.path.exists(given):  # noqa: PTH110 - Path raises for a long name.
            place, count = given, str(self.tensor_parallel or 1)
        path, ranks = Path(place).expanduser(), int(count)
        if ranks < 1:
            raise ValueError(f"a model needs at least one rank, unlike {given}")
        if os.path.isdir(path):  # noqa: PTH112
            path /= "config.json"
        name = path.absolute().parent.name if path.name == "config.json" else path.stem
        return name + f":{ranks}" * (ranks > 1), path, ranks
