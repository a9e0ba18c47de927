"""Validate benchdnn's options, and expand their value lists into problems."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from typing import NamedTuple

from primkey.primitives.keys import MAX_RANK, DataType, PropKind, ShapeError, TensorDesc
from primkey.primitives.keys.tags import parse_tag

from .attrs_parser import ATTR_PARSERS, AttrParser
from .layouts import parse_layout
from .onednn_problem import ProblemDescriptor, make_problem, parse_flags
from .problem import ParseError, Problem, SourceLocation
from .tokens import check_field_count, parse_bool, parse_choice, parse_dims, parse_dtype, parse_int

# These options control how benchdnn runs a problem, and do not change the problem.
EXECUTION_OPTIONS = {
    *("allow-enum-tags-only", "api", "attr-same-pd-check", "buffer-prefix", "canonical"),
    *("check-alg", "check-ref-impl", "cold-cache", "cpu-isa-hints", "ctx-exe", "ctx-init"),
    *("debug-check-ws", "engine", "execution-mode", "fast-ref", "fast-ref-gpu"),
    *("fix-times-per-prb", "global-impl", "global-skip-impl", "impl", "match", "max-ms-per-prb"),
    *("mem-check", "memory-kind", "mode", "mode-modifier", "num-streams", "perf-template"),
    *("repeats-per-prb", "skip-impl", "start", "stream-kind", "summary", "verbose"),
}
# benchdnn's norm drivers test only the forward, inference and weights bits of a direction.
_DIRECTIONS = {
    "FWD_D": PropKind.forward_training,
    "FWD_B": PropKind.forward_training,
    "FWD_I": PropKind.forward_inference,
    "BWD_D": PropKind.backward_data,
    "BWD_DW": PropKind.backward,
    "BWD_W": PropKind.backward,
    "BWD_WB": PropKind.backward,
}


def _parse_direction(text: str) -> PropKind:
    return parse_choice("direction", text.upper(), _DIRECTIONS)


def _split_src_dst(text: str) -> list[str]:
    """Split an option value of the form SRC[:DST]."""
    fields = text.split(":")
    check_field_count(repr(text), fields, 2)
    return fields


def _validate_tags(text: str) -> None:
    """Raise ValueError unless each format tag in `text` is valid for some rank."""
    for tag in set(_split_src_dst(text)) - {"any", "undef"}:
        for rank in range(1, MAX_RANK + 1):
            with suppress(ShapeError):
                parse_tag(tag, rank)
                break
        else:
            raise ValueError(f"unknown format tag {tag!r}")


def _validate_attr(name: str, text: str) -> None:
    """Raise ValueError if `text` is not a valid value of the attribute `name`."""
    # The descriptor follows its options, so shape errors are detected during expansion.
    placeholder_dst = TensorDesc.from_tag((2,) * 5, DataType.f32)
    with suppress(ShapeError):
        AttrParser(placeholder_dst, is_benchdnn=True).parse_attr(name, text)


# The options that define a problem. Each validator raises ValueError for an invalid list item.
OPTION_VALIDATORS: dict[str, Callable[[str], object]] = {
    "dir": _parse_direction,
    "dt": lambda text: [parse_dtype(dtype) for dtype in _split_src_dst(text)],
    "tag": _validate_tags,
    "strides": lambda text: [parse_dims(strides) for strides in _split_src_dst(text) if strides],
    "stat_tag": _validate_tags,
    "ss_dt": parse_dtype,
    "flags": lambda text: parse_flags(text, "GCHRAM"),
    "inplace": parse_bool,
    "mb": parse_int,
    **{f"attr-{name}": partial(_validate_attr, name) for name in ATTR_PARSERS},
}


class ProblemTemplate(NamedTuple):
    """A problem descriptor, with the value list of each option that applies to it."""

    location: SourceLocation
    descriptor: ProblemDescriptor
    option_lists: dict[str, list[str]]

    def expand_options(self, skipped: list[ParseError]) -> list[Problem]:
        """Return a problem for each combination of option values that forms a valid key.

        An error for each other combination is appended to `skipped`.
        """
        problems, errors = [], []
        for values in product(*self.option_lists.values()):
            pairs = zip(self.option_lists, values, strict=True)
            options = {name: value for name, value in pairs if value}  # "" selects the default
            try:
                problems.append(self._make_problem(options))
            except ValueError as error:
                args = "".join(f" --{name}={value}" for name, value in options.items())
                errors.append(self.location.make_error(f"{error} (with{args})" if args else error))
        if not problems:
            # Raise if the descriptor itself is invalid. Flag G admits one value per channel.
            with self.location.wrap_errors():
                self._make_problem({"flags": "G"} if self.option_lists else {})
        skipped += errors
        return problems

    def _make_problem(self, options: dict[str, str]) -> Problem:
        src, dst = self._make_src_and_dst(options)
        attr_parser = AttrParser(dst, is_benchdnn=True)
        for name, text in options.items():
            if name.startswith("attr-"):
                attr_parser.parse_attr(name.removeprefix("attr-"), text)
        prop = _parse_direction(options.get("dir", "FWD_D"))
        flags = options.get("flags", "")
        weight_dtype = bias_dtype = parse_dtype(options.get("ss_dt", "f32"))
        problem = make_problem(
            self.descriptor, prop, flags, src, attr_parser, weight_dtype, bias_dtype
        )
        inplace = parse_bool(options.get("inplace", "false")) and src == dst
        return problem._replace(origin=str(self.location), inplace=inplace)

    def _make_src_and_dst(self, options: dict[str, str]) -> tuple[TensorDesc, TensorDesc]:
        dims = self.descriptor.dims
        if self.descriptor.driver != "lnorm":
            dims = (parse_int(options.get("mb", "0")) or dims[0], *dims[1:])
        dtypes, tags = options.get("dt", "f32").split(":"), options.get("tag", "abx").split(":")
        src_strides, _, dst_strides = options.get("strides", "").partition(":")
        if (src_strides or dst_strides) and not set(tags) <= {"abx", "any"}:
            raise ValueError("--strides cannot be combined with --tag")
        src_layout = ["abx", src_strides] if src_strides else tags[:1]
        dst_layout = ["abx", dst_strides] if dst_strides else tags[1:]
        src = parse_layout(dims, parse_dtype(dtypes[0]), src_layout)
        return src, parse_layout(dims, parse_dtype(dtypes[-1]), dst_layout, src)
