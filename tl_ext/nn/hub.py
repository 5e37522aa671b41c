"""The files of a Hugging Face model, in a folder or on the hub."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

MOST_JSON_BYTES = 64 * 2**20
_WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None = None

    def file(self, name: str) -> Path | None:
        """It is downloaded if need be."""
        if os.path.isdir(self.name):  # noqa: PTH112 - Path raises for a name that is too long.
            return path if os.path.isfile(path := Path(self.name, name)) else None  # noqa: PTH113
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except errors.EntryNotFoundError:  # Or, with no network, not in the cache.
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise ValueError(f"{self.name} is no folder, and the hub does not give it: {error}") from None

    def json(self, name: str) -> dict[str, Any] | None:
        if (path := self.file(name)) is None:
            return None
        if path.stat().st_size > MOST_JSON_BYTES:
            raise ValueError(f"{name} of {self.name} may have {MOST_JSON_BYTES} bytes, and has more")
        try:
            found = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} of {self.name} is no JSON: {error}") from None
        if not isinstance(found, dict):
            raise ValueError(f"{name} of {self.name} must hold a JSON object")
        return found

    def tensors(self) -> dict[str, torch.Tensor]:
        """They are mapped, so they take memory only while they are read, and would change with their files."""
        found: dict[str, torch.Tensor] = {}
        for name in self._shards():
            if (path := self.file(name)) is None:
                raise ValueError(f"{self.name} has no {name}; weights are read only from safetensors files")
            try:
                with safe_open(path, "pt") as file:
                    keys = file.keys()
                    if twice := found.keys() & keys:
                        raise ValueError(f"two files of {self.name} hold {min(twice)}")
                    found |= {key: file.get_tensor(key) for key in keys}
            except SafetensorError as error:
                raise ValueError(f"{path} is truncated, damaged or no safetensors file: {error}") from None
        return found

    def _shards(self) -> list[str]:
        index = None if self.file(_WEIGHTS) else self.json(f"{_WEIGHTS}.index.json")
        if index is None:
            return [_WEIGHTS]
        files = index.get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(f, str) and Path(f).name == f for f in files.values()):
            raise ValueError(f"the weight_map in the index of {self.name} must name a file beside it for each tensor")
        return sorted(set(files.values()))
