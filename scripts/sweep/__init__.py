"""The parts of sweep-examples.py."""
