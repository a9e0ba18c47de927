"""The random input tensors of a case, and conversions between array libraries."""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import ml_dtypes  # noqa: F401 - gives NumPy the name of bfloat16
import numpy as np
import torch

from .cases import INTEGER_DTYPES

EPS, SUM_SCALE = 1e-5, 0.5
TYPES = {
    "f64": torch.float64,
    "u8": torch.uint8,
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "s8": torch.int8,
    "fp8": torch.float8_e4m3fn,
}
# Random values repeat with this period, because generating all would take longer than the timing.
# It is prime, so that rows differ.
_RANDOM_COUNT = 1_000_003
_ARENA_BYTES, _MIN_ARENA_ALLOCATION = 6 << 30, 1 << 20
TORCH_POOL = "PyTorch"


class Implementation(NamedTuple):
    """One implementation of a case.

    `bind(inputs)` returns the function to time. That returns y, then the residual sum or the row
    scales if there are any; or the gradients of `Inputs.grad_inputs`, with None for an absent bias.
    `thread_pool` names the CPU thread pool that it runs on.
    """

    bind: Callable
    allocates: bool = True
    thread_pool: str = TORCH_POOL


@dataclass(frozen=True)
class Inputs:
    """A case's tensors. `operands` holds any residual, then the pre-ops' and post-ops' arrays.

    `constants` holds the running statistics or the rotation tables, which get no gradient.
    `output_grads` holds dy and, with a residual, the gradient of the sum.
    """

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    constants: tuple = ()
    operands: tuple = ()
    output_grads: tuple = ()

    @property
    def grad_inputs(self):
        return self.x, self.weight, self.bias, *self.operands

    def clone_activations(self):
        """Return these inputs with new storage for x, the operands and the output gradients."""

        def clone_all(tensors):
            return tuple(map(_clone_strided, tensors))

        return replace(
            self,
            x=_clone_strided(self.x),
            operands=clone_all(self.operands),
            output_grads=clone_all(self.output_grads),
        )


def _clone_strided(tensor):
    memory = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    return memory.clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@functools.cache
def load_openmp():
    """Return a library handle that resolves the symbols of PyTorch's OpenMP runtime, if any."""
    return ctypes.CDLL(torch._C.__file__)


class _Arena:
    """A bump allocator that all cases reuse, because page faults cost more than a kernel."""

    def __init__(self):
        self.memory, self.used = mmap.mmap(-1, _ARENA_BYTES, mmap.MAP_PRIVATE), 0


_get_arena = functools.cache(_Arena)


def allocate_flat(count, dtype, device):
    """Return an uninitialized tensor of `count` elements that is valid until `reset_arena`."""
    size = count * dtype.itemsize
    if (
        str(device) != "cpu"
        or not _MIN_ARENA_ALLOCATION <= size < _ARENA_BYTES - _get_arena().used - 64
    ):
        return torch.empty(count, dtype=dtype, device=device)
    # PyTorch's own large tensors start 64 bytes into a page.
    start = _get_arena().used + 64
    _get_arena().used = start + size + -(start + size) % mmap.PAGESIZE
    return torch.frombuffer(_get_arena().memory, dtype=dtype, count=count, offset=start)


def reset_arena():
    _get_arena().used = 0


@functools.cache
def _get_random_values(device, dtype, seed):
    values = torch.randn(_RANDOM_COUNT, generator=torch.Generator().manual_seed(seed)).to(device)
    if dtype.is_floating_point:
        return (values + 0.25 * (seed == 0)).to(dtype)
    return (values * 25 + 128 * (dtype == torch.uint8)).to(dtype)


def _make_random(shape, dtype, device, seed, layout="first", view=""):
    shape = list(shape)
    sliced_axis = 1 if len(shape) > 3 else -1
    if view == "sliced":
        shape[sliced_axis] *= 3
    if view == "transposed":
        shape[-2:] = shape[-1], shape[-2]
        return _make_random(shape, dtype, device, seed, layout).mT
    physical_shape = [shape[0], *shape[2:], shape[1]] if layout == "last" else shape
    count, start = math.prod(shape), int(view == "offset")
    flat = allocate_flat(start + count, dtype, device)[start:]
    tiled_count, values = count - count % _RANDOM_COUNT, _get_random_values(device, dtype, seed)
    flat[:tiled_count].view(-1, _RANDOM_COUNT).copy_(values)
    flat[tiled_count:] = values[: count - tiled_count]
    tensor = (
        flat.view(physical_shape).movedim(-1, 1) if layout == "last" else flat.view(physical_shape)
    )
    return tensor.narrow(sliced_axis, 0, shape[sliced_axis] // 3) if view == "sliced" else tensor


def make_inputs(case, device):
    dtype, shape = TYPES[case.dtype], case.shape
    # cuDNN takes the weights of a half-precision batch norm in f32.
    needs_f32_affine = dtype.itemsize < (4 if case.kind == "batch" else 2)
    affine = torch.float32 if needs_f32_affine else dtype
    channels = shape[-1:] if case.is_row_norm else shape[1:2]
    deviation, mean = 25 if case.dtype in INTEGER_DTYPES else 1, 128 * (case.dtype == "u8")

    def make_full(seed):
        return _make_random(shape, dtype, device, seed, case.layout)

    def make_small_noise(mean, seed, dims=channels, dtype=affine):
        return mean + 0.2 * _make_random(dims, dtype, device, seed)

    operands = [make_full(1)] if case.fusion == "residual" else []
    for post_op in (*case.pre_ops, *case.post_ops):
        seed = 10 + len(operands) % 4
        if post_op.operand == "full":
            operands.append(
                make_full(seed).abs_().add_(0.5) if post_op.name == "div" else make_full(seed)
            )
        elif post_op.operand:
            extent = case.get_operand_shape(post_op.operand)
            operands.append(make_small_noise(int(post_op.name == "mul"), seed, extent, dtype))
        if post_op.name == "select":
            operands.append(make_full(6) > 0)
    constants = ()
    if case.kind == "batch":
        constants = make_small_noise(mean, 4), make_small_noise(1, 5).abs() * deviation**2
    elif case.has_rope:
        angles = _make_random(case.get_operand_shape("position"), dtype, device, 4)
        constants = angles.cos(), angles.sin()
    return Inputs(
        _make_random(shape, dtype, device, 0, case.layout, case.view),
        make_small_noise(1, 2) * deviation,
        None if case.kind == "rms" else make_small_noise(mean, 3),
        constants,
        tuple(operands),
        tuple(map(make_full, (8, 9)[: case.has_gradients * (1 + (case.fusion == "residual"))])),
    )


def make_output_tensor(case, inputs, dtype=None):
    """Return a zeroed dense tensor with the shape and layout of x."""
    template = torch.empty_like(inputs.x, dtype=TYPES[dtype or case.dtype])
    flat = allocate_flat(template.numel(), template.dtype, template.device).zero_()
    return flat.as_strided(template.shape, template.stride())


def as_numpy(tensor):
    """Return a NumPy array that shares the memory of `tensor`."""
    if tensor is None:
        return None
    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return bits.numpy().view(str(tensor.dtype).removeprefix("torch."))


@functools.cache
def _load_cupy():
    """Make CuPy use PyTorch's stream and allocator. Its own pool cannot grow during a capture."""
    import cupy

    cupy.cuda.set_allocator(
        lambda size: _make_cupy_pointer(cupy, torch.empty(size, dtype=torch.uint8, device="cuda"))
    )
    stream = cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream)
    stream.use()
    return cupy, stream


def _make_cupy_pointer(cupy, tensor):
    size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), size, tensor, tensor.device.index)
    return cupy.cuda.MemoryPointer(memory, 0)


def as_cupy(tensor):
    """Return a CuPy array that shares the memory of `tensor`."""
    if tensor is None:
        return None
    cupy, _ = _load_cupy()
    dtype = str(tensor.dtype).removeprefix("torch.")
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    return cupy.ndarray(tuple(tensor.shape), dtype, _make_cupy_pointer(cupy, tensor), strides)


def as_torch(array):
    """Return a tensor that shares the memory of `array`."""
    if array is None or isinstance(array, torch.Tensor):
        return array
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
