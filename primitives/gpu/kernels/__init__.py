"""The GPU kernels: one package per kernel family, and the reductions that they share."""
