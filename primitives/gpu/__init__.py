"""The GPU backend. `backend` plans and launches; `compiler` and the kernels import numba."""
