"""The five public norm functions. A call with a known signature runs no validation in Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypedDict, Unpack, cast

from primkey.primitives.arrays import Array
from primkey.primitives.dispatch.native_entry import LazyEntry
from primkey.primitives.keys import NormDesc
from primkey.primitives.ops import PostOp
from primkey.primitives.trace.arguments import Path, get_by_path, guard_arguments
from primkey.primitives.trace.tracer import ObjectRef, Tracer

from . import compile_hooks, validation
from .forward_pass import trace_forward


class Options(TypedDict, total=False):
    """The keywords that every norm takes. docs/api.md gives their meaning."""

    eps: float
    stats: tuple[Array | None, Array] | None
    weight_offset: float
    pre_ops: Sequence[PostOp] | None
    residual: Array | None
    sum_out: Array | None
    post_ops: Sequence[PostOp] | None
    dtype: object
    out: Array | None
    src_scale: Array | float | None
    src_zero_point: Array | int | None
    dst_scale: Array | float | str | None
    dst_zero_point: Array | int | None
    deterministic: bool
    full_output: bool


class RowOptions(Options, total=False):
    """The keywords of layer and RMS norm."""

    axes: Sequence[int] | None
    clamp_eps: bool
    block_size: int | None
    scale_out: Array | None


class ValidatedCall(NamedTuple):
    """A call of a norm function, with the paths of its arrays and scalars among its arguments."""

    desc: NormDesc
    inspected: validation.InspectedArrays
    paths: validation.ArgumentPaths
    scalars: dict[str, float]


class PrepareOnly:
    """Wraps x, to make a norm function only validate its arguments, and set `call`."""

    call: ValidatedCall

    def __init__(self, x: Array) -> None:
        self.x = x


# The positions of the arguments of the native entry.
_X, _WEIGHT, _BIAS, _GROUPS_OR_AXIS, _OPTIONS = range(5)


def _validate_call(kind: str, arguments: Sequence[object]) -> ValidatedCall:
    options = cast(validation.Keywords, arguments[_OPTIONS])
    array_paths: dict[str, Path] = {"x": (_X,)}
    for arg_name, position in (("weight", _WEIGHT), ("bias", _BIAS)):
        if arguments[position] is not None:
            array_paths[arg_name] = (position,)
    option_paths = validation.locate_arguments(options)
    array_paths |= {name: (_OPTIONS, *path) for name, path in option_paths.arrays.items()}
    scalar_paths: dict[str, Path] = {
        name: (_OPTIONS, *path) for name, path in option_paths.scalars.items()
    }
    scalars = {
        name: validation.validate_scalar(name, get_by_path(arguments, path))
        for name, path in scalar_paths.items()
    }
    arrays = {name: get_by_path(arguments, path) for name, path in array_paths.items()}
    inspected = validation.inspect_arrays(arrays)
    groups_or_axis = arguments[_GROUPS_OR_AXIS]
    desc = validation.build_norm_desc(kind, groups_or_axis, inspected.input_descs, options)
    paths = validation.ArgumentPaths(array_paths, scalar_paths)
    return ValidatedCall(desc, inspected, paths, scalars)


def _trace_call(tracer: Tracer, kind: str, arguments: list[ObjectRef]) -> object:
    x, *others = map(tracer.get_example, arguments)
    if isinstance(x, PrepareOnly):
        x.call = _validate_call(kind, [x.x, *others])
        return NotImplemented
    desc, inspected, paths, _ = _validate_call(kind, [x, *others])
    variables = guard_arguments(
        tracer, arguments, {*paths.arrays.values(), *paths.scalars.values()}
    )
    scalars = {}
    for arg_name, path in paths.scalars.items():
        tracer.guard_class(variables[path])
        scalars[arg_name] = tracer.query_python(
            validation.validate_scalar, arg_name, variables[path]
        )
    references = {arg_name: variables[path] for arg_name, path in paths.arrays.items()}
    return trace_forward(tracer, desc, references, inspected, scalars)


_entry = LazyEntry(_trace_call)


def run_norm(
    kind: str,
    x: Array,
    groups_or_axis: int | None,
    weight: Array,
    bias: Array,
    options: validation.Keywords,
) -> Array:
    """Run a norm through the native entry, or give Dynamo the operator that it can trace."""
    if compile_hooks.find_torch_compiler() and compile_hooks.compiler.is_dynamo_compiling():
        compile_hooks.load_hooks()
        return compile_hooks.hooks.trace_norm(kind, x, groups_or_axis, weight, bias, options)
    return _entry.call(kind, x, weight, bias, groups_or_axis, options)


def group_norm(
    x: Array, groups: int, weight: Array = None, bias: Array = None, **options: Unpack[Options]
) -> Array:
    """Normalize each sample's groups of adjacent channels. x is (N, C, *spatial), in any layout."""
    return run_norm("group", x, groups, weight, bias, options)


def instance_norm(
    x: Array, weight: Array = None, bias: Array = None, **options: Unpack[Options]
) -> Array:
    """Normalize each channel of each sample. x is (N, C, *spatial), in any layout."""
    return run_norm("instance", x, None, weight, bias, options)


def batch_norm(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    update_running: tuple[Array, Array] | None = None,
    momentum: float = 0.1,
    **options: Unpack[Options],
) -> Array:
    """Normalize each channel over the whole batch. x is (N, C, *spatial), in any layout.

    `update_running=(mean, variance)` updates these in place towards the batch's mean and unbiased
    variance, by `momentum`. For inference, pass them as `stats=` instead.
    """
    running = {"update_running": update_running, "momentum": momentum}
    keywords = options if update_running is None else {**options, **running}
    return run_norm("batch", x, None, weight, bias, keywords)


def layer_norm(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    axis: int | None = None,
    **options: Unpack[RowOptions],
) -> Array:
    """Normalize over `axis` (by default -1) and all axes after it, or over the adjacent `axes`.

    The weight and bias have the shape of those axes.
    """
    return run_norm("layer", x, axis, weight, bias, options)


def rms_norm(
    x: Array, weight: Array = None, *, axis: int | None = None, **options: Unpack[RowOptions]
) -> Array:
    """Divide by the root mean square over the axes that `layer_norm` would normalize."""
    return run_norm("rms", x, axis, weight, None, options)
