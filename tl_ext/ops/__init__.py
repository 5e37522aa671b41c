"""The calls for torch users."""
