"""Loads compiled CPU kernels and provides their threads. It does not import numba."""
