"""`njit`: stores the machine code of numba functions, and runs it without importing numba.

`dispatcher`, `specializations` and `loader` serve a warm process. The other modules import numba.
"""
