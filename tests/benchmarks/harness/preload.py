"""Imports and probes that the fork server runs once for all workers.

It must not initialize CUDA or OpenMP, which are not fork-safe. It must not import primkey, which
would then not use PyTorch's thread pool in the forked workers.
"""

import gc
import os
from contextlib import suppress

import torch._dynamo
import torch._inductor.compile_fx
from torch._inductor import codecache, config, cpu_vec_isa

# These calls only fill caches. If one fails, each worker repeats it.
with suppress(Exception):
    codecache.torch_key()
if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
    # Each probe compiles ATen's vector headers and imports PyTorch in a subprocess, once per
    # instruction set. The result is cached, and the patch does not affect Inductor's cache keys.
    with suppress(Exception), config.patch({"cpp.vec_isa_ok": True}):
        cpu_vec_isa.VecISA._avx_py_load = "pass"
        cpu_vec_isa.pick_vec_isa()
        torch._inductor.cpp_builder.get_cpp_compiler()
gc.freeze()
