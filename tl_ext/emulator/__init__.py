"""Runs generated CUDA and HIP source on the CPU. It knows nothing of the emitters or their rows."""
