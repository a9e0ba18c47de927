"""Selects the CPU or GPU backend of a problem, and lists its kernel keys for any target."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, Protocol

from primkey.primitives.arrays import ArrayBackend
from primkey.primitives.arrays.overlap import overlaps_itself
from primkey.primitives.cache import CompileDisabledError
from primkey.primitives.errors import DeviceError, UnsupportedError
from primkey.primitives.jit.loading import compile_kernel
from primkey.primitives.keys import (
    HwParams,
    KernelKey,
    NormDesc,
    NormKind,
    PropKind,
    ShapeError,
    TensorDesc,
)
from primkey.primitives.lowering import arg_table
from primkey.primitives.lowering.index_mapping import compute_layout
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.lowering.operand_grads import count_min_summed_rows
from primkey.primitives.lowering.operand_pass import OperandPass, list_operand_passes
from primkey.primitives.lowering.support import require_support
from primkey.primitives.lowering.transpose import TransposeLayout, match_transpose
from primkey.primitives.trace.tracer import Tracer
from primkey.serial import replace

__all__ = ["UnsupportedError", "compile_kernel", "list_kernel_keys", "list_warmup_keys"]


type LoadedKernels = tuple[tuple[KernelKey, str], ...]  # each key, with where it was loaded from


class Backend(Protocol):
    """The functions of `cpu.backend` and `gpu.backend`. Layouts may have symbolic sizes."""

    def load_norm_kernels(self, layout: IndexLayout, device: Any) -> LoadedKernels:
        """Load the kernels of `layout`, whose sizes are plain integers, for aligned arrays."""

    def trace_norm_launch(
        self,
        tracer: Tracer,
        layout: IndexLayout,
        arg_words: Sequence[int],
        array_backend: ArrayBackend,
        device: Any,
    ) -> None:
        """Record the launch of `layout` on its arguments' addresses and scalars' bits."""

    def load_pass_kernels(self, operand_pass: OperandPass, device: Any) -> LoadedKernels: ...

    def trace_pass_launch(
        self,
        tracer: Tracer,
        operand_pass: OperandPass,
        arg_words: Sequence[int],
        array_backend: ArrayBackend,
        device: Any,
    ) -> None: ...

    def load_transpose_kernels(self, item_bytes: int, device: Any) -> LoadedKernels: ...

    def trace_transpose_launch(
        self,
        tracer: Tracer,
        layout: TransposeLayout,
        source_address: int,
        result_address: int,
        array_backend: ArrayBackend,
        device: Any,
    ) -> None: ...


def to_training_desc(desc: NormDesc) -> NormDesc:
    """Return the forward descriptor that saves what the backward pass of `desc` reads."""
    # dy may be broadcast, as the gradient of a sum is, but y cannot be.
    dst = (
        arg_table.make_dense_like(desc.src, desc.dst.dtype)
        if overlaps_itself(desc.dst)
        else desc.dst
    )
    return replace(desc, prop=PropKind.forward_training, dst=dst)


def get_backend(device: int | None) -> Backend:
    """Return the backend of the CUDA device `device`, or of the CPU if it is None."""
    if device is None:
        from primkey.primitives.cpu import backend as cpu

        return cpu
    from primkey.primitives.gpu import backend as gpu

    return gpu


def load_kernels(layout: IndexLayout, device: int | None) -> LoadedKernels:
    """Load the norm kernel of `layout` and those of its operand passes, for aligned arrays."""
    backend = get_backend(device)
    kernels = backend.load_norm_kernels(layout, device)
    for operand_pass in list_operand_passes(layout):
        kernels += backend.load_pass_kernels(operand_pass, device)
    return kernels


def trace_launches(
    tracer: Tracer,
    layout: IndexLayout,
    arg_words: Mapping[str, int],
    array_backend: ArrayBackend,
    device: int | None,
) -> None:
    """Record the norm kernel of `layout` and its operand passes, on `arg_words` by argument name.

    A pass that needs no output of that kernel precedes it, since the kernel may overwrite dy.
    """
    backend = get_backend(device)
    passes = list_operand_passes(layout)

    def trace_passes(needs_coefficients: bool) -> None:
        for each in passes:
            if each.needs_coefficients == needs_coefficients:
                words = [arg_words[arg_name] for arg_name in each.layout.arg_layouts]
                backend.trace_pass_launch(tracer, each, words, array_backend, device)

    trace_passes(needs_coefficients=False)
    words = [arg_words[arg_name] for arg_name in layout.arg_layouts]
    backend.trace_norm_launch(tracer, layout, words, array_backend, device)
    trace_passes(needs_coefficients=True)


def load_transpose_kernels(item_bytes: int, device: int | None) -> LoadedKernels:
    """Load the transpose kernel for `device`. Return () if it cannot be built or loaded."""
    try:
        return get_backend(device).load_transpose_kernels(item_bytes, device)
    except (CompileDisabledError, DeviceError):
        return ()


def list_transposes(layout: IndexLayout, arg_descs: arg_table.TensorDescs) -> list[TransposeLayout]:
    """Return the transposes that convert `arg_descs` to the argument layouts of `layout`."""
    matches = (
        match_transpose(tensor, layout.arg_layouts[arg_name].tensor)
        for arg_name, tensor in arg_descs.items()
        if arg_name in layout.arg_layouts
    )
    return [*filter(None, matches)]


def parse_device(name: str) -> int | None:
    """Return the index in "cuda:1", the current device for "cuda", or None for "cpu"."""
    if name == "cpu":
        return None
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise ValueError(f'a device is "cpu", "cuda" or "cuda:N", got {name!r}')
    from primkey.primitives.gpu.runtime.driver import get_current_device

    return get_current_device() if match[1] is None else int(match[1])


def get_gpu_hw_params(target: str) -> HwParams:
    """Return the parameters of "cuda", "cuda:1", an architecture ("sm_90") or a GPU model."""
    from primkey.primitives.gpu.planning import device_specs
    from primkey.primitives.gpu.runtime import driver

    device = parse_device(target) if target.startswith("cuda") else None
    return (
        device_specs.get_device_spec(target) if device is None else driver.query_hw_params(device)
    )


def _list_target_keys(
    desc: NormDesc, arg_descs: arg_table.TensorDescs, target: str, all_variants: bool
) -> list[KernelKey]:
    layout = compute_layout(desc, arg_descs)
    item_sizes = sorted({transpose.item_bytes for transpose in list_transposes(layout, arg_descs)})
    passes = list_operand_passes(layout)
    if target != "cpu" and not target.startswith("x86"):
        from primkey.primitives.gpu.runtime import kernel_loader as gpu

        hw_params = get_gpu_hw_params(target)
        return [
            *gpu.list_kernel_keys(layout, hw_params, all_variants),
            *(key for each in passes for key in gpu.list_pass_keys(each, hw_params, all_variants)),
            *(gpu.make_transpose_key(size, hw_params) for size in item_sizes),
        ]
    from primkey.primitives.cpu import backend as cpu
    from primkey.primitives.cpu import host

    level = host.get_default_target() if target == "cpu" else host.get_level_target(target)
    return [
        *cpu.list_kernel_keys(layout, level),
        *(cpu.make_pass_key(each, level) for each in passes),
        *(cpu.make_transpose_key(size, level) for size in item_sizes),
    ]


def list_kernel_keys(desc: NormDesc, target: str = "cpu") -> list[KernelKey]:
    """Return the kernel keys of exactly `desc`: the norm kernel's, then any others that it needs.

    `target` is "cpu" or "cuda" for this machine's, a level such as "x86-64-v3", "sm_90", or "H100".
    """
    require_support(desc)
    return (
        _list_target_keys(desc, arg_table.get_arg_descs(desc), target, False)
        if desc.src.size
        else []
    )


def list_warmup_keys(desc: NormDesc, target: str = "cpu") -> list[KernelKey]:
    """Return the kernel keys of `desc` at any batch size, row count, spatial size and alignment."""
    require_support(desc)
    passes = [desc] if desc.is_forward else [desc, to_training_desc(desc)]
    keys = (
        key
        for pass_desc in passes
        for resized_desc in _list_size_variants(pass_desc)
        if resized_desc.src.size
        for arg_descs in _list_arg_variants(resized_desc)
        for key in _list_target_keys(resized_desc, arg_descs, target, True)
    )
    return list(dict.fromkeys(keys))


def _list_arg_variants(desc: NormDesc) -> Iterator[arg_table.TensorDescs]:
    """Yield the arguments without and with `sum` or `dsum`, which a `NormDesc` does not fix."""
    yield (arg_descs := arg_table.get_arg_descs(desc))
    if desc.residual is not None:
        sum_desc = arg_table.make_dense_like(desc.src, desc.residual.dtype)
        yield arg_descs | {"sum" if desc.is_forward else "dsum": sum_desc}


def _list_size_variants(desc: NormDesc) -> Iterator[NormDesc]:
    """Yield `desc`, then `desc` at each size for which its layout can differ."""
    yield desc
    dims = desc.src.dims
    variable_axes = desc.variable_axes
    extents = [1, 2]
    has_operand_grads = not desc.is_forward and (desc.pre_ops or desc.attrs.post_ops)
    if has_operand_grads and desc.kind in (NormKind.layer, NormKind.rms):
        max_extent = 1 << 44 // max(len(variable_axes), 1)  # so that strides fit in 64 bits
        extents.append(min(count_min_summed_rows(max(prod(desc.weight_dims), 1)), max_extent))
    for batch_size in extents if 0 in variable_axes else (dims[0],):
        for extent in extents:
            sizes = (
                batch_size,
                *(extent if axis in variable_axes else dims[axis] for axis in range(1, len(dims))),
            )
            try:
                yield resize_desc(desc, sizes)
                yield resize_desc(desc, sizes, broadcasts_operands=True)
            except ShapeError:  # such as batch norm of one value
                continue


def resize_desc(
    desc: NormDesc, sizes: tuple[int, ...], broadcasts_operands: bool = False
) -> NormDesc:
    """Return `desc` for an x of shape `sizes`, with dense tensors in the same memory orders.

    Where x has size 1, `desc` does not say whether an op's operand broadcasts or has the size of x.
    `broadcasts_operands` selects the former.
    """

    def resize_tensor(tensor: TensorDesc, keeps_size_1: bool = False) -> TensorDesc:
        if tensor.is_host_scalar:
            return tensor
        axis_sizes = zip(tensor.dims, desc.src.dims, sizes, strict=True)
        dims = [
            new_size if size == old_size and not (keeps_size_1 and size == 1) else size
            for size, old_size, new_size in axis_sizes
        ]
        return arg_table.make_dense_desc(dims, tensor.dtype, arg_table.get_memory_order(tensor))

    return arg_table.replace_op_tensors(
        desc,
        lambda _, tensor: resize_tensor(tensor, broadcasts_operands),
        src=resize_tensor(desc.src),
        dst=resize_tensor(desc.dst),
        residual=desc.residual and resize_tensor(desc.residual),
    )
