"""Wraps the CUDA driver API for devices, contexts and kernel loading, checking every status."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from primkey.primitives.cache import LoadError
from primkey.primitives.errors import DeviceError
from primkey.primitives.gpu.planning.occupancy import RESERVED_SHARED_BYTES
from primkey.primitives.keys import GpuTarget, HwParams
from primkey.serial import replace

type CudaObject = Any  # a handle, structure or module of cuda-bindings, which has no type stubs

MIN_COMPUTE_CAPABILITY = 80
MAX_DEFAULT_STREAM = 2  # handles 0 to 2 name default streams of whichever context is current
# The CUDA version that introduced the signature that host programs call. Later versions give some
# of these names to functions with other parameters, such as cuStreamGetCtx_v2.
FUNCTION_VERSIONS = {
    "cuCtxGetCurrent": 4000,
    "cuCtxGetId": 12000,
    "cuCtxPopCurrent": 4000,
    "cuCtxPushCurrent": 4000,
    "cuLaunchKernelEx": 11060,
    "cuStreamGetCtx": 9020,
}
_LEGACY_STREAM_FLAG = 1  # CU_GET_PROC_ADDRESS_LEGACY_STREAM: stream 0 is the legacy default stream
_INVALID_IMAGE_ERRORS = (
    *("INVALID_IMAGE", "NO_BINARY_FOR_GPU", "INVALID_SOURCE", "INVALID_PTX", "PTX_VERSION"),
    *("SHARED_OBJECT_INIT_FAILED", "SHARED_OBJECT_SYMBOL_NOT_FOUND"),
)


class Context(NamedTuple):
    """A CUDA context. The driver reuses a destroyed context's `handle`, never its `unique_id`."""

    handle: int
    unique_id: int


def check_result(result: tuple[CudaObject, ...], action: str) -> CudaObject:
    """Return the value in a driver call's `result`, or raise a `DeviceError` naming `action`."""
    status, *values = result
    if status:
        raise DeviceError(f"the CUDA driver failed {action}: {status.name}")
    return values[0] if values else None


@cache
def load_bindings() -> CudaObject:
    """Import the driver module of cuda-bindings, initialize the driver, and return the module."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(
            "GPU arrays need cuda-bindings: install primkey's `cuda` extra"
        ) from error
    try:
        check_result(driver.cuInit(0), "to initialize")
    except RuntimeError as error:
        raise DeviceError(
            f"no usable GPU; install the NVIDIA driver (580 or later): {error}"
        ) from error
    return driver


def get_error_name(status: int) -> str:
    """Return the name of the `CUresult` with the value `status`."""
    try:
        return str(load_bindings().CUresult(status).name)
    except ValueError:  # the driver is newer than cuda-bindings
        return f"CUresult {status}"


@cache
def find_function_address(name: str) -> int:
    """Return the address of the driver function `name`, for host programs to call."""
    version = FUNCTION_VERSIONS[name]
    result = load_bindings().cuGetProcAddress(name.encode(), version, _LEGACY_STREAM_FLAG)
    if not (address := int(check_result(result, f"to find {name}"))):
        raise DeviceError(f"the CUDA driver has no {name}; install version 580 or later")
    return address


def get_current_context() -> int:
    """Return the handle of this thread's context, or 0 if it has none."""
    return int(check_result(load_bindings().cuCtxGetCurrent(), "to get the current context"))


def get_current_device() -> int:
    """Return the device of this thread's context, or 0 if it has none."""
    if not get_current_context():
        return 0
    return int(check_result(load_bindings().cuCtxGetDevice(), "to get the current device"))


def _get_device_handle(device: int) -> CudaObject:
    return check_result(load_bindings().cuDeviceGet(device), f"to find cuda:{device}")


@cache
def get_primary_context(device: int) -> int:
    """Return the handle of the context that PyTorch and CuPy use on `device` by default."""
    result = load_bindings().cuDevicePrimaryCtxRetain(_get_device_handle(device))
    return int(check_result(result, f"to retain the primary context of cuda:{device}"))


def find_stream_context(device: int, stream: int) -> Context:
    """Return the context in which `stream`, a stream of `device`, orders the caller's work."""
    cuda = load_bindings()
    if stream > MAX_DEFAULT_STREAM:
        handle = int(check_result(cuda.cuStreamGetCtx(stream), "to get the context of a stream"))
    elif not (handle := get_current_context()) or get_current_device() != device:
        handle = get_primary_context(device)
    return Context(handle, int(check_result(cuda.cuCtxGetId(handle), "to get a context ID")))


def pop_context() -> None:
    """Restore the context that was current in this thread before the last push."""
    check_result(load_bindings().cuCtxPopCurrent(), "to restore the previous context")


@contextmanager
def use_context(handle: int) -> Iterator[None]:
    """Make the context `handle` current in this thread for the duration of the block."""
    if get_current_context() == handle:
        yield
        return
    check_result(load_bindings().cuCtxPushCurrent(handle), "to switch contexts")
    try:
        yield
    finally:
        pop_context()


def query_context_hardware(device: int, handle: int) -> HwParams:
    """Return the parameters of `device`, with only the SMs that the context `handle` may use."""
    if handle == get_primary_context(device):
        return query_hw_params(device)
    resource_type = load_bindings().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    resource = check_result(
        load_bindings().cuCtxGetDevResource(handle, resource_type),
        "to count a context's multiprocessors",
    )
    return replace(query_hw_params(device), sm_count=int(resource.sm.smCount))


@cache
def query_hw_params(device: int) -> HwParams:
    """Return the properties of `device` that the planners use."""
    cuda = load_bindings()
    handle = _get_device_handle(device)

    def query_attribute(name: str) -> int:
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check_result(cuda.cuDeviceGetAttribute(attribute, handle), f"to report {name}"))

    name_buffer = check_result(cuda.cuDeviceGetName(256, handle), "to get the device name")
    name = name_buffer.split(b"\0")[0].decode()
    major = query_attribute("COMPUTE_CAPABILITY_MAJOR")
    target = GpuTarget(10 * major + query_attribute("COMPUTE_CAPABILITY_MINOR"))
    if target.capability < MIN_COMPUTE_CAPABILITY:
        raise DeviceError(
            f"the kernels need sm_{MIN_COMPUTE_CAPABILITY} or later, but {name} is {target.name}"
        )
    transfers_per_ms = 2 * query_attribute("MEMORY_CLOCK_RATE")  # double data rate; clock in kHz
    bytes_per_ms = transfers_per_ms * query_attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8
    max_block_shared_bytes = query_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    return HwParams(
        name,
        target,
        sm_count=query_attribute("MULTIPROCESSOR_COUNT"),
        threads_per_sm=query_attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        shared_bytes_per_sm=max_block_shared_bytes + RESERVED_SHARED_BYTES,
        l2_bytes=query_attribute("L2_CACHE_SIZE"),
        memory_bandwidth=max(1, bytes_per_ms // 10**6),
        clock_mhz=max(1, query_attribute("CLOCK_RATE") // 1000),
    )


def _check_load_result(result: tuple[CudaObject, ...]) -> CudaObject:
    status, *_ = result
    if status.name.endswith(_INVALID_IMAGE_ERRORS):
        raise LoadError(f"the CUDA driver rejected a kernel: {status.name}")
    return check_result(result, "to load a kernel")


@cache
def _load_kernel(cubin: bytes, device: int) -> int:
    """Return a handle that launches in any context of `device`.

    Libraries are never unloaded: a captured graph may launch one at any later time.
    """
    cuda = load_bindings()
    with use_context(get_primary_context(device)):
        library = _check_load_result(cuda.cuLibraryLoadData(cubin, None, None, 0, None, None, 0))
        (kernel,) = _check_load_result(cuda.cuLibraryEnumerateKernels(1, library))
        _check_load_result(cuda.cuKernelGetFunction(kernel))
        attribute = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        max_shared_bytes = query_hw_params(device).shared_bytes_per_sm - RESERVED_SHARED_BYTES
        handle = _get_device_handle(device)
        check_result(
            cuda.cuKernelSetAttribute(attribute, max_shared_bytes, kernel, handle),
            "to raise the dynamic shared memory limit",
        )
    return int(kernel)


def query_max_cluster_size(
    kernel: int, block_count: int, threads_per_block: int, shared_bytes: int
) -> int:
    """Return the largest cluster that the current context allows in such a launch of `kernel`."""
    cuda = load_bindings()
    function = check_result(cuda.cuKernelGetFunction(cuda.CUkernel(kernel)), "to load a kernel")
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = block_count, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads_per_block, 1, 1
    config.sharedMemBytes = shared_bytes
    result = cuda.cuOccupancyMaxPotentialClusterSize(function, config)
    return max(int(check_result(result, "to report the largest cluster")), 1)


class Cubin:
    """A kernel image that has loaded on `device`, and loads on other devices on demand."""

    def __init__(self, image: bytes, device: int) -> None:
        self.image = image
        self.get_function(device)

    def get_function(self, device: int) -> int:
        """Return the `CUfunction` that launches this kernel in any context of `device`."""
        return _load_kernel(self.image, device)
