"""From a PrimFunc to source, assembly and something to call."""
