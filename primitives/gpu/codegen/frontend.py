"""The numba-cuda-mlir front end. Its API is not stable yet, so every use of it is in this module.

A kernel is written in two kinds of function:

- A `device_function` holds loops and branches. numba compiles its bytecode.
- An `intrinsic` is straight-line code on `Value`s. It runs in Python at compile time, and its
  operators emit instructions. It can unroll loops and branch on compile-time constants.

Both are annotated with `Value`. In a device function, an i64 or boolean `Value` is a numba scalar
that takes Python's operators. Any other is opaque there, and can only be passed to an intrinsic.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, cast
from unittest.mock import patch

from numba_cuda_mlir import compiler, cuda, extending, models, tools
from numba_cuda_mlir._mlir import ir
from numba_cuda_mlir._mlir.dialects import arith, llvm
from numba_cuda_mlir.numba_cuda import types
from numba_cuda_mlir.numba_cuda.core.compiler_lock import global_compiler_lock

from primkey.primitives.codegen.numba_bridge import (
    NumbaBridge,
    NumbaType,
    Tree,
    TreeSpec,
    get_tree_leaves,
    make_struct_type,
)
from primkey.primitives.codegen.values import Op, ScalarType, Value
from primkey.primitives.keys import GpuTarget, GpuVariant

from .emitter import PtxEmitter, list_register_types
from .scalar_builder import Register

_current_compilation: ContextVar[tuple[GpuTarget, GpuVariant]] = ContextVar("compiling")
_SHARED_MEMORY_SYMBOL = "primkey_shared"
_CONSTRAINTS = {"f64": "d", "f32": "f", "i64": "l", "i32": "r"}
_INTEGER_PREDICATES = {"lt": "slt", "le": "sle", "eq": "eq", "ne": "ne"}
_FLOAT_PREDICATES = {"lt": "OLT", "le": "OLE", "eq": "OEQ", "ne": "UNE"}
_INTEGER_OPS = {"div": "divui", "shr": "shrui", "max": "maxsi", "min": "minsi"}


def _get_mlir_type(scalar_type: ScalarType) -> Any:
    return ir.Type.parse("i1" if scalar_type == "bool" else scalar_type)


def _get_mlir_struct(scalar_types: Sequence[ScalarType]) -> Any:
    return llvm.StructType.get_literal([*map(_get_mlir_type, scalar_types)])


def _list_field_types(tree_spec: TreeSpec) -> list[ScalarType]:
    """List the register types of a struct of `tree_spec`. An empty struct gets one unused field."""
    leaves = get_tree_leaves(tree_spec)
    return [field_type for leaf in leaves for field_type in list_register_types(*leaf)] or ["i32"]


class _MlirBuilder:
    """The `ScalarBuilder` that appends MLIR operations to the function that numba is lowering."""

    def __init__(self, lowering: Any) -> None:
        self.lowering = lowering

    def emit_constant(self, scalar_type: ScalarType, number: float) -> Register:
        literal = float(number) if scalar_type in ("f32", "f64") else int(number)
        return arith.constant(_get_mlir_type(scalar_type), literal)

    def emit_integer_op(self, op: Op, x: Register, y: Register) -> Register:
        return getattr(arith, _INTEGER_OPS.get(op, f"{op}i"))(x, y)

    def emit_comparison(
        self, op: Op, scalar_type: ScalarType, x: Register, y: Register
    ) -> Register:
        if scalar_type in ("f32", "f64"):
            return arith.cmpf(getattr(arith.CmpFPredicate, _FLOAT_PREDICATES[op]), x, y)
        return arith.cmpi(getattr(arith.CmpIPredicate, _INTEGER_PREDICATES[op]), x, y)

    def emit_select(self, condition: Register, x: Register, y: Register) -> Register:
        return arith.select(condition, x, y)

    def emit_cast(self, name: str, scalar_type: ScalarType, x: Register) -> Register:
        return getattr(arith, name)(_get_mlir_type(scalar_type), x)

    def emit_math_call(self, name: str, x: Register) -> Register:
        return ir.Operation.create(f"math.{name}", [x.type], [x]).result

    def emit_ptx(
        self,
        text: str,
        result_types: Sequence[ScalarType],
        operands: Sequence[Register],
        is_pure: bool,
    ) -> list[Register]:
        constraints = [f"={_CONSTRAINTS[scalar_type]}" for scalar_type in result_types]
        constraints += [_CONSTRAINTS[str(operand.type)] for operand in operands]
        if len(result_types) > 1:
            return_type = _get_mlir_struct(result_types)
        else:
            return_type = _get_mlir_type(result_types[0]) if result_types else None
        result = llvm.inline_asm(
            return_type, operands, text, ",".join(constraints), has_side_effects=not is_pure
        )
        if len(result_types) > 1:
            return [
                llvm.extractvalue(_get_mlir_type(scalar_type), result, [index])
                for index, scalar_type in enumerate(result_types)
            ]
        return [result] if result_types else []

    def declare_shared_memory(self) -> Register:
        with ir.InsertionPoint.at_block_begin(self.lowering.mlir_gpu_module.bodyRegion.blocks[0]):
            linkage = ir.Attribute.parse("#llvm.linkage<external>")
            array_type = ir.Type.parse("!llvm.array<0 x i8>")
            llvm.GlobalOp(array_type, _SHARED_MEMORY_SYMBOL, linkage, addr_space=3, alignment=16)
        pointer = llvm.mlir_addressof(ir.Type.parse("!llvm.ptr<3>"), _SHARED_MEMORY_SYMBOL)
        return llvm.ptrtoint(_get_mlir_type("i64"), pointer)


_StructType = make_struct_type(types)


@extending.register_model(_StructType)
class _StructModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, struct_type: NumbaType) -> None:
        field_types = _list_field_types(struct_type.tree_spec)
        super().__init__(manager, struct_type, _get_mlir_struct(field_types))


class _MlirBridge(NumbaBridge[PtxEmitter]):
    types = types
    struct_type = _StructType

    def unpack_tuple(self, emitter: PtxEmitter, handle: Register, count: int) -> list[Register]:
        return list(handle)

    def pack_tuple(
        self, emitter: PtxEmitter, numba_type: NumbaType, handles: list[Register]
    ) -> Any:
        return tuple(handles)

    def unpack_struct(
        self, emitter: PtxEmitter, handle: Register, tree_spec: TreeSpec
    ) -> list[Value]:
        fields = (
            llvm.extractvalue(_get_mlir_type(scalar_type), handle, [index])
            for index, scalar_type in enumerate(_list_field_types(tree_spec))
        )
        return [
            Value(leaf.scalar_type, leaf.lanes, [next(fields) for _ in list_register_types(*leaf)])
            for leaf in get_tree_leaves(tree_spec)
        ]

    def pack_struct(
        self, emitter: PtxEmitter, values: list[Value], tree_spec: TreeSpec
    ) -> Register:
        struct = llvm.mlir_undef(_get_mlir_struct(_list_field_types(tree_spec)))
        for index, field in enumerate(field for value in values for field in value.handle):
            struct = llvm.insertvalue(struct, field, [index])
        return struct

    def wrap_scalar(self, emitter: PtxEmitter, numba_type: NumbaType, handle: Register) -> Value:
        return Value("bool" if isinstance(numba_type, types.Boolean) else "i64", 1, [handle])

    def unwrap_scalar(self, value: Value) -> Any:
        return value.handle[0]


_BRIDGE = _MlirBridge()


def intrinsic[**P, R](emit_ir: Callable[P, R]) -> Callable[P, R]:
    """Make `emit_ir`, a function of `Value`s, callable from device functions."""
    emit_tree = cast(Callable[..., Tree], emit_ir)

    def lower_call(lowering: Any, target: Any, variables: Any, keywords: Any) -> None:
        emitter = PtxEmitter(_MlirBuilder(lowering), *_current_compilation.get())
        argument_types = [lowering.get_numba_type(variable.name) for variable in variables]
        result = _BRIDGE.emit_call(
            emitter, emit_tree, argument_types, lowering.load_vars(variables)
        )
        lowering.store_var(target, result)

    def infer_signature(typing_context: Any, *argument_types: NumbaType) -> Any:
        return _BRIDGE.infer_return_type(emit_tree, argument_types)(*argument_types), lower_call

    return cast(Callable[P, R], extending.intrinsic(infer_signature))


def device_function[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile `function` for calls from kernels and device functions. It is always inlined."""
    return cast(Callable[P, R], cuda.jit(function, device=True, annotations_as_signatures=False))


def make_constructor[**P, R](named_tuple: Callable[P, R]) -> Callable[P, R]:
    """Return a constructor of the class `named_tuple` for device functions.

    numba-cuda-mlir reads the fields of a named tuple, but cannot lower a call to its class.
    """

    def lower_call(lowering: Any, target: Any, variables: Any, keywords: Any) -> None:
        lowering.store_var(target, tuple(lowering.load_vars(variables)))

    def infer_signature(typing_context: Any, *field_types: NumbaType) -> Any:
        tuple_type = types.BaseTuple.from_types([*map(types.unliteral, field_types)], named_tuple)
        return tuple_type(*field_types), lower_call

    return cast(Callable[P, R], extending.intrinsic(infer_signature))


def compile_cubin[**P](
    kernel: Callable[P, None],
    symbol_name: str,
    argument_count: int,
    params_class: type[NamedTuple],
    max_threads: int,
    target: GpuTarget,
    variant: GpuVariant,
) -> bytes:
    """Compile `kernel(arguments, params)` into a cubin that exports it as `symbol_name`.

    `arguments` is a tuple of `argument_count` int64s, and `params` a `params_class` of int64s.
    `max_threads` is the launch bound.
    """
    signature = types.void(
        types.UniTuple(types.int64, argument_count),
        types.NamedUniTuple(types.int64, len(params_class._fields), params_class),
    )
    options = {
        "abi_info": {"abi_name": symbol_name},
        "annotations_as_signatures": False,
        "chip": target.name,
        "debug": False,
        "launch_bounds": max_threads,
        "lineinfo": False,
        "lto": False,
        "opt": True,
    }

    def get_capability(as_type: type = str) -> object:
        return divmod(target.capability, 10) if as_type is tuple else target.name

    # numba-cuda-mlir queries the driver for the local GPU even when it is given a target.
    with global_compiler_lock, patch.object(tools, "get_gpu_compute_capability", get_capability):
        extending.refresh_registries(include_uninitialized_cuda=False)
        token = _current_compilation.set((target, variant))
        try:
            result = compiler.compile_result(cuda.jit(kernel, **options), signature)
        finally:
            _current_compilation.reset(token)
    return cast(bytes, result.metadata["cubin"])
