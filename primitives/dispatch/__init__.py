"""Chooses the backend of a problem, lists its kernels for precompilation, and plans copies."""
