"""The PTX emitter and the numba front end that GPU kernels are written with."""
