"""The array backend of a layer's program, which treats tensors as PyTorch's own layers do."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from primkey.primitives.arrays import ArrayFields, Device, TracedArray
from primkey.primitives.arrays.torch_backend import TorchBackend
from primkey.primitives.keys import TensorDesc
from primkey.primitives.lowering.arg_table import compute_strides
from primkey.primitives.trace.tracer import ObjectRef, Tracer

type MemoryOrder = tuple[int, ...]  # the axes of a tensor, outermost first


def find_memory_order(tensor: Tensor) -> MemoryOrder | None:
    """Return the order in which `tensor` is dense, the strides of its size-1 axes included.

    Return None if there is none: an elementwise operator copies any such stride from its input.
    """
    dims, strides = tensor.shape, tensor.stride()
    order = tuple(sorted(range(tensor.dim()), key=lambda axis: (-strides[axis], dims[axis] == 1)))
    return order if compute_strides(dims, order) == strides else None


class LayerBackend(TorchBackend):
    """Serves the trace of one program, whose caller has ruled out interception.

    It reads each tensor once, and allocates y in `y_order` unless that is None.
    """

    omits_saved_skip = True

    def __init__(self, y_order: MemoryOrder | None = None) -> None:
        super().__init__()
        # PyTorch's batch norm saves the running statistics for its backward pass, and does not
        # increment their versions. Doing so would make a pending backward pass of it raise.
        self.mark_written = None
        self.y_order = y_order
        self._fields: dict[int, tuple[ObjectRef, ArrayFields]] = {}
        self._needs_autograd: bool | None = None

    def read_array(self, tracer: Tracer, reference: ObjectRef) -> ArrayFields:
        if id(reference) not in self._fields:  # hashing `reference` would specialize its address
            self._fields[id(reference)] = reference, super().read_array(tracer, reference)
        return self._fields[id(reference)][1]

    def guard_interception(self, tracer: Tracer, references: Sequence[ObjectRef]) -> None:
        pass

    def query_needs_autograd(self, tracer: Tracer, references: Sequence[ObjectRef]) -> bool:
        if self._needs_autograd is None:
            self._needs_autograd = super().query_needs_autograd(tracer, references)
        return self._needs_autograd

    def allocate_array(
        self, tracer: Tracer, tensor: TensorDesc, device: Device, x: TracedArray | None = None
    ) -> TracedArray:
        if self.y_order and x and tensor.rank == x.desc.rank and tensor.dims == x.desc.dims:
            x = x._replace(desc=tensor, library_strides=compute_strides(tensor.dims, self.y_order))
        return super().allocate_array(tracer, tensor, device, x)

    def guard_x_order(self, tracer: Tracer, x: ObjectRef, order: MemoryOrder) -> bool:
        """Return whether the axes of `x` are in `order`, and guard what PyTorch infers from them.

        PyTorch tells row-major from channels-last by the strides of the size-1 axes too.
        """
        dims, strides, *_ = self.read_array(tracer, x)
        assert strides is not None
        rank = len(dims)
        unit_axes = [axis for axis in range(rank) if dims[axis] == 1]
        # Each comparison of symbolic strides is a guard.
        for standard_order in (range(rank), (0, *range(2, rank), 1))[: rank - 1]:
            standard_strides = compute_strides(dims, standard_order)
            if all(stride == standard_strides[axis] for axis, stride in enumerate(strides)):
                x_order = list(standard_order)
                break
        else:
            x_order = sorted(range(rank), key=lambda axis: (-strides[axis], axis in unit_axes))
        return [axis for axis in x_order if axis not in unit_axes] == [
            axis for axis in order if axis not in unit_axes
        ]
