"""Checks and times kernels beside torch, for the command line and the tests."""
