"""Runs any `NormDesc` on seeded random arrays, and checks the results against the reference."""

import os
from collections.abc import Mapping

import numpy as np

from primkey import primitives
from primkey.primitives import NormResult, backward, prepare
from primkey.primitives.arrays import to_numpy_dtype
from primkey.primitives.errors import UnsupportedError
from primkey.primitives.keys import (
    Binary,
    Cast,
    DataType,
    Eltwise,
    NormDesc,
    PostOp,
    PRelu,
    PropKind,
    QuantMode,
    Rope,
    Sum,
    TensorDesc,
)
from primkey.primitives.lowering import arg_table
from primkey.primitives.lowering.arg_table import OpArgNames, ValueKind
from primkey.primitives.reference import (
    Call,
    CheckResult,
    Gradients,
    Op,
    Outputs,
    check_backward,
    check_forward,
    round_to_dtype,
)
from primkey.primitives.reference.call import Array, DType, DynamicScale
from primkey.serial import replace

from . import array_libraries
from .array_libraries import LibraryArray

# The measured peak memory of a check, per element of x. A backward check also saves the input of
# every pre-op and post-op.
_CHECK_BYTES_PER_ELEMENT = 130
_CHECK_BYTES_PER_POST_OP = 40
_DYNAMIC_SCALE_NAMES: dict[QuantMode, DynamicScale] = {
    QuantMode.dynamic_fp: "per_row",
    QuantMode.dynamic_mx: "mx",
    QuantMode.dynamic_mx_ceil: "mx_ceil",
}


def make_random_array(arg_name: str, tensor: TensorDesc, rng: np.random.Generator) -> Array:
    """Return valid random values for `arg_name`, with the dtype and strides of `tensor`."""
    array = _allocate_array(tensor)
    values = _generate_values(arg_name, tensor.dims, array.dtype, rng)
    array[...] = round_to_dtype(values, array.dtype)
    return array


def _to_dtype(data_type: DataType) -> DType:
    return np.dtype(to_numpy_dtype(data_type))


def _allocate_array(tensor: TensorDesc) -> Array:
    dtype = _to_dtype(tensor.dtype)
    byte_strides = [stride * dtype.itemsize for stride in tensor.strides]
    return array_libraries.make_strided_array(tensor.dims, dtype, byte_strides)


def _generate_values(
    arg_name: str, dims: tuple[int, ...], dtype: DType, rng: np.random.Generator
) -> Array:
    match arg_table.get_arg_spec(arg_name).value_kind:
        case ValueKind.CONDITION:
            return rng.integers(0, 2, dims)
        case ValueKind.ZERO_POINT:
            return rng.integers(0, 16, dims)
        case ValueKind.SCALE:
            return rng.uniform(1 / 64, 1 / 16, dims).astype(np.float32)
        case ValueKind.VARIANCE:
            return rng.uniform(0.5, 2, dims)
        case ValueKind.ROTATION:
            return rng.uniform(-1, 1, dims)
        case ValueKind.OPERAND:  # never zero, because it may be a divisor
            magnitudes = rng.uniform(0.75, 2, dims)
            return magnitudes if dtype.kind == "u" else magnitudes * rng.choice((-1, 1), dims)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, dims, endpoint=True)
    return 0.5 + 1.5 * rng.standard_normal(dims, np.float32)


def _generate_scalars(
    desc: NormDesc, fixed_values: Mapping[str, float], rng: np.random.Generator
) -> dict[str, float]:
    """Return each host scalar of `desc`: its entry in `fixed_values`, or else a random value."""
    scalars: dict[str, float] = {}
    for arg_name, tensor in arg_table.get_input_descs(desc).items():
        if tensor.is_host_scalar:
            random_value = _generate_values(arg_name, (), np.dtype(np.float64), rng)
            value = fixed_values.get(arg_name, random_value)
            is_integer = arg_table.get_arg_spec(arg_name).value_kind is ValueKind.ZERO_POINT
            scalars[arg_name] = int(value) if is_integer else float(value)
    return scalars


class RandomProblem:
    """The problem `desc`, with its kernels loaded and random arrays on `device`.

    Args:
        seed: The seed of all random values.
        values: Maps argument names to constants, which replace a scalar or fill an array.
        inplace: Whether y overwrites x, or dx overwrites dy, if they have one dtype and layout.

    Raises:
        UnsupportedError: No kernel runs `desc`, or checking it needs more memory than is installed.
    """

    def __init__(
        self,
        desc: NormDesc,
        device: str = "cpu",
        *,
        seed: int = 0,
        values: Mapping[str, float] | None = None,
        inplace: bool = False,
    ) -> None:
        _require_host_memory(desc)
        rng = np.random.default_rng(seed)
        fixed_values = values or {}
        self.desc = desc
        self.array_library = array_libraries.get_device_library(device)
        self._scalars = _generate_scalars(desc, fixed_values, rng)
        # Checking y needs the stored sum and dynamic scale, which only forward_training returns.
        has_dynamic_scale = arg_table.get_quant_mode(desc) in _DYNAMIC_SCALE_NAMES
        if desc.is_forward and (desc.residual is not None or has_dynamic_scale):
            prepared_desc = replace(desc, prop=PropKind.forward_training)
        else:
            prepared_desc = desc
        self.norm = prepare(prepared_desc, device, **self._scalars)

        self._host_arrays = {
            arg_name: make_random_array(arg_name, tensor, rng)
            for arg_name, tensor in self.norm.inputs.items()
        }
        for arg_name in fixed_values.keys() & self._host_arrays.keys():
            self._host_arrays[arg_name][...] = fixed_values[arg_name]
        self._device_arrays = {
            arg_name: self._upload_array(array) for arg_name, array in self._host_arrays.items()
        }
        self._inputs = tuple(self._device_arrays.values())

        has_sum_post_op = any(isinstance(op, Sum) for op in desc.attrs.post_ops)
        inplace = inplace and desc.src == desc.dst and not has_sum_post_op
        if not desc.is_forward:
            self._host_arrays["dy"] = make_random_array("dy", desc.dst, rng)
            self._dy = self._upload_array(self._host_arrays["dy"])
            dx_desc = arg_table.make_dense_like(desc.src, desc.src.dtype)
            self._out = self._dy if inplace else self._upload_array(_allocate_array(dx_desc))
            self._forward_result = self.norm(*self._inputs)
        elif inplace:
            self._out = self._device_arrays["x"]
        else:
            y = (
                make_random_array("y", desc.dst, rng)
                if has_sum_post_op
                else _allocate_array(desc.dst)
            )
            self._host_arrays["y"] = y
            self._out = self._upload_array(y)

    @property
    def moved_bytes(self) -> int:
        """The minimum memory traffic of a run: each input, full-size output and scale, once."""
        desc = self.desc
        tensors = [*self.norm.inputs.values(), desc.dst]
        if not desc.is_forward:
            tensors.append(desc.src)
        elif desc.residual is not None:
            tensors.append(desc.residual)
        if scale := arg_table.get_arg_descs(desc).get("scale"):
            tensors.append(scale)
        return sum(tensor.dense_bytes for tensor in tensors)

    def run(self) -> LibraryArray | NormResult | primitives.Gradients:
        """Launch the forward or backward pass, as `desc.prop` says, into preallocated y or dx."""
        if self.desc.is_forward:
            return self.norm(*self._inputs, out=self._out)
        return backward(self._forward_result, self._dy, out=self._out)

    def check_results(self) -> list[CheckResult]:
        """Run once and check every result. Call this first, because a run may modify its inputs."""
        call = self._make_reference_call()
        result = self.run()
        download = self._download_array
        if isinstance(result, primitives.Gradients):
            grads = Gradients(
                x=self.array_library.download_array(result.x),
                weight=download(result.weight),
                bias=download(result.bias),
                residual=download(result.residual),
                operands=tuple(map(download, result.operands)),
                pre_operands=tuple(map(download, result.pre_operands)),
            )
            return check_backward(
                call,
                grads,
                self._host_arrays["dy"],
                sum=download(self._forward_result.sum),
                data_only=self.desc.prop is PropKind.backward_data,
            )
        outputs = {
            name: self._device_arrays.get(name) for name in ("running_mean", "running_variance")
        }
        if isinstance(result, NormResult):
            outputs |= {
                name: getattr(result, name) for name in ("sum", "scale", "mean", "variance")
            }
            result = result.y
        host_outputs = {name: download(array) for name, array in outputs.items()}
        return check_forward(
            call, Outputs(self.array_library.download_array(result), **host_outputs)
        )

    def _upload_array(self, array: Array) -> LibraryArray:
        try:
            return self.array_library.upload_array(array)
        except array_libraries.UnrepresentableArrayError as error:
            raise UnsupportedError(str(error)) from error

    def _download_array(self, array: LibraryArray | None) -> Array | None:
        return None if array is None else self.array_library.download_array(array)

    def _make_reference_call(self) -> Call:
        desc = self.desc
        arrays = self._host_arrays
        arguments: dict[str, Array | float] = {**arrays, **self._scalars}
        running = (arrays["running_mean"], arrays["running_variance"]) if desc.running else None
        dynamic_scale_name = _DYNAMIC_SCALE_NAMES.get(arg_table.get_quant_mode(desc))
        block_size = None
        if dynamic_scale_name == "per_row" and arg_table.get_scale_block_size(desc):
            dynamic_scale_name, block_size = "per_block", arg_table.get_scale_block_size(desc)
        return Call(
            desc.kind.value,
            arrays["x"],
            arrays.get("weight"),
            arrays.get("bias"),
            groups=desc.groups,
            axes=tuple(desc.normalized_axes),
            eps=desc.eps,
            stats=(arrays.get("mean"), arrays["variance"]) if desc.stats else None,
            update_running=running,
            residual=arrays.get("residual"),
            weight_offset=desc.weight_offset,
            clamp_eps=desc.clamp_eps,
            pre_ops=tuple(map(self._make_reference_op, desc.pre_ops, arg_table.PRE_OP_ARG_NAMES)),
            post_ops=tuple(
                map(self._make_reference_op, desc.attrs.post_ops, arg_table.POST_OP_ARG_NAMES)
            ),
            dtype=_to_dtype(desc.dst.dtype),
            block_size=block_size,
            src_scale=arguments.get("src_scale"),
            src_zero_point=arguments.get("src_zero_point"),
            dst_scale=arguments.get("dst_scale", dynamic_scale_name),
            dst_zero_point=arguments.get("dst_zero_point"),
        )

    def _make_reference_op(self, op: PostOp, arg_names: OpArgNames) -> Op:
        """Convert `op`, together with its operands `arg_names`."""
        arrays = self._host_arrays
        operand = arrays.get(arg_names.operand, self._scalars.get(arg_names.operand))
        match op:
            case Eltwise():
                return Op(op.alg.value, op.alpha, op.beta, op.scale)
            case Binary():
                cond = arrays.get(arg_names.condition, self._scalars.get(arg_names.condition))
                operand_ops = [self._make_reference_op(step, arg_names) for step in op.operand_ops]
                return Op(op.alg.value, operand=operand, cond=cond, operand_ops=tuple(operand_ops))
            case Cast():
                return Op("cast", dtype=_to_dtype(op.dtype))
            case Rope():
                return Op(
                    "rope",
                    cos=arrays[arg_names.cos],
                    sin=arrays[arg_names.sin],
                    interleaved=op.interleaved,
                    product_dtype=_to_dtype(op.product_dtype) if op.product_dtype else None,
                )
            case PRelu():
                return Op("prelu", operand=operand)
            case Sum():
                y = arrays["y"].view(to_numpy_dtype(op.dtype)) if op.dtype else arrays["y"]
                return Op("sum", op.scale, op.zero_point, operand=y)
        raise UnsupportedError(f"the reference has no {type(op).__name__} post-op")


def _require_host_memory(desc: NormDesc) -> None:
    """Raise `UnsupportedError` if checking `desc` needs more memory than is installed."""
    max_extent = max(
        sum(abs(stride) * size for size, stride in zip(tensor.dims, tensor.strides, strict=True))
        for tensor in (desc.dst, *arg_table.get_input_descs(desc).values())
    )
    saved_input_count = 0 if desc.is_forward else len(desc.pre_ops) + len(desc.attrs.post_ops)
    bytes_per_element = _CHECK_BYTES_PER_ELEMENT + saved_input_count * _CHECK_BYTES_PER_POST_OP
    required_bytes = max(desc.src.size * bytes_per_element, max_extent * 8)
    installed_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if required_bytes > installed_bytes:
        raise UnsupportedError(
            f"checking shape {desc.src.dims} needs {required_bytes / 2**30:,.0f} GiB of memory, "
            f"but this machine has {installed_bytes / 2**30:,.0f} GiB"
        )
