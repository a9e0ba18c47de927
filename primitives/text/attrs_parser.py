"""Parse primitive attributes in the syntax of oneDNN's verbose logs or of benchdnn."""

import re
from collections.abc import Callable, Iterable
from typing import TypedDict

from primkey.primitives import keys
from primkey.primitives.keys import Arg, DataType, QuantEntry, QuantMode, TensorDesc

from .layouts import parse_layout, parse_mask
from .ops_parser import OpsParser
from .tokens import (
    FLOAT_PATTERN,
    fill_defaults,
    parse_arg,
    parse_bool,
    parse_choice,
    parse_dims,
    parse_dtype,
    parse_enum,
    parse_float,
    parse_int,
    split_list,
)

_DYNAMIC_POLICIES = {"mx": QuantMode.dynamic_mx, "dynamic_fp": QuantMode.dynamic_fp}


class AttrKwargs(TypedDict, total=False):
    """The keyword arguments of `Attributes`."""

    post_ops: keys.PostOps
    scales: keys.Scales
    zero_points: keys.ZeroPoints
    deterministic: bool
    precomputed_reductions: keys.PrecomputedReductions
    fpmath: keys.FpMathMode
    fpmath_apply_to_int: bool
    accumulation: keys.AccumulationMode
    scratchpad: keys.Scratchpad
    rounding: dict[Arg, keys.RoundingMode]
    dropout: keys.Dropout
    gpu_registers: int
    gpu_use_dpas: bool


class AttrParser:
    """Collects in `kwargs` the attributes of one problem, whose output tensor is `dst`.

    `runtime_values` holds the values that the text gave for scales and zero points, under the key
    ("scale", arg) or ("zero_point", arg). `is_benchdnn` selects benchdnn's syntax for `select` and
    dropout.
    """

    def __init__(self, dst: TensorDesc, *, is_benchdnn: bool = False) -> None:
        self.dst = dst
        self.kwargs: AttrKwargs = {}
        self.runtime_values: dict[tuple[str, Arg], float] = {}
        self._is_benchdnn = is_benchdnn

    def parse_attr(self, name: str, text: str) -> None:
        """Parse `text` as the value of the attribute `name`, which has no "attr-" prefix."""
        kwargs = parse_choice("attribute", name, ATTR_PARSERS)(self, text)
        if kwargs.keys() & self.kwargs.keys():
            raise ValueError(f"attr-{name} is given twice")
        self.kwargs |= kwargs

    def parse_verbose_tokens(self, tokens: Iterable[str]) -> None:
        """Parse the "attr-NAME:VALUE" `tokens` of a verbose line."""
        for token in tokens:
            name, _, text = token.partition(":")
            self.parse_attr(name.removeprefix("attr-"), text)

    def _parse_post_ops(self, text: str) -> AttrKwargs:
        return {"post_ops": OpsParser(self.dst, is_benchdnn=self._is_benchdnn).parse_ops(text)}

    def _parse_quant_entries(
        self, kind: str, text: str, default_dtype: DataType
    ) -> dict[Arg, QuantEntry]:
        """Parse a list of ARG:POLICY[:VALUE][:DT[:GROUPS]]. Store each VALUE under `kind`."""
        entries = {}
        for name, *fields in split_list(text):
            arg = parse_arg(name)
            if not fields:
                raise ValueError(
                    f"{name} has no mask or policy; expected a form like {name}:common"
                )
            if arg in entries:
                raise ValueError(f"{arg} is given twice")
            policy = fields.pop(0)
            value = fields.pop(0) if fields and re.fullmatch(FLOAT_PATTERN, fields[0]) else None
            entries[arg] = self._parse_quant_entry(policy, fields, default_dtype)
            if value is not None:
                if entries[arg].mask:
                    raise ValueError(f"the value {value} requires policy common, got {policy}")
                is_integer = default_dtype is DataType.s32
                self.runtime_values[kind, arg] = parse_int(value) if is_integer else float(value)
        return entries

    def _parse_quant_entry(self, policy: str, fields: list[str], dtype: DataType) -> QuantEntry:
        mode = _DYNAMIC_POLICIES.get(policy, QuantMode.static_sazp)
        full_mask = parse_mask("per_tensor", self.dst.rank)
        mask = full_mask if policy in _DYNAMIC_POLICIES else parse_mask(policy, self.dst.rank)
        groups: tuple[int, ...] = ()
        is_host_scalar = policy == "host_scalar"
        if policy == "mx":
            dtype, groups = DataType.e8m0, (1, 32)
        for field in fields:
            if field == "host_scalar":
                is_host_scalar = True
            elif field in QuantMode.__members__:
                mode = QuantMode(field)
            elif field[:1].isdigit():
                groups = parse_dims(field)
            elif field != "per_block":
                dtype = parse_dtype(field)
        # A key spells one dynamic scale per row as a mask without the last axis, and no groups.
        is_per_row = groups == (1, self.dst.dims[-1]) or (policy == "dynamic_fp" and not groups)
        if (
            mode is QuantMode.dynamic_fp
            and is_per_row
            and mask == full_mask
            and "per_block" not in fields
        ):
            mask, groups = mask >> 1, ()
        return QuantEntry(mask, dtype, groups, is_host_scalar, mode)

    def _parse_scales(self, text: str) -> AttrKwargs:
        return {"scales": keys.Scales(self._parse_quant_entries("scale", text, DataType.f32))}

    def _parse_zero_points(self, text: str) -> AttrKwargs:
        entries = self._parse_quant_entries("zero_point", text, DataType.s32)
        return {"zero_points": keys.ZeroPoints(entries)}

    def _parse_precomputed_reductions(self, text: str) -> AttrKwargs:
        entries = self._parse_quant_entries("reduction", text, DataType.s32)
        return {"precomputed_reductions": keys.PrecomputedReductions(entries)}

    def _parse_fpmath(self, text: str) -> AttrKwargs:
        mode, apply_to_int = fill_defaults("fpmath", text.split(":"), "", "false")
        return {
            "fpmath": parse_enum("fpmath mode", mode, keys.FpMathMode),
            "fpmath_apply_to_int": parse_bool(apply_to_int),
        }

    def _parse_rounding_modes(self, text: str) -> AttrKwargs:
        modes = {}
        for fields in split_list(text):
            arg, mode, _seed = fill_defaults("a rounding mode", fields, "", "", "")
            modes[parse_arg(arg)] = parse_enum("rounding mode", mode, keys.RoundingMode)
        return {"rounding": modes}

    def _parse_dropout(self, text: str) -> AttrKwargs:
        fields = text.split(":") if text else []
        seed_dtype, use_offset, use_host_scalars = "s32", "0", "0"
        if self._is_benchdnn:
            probability, _seed, tag, offset, use_host_scalars = fill_defaults(
                "dropout", fields, "", "", "any", "0", "false"
            )
            if not parse_float(probability):
                return {}
            layout, use_offset = [tag], str(parse_int(offset) != 0)
        elif len(fields) >= 3:
            *layout, seed_dtype, use_offset, use_host_scalars = fields
        else:
            layout = fields
        mask = None
        if layout and layout != ["undef"]:
            mask = parse_layout(self.dst.dims, DataType.u8, layout, self.dst)
        dropout = keys.Dropout(
            mask, parse_dtype(seed_dtype), parse_bool(use_offset), parse_bool(use_host_scalars)
        )
        return {"dropout": dropout}

    def _parse_gpu_options(self, text: str) -> AttrKwargs:
        register_count, use_dpas = fill_defaults("gpu", text.split(":"), "0", "0")
        return {"gpu_registers": parse_int(register_count), "gpu_use_dpas": parse_bool(use_dpas)}


ATTR_PARSERS: dict[str, Callable[[AttrParser, str], AttrKwargs]] = {
    "post-ops": AttrParser._parse_post_ops,
    "scales": AttrParser._parse_scales,
    "zero-points": AttrParser._parse_zero_points,
    "precomputed-reductions": AttrParser._parse_precomputed_reductions,
    "fpmath": AttrParser._parse_fpmath,
    "rounding-mode": AttrParser._parse_rounding_modes,
    "dropout": AttrParser._parse_dropout,
    "gpu": AttrParser._parse_gpu_options,
    "deterministic": lambda _, text: {"deterministic": parse_bool(text)},
    "scratchpad": lambda _, text: {"scratchpad": parse_enum("scratchpad", text, keys.Scratchpad)},
    "acc-mode": lambda _, text: {
        "accumulation": parse_enum("accumulation mode", text, keys.AccumulationMode)
    },
}
