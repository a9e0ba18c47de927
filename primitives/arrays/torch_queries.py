"""Reads PyTorch's tensors and thread state from a host program.

Each query uses PyTorch's C interface, or else its slower Python one.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from typing import NamedTuple, cast

import torch
from torch import Tensor

from primkey.primitives.trace.symbolic import specialize_value
from primkey.primitives.trace.tracer import ObjectRef, Tracer

from . import torch_internals as internals
from .base import ArrayFields, StorageFields

_BOOL_MASK = 0xFF
_IS_KEY_INCLUDED_SYMBOL = "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE"
_IS_FUNCTION_MODE_ENABLED_SYMBOL = "_ZN2at4impl27torch_function_mode_enabledEv"
_IS_AUTOCAST_ENABLED_SYMBOL = "_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE"
_DEVICE_TYPE_NUMBERS = {"cpu": 0, "cuda": 1}  # as in `c10::DeviceType`, and in the stable C ABI
# Dispatch modes, tracers and torch.func each set one of these keys for their thread.
_INTERCEPTING_KEYS = ("Python", "PreDispatch", "Tracer", "FuncTorchDynamicLayerFrontMode")


class TensorAccessors(NamedTuple):
    """The addresses of the `aoti_torch_` functions of PyTorch's stable C ABI, by suffix."""

    get_dtype: int
    get_device_index: int
    get_dim: int
    get_sizes: int
    get_strides: int
    get_data_ptr: int
    get_storage_offset: int
    get_storage_size: int


@cache
def find_tensor_abi() -> tuple[TensorAccessors, internals.TensorLayout] | None:
    """Return the accessors and where they apply in a tensor, or None if this release differs."""
    names = TensorAccessors._fields
    addresses = [internals.find_native_function(f"aoti_torch_{name}") for name in names]
    if not (all(addresses) and internals.empty_strided_cpu):
        return None
    layout = internals.find_tensor_layout(internals.empty_strided_cpu((1,), (1,), torch.float32))
    return layout and (TensorAccessors(*filter(None, addresses)), layout)


def read_tensor(tracer: Tracer, reference: ObjectRef) -> ArrayFields:
    """Guard a tensor's class, dispatch keys, dtype, device and rank, and return the rest."""
    tracer.guard_class(reference)
    tensor = cast(Tensor, tracer.get_example(reference))
    if (abi := find_tensor_abi()) is None or internals.is_zero_tensor(tensor):
        return _read_tensor_in_python(tracer, reference)
    accessors, layout = abi
    # The keys tell the device type, the layout, and every wrapper whose accessors would throw.
    tracer.guard_word(
        tracer.load_word(reference.address, layout.handle_offset), layout.key_set_offset
    )
    handle = reference.address + layout.handle_offset
    specialize_value(tracer.query_output(accessors.get_dtype, handle))
    if tensor.is_cuda and torch.cuda.device_count() > 1:
        specialize_value(tracer.query_output(accessors.get_device_index, handle))
    rank = specialize_value(tracer.query_output(accessors.get_dim, handle))
    dims = tracer.load_words(tracer.query_output(accessors.get_sizes, handle), rank)
    strides = tracer.load_words(tracer.query_output(accessors.get_strides, handle), rank)
    storage = StorageFields(
        tracer.query_output(accessors.get_storage_offset, handle),
        tracer.query_output(accessors.get_storage_size, handle),
    )
    return ArrayFields(
        dims, strides, 1, tracer.query_output(accessors.get_data_ptr, handle), storage
    )


def _get_tensor_kind(tensor: Tensor) -> Hashable:
    has_memory = internals.has_data_pointer(tensor)
    return (
        *(tensor.dtype, tensor.device, tensor.layout, tensor.is_nested, tensor.dim()),
        *(tensor.is_neg(), tensor.is_inference(), has_memory),
        not has_memory and internals.is_zero_tensor(tensor),
    )


def _get_tensor_numbers(tensor: Tensor) -> tuple[int, ...]:
    storage = int(tensor.storage_offset()), tensor.untyped_storage().nbytes()
    return *tensor.shape, *tensor.stride(), tensor.data_ptr(), *storage


def _read_tensor_in_python(tracer: Tracer, reference: ObjectRef) -> ArrayFields:
    tensor = cast(Tensor, tracer.get_example(reference))
    tracer.guard_object(tracer.query_python(_get_tensor_kind, reference))
    rank = tensor.dim()
    numbers = tracer.query_python(_get_tensor_numbers, reference)
    *dims_and_strides, address, offset, size_bytes = tracer.query_ints(numbers, 2 * rank + 3)
    storage = None if internals.is_zero_tensor(tensor) else StorageFields(offset, size_bytes)
    dims, strides = tuple(dims_and_strides[:rank]), tuple(dims_and_strides[rank:])
    return ArrayFields(dims, strides, 1, address, storage)


def read_new_address(tracer: Tracer, tensor: ObjectRef) -> int:
    """Return the data pointer of a tensor that the program has allocated."""
    if (abi := find_tensor_abi()) is None:
        return tracer.unbox_int(tracer.call_python(Tensor.data_ptr, tensor))
    accessors, layout = abi
    return tracer.query_output(accessors.get_data_ptr, tensor.address + layout.handle_offset)


def _get_thread_state() -> tuple[bool, bool, bool]:
    return internals.is_intercepted(), internals.is_tracer_active(), internals.is_transform_active()


@cache
def find_intercepting_keys() -> tuple[int, ...] | None:
    """Return the numbers of the dispatch keys that intercept operators, or None."""
    keys = [internals.find_dispatch_key(name) for name in _INTERCEPTING_KEYS]
    return None if None in keys else tuple(filter(None, keys))


def query_is_intercepted(tracer: Tracer) -> bool:
    """Return `is_intercepted()`, and guard which modes, tracers and transforms are active."""
    is_key_included = internals.find_native_function(_IS_KEY_INCLUDED_SYMBOL)
    keys = find_intercepting_keys()
    is_intercepted = internals.is_intercepted()
    if is_intercepted or not (is_key_included and keys):
        tracer.guard_object(tracer.query_python(_get_thread_state))
        return is_intercepted
    for key in keys:
        specialize_value(tracer.query_native(is_key_included, key) & _BOOL_MASK)
    tracer.guard_object(tracer.query_attribute(internals.forward_ad_state, "_current_level"))
    return False


def query_has_function_mode(tracer: Tracer) -> bool:
    """Return whether a `TorchFunctionMode` sees calls, other than that of a default device."""
    if function := internals.find_native_function(_IS_FUNCTION_MODE_ENABLED_SYMBOL):
        is_enabled: object = tracer.query_native(function) & _BOOL_MASK
    else:
        has_torch_function = torch.overrides.has_torch_function
        is_enabled = tracer.guard_object(tracer.query_python(has_torch_function, (None,)))
    return bool(
        is_enabled and tracer.guard_object(tracer.query_python(internals.has_function_mode))
    )


def guard_autocast(tracer: Tracer, device_type: str) -> None:
    """Guard whether autocast is enabled for `device_type`, and if it is, its dtype."""
    if function := internals.find_native_function(_IS_AUTOCAST_ENABLED_SYMBOL):
        number = _DEVICE_TYPE_NUMBERS[device_type]
        is_enabled: object = tracer.query_native(function, number) & _BOOL_MASK
    else:
        is_enabled = tracer.guard_object(
            tracer.query_python(torch.is_autocast_enabled, device_type)
        )
    if is_enabled:
        tracer.guard_object(tracer.query_python(torch.get_autocast_dtype, device_type))


def query_grad_mode(tracer: Tracer) -> bool:
    """Return `torch.is_grad_enabled()`."""
    if function := internals.find_native_function("aoti_torch_grad_mode_is_enabled"):
        return bool(tracer.query_native(function) & _BOOL_MASK)
    return bool(tracer.guard_object(tracer.query_python(torch.is_grad_enabled)))


def query_stream(tracer: Tracer, device: int) -> int:
    """Return the handle of the current stream of `device`."""
    if function := internals.find_native_function("aoti_torch_get_current_cuda_stream"):
        return tracer.query_output(function, device)
    return tracer.unbox_int(tracer.query_python(internals.get_current_stream, device))
