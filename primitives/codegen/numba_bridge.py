"""Calls functions on `Value`s from numba kernels, as intrinsics, with either numba compiler.

A kernel contains the loops, branches and integer arithmetic, and calls intrinsics for the rest.
Scalar i64 values, booleans and plain tuples cross the boundary as native numba values. Any other
tree of values (floats, vectors, lists and named tuples) is flattened into an opaque struct, which
the kernel can only pass to another intrinsic. Trees work like the pytrees of JAX and PyTorch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple, cast, overload

from .values import Emitter, Handle, ScalarType, Value, use_emitter

type NumbaType = Any
"""An instance or subclass of `types.Type`. The CPU and GPU compilers each define their own."""

type Tree = Value | Sequence[Tree] | None


class Leaf(NamedTuple):
    """The type of one `Value`."""

    scalar_type: ScalarType
    lanes: int


class Branch(NamedTuple):
    """The type of a tuple, named tuple or list of trees."""

    container: type
    children: tuple[TreeSpec, ...]


TreeSpec = Leaf | Branch | None


def get_tree_spec(tree: Tree) -> TreeSpec:
    """Return the structure and the leaf types of `tree`, as a hashable value."""
    if tree is None:
        return None
    if isinstance(tree, Value):
        return Leaf(tree.scalar_type, tree.lanes)
    return Branch(type(tree), tuple(map(get_tree_spec, tree)))


# A `Leaf` or `Branch` is a tuple too, but never a tree of values, so the overloads do not overlap.
@overload
def get_tree_leaves(tree: TreeSpec) -> list[Leaf]: ...  # type: ignore[overload-overlap]
@overload
def get_tree_leaves(tree: Value | Sequence[Tree]) -> list[Value]: ...
def get_tree_leaves(tree: Tree | TreeSpec) -> Sequence[Value | Leaf]:
    """Return the values of a tree, or the leaves of a `TreeSpec`, in depth-first order."""
    return list(_iterate_leaves(tree))


def _iterate_leaves(tree: Tree | TreeSpec) -> Iterator[Value | Leaf]:
    if isinstance(tree, Value | Leaf):
        yield tree
    elif tree is not None:
        for child in tree.children if isinstance(tree, Branch) else tree:
            yield from _iterate_leaves(child)


def _make_container(container: type, children: list[Tree]) -> Tree:
    """Build a tuple, named tuple or list of `children`."""
    constructor: Callable[[list[Tree]], Tree] = getattr(container, "_make", container)
    return constructor(children)


def unflatten_tree(tree_spec: TreeSpec, leaves: Iterator[Value]) -> Tree:
    """Build a tree with the structure `tree_spec` from `leaves`, in depth-first order."""
    if tree_spec is None:
        return None
    if isinstance(tree_spec, Leaf):
        return next(leaves)
    children = [unflatten_tree(child, leaves) for child in tree_spec.children]
    return _make_container(tree_spec.container, children)


def map_tree[T: Tree](function: Callable[..., Value], tree: T, *other_trees: Tree) -> T:
    """Apply `function` to corresponding leaves of the trees. The result is structured as `tree`."""
    leaves = map(function, *map(_iterate_leaves, (tree, *other_trees)))
    return cast(T, unflatten_tree(get_tree_spec(tree), leaves))


def make_struct_type(types: ModuleType) -> NumbaType:
    """Define the opaque struct type for the numba compiler that owns the module `types`."""

    class StructType(types.Type):  # type: ignore[misc, name-defined]
        def __init__(self, tree_spec: TreeSpec) -> None:
            self.tree_spec = tree_spec
            super().__init__(f"Struct{hash(tree_spec) % 2**64:x}")

        @property
        def key(self) -> TreeSpec:
            return self.tree_spec

    return StructType


class NumbaBridge[EmitterT: Emitter](ABC):
    """Converts between trees of `Value`s and the values of one numba compiler.

    Attributes:
        types: The compiler's `types` module.
        struct_type: The result of `make_struct_type(types)`.
    """

    types: ModuleType
    struct_type: NumbaType

    @abstractmethod
    def unpack_tuple(self, emitter: EmitterT, handle: Handle, length: int, /) -> list[Handle]:
        """Return the `length` elements of the numba tuple `handle`."""

    @abstractmethod
    def pack_tuple(
        self, emitter: EmitterT, numba_type: NumbaType, handles: list[Handle], /
    ) -> Handle:
        """Build a numba tuple of type `numba_type` from `handles`."""

    @abstractmethod
    def unpack_struct(
        self, emitter: EmitterT, handle: Handle, tree_spec: TreeSpec, /
    ) -> list[Value]:
        """Return the leaves of the struct `handle`."""

    @abstractmethod
    def pack_struct(self, emitter: EmitterT, values: list[Value], tree_spec: TreeSpec, /) -> Handle:
        """Build a struct from `values`, which are the leaves of `tree_spec`."""

    @abstractmethod
    def wrap_scalar(self, emitter: EmitterT, numba_type: NumbaType, handle: Handle, /) -> Value:
        """Convert the numba integer or boolean `handle` to a `Value`."""

    @abstractmethod
    def unwrap_scalar(self, value: Value, /) -> Handle:
        """Convert the single-lane `value` to a numba integer or boolean."""

    def infer_return_type(
        self, emit_ir: Callable[..., Tree], argument_types: Iterable[NumbaType]
    ) -> NumbaType:
        """Return the numba type of the result of `emit_ir`, without emitting instructions."""
        with use_emitter(Emitter()):
            arguments = [self._from_numba(None, numba_type, None) for numba_type in argument_types]
            return self._get_numba_type(emit_ir(*arguments))

    def emit_call(
        self,
        emitter: EmitterT,
        emit_ir: Callable[..., Tree],
        argument_types: Iterable[NumbaType],
        argument_handles: Iterable[Handle],
    ) -> Handle:
        """Emit the instructions of `emit_ir` inline, and return its result as a numba value."""
        with use_emitter(emitter):
            arguments = [
                self._from_numba(emitter, numba_type, handle)
                for numba_type, handle in zip(argument_types, argument_handles, strict=True)
            ]
            return self._to_numba(emitter, emit_ir(*arguments))

    def _get_numba_type(self, tree: Tree) -> NumbaType:
        if tree is None:
            return self.types.none
        if type(tree) is tuple:
            return self.types.Tuple([self._get_numba_type(child) for child in tree])
        tree_spec = get_tree_spec(tree)
        native_types: dict[TreeSpec, NumbaType] = {
            Leaf("i64", 1): self.types.int64,
            Leaf("bool", 1): self.types.boolean,
        }
        return native_types.get(tree_spec) or self.struct_type(tree_spec)

    def _from_numba(self, emitter: EmitterT | None, numba_type: NumbaType, handle: Handle) -> Tree:
        """Convert an argument to a tree. With `emitter` None, its values only carry types."""
        if isinstance(numba_type, self.types.NoneType):
            return None
        if isinstance(numba_type, self.struct_type):
            tree_spec: TreeSpec = numba_type.tree_spec
            if emitter:
                leaves = self.unpack_struct(emitter, handle, tree_spec)
            else:
                leaves = [Value(*leaf, None) for leaf in get_tree_leaves(tree_spec)]
            return unflatten_tree(tree_spec, iter(leaves))
        if isinstance(numba_type, self.types.BaseTuple):
            length = len(numba_type)
            handles = self.unpack_tuple(emitter, handle, length) if emitter else [None] * length
            children = [
                self._from_numba(emitter, child_type, child_handle)
                for child_type, child_handle in zip(numba_type, handles, strict=True)
            ]
            return _make_container(getattr(numba_type, "instance_class", tuple), children)
        if emitter:
            return self.wrap_scalar(emitter, numba_type, handle)
        return Value("bool" if isinstance(numba_type, self.types.Boolean) else "i64", 1, None)

    def _to_numba(self, emitter: EmitterT, tree: Tree) -> Handle:
        """Convert the result `tree` to a numba value of type `_get_numba_type(tree)`."""
        if tree is None:
            return None
        numba_type = self._get_numba_type(tree)
        if isinstance(numba_type, self.struct_type):
            return self.pack_struct(emitter, get_tree_leaves(tree), numba_type.tree_spec)
        if isinstance(tree, Value):
            return self.unwrap_scalar(tree)
        handles = [self._to_numba(emitter, child) for child in tree]
        return self.pack_tuple(emitter, numba_type, handles)
