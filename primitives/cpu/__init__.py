"""The CPU backend. `backend` plans and launches; `compiler` and `kernels` import numba."""
