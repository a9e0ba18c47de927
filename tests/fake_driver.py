"""A fake CUDA driver with two devices, and calls of the GPU backend on symbolic sizes."""

import ctypes
import functools
import types
from typing import NamedTuple

from cuda.bindings import driver as bindings

from primkey.primitives.dispatch.native_entry import create_entry
from primkey.primitives.gpu import backend
from primkey.primitives.gpu.tuning import autotuner
from primkey.primitives.text import read_problems

OK = bindings.CUresult.CUDA_SUCCESS
GREEN_CONTEXT, GREEN_STREAM, GREEN_SM_COUNT = 200, 1 << 20, 4
ARRAY_ADDRESS, WORKSPACE_ADDRESS = 256, 512
OUTPUT = ctypes.POINTER(ctypes.c_int64)


class RecordedLaunch(NamedTuple):
    context: int
    function: int
    stream: int
    grid: tuple
    block: tuple
    shared_bytes: int
    cluster_size: int
    use_pdl: bool
    arguments: list


class FakeDriver:
    """Device n has primary context 100 + n, and a kernel is the context that loaded it.

    Device 0 also has a green context, which owns `GREEN_STREAM`. Launches are decoded with the
    structures of cuda-bindings, so every test also checks the layouts that host programs build.
    """

    reported_cluster_limit = enforced_cluster_limit = 8
    green_context_id, green_sm_count = 7, GREEN_SM_COUNT

    def __init__(self):
        self.contexts, self.launches, self.launch_status = [100], [], OK
        self.cluster_sizes = []
        word = ctypes.c_int64
        self.callbacks = {
            b"cuCtxGetCurrent": _wrap_query(self.cuCtxGetCurrent),
            b"cuCtxPopCurrent": _wrap_query(self.cuCtxPopCurrent),
            b"cuCtxGetId": _wrap_query(self.cuCtxGetId, word),
            b"cuStreamGetCtx": _wrap_query(self.cuStreamGetCtx, word),
            b"cuCtxPushCurrent": ctypes.CFUNCTYPE(ctypes.c_int, word)(
                lambda context: int(self.cuCtxPushCurrent(context)[0])
            ),
            b"cuLaunchKernelEx": ctypes.CFUNCTYPE(ctypes.c_int, word, word, word, OUTPUT)(
                self._launch_kernel
            ),
        }

    def __getattr__(self, name):
        return (lambda *_: (OK, None)) if name.startswith("cu") else getattr(bindings, name)

    def cuGetProcAddress(self, name, version, flags):
        return OK, ctypes.cast(self.callbacks[name], ctypes.c_void_p).value, None

    def cuCtxGetCurrent(self):
        return OK, self.contexts[-1]

    def cuCtxPushCurrent(self, context):
        return OK, self.contexts.append(context)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuCtxGetDevice(self):
        return OK, self.contexts[-1] % 100

    def cuCtxGetId(self, context):
        return OK, self.green_context_id if context == GREEN_CONTEXT else context

    def cuStreamGetCtx(self, stream):
        return OK, GREEN_CONTEXT if stream == GREEN_STREAM else 100

    def cuCtxGetDevResource(self, context, kind):
        return OK, types.SimpleNamespace(sm=types.SimpleNamespace(smCount=self.green_sm_count))

    def cuLibraryLoadData(self, cubin, *options):
        return OK if cubin == b"good" else bindings.CUresult.CUDA_ERROR_INVALID_IMAGE, None

    def cuLibraryEnumerateKernels(self, count, library):
        return OK, [self.contexts[-1]]

    def cuOccupancyMaxPotentialClusterSize(self, function, config):
        return OK, self.reported_cluster_limit

    def _launch_kernel(self, config_address, function, parameters, extra):
        try:
            launch = self._decode_launch(config_address, function, parameters, extra)
        except Exception:  # ctypes would only print it, and return an arbitrary status
            return int(bindings.CUresult.CUDA_ERROR_INVALID_VALUE)
        self.cluster_sizes.append(launch.cluster_size)
        if launch.cluster_size > self.enforced_cluster_limit:
            return int(bindings.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE)
        self.launches.append(launch)
        return int(self.launch_status)

    def _decode_launch(self, config_address, function, parameters, extra):
        config = bindings.CUlaunchConfig(config_address)
        attributes = _decode_attributes(config_address, config.numAttrs)
        cluster_size, use_pdl = 1, False
        if cluster := attributes.pop("CLUSTER_DIMENSION", None):
            cluster_size = cluster.value.clusterDim.x
            assert (cluster.value.clusterDim.y, cluster.value.clusterDim.z) == (1, 1)
        if serialization := attributes.pop("PROGRAMMATIC_STREAM_SERIALIZATION", None):
            use_pdl = serialization.value.programmaticStreamSerializationAllowed == 1
        assert not attributes and not parameters
        assert extra[0:5:2] == [
            bindings.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT,
            bindings.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT,
            bindings.CU_LAUNCH_PARAM_END_AS_INT,
        ]
        word_count = ctypes.c_size_t.from_address(extra[3]).value // 8
        return RecordedLaunch(
            self.contexts[-1],
            function,
            int(config.hStream),
            (config.gridDimX, config.gridDimY, config.gridDimZ),
            (config.blockDimX, config.blockDimY, config.blockDimZ),
            config.sharedMemBytes,
            cluster_size,
            use_pdl,
            ctypes.cast(extra[1], OUTPUT)[:word_count],
        )


def _wrap_query(function, *argument_types):
    """Return the C function that stores the value of `function`, a method like the bindings'."""

    def store_result(*arguments):
        *inputs, output = arguments
        status, output[0] = function(*inputs)
        return int(status)

    return ctypes.CFUNCTYPE(ctypes.c_int, *argument_types, OUTPUT)(store_result)


@functools.cache
def _measure_attribute_layout():
    """Return the offset of `CUlaunchConfig.attrs` and the size of a `CUlaunchAttribute`."""
    config = bindings.CUlaunchConfig()
    marked = [bindings.CUlaunchAttribute(), bindings.CUlaunchAttribute()]
    for attribute in marked:
        attribute.id = bindings.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    config.attrs = marked
    words = ctypes.cast(config.getPtr(), OUTPUT)
    index = next(index for index in range(8) if words[index])
    array = ctypes.cast(words[index], OUTPUT)
    return 8 * index, 8 * next(index for index in range(1, 32) if array[index] == array[0])


def _decode_attributes(config_address, count):
    # The bindings' `attrs` has the length that was last assigned to it, and so cannot decode.
    offset, size = _measure_attribute_layout()
    address = ctypes.c_int64.from_address(config_address + offset).value
    attributes = (bindings.CUlaunchAttribute(address + index * size) for index in range(count))
    return {each.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_"): each for each in attributes}


def parse_layout(line):
    return autotuner.compute_problem_layout(read_problems(line)[0].desc)


def make_array_backend(stream):
    return types.SimpleNamespace(
        query_stream=lambda tracer, device: stream,
        allocate_workspace=lambda tracer, size_bytes, device: WORKSPACE_ADDRESS,
    )


def create_norm_call(device=0):
    """Return `call(layout, stream=0, **addresses)` for the layouts of one signature.

    The batch size, the rows or the spatial size, and the strides are symbolic.
    """
    current = types.SimpleNamespace(layout=None)

    def get_size_names(layout):
        return "batch_size", "channel_count" if layout.kernel.pattern == "layer" else "spatial_size"

    def trace_call(tracer, key, arguments):
        layout = current.layout
        values = map(tracer.unbox_int, arguments)
        array_backend = make_array_backend(next(values))
        sizes = {name: tracer.declare_size(next(values)) for name in get_size_names(layout)}
        arg_layouts = {
            name: arg._replace(strides=(next(values), next(values)))
            for name, arg in layout.arg_layouts.items()
        }
        symbolic = layout._replace(arg_layouts=arg_layouts, **sizes)
        backend.trace_norm_launch(tracer, symbolic, list(values), array_backend, device)

    entry = create_entry(trace_call)

    def call_norm(layout, stream=0, **addresses):
        current.layout = layout
        sizes = (getattr(layout, name) for name in get_size_names(layout))
        words = (addresses.get(name, ARRAY_ADDRESS) for name in layout.arg_layouts)
        entry((layout.kernel, layout.in_place), stream, *sizes, *layout.list_strides(), *words)

    return call_norm
