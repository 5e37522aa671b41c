"""The kernels that are not GEMMs."""
