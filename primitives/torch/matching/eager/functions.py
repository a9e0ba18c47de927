"""Runs the norms of a Python function on kernels, behind guards in a host program."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch

from primkey.primitives.arrays.torch_internals import skip_frames
from primkey.primitives.dispatch.native_entry import create_entry
from primkey.primitives.torch import interception
from primkey.primitives.torch.layer_backend import LayerBackend
from primkey.primitives.torch.matching.graph.plan import LayerSummary
from primkey.primitives.trace.tracer import ObjectRef, Tracer

from .calls import Callee, PrivateTensors, recording_lock
from .guards import GuardSet, TracedResolver, load_constant
from .launching import trace_launch
from .specialization import Specialization, Specializer

_MAX_SPECIALIZATIONS = 512  # of one function
# Of one signature. Beyond that the code depends on a size or a number that keeps changing, and each
# recording would cost more than it saves.
_MAX_VARIANTS = 16


class SpecializedFunction:
    """Runs calls of a function through its specializations, which it builds on demand.

    Attributes:
        call: `call(*arguments)` returns the function's result, or `NotImplemented` if the original
            must run. Nothing has been written then. It is for eager mode only.
        last_reason: Why the latest signature that got `NotImplemented` did.
    """

    def __init__(self, callee: Callee) -> None:
        self.call: Callable[..., Any] = self._create_and_call
        self.last_reason = ""
        self._callee = callee
        self._specializations: deque[Specialization] = deque(maxlen=_MAX_SPECIALIZATIONS)
        self._keyword_variants: dict[tuple[str, ...], SpecializedFunction] = {}

    def _create_and_call(self, *arguments: object) -> Any:
        self.call = partial(_get_entry(), self)
        return self.call(*arguments)

    def call_with_keywords(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        """Return `call` of the positional `args` and the keywords `kwargs`."""
        if (variant := self._keyword_variants.get(names := tuple(kwargs))) is None:
            variant = SpecializedFunction(self._callee._replace(keyword_names=names))
            self._keyword_variants[names] = variant
        return variant.call(*args, *kwargs.values())

    def list_specializations(self) -> list[Specialization]:
        variants = (self, *self._keyword_variants.values())
        return [each for variant in variants for each in variant._specializations]

    @property
    def summaries(self) -> list[LayerSummary]:
        """What each distinct kernel call so far has computed."""
        summaries = [each.summaries for each in self.list_specializations()]
        return [*dict.fromkeys(summary for group in summaries for summary in group)]

    def _find_specialization(self, arguments: Sequence[object]) -> Specialization | None:
        """Return the specialization for a call. A new one cannot be built during graph capture."""
        with recording_lock:
            known = [*self._specializations]
            for specialization in known:
                if specialization.guards.check_arguments(arguments):
                    return specialization
            if _is_capturing():
                return None
            variants = [each for each in known if each.general_guards.check_arguments(arguments)]
            if len(variants) >= _MAX_VARIANTS:
                guards = variants[0].general_guards
                return Specialization(guards, guards, None, "a size or a number keeps changing")
            built = Specializer(self._callee, arguments).build_specialization()
            if not built.guards.check_arguments(arguments):
                guards = GuardSet(torch.is_grad_enabled())
                return Specialization(guards, guards, None, "an attribute differs at each read")
            self._specializations.append(built)
            return built

    def trace_call(self, tracer: Tracer, references: list[ObjectRef]) -> object:
        """Record the host program of a call."""
        if interception.query_is_intercepted(tracer):
            retry = interception.call_without_modes
            return tracer.call_python(retry, NotImplemented, self.call, *references)
        specialization = self._find_specialization([*map(tracer.get_example, references)])
        if specialization is None:
            tracer.guard_object(tracer.query_python(_is_capturing))
            return load_constant(tracer, NotImplemented)
        backend = LayerBackend()
        resolver = TracedResolver(tracer, references, backend.read_array)
        specialization.guards.trace_checks(resolver)
        if (code := specialization.code) is None:
            self.last_reason = specialization.reason
            return load_constant(tracer, NotImplemented)
        if code.direct_call is None:
            return tracer.call_python(
                specialization.function, *map(resolver.query_reference, code.sources)
            )
        call, sources, result_names = code.direct_call
        tensors = [*map(resolver.query_reference, sources)]
        return trace_launch(tracer, call, tensors, backend, result_names)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


@cache
def _get_entry() -> Callable[..., Any]:
    return create_entry(lambda tracer, key, arguments: key.trace_call(tracer, arguments))  # type: ignore[attr-defined]


@cache
def specialize_function(
    function: Callable[..., Any],
    group: Hashable = None,
    private: PrivateTensors | None = None,
) -> SpecializedFunction:
    """Return the runner of `function`, whose arguments are modules, tensors and constants.

    A call searches the programs of its runner linearly, and each `group` has its own runner.
    An argument or a result that only the kernels save for the backward pass is copied, so that the
    caller may still change it in place, unless it is `private`.
    """
    return SpecializedFunction(Callee(function, (), private or PrivateTensors()))


skip_frames(SpecializedFunction._create_and_call)
skip_frames(SpecializedFunction.call_with_keywords)
