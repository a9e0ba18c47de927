"""Field annotations resolve alike on every supported Python version."""

import enum
import subprocess
import sys
from typing import Annotated, Literal, Optional

import pytest
import typing_extensions

from primkey.serial import deserialize, fields, record, serialize

type Swapped[K, V] = dict[V, K]
type Identity[T] = T
type Recursive = int | tuple[Recursive, ...]
type Leaves = tuple["Leaf", ...]
type Numbers = list[int]

needs_deferred_annotations = pytest.mark.skipif(
    sys.version_info < (3, 14), reason="annotations are evaluated eagerly before Python 3.14"
)


@record("tests.annotations.Tree")
class Tree:
    quoted: "Leaf"
    nested: tuple["Leaf", ...]
    optional: Optional["Tree"]
    annotated: Annotated["Leaf", "metadata"]
    literal: Literal["Leaf"]


@record("tests.annotations.Leaf")
class Leaf:
    size: int = 0


def test_forward_references_resolve_at_any_depth():
    expected = [Leaf, tuple[Leaf, ...], Tree | None, Leaf, Literal["Leaf"]]
    assert [field.type for field in fields(Tree)] == expected


def test_quoted_annotation_resolves_local_and_nested_classes():
    class Color(enum.Enum):
        red = 1

    @record("tests.annotations.Scoped")
    class Scoped:
        class Shape(enum.Enum):
            round = 1

        color: "Color"
        shape: "Shape"

    assert Scoped("red", "round") == Scoped(Color.red, Scoped.Shape.round)


def test_undefined_name_is_reported_with_its_field():
    @record("tests.annotations.Broken")
    class Broken:
        part: "Undefined"  # noqa: F821

    with pytest.raises(TypeError, match=r"Broken\.part: .*Undefined"):
        Broken(1)


@needs_deferred_annotations
def test_record_may_refer_to_itself_without_quotes():
    @record("tests.annotations.Unquoted")
    class Unquoted:
        children: tuple[Unquoted, ...] = ()  # noqa: F821
        sibling: Unquoted | None = None  # noqa: F821

    tree = Unquoted([Unquoted()], Unquoted())
    assert deserialize(Unquoted, serialize(tree)) == tree
    with pytest.raises(TypeError, match=r"children\[0\]: expected a Unquoted, got an integer"):
        Unquoted([1])


@needs_deferred_annotations
def test_unquoted_self_reference_survives_running_a_notebook_cell_again():
    cell = "@record('tests.annotations.Link')\nclass Link:\n next: Link | None = None"
    namespace = {"record": record}
    exec(cell, namespace)
    exec(cell, namespace)
    link_class = namespace["Link"]
    assert link_class(link_class()).next == link_class()


def test_generic_alias_is_expanded():
    @record("tests.annotations.Aliased")
    class Aliased:
        sizes: Swapped[Identity[int], str]

    assert deserialize(Aliased, serialize(Aliased({"a": 1}))).sizes == {"a": 1}
    with pytest.raises(TypeError, match="expected an integer, got a string"):
        Aliased({"a": "b"})


def test_alias_may_contain_a_quoted_name():
    assert deserialize(Leaves, serialize([Leaf(1)])) == (Leaf(1),)


def test_alias_from_typing_extensions_is_expanded():
    alias = typing_extensions.TypeAliasType("alias", tuple[float, ...])  # noqa: UP040
    assert deserialize(alias, serialize([0.5])) == (0.5,)


def test_alias_of_a_list_deserializes_to_a_list():
    assert deserialize(Numbers, serialize((1, 2))) == [1, 2]


def test_recursive_alias_is_rejected():
    @record("tests.annotations.Nested")
    class Nested:
        parts: Recursive

    with pytest.raises(TypeError, match=r"Nested\.parts: Recursive contains itself"):
        Nested(1)


def test_building_keys_does_not_import_typing_extensions():
    code = (
        "import sys; from primkey.primitives import keys; from primkey import serial;"
        "[serial.fields(cls) for cls in serial.registered().values() if serial.is_record(cls)];"
        "print('typing_extensions' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
