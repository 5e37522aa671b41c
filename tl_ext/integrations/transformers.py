"""Importing this registers us with transformers, whose `from_pretrained` then packs layers and opens our folders."""

from ..nn.hf import quantizer as _quantizer  # noqa: F401
from ..nn.hf.config import TlExtConfig

__all__ = ["TlExtConfig"]
