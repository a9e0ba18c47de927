"""Strategies and properties for primkey's own keys.

These strategies only supply base instances that satisfy the constraints between fields. `records`
then mutates every field, including those that this module does not mention.
"""

from collections.abc import Callable
from contextlib import suppress

from hypothesis import strategies as st

from primkey.primitives import keys
from primkey.primitives.keys import Arg, DataType, NormDesc, NormKind, QuantEntry, TensorDesc
from primkey.primitives.keys.dtypes import FP8, INT8, WIDE_FLOATS
from primkey.primitives.keys.norm import make_dynamic_scale
from primkey.primitives.keys.tags import DIMENSION_LETTERS
from primkey.primitives.text import ParseError, format_line, read_text, summary
from primkey.serial import is_record, registered, replace

from .strategies import records, start_from, values

Dims = tuple[int, ...]

_SIZES = st.sampled_from([2, 1, 3, 32, 64, 6, 17, 0, 2**33])
_FLOAT_DTYPES = st.sampled_from(WIDE_FLOATS)


def list_key_classes() -> list[type]:
    """Return every registered record class whose name starts with "primkey."."""
    classes = sorted(registered().items())
    return [cls for name, cls in classes if name.startswith("primkey.") and is_record(cls)]


def _make_shape_strategy(min_rank: int) -> st.SearchStrategy[Dims]:
    low_rank = st.lists(_SIZES, min_size=min_rank, max_size=5)
    high_rank = st.lists(st.integers(1, 3), min_size=min_rank, max_size=keys.MAX_RANK)
    return (low_rank | high_rank).map(tuple).filter(lambda dims: dims.count(2**33) < 2)


def _replace_if_valid[T](obj: T, **changes: object) -> T:
    with suppress(ValueError):
        return replace(obj, **changes)
    return obj


@st.composite
def draw_tensor(draw: st.DrawFn, dims: Dims, dtype: DataType) -> TensorDesc:
    """Draw a tensor with `dims` and `dtype`: dense in any order, strided, blocked or padded."""
    letters = "".join(draw(st.permutations(DIMENSION_LETTERS[: len(dims)])))
    kind = draw(st.sampled_from(["dense", "strided", "blocked", "padded"])) if dims else "dense"
    if kind == "blocked":
        for letter in draw(st.lists(st.sampled_from(letters), min_size=1, max_size=2)):
            size = draw(st.sampled_from([2, 16]))
            outer = letters[: len(dims)].replace(letter, letter.upper())
            letters = f"{outer}{letters[len(dims) :]}{size}{letter}"
    tensor = TensorDesc.from_tag(dims, dtype, letters)
    if kind == "strided":
        strides = [draw(st.sampled_from([1, 2, -1, 0])) * stride for stride in tensor.strides]
        return _replace_if_valid(tensor, strides=strides)
    if kind == "padded":
        padding = [draw(st.integers(0, 3)) for _ in dims]
        offsets = [draw(st.integers(0, extra)) for extra in padding]
        extra = draw(values(keys.Compensation | None))
        offset = draw(st.integers(0, 9))
        return replace(tensor, padding=padding, padded_offsets=offsets, offset=offset, extra=extra)
    return tensor


@st.composite
def _draw_any_tensor(draw: st.DrawFn) -> TensorDesc:
    dims, dtype = draw(_make_shape_strategy(0)), draw(values(DataType))
    special = [TensorDesc.host_scalar(dtype), TensorDesc.from_tag(dims, dtype, "any")]
    return draw(draw_tensor(dims, dtype) | st.sampled_from(special))


@st.composite
def _draw_operand(draw: st.DrawFn, dims: Dims) -> TensorDesc:
    shape = tuple(draw(st.sampled_from([size, 1])) for size in dims)
    dtype = draw(values(DataType))
    return draw(draw_tensor(shape, dtype) | st.just(TensorDesc.host_scalar(dtype)))


@st.composite
def _draw_binary(draw: st.DrawFn, operands: st.SearchStrategy[TensorDesc]) -> keys.Binary:
    alg = draw(values(keys.BinaryAlg) | st.just(keys.BinaryAlg.select))
    operand_ops = draw(st.lists(records(keys.Eltwise) | records(keys.Cast), max_size=2))
    src1, cond = draw(operands), draw(operands) if alg == "select" else None
    return keys.Binary(alg, src1, cond, tuple(operand_ops))


@st.composite
def _draw_rope(draw: st.DrawFn, dims: Dims) -> keys.Rope:
    """Draw a rotation whose tables fit an x of shape `dims`, unless its last axis is too narrow."""
    width = 2 * draw(st.integers(1, min(max(dims[-1] // 2, 1), 16)))
    shape = (*(draw(st.sampled_from([size, 1])) for size in dims[:-1]), width)
    cos, sin = (draw(draw_tensor(shape, draw(_FLOAT_DTYPES))) for _ in range(2))
    return keys.Rope(cos, sin, draw(st.booleans()), draw(st.none() | _FLOAT_DTYPES))


def _make_pointwise_op_strategy(dims: Dims) -> st.SearchStrategy[keys.PostOp]:
    return st.one_of(
        records(keys.Eltwise),
        _draw_binary(_draw_operand(dims)),
        st.builds(keys.PRelu, st.integers(0, (1 << len(dims)) - 1), _FLOAT_DTYPES),
        records(keys.Cast),
    )


def _make_chain_strategy(op: st.SearchStrategy[keys.PostOp]) -> st.SearchStrategy[keys.PostOps]:
    return st.lists(op, max_size=3).map(lambda ops: keys.PostOps(tuple(ops)))


@st.composite
def _draw_entry_map[T](draw: st.DrawFn, cls: Callable[..., T], dtypes: tuple[DataType, ...]) -> T:
    entries: dict[Arg, QuantEntry] = {}
    for arg in draw(st.lists(st.sampled_from([Arg.src0, Arg.dst]) | values(Arg), max_size=3)):
        entry = replace(draw(records(QuantEntry)), dtype=draw(st.sampled_from(dtypes)))
        with suppress(ValueError):
            cls({arg: entry})
            entries[arg] = entry
    return cls(entries)


@st.composite
def _draw_quant_entry(draw: st.DrawFn) -> QuantEntry:
    mask = draw(st.sampled_from([0, 2, 1, 3]) | st.integers(0, 2**keys.MAX_RANK - 1))
    groups = draw(st.sampled_from([(), (), (1, 32), (2, 1)])) if mask else ()
    return QuantEntry(mask, draw(values(DataType)), groups, not mask and draw(st.booleans()))


@st.composite
def _draw_dropout(draw: st.DrawFn, shapes: st.SearchStrategy[Dims]) -> keys.Dropout:
    mask = draw(st.none() | shapes.flatmap(lambda dims: draw_tensor(dims, DataType.u8)))
    seed = draw(st.sampled_from([DataType.s32, DataType.s64]))
    return keys.Dropout(mask, seed, draw(st.booleans()), draw(st.booleans()))


@st.composite
def _draw_attributes(draw: st.DrawFn, desc: NormDesc) -> keys.Attributes:
    dims, modes = desc.src.dims, keys.QuantMode
    op = st.one_of(
        _make_pointwise_op_strategy(dims),
        records(keys.Sum),
        records(keys.Depthwise),
        _draw_rope(dims),
    )
    dynamic_scales = [
        make_dynamic_scale(mode, len(dims), desc.normalized_axes, block_size)
        for mode, block_size in (
            *((modes.dynamic_fp, size) for size in (0, 64)),
            *((mode, 0) for mode in (modes.dynamic_mx, modes.dynamic_mx_ceil)),
        )
    ]
    field_strategies: dict[str, st.SearchStrategy[object]] = {
        "post_ops": _make_chain_strategy(op),
        "scales": records(keys.Scales)
        | st.sampled_from(dynamic_scales).map(lambda entry: keys.Scales({Arg.dst: entry})),
        "zero_points": records(keys.ZeroPoints),
        "dropout": st.none() | _draw_dropout(st.just(dims)),
    }
    desc = _replace_if_valid(desc, attrs=draw(records(keys.Attributes)))
    for name, strategy in field_strategies.items():
        desc = _replace_if_valid(desc, attrs=replace(desc.attrs, **{name: draw(strategy)}))
    return desc.attrs


@st.composite
def _draw_norm_desc(draw: st.DrawFn) -> NormDesc:
    kind, prop = draw(values(NormKind)), draw(values(keys.PropKind))
    is_row_norm, is_forward = kind in ("layer", "rms"), prop.startswith("forward")
    dims = draw(_make_shape_strategy(1 if is_row_norm else 2))
    src_dtypes = st.sampled_from((*WIDE_FLOATS, *INT8)) if is_forward else _FLOAT_DTYPES
    dst_dtypes = src_dtypes | st.sampled_from(FP8) if is_forward else _FLOAT_DTYPES
    src = draw(draw_tensor(dims, draw(src_dtypes)))
    divisors = [g for g in (1, 2, 3, 32, max(dims[1:2], default=1)) if g and dims[:2][-1] % g == 0]
    desc = NormDesc(
        kind=kind,
        prop=prop,
        src=src,
        dst=TensorDesc.from_tag(dims, DataType.f32),
        groups=draw(st.sampled_from(divisors)) if kind == "group" else 0,
        axis=draw(st.integers(0, len(dims) - 1)) if is_row_norm else 0,
        weight=draw(st.none() | _FLOAT_DTYPES),
        bias=draw(st.none() | _FLOAT_DTYPES),
        stats=DataType.f32,
        residual=draw(st.none() | draw_tensor(dims, src.dtype)),
    )
    desc = _replace_if_valid(desc, dst=draw(draw_tensor(dims, draw(dst_dtypes))))
    desc = _replace_if_valid(desc, stats=draw(st.none() | _FLOAT_DTYPES))
    desc = _replace_if_valid(desc, running=draw(st.none() | _FLOAT_DTYPES))
    desc = replace(desc, pre_ops=draw(_make_chain_strategy(_make_pointwise_op_strategy(dims))))
    desc = _replace_if_valid(desc, weight_offset=draw(st.sampled_from([0.0, 1.0, -0.1])))
    desc = _replace_if_valid(desc, end_axis=draw(st.none() | st.integers(1, len(dims))))
    return replace(desc, attrs=draw(_draw_attributes(desc)))


_SMALL_INTS = st.integers(1, 9)

start_from(TensorDesc, _draw_any_tensor())
start_from(keys.Compensation, st.builds(keys.Compensation, _SMALL_INTS, st.none() | _SMALL_INTS))
start_from(keys.Binary, _draw_binary(records(TensorDesc)))
start_from(keys.Cast, st.builds(keys.Cast, _FLOAT_DTYPES))
start_from(keys.Rope, _make_shape_strategy(1).flatmap(_draw_rope))
start_from(keys.PRelu, st.builds(keys.PRelu, st.integers(0, 15), _FLOAT_DTYPES))
start_from(
    keys.Depthwise, st.builds(keys.Depthwise, st.integers(3, 9), _SMALL_INTS, st.integers(0, 2))
)
start_from(QuantEntry, _draw_quant_entry())
start_from(keys.Scales, _draw_entry_map(keys.Scales, (*WIDE_FLOATS, DataType.e8m0)))
start_from(keys.ZeroPoints, _draw_entry_map(keys.ZeroPoints, (DataType.s32, *INT8, DataType.u4)))
start_from(keys.PrecomputedReductions, _draw_entry_map(keys.PrecomputedReductions, (DataType.s32,)))
start_from(keys.Dropout, _draw_dropout(_make_shape_strategy(1)))
start_from(
    keys.Attributes,
    st.sampled_from([{}, {Arg.dst: keys.RoundingMode.stochastic}]).map(
        lambda rounding: keys.Attributes(rounding=rounding)
    ),
)
start_from(NormDesc, _draw_norm_desc())


def check_text_round_trip(desc: NormDesc) -> None:
    """Check that `format_line(desc)` parses back to `desc`."""
    line = format_line(desc)
    assert line.isprintable()
    assert [problem.desc for problem in read_text(line, includes=False)] == [desc], line
    assert summary(desc).startswith(desc.kind)


def check_text(text: str) -> bool:
    """Check that `text` raises `ParseError` or round-trips. Return whether it parsed."""
    try:
        problems = read_text(text, on_skip=str, includes=False)
    except ParseError as error:
        assert str(error).isprintable()
        return False
    for problem in problems[:4]:
        check_text_round_trip(problem.desc)
    return True
