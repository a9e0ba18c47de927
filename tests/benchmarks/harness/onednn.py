"""The oneDNN library as a test oracle and a timing peer, through its C API.

    micromamba create -y -p DIR -c conda-forge onednn=3.13.4
    export ONEDNN_LIBRARY=DIR/lib/libdnnl.so.3

Each `build_` function creates a primitive and returns `(execute, outputs)`. `execute()` writes the
preallocated outputs. Arrays are NumPy, in logical N, C, ... order with any dense strides.
"""

import ctypes as ct
import functools
import os

import numpy as np

DTYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}
_ELTWISE = (
    "relu tanh elu square abs sqrt linear soft_relu hardsigmoid logistic exp gelu_tanh "
    "swish log clip clip_v2 pow gelu_erf round mish hardswish"
)
_BINARY = "add mul max min div sub ge gt le lt eq ne"
ELTWISE = {name: 0x20 + index for index, name in enumerate(_ELTWISE.split())}
BINARY = {name: 0x1FFF0 + index for index, name in enumerate(_BINARY.split())}
SRC, SRC_1, DST, MEAN, VARIANCE, SCALE, SHIFT, WORKSPACE = 1, 2, 17, 49, 50, 51, 52, 64
DIFF_SRC, DIFF_DST, DIFF_SCALE, DIFF_SHIFT = 129, 145, 255, 256
TRAINING, INFERENCE, BACKWARD = 64, 96, 128
USE_GLOBAL_STATS, USE_SCALE, USE_SHIFT, FUSE_RELU, RMS = 1, 2, 4, 8, 32
UNIMPLEMENTED, QUERY_WORKSPACE = 3, 135


class Arg(ct.Structure):
    _fields_ = [("id", ct.c_int), ("memory", ct.c_void_p)]


def get_environment():
    """Return the environment variables that preload the C++ runtime shipped with oneDNN."""
    library_path = os.environ.get("ONEDNN_LIBRARY", "")
    runtime = os.path.join(os.path.dirname(library_path), "libstdc++.so.6")
    if not (library_path and os.path.exists(runtime)):
        return {}
    return {"LD_PRELOAD": f"{runtime} {os.environ.get('LD_PRELOAD', '')}".strip()}


@functools.cache
def load_library():
    lib = ct.CDLL(os.environ.get("ONEDNN_LIBRARY", "libdnnl.so.3"))
    lib.dnnl_primitive_desc_query_md.restype = ct.c_void_p
    lib.dnnl_memory_desc_get_size.restype = ct.c_size_t
    return lib


def call_api(name, *args):
    if status := getattr(load_library(), "dnnl_" + name)(*args):
        error = NotImplementedError if status == UNIMPLEMENTED else RuntimeError
        raise error(f"dnnl_{name}: {status}")


def create_handle(name, *args):
    handle = ct.c_void_p()
    call_api(name, ct.byref(handle), *args)
    return handle


@functools.cache
def get_engine():
    return create_handle("engine_create", 1, ct.c_size_t(0))


@functools.cache
def get_stream():
    return create_handle("stream_create", get_engine(), 1)


def create_memory_desc(a):
    dims = ct.c_int64 * 12
    strides = dims(*(s // a.itemsize for s in a.strides))
    return create_handle(
        "memory_desc_create_with_strides", a.ndim, dims(*a.shape), DTYPES[a.dtype.name], strides
    )


def _create_norm_desc(kind, prop, tensors, groups, eps, flags, *tail):
    family = "layer" if kind == "rms" else kind
    extra = {"group": [ct.c_int64(groups or 0)], "batch": [], "layer": [None]}[family]
    direction = "backward" if prop == BACKWARD else "forward"
    return create_handle(
        f"{family}_normalization_{direction}_primitive_desc_create",
        get_engine(), prop, *map(create_memory_desc, tensors), *extra, ct.c_float(eps),
        flags | RMS * (kind == "rms"), *tail,
    )  # fmt: skip


def _query_workspace_desc(desc):
    return ct.c_void_p(load_library().dnnl_primitive_desc_query_md(desc, QUERY_WORKSPACE, 0))


def _build_executor(desc, arrays):
    def create_memory(arg_id, array):
        layout = _query_workspace_desc(desc) if arg_id == WORKSPACE else create_memory_desc(array)
        return create_handle("memory_create", layout, get_engine(), ct.c_void_p(array.ctypes.data))

    args = (Arg * len(arrays))(
        *(Arg(arg_id, create_memory(arg_id, a)) for arg_id, a in arrays.items())
    )
    arguments = create_handle("primitive_create", desc), get_stream(), len(args), args
    execute = load_library().dnnl_primitive_execute

    def execute_primitive(keep_alive=arrays):
        if status := execute(*arguments):
            raise RuntimeError(f"dnnl_primitive_execute: {status}")

    return execute_primitive


def _create_attributes(post_ops, arrays):
    """Create attributes from items like ("swish", alpha, beta) or ("add", array).

    The operands of binary post-ops are added to `arrays`.
    """
    attr, chain = create_handle("primitive_attr_create"), create_handle("post_ops_create")
    for index, (name, *values) in enumerate(post_ops):
        if name in BINARY:
            call_api("post_ops_append_binary", chain, BINARY[name], create_memory_desc(values[0]))
            arrays[32768 * (index + 1) | SRC_1] = values[0]
        else:
            alpha, beta = map(ct.c_float, (*values, 0, 0)[:2])
            call_api("post_ops_append_eltwise", chain, ELTWISE[name], alpha, beta)
    call_api("primitive_attr_set_post_ops", attr, chain)
    return attr


def build_forward(kind, x, weight, bias, y, *, groups=None, eps=1e-5, post_ops=(), dst_scale=None,
            stats=None, training=False, relu=False):  # fmt: skip
    """Build a forward pass. Outputs: y, mean, variance, and the workspace of a fused `relu`."""
    arrays = {SRC: x, DST: y}
    arrays |= {arg_id: a for arg_id, a in ((SCALE, weight), (SHIFT, bias)) if a is not None}
    flags = USE_GLOBAL_STATS * (stats is not None) | FUSE_RELU * relu
    flags |= USE_SCALE * (weight is not None) | USE_SHIFT * (bias is not None)
    shape = {"group": (len(x), groups), "batch": x.shape[1:2]}.get(kind, x.shape[:-1])
    mean, variance = stats or (np.zeros(shape, "f4"), np.zeros(shape, "f4"))
    if training or stats:
        arrays |= {VARIANCE: variance} if kind == "rms" else {MEAN: mean, VARIANCE: variance}
    attr = _create_attributes(post_ops, arrays)
    if dst_scale is not None:
        call_api("primitive_attr_set_scales_mask", attr, DST, 0)
        arrays[4096 | DST] = np.array([dst_scale], "f4")
    desc = _create_norm_desc(
        kind, TRAINING if training else INFERENCE, (x, y), groups, eps, flags, attr
    )
    if relu and training:
        size = load_library().dnnl_memory_desc_get_size(_query_workspace_desc(desc))
        arrays[WORKSPACE] = np.empty(size, "u1")
    return _build_executor(desc, arrays), (y, mean, variance, arrays.get(WORKSPACE))


def build_backward(
    kind, dy, x, mean, variance, weight, dx, *, groups=None, eps=1e-5, workspace=None
):
    """Build a backward pass. Outputs: dx, dweight, dbias. oneDNN's dx is wrong for RMS norm."""
    dweight, dbias = np.empty_like(weight), np.empty_like(weight)
    flags = USE_SCALE | USE_SHIFT | FUSE_RELU * (workspace is not None)
    hint = _create_norm_desc(kind, TRAINING, (x, dy), groups, eps, flags, None)
    desc = _create_norm_desc(kind, BACKWARD, (dx, dy, x), groups, eps, flags, hint, None)
    arrays = {SRC: x, DIFF_DST: dy, MEAN: mean, VARIANCE: variance, SCALE: weight}
    arrays |= {DIFF_SRC: dx, DIFF_SCALE: dweight, DIFF_SHIFT: dbias}
    if workspace is not None:
        arrays[WORKSPACE] = workspace
    return _build_executor(desc, arrays), (dx, dweight, dbias)


def _create_eltwise_desc(name, alpha, beta, x, y):
    return create_handle(
        "eltwise_forward_primitive_desc_create",
        get_engine(), TRAINING, ELTWISE[name], create_memory_desc(x), create_memory_desc(y),
        ct.c_float(alpha), ct.c_float(beta), None,
    )  # fmt: skip


def build_eltwise(name, alpha, beta, x, y):
    return _build_executor(_create_eltwise_desc(name, alpha, beta, x, y), {SRC: x, DST: y}), y


def build_eltwise_backward(name, alpha, beta, dy, x, dx):
    desc = create_handle(
        "eltwise_backward_primitive_desc_create",
        get_engine(), ELTWISE[name], *map(create_memory_desc, (dx, dy, x)),
        ct.c_float(alpha), ct.c_float(beta), _create_eltwise_desc(name, alpha, beta, x, dy), None,
    )  # fmt: skip
    return _build_executor(desc, {SRC: x, DIFF_DST: dy, DIFF_SRC: dx}), dx


def build_binary(name, left, right, y, post_ops=()):
    arrays = {SRC: left, SRC_1: right, DST: y}
    tensors = map(create_memory_desc, (left, right, y))
    attr = _create_attributes(post_ops, arrays)
    desc = create_handle("binary_primitive_desc_create", get_engine(), BINARY[name], *tensors, attr)
    return _build_executor(desc, arrays), y


def compute_norm(kind, x, weight, bias, dy=None, *, dtype=None, groups=None, eps=1e-5, **keywords):
    """Return y, mean and variance; or, given `dy`, the gradients."""
    common = {"groups": groups, "eps": eps}
    y = np.empty_like(x, dtype)
    execute_primitive, (y, mean, variance, _) = build_forward(
        kind, x, weight, bias, y, training=True, **common, **keywords
    )
    execute_primitive()
    if dy is None:
        return y, mean, variance
    execute_primitive, grads = build_backward(
        kind, dy, x, mean, variance, weight, np.empty_like(x), **common
    )
    execute_primitive()
    return grads
