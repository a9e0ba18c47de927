"""`KernelCall`, one pass of a norm in a compiled graph: its string form, outputs and launch."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from primkey.primitives.api import validation
from primkey.primitives.api.backward_pass import trace_planned_backward
from primkey.primitives.api.forward_pass import trace_planned_forward
from primkey.primitives.arrays import DTYPE_NAMES
from primkey.primitives.dispatch.native_entry import LazyEntry
from primkey.primitives.jit.toolchain import hash_packages
from primkey.primitives.keys import NormDesc
from primkey.primitives.lowering import arg_table
from primkey.primitives.lowering.arg_table import ShapeClass, Stage, get_arg_spec
from primkey.primitives.torch.call_spec import CallSpec, build_desc
from primkey.primitives.trace.tracer import ObjectRef, Tracer

# PyTorch's disk caches key a graph before it is decomposed or lowered, and would serve code that
# calls an earlier release's private functions. This digest makes the graphs differ.
REVISION = hash_packages("torch.library", "torch.call_spec", "torch.post_ops")


class KernelCall(NamedTuple):
    """A pass of a norm, with the argument names of its `inputs` and `outputs`.

    A running statistic is in both lists. It is updated in place, so a functional caller clones it.
    `destinations` are the outputs that the kernel takes as it takes `out=`: they have any strides,
    and may be an input.
    """

    spec: CallSpec
    inputs: list[str]
    outputs: list[str]
    momentum: float | None = None
    use_global_stats: bool = False  # in a backward pass: whether the statistics are constants
    revision: str = REVISION
    destinations: Sequence[str] = ()

    @property
    def is_backward(self) -> bool:
        return "dy" in self.inputs

    @property
    def arg_names(self) -> list[str]:
        """The order in which `entry.call` takes its tensors."""
        return [*dict.fromkeys(self.inputs + self.outputs)]

    @property
    def read_only_inputs(self) -> list[str]:
        return [name for name in self.inputs if name not in self.outputs]

    def to_string(self) -> str:
        """Return JSON with single quotes: Inductor's C++ wrapper does not escape double ones."""
        text = json.dumps(self, separators=(",", ":"), default=_format_dtype)
        return text.replace('"', "'")

    def get_output_dtype(self, name: str, input_dtypes: Mapping[str, torch.dtype]) -> torch.dtype:
        """Return the dtype of the output `name`, which is not a running statistic."""
        if name == "y" and self.spec.dtype is not None:
            return self.spec.dtype
        if name == "scale" and self.spec.scale_dtype is not None:
            return self.spec.scale_dtype
        source_name = self._find_input(arg_table.get_dtype_source(name))
        return input_dtypes[source_name] if source_name else torch.float64

    def get_shape_source(self, name: str) -> str | None:
        """Return the input whose shape and memory order the output `name` has, if any."""
        return self._find_input(arg_table.get_shape_source(name))

    def _find_input(self, forward_name: str | None) -> str | None:
        """Return the input of this pass that is like the forward pass's input `forward_name`."""
        if forward_name == "x" and "src" in self.inputs:
            return "src"
        return "x" if forward_name == "residual" and self.is_backward else forward_name

    def get_reduced_shape[T](self, name: str, x_shape: Sequence[T]) -> Sequence[T | int]:
        """Return the shape of an output that has no shape source: a statistic or a scale."""
        get_shape = self.spec.get_scale_shape if name == "scale" else self.spec.get_stats_shape
        return get_shape(x_shape)


def _format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@lru_cache(4096)
def parse_call(text: str) -> KernelCall:
    """Return the call whose `to_string` gave `text`. Saved programs store such strings."""
    fields = json.loads(text.replace("'", '"'))
    if isinstance(fields[0], str):  # 0.1.0 stored the spec inline, without `full_output`
        *spec_fields, inputs, outputs = fields[:7]
        full_output = "variance_out" in outputs or "dy" in inputs
        fields = [[*spec_fields, full_output], inputs, outputs, *fields[7:]]
    call = KernelCall(*fields)
    spec = CallSpec(*call.spec)
    dtype = spec.dtype and getattr(torch, str(spec.dtype))
    return call._replace(spec=spec._replace(dtype=dtype))


def _trace_launch(tracer: Tracer, call_text: str, arguments: list[ObjectRef]) -> None:
    call = parse_call(call_text)
    references = dict(zip(call.arg_names, arguments, strict=True))
    inspected = validation.inspect_references(tracer, references)
    if call.is_backward:
        forward_desc = rebuild_forward_desc(call, inspected.input_descs)
        trace_planned_backward(tracer, forward_desc, references, call.outputs)
        return
    # Without `full_output`, the kernel stores a sum only if it is passed as `sum_out`.
    passed_names = {*call.inputs, *call.destinations} | (
        set() if call.spec.full_output else {"sum"}
    )
    input_descs = {n: each for n, each in inspected.input_descs.items() if n in passed_names}
    scalars = {}
    if call.momentum is not None:
        scalars["momentum"] = validation.validate_scalar("momentum", call.momentum)
    output_names = [name for name in references if name not in passed_names]
    desc = build_desc(call.spec, input_descs)
    trace_planned_forward(tracer, desc, references, inspected, scalars, output_names)


def rebuild_forward_desc(call: KernelCall, descs: arg_table.TensorDescs) -> NormDesc:
    """Return the forward descriptor of the backward pass `call`, whose arguments have `descs`."""
    input_descs = {
        name: descs[name]
        for name, spec in zip(call.inputs, map(get_arg_spec, call.inputs), strict=True)
        if spec.stage is not Stage.GRADIENT
        and (call.use_global_stats or spec.shape_class is not ShapeClass.PER_GROUP)
    }
    if "dsum" in call.inputs or "dresidual" in call.outputs:
        input_descs |= {"x": descs.get("src", descs["x"]), "residual": descs["x"]}
    dtype = getattr(torch, DTYPE_NAMES[descs["dy"].dtype])
    return build_desc(call.spec._replace(dtype=dtype), input_descs)


# `entry.call(call_text, *tensors)` runs a call on its tensors, whose outputs overlap no input.
entry = LazyEntry(_trace_launch)
