"""Weights in the orders that the kernels read."""
