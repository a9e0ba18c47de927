"""`NormResult`, and the public `backward` function that takes it."""

from __future__ import annotations

from itertools import compress
from typing import NamedTuple, cast

from primkey.primitives.arrays import Array
from primkey.primitives.dispatch.native_entry import LazyEntry
from primkey.primitives.lowering import arg_table
from primkey.primitives.trace.tracer import ObjectRef, Tracer

from . import compile_hooks
from .backward_pass import BackwardArguments, ForwardSignature, Gradients, trace_saved_backward
from .input_snapshots import ChangeDetector
from .validation import require_gradient


class ResultSignature(NamedTuple):
    """What the `NormResult`s of one signature share.

    Attributes:
        change_detector: Detects writes to the saved arrays. None if there is no backward pass.
        frozen: The parameters that get no gradient.
        overwrite_error: Why `backward` must raise, if the forward pass overwrote a saved array.
    """

    forward: ForwardSignature
    change_detector: ChangeDetector | None
    frozen: frozenset[str]
    overwrite_error: str | None


class NormResult:
    """What `full_output=True` returns, and what `backward` takes.

    `sum` is x + residual and `scale` a scale that the kernel computed, or None. `mean` (None for
    RMS norm) and the biased `variance` are float64.
    """

    OUTPUT_NAMES = ("y", "sum", "scale", "mean_out", "variance_out")
    __slots__ = (
        "_dims",
        "_saved_arrays",
        "_scalars",
        "_signature",
        "_snapshot",
        "mean",
        "scale",
        "sum",
        "variance",
        "y",
    )

    def __init__(
        self,
        signature: ResultSignature,
        outputs: tuple[Array, ...],
        saved_arrays: tuple[Array, ...],
        dims: tuple[int, ...],
        scalars: tuple[float, ...],
    ) -> None:
        self.y, self.sum, self.scale, self.mean, self.variance = outputs
        self._signature = signature
        self._saved_arrays = saved_arrays
        self._dims = dims
        self._scalars = scalars
        detector = signature.change_detector
        self._snapshot = detector.take_snapshot(saved_arrays) if detector else []

    def __repr__(self) -> str:
        names = ("y", "sum", "scale", "mean", "variance")
        return f"NormResult({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


def _trace_backward(
    tracer: Tracer, signature: ResultSignature, arguments: list[ObjectRef]
) -> ObjectRef:
    forward = signature.forward
    gradients = trace_saved_backward(
        tracer, forward, BackwardArguments(*arguments), signature.frozen
    )
    operands, pre_operands = (
        tuple(gradients.get(names.operand) for names in op_arg_names[: len(ops)])
        for op_arg_names, ops in (
            (arg_table.POST_OP_ARG_NAMES, forward.desc.attrs.post_ops),
            (arg_table.PRE_OP_ARG_NAMES, forward.desc.pre_ops),
        )
    )
    fields = *map(gradients.get, ("x", "weight", "bias", "residual")), operands, pre_operands
    # This takes a third of the time of a named tuple's own constructor.
    return tracer.call_python(tuple.__new__, Gradients, fields)


_backward_entry = LazyEntry(_trace_backward)


class BackwardPass(NamedTuple):
    """The backward pass of a `NormResult`, for a caller that saves and checks the arrays itself."""

    signature: ResultSignature
    dims: tuple[int, ...]
    scalars: tuple[float, ...]

    def compute_gradients(
        self, saved_arrays: tuple[Array, ...], dy: Array, frozen: frozenset[str]
    ) -> Gradients:
        """Return the gradients of the inputs, except those of the parameters `frozen`."""
        signature = self.signature._replace(frozen=frozen)
        gradients: Gradients = _backward_entry.call(
            signature, saved_arrays, self.dims, self.scalars, dy, None, None
        )
        return gradients


def split_result(result: NormResult) -> tuple[BackwardPass, tuple[Array, ...]]:
    """Return the backward pass of `result`, and the arrays that it reads."""
    return BackwardPass(result._signature, result._dims, result._scalars), result._saved_arrays


def backward(result: NormResult, dy: Array, dsum: Array = None, *, out: Array = None) -> Gradients:
    """Return the gradients of a call made with `full_output=True`.

    `dy` and `dsum` are the gradients of `result.y` and `result.sum`. `out` receives the gradient
    of x. It is exactly `dy` or overlaps no input.
    """
    if compile_hooks.find_torch_compiler() and compile_hooks.compiler.is_dynamo_compiling():
        compile_hooks.load_hooks()
        return cast(Gradients, compile_hooks.hooks.call_backward(result, dy, dsum, out=out))
    if not isinstance(result, NormResult):
        actual = type(result).__name__
        raise TypeError(f"backward takes what a norm returns with full_output=True, got {actual}")
    signature, saved_arrays = result._signature, result._saved_arrays
    if (detector := signature.change_detector) is None:
        require_gradient(signature.forward.desc)
    elif is_changed := detector.find_changes(result._snapshot, saved_arrays):
        for arg_name in compress(signature.forward.saved_names, is_changed):
            name = arg_table.get_arg_spec(arg_name).public_name
            raise ValueError(f"backward needs {name}, which was changed after the forward pass")
    if signature.overwrite_error:
        raise ValueError(signature.overwrite_error)
    gradients: Gradients = _backward_entry.call(
        signature, saved_arrays, result._dims, result._scalars, dy, dsum, out
    )
    return gradients
