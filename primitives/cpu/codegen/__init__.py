"""The LLVM IR emitter and the numba front end that CPU kernels are written with."""
