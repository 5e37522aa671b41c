"""The files of a Hugging Face model, in a folder or on the hub."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download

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

    def weight_files(self) -> list[Path]:
        """The single one, or else the shards."""
        for name in self._weight_names():
            if single := self.file(name):
                return [single]
            if (index := self.json(f"{name}.index.json")) is not None:
                names = index.get("weight_map")
                if not isinstance(names, dict) or not names or not all(map(_is_file_name, names.values())):
                    raise ValueError(
                        f"the weight_map in the index of {self.name} must name a file beside it for each tensor"
                    )
                return list(map(self._weight_file, sorted(set(names.values()))))
        return [self._weight_file(_WEIGHTS)]

    def _weight_names(self) -> Iterator[str]:
        """transformers', and then AutoGPTQ's."""
        yield _WEIGHTS
        if gptq := self.json("quantize_config.json"):
            stem = gptq.get("model_file_base_name") or f"gptq_model-{gptq.get('bits')}bit-{gptq.get('group_size')}g"
            yield from filter(_is_file_name, [f"{stem}.safetensors"])

    def _weight_file(self, name: str) -> Path:
        if (path := self.file(name)) is None:
            raise ValueError(f"{self.name} has no {name}; weights are read only from safetensors files")
        return path


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name
