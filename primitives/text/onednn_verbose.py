"""Parse the log lines that oneDNN 2.x and 3.x print under ONEDNN_VERBOSE."""

import re
from typing import NamedTuple

from primkey.primitives.keys import DataType, PropKind

from .attrs_parser import AttrParser
from .layouts import parse_layout
from .onednn_problem import make_problem, parse_descriptor
from .problem import Problem
from .tokens import parse_dtype, parse_enum

_DEFAULT_EPS = 1e-5  # oneDNN does not log eps
_COLUMN_COUNT = 8  # from the primitive kind to the time

_DRIVERS_BY_PRIMITIVE = {
    "batch_normalization": "bnorm",
    "group_normalization": "gnorm",
    "layer_normalization": "lnorm",
}
# The operation, engine and primitive kind. The columns before them differ between releases.
_NORM_OPERATION = re.compile(
    r"(?:^|,)\s*(?:exec|create(?:_nested)?(?::\w{0,24}cache\w{0,24})?)\s*,"
    rf"\s*[cg]pu(?::[0-9]+)?\s*,\s*({'|'.join(_DRIVERS_BY_PRIMITIVE)})\b"
)
# NAME:DTYPE:PROPERTIES:FORMAT_KIND:TAG[:STRIDES][:EXTRA]. Before 3.6, "_" follows NAME.
_MEMORY_DESC = re.compile(
    r"((?:diff_)?[a-z]+)[:_](\w+):[apo0]*:(\w+):(\w*)(?::([-0-9x]*))?(?::(?:f[0-9].*)?)?"
)
_RENAMED_ATTRS = {"scratchpad_mode": "scratchpad", "post_ops": "post-ops"}


class NormColumns(NamedTuple):
    """The columns of a verbose line that define its problem."""

    primitive: str
    prop_kind: str
    memory_descs: str
    attrs: str
    flags: str
    descriptor: str


class _MemoryDesc(NamedTuple):
    """A logged memory descriptor. `layout` has the fields that `parse_layout` takes."""

    dtype: DataType
    layout: list[str]


def extract_norm_columns(record: str) -> NormColumns | None:
    """Return the columns of `record`, or None if it neither creates nor executes a norm."""
    match = _NORM_OPERATION.search(record)
    if not match:
        return None
    columns = [column.strip() for column in record[match.start(1) :].split(",")]
    if len(columns) < _COLUMN_COUNT:
        raise ValueError(
            f"the line is truncated: expected {_COLUMN_COUNT} columns from {match[1]} to the "
            f"time, got {len(columns)}"
        )
    return NormColumns(match[1], *columns[2:7])


def reject_mkldnn_norm(record: str) -> None:
    """Raise ValueError if `record`, the text after "mkldnn_verbose,", describes a norm."""
    if any(primitive in record for primitive in _DRIVERS_BY_PRIMITIVE):
        raise ValueError(
            "mkldnn_verbose lines come from MKL-DNN, whose log format is not supported; "
            "expected the dnnl_verbose or onednn_verbose lines of oneDNN 2.0 or later"
        )


def parse_norm_columns(columns: NormColumns) -> Problem:
    """Return the problem that `columns` describe."""
    driver = _DRIVERS_BY_PRIMITIVE[columns.primitive]
    descriptor = parse_descriptor(columns.descriptor, driver, _DEFAULT_EPS)
    prop = parse_enum("propagation kind", columns.prop_kind, PropKind)

    memory_descs = _parse_memory_descs(columns.memory_descs)
    src_desc = memory_descs.get("src") or memory_descs.get("data")
    if not src_desc:
        raise ValueError(f"expected a src or data memory descriptor, got {columns.memory_descs!r}")
    dst_names = ("diff_dst", "dst", "diff") if prop.startswith("backward") else ("dst",)
    dst_desc = next((memory_descs[name] for name in dst_names if name in memory_descs), src_desc)
    src = parse_layout(descriptor.dims, src_desc.dtype, src_desc.layout)
    dst = parse_layout(descriptor.dims, dst_desc.dtype, dst_desc.layout, src)
    weight_dtype = memory_descs["scale"].dtype if "scale" in memory_descs else DataType.f32
    bias_dtype = memory_descs["shift"].dtype if "shift" in memory_descs else weight_dtype

    attr_parser = AttrParser(dst)
    attr_parser.parse_verbose_tokens(_split_attrs(columns.attrs))
    if not columns.flags.startswith("flags:"):
        raise ValueError(f"expected flags:LETTERS, got {columns.flags!r}")
    flags = columns.flags.removeprefix("flags:")
    return make_problem(descriptor, prop, flags, src, attr_parser, weight_dtype, bias_dtype)


def _parse_memory_descs(text: str) -> dict[str, _MemoryDesc]:
    """Return the memory descriptors in `text` by argument name, without the undefined ones."""
    memory_descs = {}
    for token in text.split():
        match = _MEMORY_DESC.fullmatch(token)
        if not match:
            raise ValueError(
                f"{token!r} is not a memory descriptor, such as src:f32::blocked:abcd::f0"
            )
        name, dtype, format_kind, tag, strides = match.groups()
        if "undef" in (dtype, format_kind):
            continue
        if format_kind not in ("blocked", "any"):
            raise ValueError(f"{name} has format kind {format_kind!r}; expected blocked or any")
        layout = [tag, strides] if strides else [tag]
        memory_descs[name] = _MemoryDesc(
            parse_dtype(dtype), layout if format_kind == "blocked" else []
        )
    return memory_descs


def _split_attrs(text: str) -> list[str]:
    """Split the attributes column into NAME:VALUE tokens in the syntax of oneDNN 3.x."""
    if ";" in text:  # before oneDNN 2.3: post_ops:'relu;sum;';
        text = re.sub(r"'([^']*)'", lambda quoted: quoted[1].strip(";").replace(";", "+"), text)
        text = text.replace(";", " ")
    tokens = []
    for token in text.split():
        name, _, value = token.removeprefix("attr-").partition(":")
        if name == "oscale":  # 2.x's output scale multiplies the result, as 3.x's src scale does
            tokens.append(f"scales:src0:{value}")
        else:
            tokens.append(f"{_RENAMED_ATTRS.get(name, name)}:{value}")
    return tokens
