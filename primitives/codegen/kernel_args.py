"""A kernel's launch arguments, and access to those with one element per channel or group."""

from __future__ import annotations

from collections.abc import Sequence

from primkey.primitives.keys import Access, DataType, NormKernel
from primkey.primitives.lowering.arg_table import Stage, get_arg_spec, get_grad_name

from .conversions import decode_value, encode_value, get_storage_type
from .moments import MeanRstd, MeanVariance, ScaleShift
from .values import MemorySpace, ScalarType, Value, fma, load, make_constant, store, where


def get_compute_type(kernel: NormKernel) -> ScalarType:
    """Return the scalar type of the arithmetic in `kernel`."""
    return "f64" if kernel.arithmetic is DataType.f64 else "f32"


def count_arg_slots(kernel: NormKernel) -> int:
    """Count the 64-bit launch parameters that `KernelArgs` unpacks."""
    operand_count = len(kernel.operands)
    outer_slot_count = operand_count + 2 if kernel.has_outer_index else 0
    return 3 * operand_count + outer_slot_count + bool(kernel.columns_per_scale)


class KernelArgs:
    """The arguments of `kernel` by name, unpacked from its 64-bit launch parameters `slots`.

    `slots` holds the base address of each operand (for a scalar, its f64 bits), followed by
    `IndexLayout.list_strides`. Methods that take an `index` access a contiguous vector: weights,
    statistics or reduced gradients.
    """

    def __init__(self, kernel: NormKernel, slots: Sequence[Value]) -> None:
        self.kernel = kernel
        self.scalar_type = get_compute_type(kernel)
        self.operands = {operand.role: operand for operand in kernel.operands}
        self.base_addresses = dict(zip(self.operands, slots, strict=False))
        self.scale_block_stride = slots[-1]
        stride_slots = slots[len(self.operands) :]
        self.strides = {
            arg_name: (stride_slots[2 * index], stride_slots[2 * index + 1])
            for index, arg_name in enumerate(self.operands)
        }
        self._outer_slots = stride_slots[2 * len(self.operands) :]

    def __contains__(self, arg_name: str) -> bool:
        return arg_name in self.operands

    def get_scalar(self, arg_name: str, scalar_type: ScalarType | None = None) -> Value:
        """Return the scalar argument `arg_name` as `scalar_type` (default: the compute type)."""
        return self.base_addresses[arg_name].view("f64").to(scalar_type or self.scalar_type)

    def get_vector_address(self, arg_name: str, index: Value) -> Value:
        """Return the address of element `index` of the contiguous vector `arg_name`."""
        return self.base_addresses[arg_name] + index * (self.operands[arg_name].dtype.bits // 8)

    def get_address(self, arg_name: str, i: Value, j: Value, k: Value) -> Value:
        """Return the address of element (i, j, k) of `arg_name`. Weight and bias use one index."""
        operand = self.operands[arg_name]
        if get_arg_spec(arg_name).stage is Stage.AFFINE:
            return self.get_vector_address(arg_name, j if operand.access is Access.broadcast else k)
        stride_i, stride_j = self.strides[arg_name]
        row_address = self.base_addresses[arg_name] + i * stride_i + j * stride_j
        if self.kernel.has_outer_index:
            multiplier, shift, *outer_strides = self._outer_slots
            # The mask changes nothing, but tells the compiler that the quotient has no high word.
            outer_index = i * multiplier >> shift & 0xFFFFFFFF
            row_address += outer_index * outer_strides[[*self.operands].index(arg_name)]
        if operand.access is Access.contiguous:
            return row_address + k * (operand.dtype.bits // 8)
        return row_address

    def get_scale_address(self, i: Value, j: Value, k: Value) -> Value:
        """Return the address of the dynamic scale that covers element (i, j, k) of y."""
        address = self.get_address("scale", i, j, k)
        if block_size := self.kernel.columns_per_scale:
            return address + (k >> (block_size.bit_length() - 1)) * self.scale_block_stride
        return address

    def load_bits(
        self, arg_name: str, index: Value, lanes: int, valid_lanes: Value | None
    ) -> Value:
        """Load the raw bits of `lanes` elements of `arg_name`, starting at `index`."""
        space: MemorySpace = "global" if get_arg_spec(arg_name).is_written else "read_only"
        storage_type = get_storage_type(self.operands[arg_name].dtype)
        address = self.get_vector_address(arg_name, index)
        return load(address, storage_type, lanes, valid_lanes, space)

    def load_value(
        self,
        arg_name: str,
        index: Value,
        lanes: int,
        valid_lanes: Value | None,
        scalar_type: ScalarType | None = None,
    ) -> Value:
        """Load as `load_bits` does, and convert to `scalar_type` (default: the compute type)."""
        bits = self.load_bits(arg_name, index, lanes, valid_lanes)
        return self.decode_bits(arg_name, bits, scalar_type)

    def decode_bits(
        self, arg_name: str, bits: Value, scalar_type: ScalarType | None = None
    ) -> Value:
        """Convert raw `bits` of `arg_name` to `scalar_type`. A weight gets its offset added."""
        value = decode_value(bits, self.operands[arg_name].dtype, scalar_type or self.scalar_type)
        offset = self.kernel.weight_offset
        return value + offset if offset and arg_name == "weight" else value

    def store_value(
        self, arg_name: str, index: Value, value: Value, valid_lanes: Value | None
    ) -> None:
        """Round `value` to the data type of `arg_name`, and store it starting at `index`."""
        address = self.get_vector_address(arg_name, index)
        store(address, encode_value(value, self.operands[arg_name].dtype), valid_lanes)

    def load_statistics_bits(
        self, index: Value, lanes: int, valid_lanes: Value | None
    ) -> list[Value]:
        """Load the raw bits of the input variance and, except in RMS norm, of the mean.

        A conversion would stall on the loads, so a kernel can call `decode_statistics` later.
        """
        return [
            self.load_bits(arg_name, index, lanes, valid_lanes)
            for arg_name in ("variance", "mean", "mean_lo")
            if arg_name in self
        ]

    def decode_statistics(self, statistics_bits: Sequence[Value]) -> MeanVariance:
        """Convert the result of `load_statistics_bits` to the compute type."""
        variance_bits, *mean_bits = statistics_bits
        variance = decode_value(variance_bits, self.operands["variance"].dtype, self.scalar_type)
        if "mean" not in self:
            zero = make_constant(self.scalar_type, 0, variance.lanes)
            return MeanVariance(zero, zero, variance)
        if "mean_lo" in self:
            mean_hi, mean_lo = (self.decode_bits("mean", bits) for bits in mean_bits)
            return MeanVariance(mean_hi, mean_lo, variance)
        mean_dtype = self.operands["mean"].dtype
        mean_type = "f64" if mean_dtype is DataType.f64 else self.scalar_type
        mean = decode_value(mean_bits[0], mean_dtype, mean_type)
        return MeanVariance.from_mean_variance(mean, variance, self.scalar_type)

    def load_statistics(self, index: Value, lanes: int, valid_lanes: Value | None) -> MeanVariance:
        """Load the input statistics of `lanes` reduction groups, starting at `index`."""
        return self.decode_statistics(self.load_statistics_bits(index, lanes, valid_lanes))

    def should_store_statistics(self) -> Value:
        """Return whether the caller requested the statistics. If not, their address is null."""
        return self.base_addresses.get("variance_out", make_constant("i64", 0)).not_equals(0)

    def store_statistics(
        self, index: Value, statistics: MeanVariance, valid_lanes: Value | None
    ) -> None:
        """Store the `statistics` of the reduction groups starting at `index`."""
        if "mean_out" in self:
            self.store_value("mean_out", index, statistics.mean, valid_lanes)
        if "mean_lo_out" in self:
            mean_lo = (statistics.mean_hi - statistics.mean) + statistics.mean_lo
            self.store_value("mean_lo_out", index, mean_lo, valid_lanes)
        if "variance_out" in self:
            self.store_value("variance_out", index, statistics.variance, valid_lanes)

    def update_running_statistics(
        self,
        index: Value,
        statistics: MeanVariance,
        element_count: Value,
        valid_lanes: Value | None,
    ) -> None:
        """Update the running statistics of the channels starting at `index`, as PyTorch does.

        The running variance takes the unbiased variance of `element_count` elements. Channel 0
        also increments `num_batches_tracked` (the argument "batches"), unless its address is null.
        """
        if "running_mean" not in self:
            return
        momentum = self.get_scalar("momentum", "f64")
        count = element_count.to(self.scalar_type)
        unbiased_variance = statistics.variance.to("f64") * (count / (count - 1)).to("f64")
        new_values = {"running_mean": statistics.mean, "running_variance": unbiased_variance}
        counter_address = self.base_addresses["batches"]
        should_count = index.equals(0) & counter_address.not_equals(0)
        counter_lanes = where(should_count, make_constant("i64", 1), 0)
        # All loads precede the first store, so that their latencies overlap.
        batch_count = load(counter_address, "i64", 1, counter_lanes)
        old_values = {
            arg_name: self.load_value(arg_name, index, new_value.lanes, valid_lanes, "f64")
            for arg_name, new_value in new_values.items()
        }
        for arg_name, new_value in new_values.items():
            average = fma(new_value, momentum, old_values[arg_name] * (1 - momentum))
            self.store_value(arg_name, index, average, valid_lanes)
        store(counter_address, batch_count + 1, counter_lanes)

    def compute_mean_rstd(self, statistics: MeanVariance) -> MeanRstd:
        """Convert the variance in `statistics` to the reciprocal standard deviation."""
        return statistics.compute_mean_rstd(self.get_scalar("eps"), self.kernel.clamp_eps)

    def apply_weight(
        self, value: Value, channel: Value, lanes: int, valid_lanes: Value | None
    ) -> Value:
        """Multiply `value` by the weights, if any, of `lanes` channels starting at `channel`."""
        if "weight" not in self:
            return value
        return value * self.load_value("weight", channel, lanes, valid_lanes)

    def compute_scale_shift(
        self, mean_rstd: MeanRstd, channel: Value, lanes: int, valid_lanes: Value | None
    ) -> ScaleShift:
        """Fold the weight and bias of `lanes` channels starting at `channel` into `mean_rstd`."""
        scale = self.apply_weight(mean_rstd.rstd, channel, lanes, valid_lanes)
        scale = scale.broadcast_lanes(lanes)
        bias = self.load_value("bias", channel, lanes, valid_lanes) if "bias" in self else 0.0
        return mean_rstd.compute_scale_shift(scale, bias)

    def _list_reduced_grad_outputs(self) -> list[tuple[int, str]]:
        """Return the index in `reduced_grads` and the argument name of each stored gradient."""
        return [
            (grad_index, get_grad_name(arg_name))
            for grad_index, arg_name in enumerate(self.kernel.reduced_grads)
            if arg_name in self.kernel.summed
        ]

    def is_per_sample_grad(self, grad_index: Value) -> Value:
        """Return whether the gradient `reduced_grads[grad_index]` has one row per sample."""
        sample_stride = make_constant("i64", 0)
        for output_index, grad_name in self._list_reduced_grad_outputs():
            stride_i, _ = self.strides[grad_name]
            sample_stride = where(grad_index.equals(output_index), stride_i, sample_stride)
        return sample_stride.not_equals(0)

    def store_reduced_grad(
        self, grad_index: Value, index: Value, grad: Value, valid_lanes: Value
    ) -> None:
        """Store `grad` starting at element `index` of the gradient `reduced_grads[grad_index]`."""
        for output_index, grad_name in self._list_reduced_grad_outputs():
            output_lanes = where(grad_index.equals(output_index), valid_lanes, 0)
            self.store_value(grad_name, index, grad, output_lanes)

    def store_reduced_grads(
        self, index: Value, grads: Sequence[Value], is_per_sample: Value
    ) -> None:
        """Store `grads`, which has one entry per `reduced_grads`, starting at element `index`.

        `is_per_sample` says whether they are sums over one sample or over the batch. Only the
        gradients of that kind are stored.
        """
        for position, grad in enumerate(grads):
            grad_index = make_constant("i32", position)
            should_skip = self.is_per_sample_grad(grad_index) ^ is_per_sample
            valid_lanes = where(should_skip, 0, make_constant("i32", grad.lanes))
            self.store_reduced_grad(grad_index, index, grad, valid_lanes)
