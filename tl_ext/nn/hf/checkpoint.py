"""The tensors in a model's folder."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ...weights.configs import MARKS

Tensor = torch.Tensor
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
HEADER = "weight.header"
"""Of a layer that we packed."""
KV_CACHE = (
    r"\.(([qkv]|kv)_(scale|global_scale|zero_point)|q_max|prob_(output_)?scale"
    r"|[qkv]_proj\.output_(scale|zero_point)|[kv]_proj\.[kv]_bias)$"
)
"""The tensors with which a server may quantise attention and its cache. Ours keep 16 bits."""
_FUSED_MARKS = "_proj_blocks", "_proj_scale_inv"
_VARIANT = re.compile(r"(consolidated)|model\.(?!safetensors)(\w+)|")
"""Files that hold the model once more: in Mistral's own names, or as one of transformers' variants, such as fp16."""


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor in a file. To transformers it is a slice of safetensors, which `[...]` reads."""

    file: Path
    key: str
    meta: Tensor
    end: int
    """Of its bytes in the file."""

    def __getitem__(self, _: object) -> Tensor:
        """It is mapped anew, so the file's pages leave this process with it. It would change with the file."""
        data = torch.from_file(str(self.file), False, self.end, dtype=torch.uint8, device="cpu")
        data = data[self.end - self.meta.nbytes :]
        return (data.clone() if self.end % self.meta.itemsize else data).view(self.meta.dtype).view(self.meta.shape)


class Checkpoint:
    def __init__(self, files: Iterable[str | Path]) -> None:
        paths = [Path(file) for file in files]
        if not paths or any(path.suffix != ".safetensors" for path in paths):
            raise ValueError("tl-ext reads weights only from safetensors files")
        folder = paths[0].parent
        if (folder / ADAPTER).exists():
            require_peft(folder)
        elif adapter := next(folder.glob("adapter_model.*"), None):
            raise ValueError(f"{adapter} is an adapter's, and has no {ADAPTER} beside it; add that, or move it away")
        known = {*paths, folder / ADAPTER_WEIGHTS}
        beside = [path for path in sorted(folder.glob("[!.]*.safetensors")) if path not in known]
        found = _opened([*paths, *(path for path in beside if _variant(path) == _variant(paths[0]))])
        self.tensors = {key: stored for key, stored in found.items() if stored.file in paths}
        self.strays = {key: stored for key, stored in found.items() if stored.file not in paths}
        """Those in files that transformers does not read."""

    @property
    def is_quantised(self) -> bool:
        """By another package."""
        return any(key.rpartition(".")[2] in MARKS or key.endswith(_FUSED_MARKS) for key in self.tensors)

    def packed_layers(self) -> dict[str, dict[str, Stored]]:
        """The tensors of each layer that is packed or quantised already, all but its bias and the KV cache's."""
        layers: dict[str, dict[str, Stored]] = defaultdict(dict)
        for key, stored in self.tensors.items():
            layer, member = re.findall(r"(?s)(.*?)\.?(weight\.data|weight\.header|[^.]*)\Z", key)[0]
            if member != "bias" and not re.search(KV_CACHE, key):
                layers[layer][member] = stored
        return {layer: members for layer, members in layers.items() if members.keys() & {*MARKS, HEADER}}


def require_peft(folder: str | Path) -> None:
    """Without it, transformers would silently leave the adapter out."""
    if not find_spec("peft"):
        raise ValueError(f"{folder} holds an adapter, which needs PEFT: run `pip install peft`, or move it away")


def _variant(path: Path) -> str:
    return _VARIANT.match(path.name)[0]  # type: ignore[index]


def _opened(paths: list[Path]) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for path in paths:
        try:
            for stored in _tensors_in(path):
                if (first := found.setdefault(stored.key, stored)) is not stored:
                    raise ValueError(f"both {first.file} and {path.name} hold {stored.key}; delete the stale files")
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated, damaged or no safetensors file: {error}") from None
    return found


def _tensors_in(path: Path) -> Iterator[Stored]:
    """With their places, since safetensors would parse the whole header for each of a mixture's 10,000s."""
    with safe_open(path, "pt") as checked, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        metas: dict[tuple[str | int, ...], Tensor] = {}
        for key in checked.keys():  # noqa: SIM118 - It is no dict.
            if (kind := (header[key]["dtype"], *header[key]["shape"])) not in metas:
                metas[kind] = checked.get_tensor(key).to("meta")
            yield Stored(path, key, metas[kind], file.tell() + header[key]["data_offsets"][1])
