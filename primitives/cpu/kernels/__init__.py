"""The CPU kernels, their task scheduler, and their CPython entry points."""
