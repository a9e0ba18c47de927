"""The device-independent IR: the arithmetic of every kernel, written once for the CPU and the GPU.

Code in this package runs at compile time. It is plain Python on `Value` objects, whose operators
emit instructions to the active `Emitter`. No module here imports a compiler.

- `values`: `Value`, `Emitter`, operation names and memory spaces.
- `numba_bridge`: calls a function on `Value`s from a numba kernel, as an intrinsic.
- `math_functions`, `conversions`, `moments`, `post_ops`: arithmetic on `Value`s.
- `kernel_args`, `coefficient_table`: launch arguments, and per-channel values.
- `fragment`: one vector of tensor elements, built from `fragment_io`, `prologue`, `epilogue` and
  `gradients`.
"""
