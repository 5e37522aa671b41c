"""Hugging Face models. These modules need transformers, so the others import them late."""
