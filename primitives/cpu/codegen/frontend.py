"""The numba front end of CPU kernels: their two kinds of function, and compilation to an object.

A `device_function` is compiled by numba and holds loops, branches and integer arithmetic. An
`intrinsic` runs in Python at compile time and emits vector IR. Both are always inlined.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, cast, get_type_hints, overload
from unittest.mock import patch

import llvmlite.binding as llvm
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, codegen, compiler, config, registry
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import models, register_model

from primkey.primitives.codegen.numba_bridge import (
    NumbaBridge,
    Tree,
    TreeSpec,
    get_tree_leaves,
    make_struct_type,
)
from primkey.primitives.codegen.values import Value
from primkey.primitives.keys import CpuTarget

from .emitter import LlvmEmitter
from .llvm_ir import I64, IrBuilder, IrType, IrValue, get_ir_type
from .numba_pipeline import Pipeline, configure_llvm, remove_unused_extracts
from .object_file import emit_object_file

# A run-time integer or address; a plain `int` is a compile-time constant. In a device function it
# is numba's int64. In an intrinsic it is a one-lane `Value`, which has the same operators.
type Int64 = int
# numba has no type annotations.
type NumbaType = Any
type NumbaContext = Any
type CompileResult = Any

_current_target: ContextVar[CpuTarget] = ContextVar("current_target")


_StructType = make_struct_type(types)


@overload
def as_value(integer: Int64) -> Value: ...
@overload
def as_value(integer: Int64 | None) -> Value | None: ...
def as_value(integer: Int64 | None) -> Value | None:
    """Return an intrinsic's `integer` as the `Value` that it is. Only the static type changes."""
    return cast("Value | None", integer)


@overload
def as_int(value: Value) -> Int64: ...
@overload
def as_int(value: Value | None) -> Int64 | None: ...
def as_int(value: Value | None) -> Int64 | None:
    """Return a one-lane i64 `value` as an `Int64`. This is the inverse of `as_value`."""
    return cast("Int64 | None", value)


def _make_struct_ir_type(tree_spec: TreeSpec) -> IrType:
    return ir.LiteralStructType([get_ir_type(*leaf) for leaf in get_tree_leaves(tree_spec)])


register_model(_StructType)(
    lambda manager, struct_type: models.PrimitiveModel(
        manager, struct_type, _make_struct_ir_type(struct_type.tree_spec)
    )
)


class _LlvmBridge(NumbaBridge[LlvmEmitter]):
    types = types
    struct_type = _StructType

    def unpack_tuple(self, emitter: LlvmEmitter, handle: IrValue, count: int) -> list[IrValue]:
        return [emitter.builder.extract_value(handle, index) for index in range(count)]

    def pack_tuple(
        self, emitter: LlvmEmitter, numba_type: NumbaType, handles: list[IrValue]
    ) -> IrValue:
        context = registry.cpu_target.target_context
        return context.make_tuple(emitter.builder, numba_type, handles)

    def unpack_struct(
        self, emitter: LlvmEmitter, handle: IrValue, tree_spec: TreeSpec
    ) -> list[Value]:
        scalar_types = get_tree_leaves(tree_spec)
        handles = self.unpack_tuple(emitter, handle, len(scalar_types))
        return [
            Value(scalar_type, lanes, field)
            for (scalar_type, lanes), field in zip(scalar_types, handles, strict=True)
        ]

    def pack_struct(
        self, emitter: LlvmEmitter, values: list[Value], tree_spec: TreeSpec
    ) -> IrValue:
        handles = [value.handle for value in values]
        return cgutils.make_anonymous_struct(
            emitter.builder, handles, _make_struct_ir_type(tree_spec)
        )

    def wrap_scalar(self, emitter: LlvmEmitter, numba_type: NumbaType, handle: IrValue) -> Value:
        return Value("bool" if isinstance(numba_type, types.Boolean) else "i64", 1, handle)

    def unwrap_scalar(self, value: Value) -> IrValue:
        return value.handle


_BRIDGE = _LlvmBridge()


def intrinsic[**P, R](emit_ir: Callable[P, R]) -> Callable[P, R]:
    """Make `emit_ir` callable from device functions, with positional arguments."""
    emit_tree = cast("Callable[..., Tree]", emit_ir)

    def infer_signature(
        typing_context: NumbaContext, *arguments: NumbaType
    ) -> tuple[NumbaType, object]:
        def generate_code(
            context: NumbaContext, builder: IrBuilder, signature: NumbaType, packed: list[IrValue]
        ) -> IrValue:
            emitter = LlvmEmitter(builder, _current_target.get())
            handles = cgutils.unpack_tuple(builder, packed[0])
            result = _BRIDGE.emit_call(emitter, emit_tree, arguments, handles)
            return context.get_dummy_value() if result is None else result

        return_type = _BRIDGE.infer_return_type(emit_tree, arguments)
        return return_type(types.StarArgTuple.from_types(arguments)), generate_code

    return cast("Callable[P, R]", extending.intrinsic(infer_signature))


class _UnoptimizedLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Skips numba's optimization, so that the IR depends on neither the host nor its settings."""

    def add_ir_module(self, module: ir.Module) -> None:
        remove_unused_extracts(module)
        super().add_ir_module(module)

    def _optimize_functions(self, module: ir.Module) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _lower_function(
    function: Callable[..., object], arguments: tuple[NumbaType, ...]
) -> CompileResult:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model = "numpy"
    flags.debuginfo = flags.boundscheck = False
    target = registry.cpu_target
    library = _UnoptimizedLibrary(target.target_context.codegen(), function.__name__)
    contexts = target.typing_context, target.target_context
    return Pipeline(*contexts, library, arguments, None, flags, {}).compile_extra(function)


def device_function[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` callable from device functions, with positional arguments."""
    lowered: dict[tuple[NumbaType, ...], CompileResult] = {}

    def infer_signature(
        typing_context: NumbaContext, *literal_types: NumbaType
    ) -> tuple[NumbaType, object]:
        arguments = tuple(map(types.unliteral, literal_types))
        if arguments not in lowered:
            lowered[arguments] = _lower_function(function, arguments)
        result = lowered[arguments]

        def generate_code(
            context: NumbaContext, builder: IrBuilder, signature: NumbaType, packed: list[IrValue]
        ) -> IrValue:
            context.add_linking_libs([result.library])
            handles = cgutils.unpack_tuple(builder, packed[0])
            call = context.call_internal_no_propagate
            return call(builder, result.fndesc, result.signature, handles)[1]

        return result.signature.return_type(types.StarArgTuple.from_types(arguments)), generate_code

    return cast("Callable[P, R]", extending.intrinsic(infer_signature))


def make_array_loader(length: int) -> Callable[[Int64], tuple[Int64, ...]]:
    """Return an intrinsic that loads `length` integers from an address."""
    return cast(
        "Callable[[Int64], tuple[Int64, ...]]", _make_loader(types.UniTuple(types.int64, length))
    )


def make_struct_loader[Struct: NamedTuple](struct: type[Struct]) -> Callable[[Int64], Struct]:
    """Return an intrinsic that loads a `struct`, of integers and structs, from an address."""
    return cast("Callable[[Int64], Struct]", _make_loader(_get_numba_type(struct)))


def _get_numba_type(annotation: type) -> NumbaType:
    if annotation is int:
        return types.int64
    field_types = [_get_numba_type(field) for field in get_type_hints(annotation).values()]
    return types.BaseTuple.from_types(field_types, annotation)


def _make_loader(numba_type: NumbaType) -> object:
    def infer_signature(
        typing_context: NumbaContext, address: NumbaType
    ) -> tuple[NumbaType, object]:
        def generate_code(
            context: NumbaContext, builder: IrBuilder, signature: NumbaType, handles: list[IrValue]
        ) -> IrValue:
            pointer_type = context.get_value_type(numba_type).as_pointer()
            return builder.load(builder.inttoptr(handles[0], pointer_type), align=8)

        return numba_type(address), generate_code

    return extending.intrinsic(infer_signature)


def _export_function(name: str, function: Callable[..., Int64]) -> llvm.ModuleRef:
    """Return a module that exports `function` as `name`, a C function of 64-bit integers."""
    count = function.__code__.co_argcount
    result = _lower_function(function, (types.int64,) * count)
    context = result.target_context
    module = context.create_module(name)
    entry = ir.Function(module, ir.FunctionType(I64, [I64] * count), name)
    builder = ir.IRBuilder(entry.append_basic_block())
    call = context.call_internal_no_propagate
    builder.ret(call(builder, result.fndesc, result.signature, entry.args)[1])
    result.library.add_ir_module(module)
    result.library.finalize()
    return result.library._final_module


def compile_object_file(exports: Mapping[str, Callable[..., Int64]], target: CpuTarget) -> bytes:
    """Compile `exports`, by symbol, to an object file that needs only libc and CPython."""
    settings = patch.multiple(config, DISABLE_JIT=0, DEBUGINFO_DEFAULT=0)
    with global_compiler_lock, settings, configure_llvm(target):
        registry.cpu_target.target_context.refresh()
        token = _current_target.set(target)
        try:
            module, *others = (
                _export_function(name, function) for name, function in exports.items()
            )
        finally:
            _current_target.reset(token)
        for other in others:
            module.link_in(other)
        return emit_object_file(module, exports, target)
