"""Generates the interpreter of host programs, which Python calls as a built-in function.

`trace/opcodes.py` defines the instructions. The code uses only CPython's stable ABI, so one object
file serves every version. It is built with llvmlite alone, since numba has no `switch`, and a
process that uses only a GPU should not wait for numba's import.
"""
