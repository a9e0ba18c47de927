"""PyTorch's private names, each with a fallback that is slower or more conservative.

Import this module only once the program has imported PyTorch. Inductor's internals are in
`torch/library/inductor.py`, which is optional as a whole.
"""

from __future__ import annotations

import ctypes
import inspect
import pkgutil
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals
from xxhash import xxh3_64_intdigest


def find_private(path: str, fallback: Any = None) -> Any:
    """Return the object at `path`, "module:attribute", or `fallback` if this release lacks it."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return fallback


# Tensors


def has_data_pointer(tensor: Tensor) -> bool:
    """Return whether `tensor` has a storage with real memory, or with 0 bytes.

    It is False for functorch's wrappers, and for functional, zero, sparse and mkldnn tensors.
    """
    try:
        storage = tensor.untyped_storage()
        return storage.data_ptr() != 0 or storage.nbytes() == 0
    except RuntimeError:
        return False


def _detect_zero_tensor(tensor: Tensor) -> bool:
    """A zero tensor has a storage without memory, and its clone has memory."""
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return not has_data_pointer(tensor) and has_data_pointer(tensor.clone())


def _hash_contents(tensor: Tensor) -> int:
    """Stand in for the version counter. A tensor that exceeds its storage gets -1."""
    try:
        view = tensor.detach().as_strided(tensor.shape, tensor.stride())  # checks the bounds
    except RuntimeError:
        return -1
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(view)
    return xxh3_64_intdigest(ctypes.string_at(dense.data_ptr(), dense.nbytes))


is_zero_tensor: Callable[[Tensor], bool] = find_private(
    "torch:Tensor._is_zerotensor", _detect_zero_tensor
)
any_requires_grad: Callable[..., bool] = find_private(
    "torch._C:_any_requires_grad", lambda *tensors: any(t.requires_grad for t in tensors)
)
increment_versions: Callable[[Sequence[Tensor]], None] = find_private(
    "torch._C:_increment_version", torch.autograd.graph.increment_version
)
_HAS_VERSIONS = find_private("torch:Tensor._version") is not None


def get_versions(tensors: Sequence[Tensor]) -> list[int | None]:
    """Return a number for each tensor that changes when it is written, or None if it has none."""
    if not _HAS_VERSIONS:
        return [*map(_hash_contents, tensors)]
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:  # an inference tensor has no version counter
        return [None if tensor.is_inference() else tensor._version for tensor in tensors]


# Allocation and CUDA. The allocators take sizes, strides and a dtype, and skip the dispatcher.

empty_strided_cpu = find_private("torch._C:_dynamo.guards._empty_strided_cpu")
empty_strided_cuda = find_private("torch._C:_dynamo.guards._empty_strided_cuda")
get_current_device: Callable[[], int] = find_private(
    "torch._C:_cuda_getDevice", torch.cuda.current_device
)
get_current_stream: Callable[[int], int] = find_private(
    "torch._C:_cuda_getCurrentRawStream",
    lambda device: torch.cuda.current_stream(device).cuda_stream,
)


class _AutocastProbe:
    """Contains the kinds of norm whose CUDA result is float32 under the active autocast."""

    def __contains__(self, kind: object) -> bool:
        x = torch.zeros((1, 2), dtype=torch.get_autocast_dtype("cuda"), device="cuda")
        norm = getattr(torch.nn.functional, f"{kind}_norm")
        return norm(x, 1 if kind == "group" else (2,)).dtype is torch.float32


def find_autocast_float32_norms() -> Container[str]:
    """Return the kinds of norm that CUDA autocast runs in float32. Query it under autocast."""
    if has_kernel := find_private("torch._C:_dispatch_has_kernel_for_dispatch_key"):
        kinds = ("group", "layer", "rms")
        return frozenset(k for k in kinds if has_kernel(f"aten::{k}_norm", "AutocastCUDA"))
    return _AutocastProbe()


# Native code


class TensorLayout(NamedTuple):
    """The offsets of the `TensorImpl*` in a tensor object, and of the dispatch keys in that."""

    handle_offset: int
    key_set_offset: int


def load_native_library() -> ctypes.CDLL | None:
    """Return a handle that resolves the symbols of every library that PyTorch links to."""
    path = find_private("torch._C:__file__")
    return ctypes.CDLL(path) if path else None


@cache
def find_native_function(symbol: str) -> int | None:
    """Return the address of a function that PyTorch's libraries export, or None."""
    function = getattr(load_native_library(), symbol, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


_get_dispatch_keys = find_private("torch._C:_dispatch_keys")
_MAX_KEY_SET_OFFSET = 192  # it ends a `TensorImpl`, at 176 in PyTorch 2.11 and 168 in 2.16


def _read_word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def find_tensor_layout(tensor: Tensor) -> TensorLayout | None:
    """Return where `tensor` has its handle and dispatch keys, or None if that cannot be told.

    It searches for the values that PyTorch reports, so it assumes no particular release.
    """
    if not (_get_dispatch_keys and hasattr(tensor, "_cdata")):
        return None
    key_set = getattr(_get_dispatch_keys(tensor), "raw_repr", lambda: None)()
    # An `AtenTensorHandle` points to a `TensorImpl*`, the first field after the object's header.
    handle_offset = object.__basicsize__
    if (impl := _read_word(id(tensor) + handle_offset)) != tensor._cdata:
        return None
    for offset in range(0, _MAX_KEY_SET_OFFSET + 1, 8):
        if _read_word(impl + offset) == key_set:
            return TensorLayout(handle_offset, offset)
    return None


def find_dispatch_key(name: str) -> int | None:
    """Return the number of the dispatch key `name`, or None."""
    parse_key = find_private("torch._C:_dispatch_key_parse")
    try:
        return int(parse_key(name).value) if parse_key else None
    except RuntimeError:
        return None


# Transforms, dispatch modes and tracers


class _TransformProbe(torch.autograd.Function):
    """torch.func rejects a function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _detect_transform() -> bool:
    try:
        _TransformProbe.apply()
    except RuntimeError:
        return True
    return False


is_transform_active: Callable[[], bool] = find_private(
    "torch._C:_are_functorch_transforms_active", _detect_transform
)
is_jit_tracing: Callable[[], bool] = find_private(
    "torch._C:_is_tracing",
    torch.jit.is_tracing,  # type: ignore[attr-defined]
)
# These two have no public form. The fallbacks report an active mode and an active dual level.
count_dispatch_modes: Callable[[], int] = find_private(
    "torch._C:_len_torch_dispatch_stack", lambda: 1
)
forward_ad_state: Any = (
    SimpleNamespace(_current_level=0)
    if find_private("torch.autograd.forward_ad:_current_level") is None
    else forward_ad
)
_CAN_TRACE_TRANSFORM_CHECK = (
    forward_ad_state is forward_ad and is_transform_active is not _detect_transform
)
_get_mode = find_private("torch._C:_get_dispatch_mode")
_MODE_KEYS = [
    find_private(f"torch._C:_TorchDispatchModeKey.{name}")
    for name in ("PROXY", "FAKE", "FUNCTIONAL")
]
_is_key_included = find_private("torch._C:_dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = find_private("torch._C:DispatchKey.PreDispatch")


def _has_proxy_mode() -> bool:
    module = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return module is not None and module.get_proxy_mode() is not None


def _has_tracing_mode() -> bool:
    """Return whether make_fx, `FakeTensorMode` or `FunctionalTensorMode` is active."""
    if _get_mode and all(key is not None for key in _MODE_KEYS):
        return any(_get_mode(key) is not None for key in _MODE_KEYS)
    return _has_proxy_mode() or type(torch.empty(0)) is not Tensor


def is_tracer_active() -> bool:
    """Return whether torch.jit.trace or `make_fx(pre_dispatch=True)` is running."""
    if _is_key_included and _PRE_DISPATCH is not None:
        return is_jit_tracing() or _is_key_included(_PRE_DISPATCH)
    return is_jit_tracing() or _has_proxy_mode()


def is_intercepted() -> bool:
    """Return whether a mode or transform follows PyTorch's operators, and would miss a kernel."""
    return (
        count_dispatch_modes() > 0
        or forward_ad_state._current_level >= 0
        or is_jit_tracing()
        or is_transform_active()
    )


_get_function_modes = find_private("torch.overrides:_get_current_function_mode_stack")
_DEVICE_MODE = find_private("torch.utils._device:DeviceContext")
_disable_dispatch_modes = find_private("torch.utils._python_dispatch:_disable_current_modes")
_disable_function_modes = find_private("torch._C:DisableTorchFunction")
_get_saved_tensors_hooks = find_private("torch._C:_autograd._top_saved_tensors_default_hooks")


def has_function_mode() -> bool:
    """Return whether a `TorchFunctionMode` is active, other than that of a default device."""
    if _get_function_modes is None:
        return bool(torch.overrides.has_torch_function((None,)))
    return any([type(mode) is not _DEVICE_MODE for mode in _get_function_modes()])  # noqa: C419


class CheckpointPass(NamedTuple):
    """A run of a checkpointed region. Its forward pass and recomputation share one `frame`."""

    frame: object
    is_recomputation: bool


def find_checkpoint_pass() -> CheckpointPass | None:
    """Return the pass in which `torch.utils.checkpoint` counts the saved tensors, if one runs."""
    hooks = _get_saved_tensors_hooks and _get_saved_tensors_hooks(False)
    if not hooks or getattr(hooks[1], "__module__", None) != "torch.utils.checkpoint":
        return None
    pack_hook = inspect.unwrap(hooks[0])
    cells = dict(zip(pack_hook.__code__.co_freevars, pack_hook.__closure__ or (), strict=True))
    if "frame" in cells:
        return CheckpointPass(cells["frame"].cell_contents, False)
    frame = cells["target_frame_ref"].cell_contents() if "target_frame_ref" in cells else None
    return None if frame is None else CheckpointPass(frame, True)


@contextmanager
def disable_modes() -> Iterator[None]:
    """Disable the function modes, and the dispatch modes unless one of them is a tracer's."""
    with ExitStack() as stack:
        if _disable_function_modes:
            stack.enter_context(_disable_function_modes())
        if _disable_dispatch_modes and not (is_tracer_active() or _has_tracing_mode()):
            stack.enter_context(_disable_dispatch_modes())
        yield


def is_trace_transformed(default: bool) -> bool:
    """Return whether Dynamo is tracing under torch.func or forward-mode AD.

    Return `default` if this release gives Dynamo no way to tell.
    """
    if not _CAN_TRACE_TRANSFORM_CHECK:
        return default
    return is_transform_active() or forward_ad_state._current_level >= 0


def reject_tangents(tensors: Sequence[Tensor]) -> None:
    """Raise if a tensor has a forward-mode gradient, which a kernel would drop."""
    if forward_ad_state._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]
        for tensor in tensors
    ):
        raise NotImplementedError("primkey's norm functions have no forward-mode gradient")


def reject_interception(tensors: Sequence[Tensor]) -> None:
    """Raise if a launch on `tensors` would be missing from a trace or a forward-mode gradient."""
    if count_dispatch_modes() and _has_tracing_mode():
        raise NotImplementedError(
            "make_fx, FakeTensorMode and FunctionalTensorMode cannot see primkey's kernels; "
            "use torch.compile"
        )
    reject_tangents(tensors)


# Autograd and Dynamo


def bind_apply(function: Any) -> Any:
    """Return the `apply` of an autograd function, for use outside torch.func.

    PyTorch wraps each direction in Python code that serves only torch.func and `vjp`, and that
    costs as much as a launch. This bypasses both wrappers.
    """
    base = find_private("torch._C:_FunctionBase")
    if not (base and issubclass(function, base) and hasattr(function, "_backward_cls")):
        return function.apply
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


# Inside `backward`, drops the saved tensors of a context, unless the graph is retained.
release_saved_tensors: Callable[[Any], None] = find_private(
    "torch._C:_FunctionBase.maybe_clear_saved_tensors", lambda ctx: None
)


def skip_frames(function: Callable[..., Any]) -> None:
    """Make Dynamo run `function` and its callees uncompiled when it is not inlined.

    It does not import Dynamo.
    """
    set_strategy = find_private("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
    strategy = find_private("torch._C:_dynamo.eval_frame._FrameExecStrategy")
    skip = find_private("torch._C:_dynamo.eval_frame._FrameAction.SKIP")
    if set_strategy and strategy and skip is not None:
        set_strategy(function.__code__, strategy(skip, skip))


# torch.nn. The public forms of its dictionaries omit entries that are None.

if TYPE_CHECKING:
    BatchNormBase = nn.modules.batchnorm._BatchNorm
    InstanceNormBase = nn.modules.instancenorm._InstanceNorm
else:
    BatchNormBase, InstanceNormBase = nn.BatchNorm1d.__base__, nn.InstanceNorm1d.__base__
NormBase: Any = BatchNormBase.__base__
# Without these methods, batch and instance norm layers run PyTorch's `forward`.
HAS_RANK_CHECKS = all(
    find_private(f"torch.nn:{name}")
    for name in ("BatchNorm1d._check_input_dim", "InstanceNorm1d._get_no_batch_dim")
)
_probe_module = nn.Module()
HAS_DICTIONARIES = all(
    find_private(f"{__name__}:_probe_module.{name}") is not None
    for name in ("_parameters", "_buffers", "_modules")
)
_HAS_HOOK_DICTIONARIES = all(
    find_private(f"{owner}_{kind}_hooks") is not None
    for owner in (f"{__name__}:_probe_module.", "torch.nn.modules.module:_global")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)


def get_children(module: nn.Module) -> Mapping[str, Any]:
    """Return the module's children. Unlike `named_children`, it lists a shared one each time."""
    if HAS_DICTIONARIES:
        return module._modules
    descendants = module.named_modules(remove_duplicate=False)
    return {name: child for name, child in descendants if name and "." not in name}


def is_free_of_hooks(module: nn.Module) -> bool:
    """Return whether calling `module` is known to run no hook, its own or a global one."""
    return _HAS_HOOK_DICTIONARIES and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )
