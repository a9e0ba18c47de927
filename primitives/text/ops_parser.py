"""Parse a chain of pre-ops or post-ops, in oneDNN's or benchdnn's syntax with additions."""

import re

from primkey.primitives import keys
from primkey.primitives.keys import TensorDesc

from .layouts import compute_broadcast_dims, parse_layout, parse_mask
from .tokens import (
    Dims,
    check_field_count,
    fill_defaults,
    parse_choice,
    parse_dtype,
    parse_float,
    parse_int,
    parse_optional_dtype,
    split_list,
)

_IS_INTERLEAVED = {"half_split": False, "interleaved": True}


class OpsParser:
    """Parses the ops of a problem with the output `dst`. benchdnn has its own form of `select`."""

    def __init__(self, dst: TensorDesc, *, is_benchdnn: bool = False) -> None:
        self._dst = dst
        self._is_benchdnn = is_benchdnn

    def parse_ops(self, text: str) -> keys.PostOps:
        """Parse the ops in `text`, which are joined by "+"."""
        return keys.PostOps(
            tuple(self._parse_op(name, fields) for name, *fields in split_list(text))
        )

    def _parse_op(self, name: str, fields: list[str]) -> keys.PostOp:
        if op := _parse_unary_op(name, fields):
            return op
        if (binary_name := name.removeprefix("binary_")) in keys.BinaryAlg.__members__:
            return self._parse_binary(keys.BinaryAlg(binary_name), fields)
        if name == "sum":
            scale, zero_point, dtype = fill_defaults(name, fields, "1", "0", "undef")
            return keys.Sum(parse_float(scale), parse_int(zero_point), parse_optional_dtype(dtype))
        if name == "prelu":
            policy, dtype = fill_defaults(name, fields, "common", "f32")
            return keys.PRelu(parse_mask(policy, self._dst.rank), parse_dtype(dtype))
        if name == "rope":
            return self._parse_rope(fields)
        if name == "dw":
            return _parse_depthwise(fields)
        raise ValueError(f"unknown post-op {name!r}")

    def _parse_binary(self, alg: keys.BinaryAlg, all_fields: list[str]) -> keys.Binary:
        fields, *operand_op_fields = _split_fields(all_fields, "operand_op")
        if not fields:
            raise ValueError(
                f"post-op {alg} has no data type; expected a form like {alg}:f32:per_oc"
            )
        cond_fields = ["s8", "per_tensor"] if alg is keys.BinaryAlg.select else None
        if "cond" in fields[1:-1]:
            cond_index = fields.index("cond", 1)
            fields, cond_fields = fields[:cond_index], fields[cond_index + 1 :]
        elif cond_fields and self._is_benchdnn:  # select:DT[.MASK[.TAG]][:MASK[.TAG]]
            check_field_count("select", fields, 2)
            cond_fields = ["s8", *fields[1].split(".")] if fields[1:] else cond_fields
            fields = fields[0].split(".")
        dims = self._dst.dims
        src1 = self._parse_operand(dims, *fields)
        cond = self._parse_operand(dims, *cond_fields) if cond_fields else None
        return keys.Binary(alg, src1, cond, tuple(map(_parse_operand_op, operand_op_fields)))

    def _parse_rope(self, fields: list[str]) -> keys.Rope:
        match [_split_fields(part, "sin") for part in _split_fields(fields, "cos")]:
            case [[options], [[_, *_] as cos_fields, [_, *_] as sin_fields]] if options:
                width, pairing, dtype = fill_defaults("rope", options, "", "half_split", "undef")
            case _:
                raise ValueError(
                    f"post-op rope: expected a form like rope:64:half_split:cos:f32:3:sin:f32:3, "
                    f"got {':'.join(['rope', *fields])!r}"
                )
        table_dims = (*self._dst.dims[:-1], parse_int(width))
        return keys.Rope(
            self._parse_operand(table_dims, *cos_fields),
            self._parse_operand(table_dims, *sin_fields),
            parse_choice("pairing of rope", pairing, _IS_INTERLEAVED),
            parse_optional_dtype(dtype),
        )

    def _parse_operand(
        self, full_dims: Dims, dtype: str, policy: str = "common", *layout: str
    ) -> TensorDesc:
        """Parse DT[:POLICY[:LAYOUT]] as a tensor that broadcasts to `full_dims`."""
        if policy == "host_scalar":
            check_field_count("the layout of a host scalar", layout, 0)
            return TensorDesc.host_scalar(parse_dtype(dtype))
        mask = parse_mask(policy, self._dst.rank)
        dims = compute_broadcast_dims(full_dims, mask)
        # An operand that varies along one axis is row-major. Any other follows the order of dst.
        like = None if mask.bit_count() == 1 else self._dst
        return parse_layout(dims, parse_dtype(dtype), layout, like)


def _split_fields(fields: list[str], separator: str) -> list[list[str]]:
    """Split `fields` at each one that equals `separator`."""
    parts: list[list[str]] = [[]]
    for field in fields:
        if field == separator:
            parts.append([])
        else:
            parts[-1].append(field)
    return parts


def _parse_unary_op(name: str, fields: list[str]) -> keys.Eltwise | keys.Cast | None:
    """Parse an eltwise op or a cast. Return None if `name` is neither."""
    if name == "cast":
        return keys.Cast(*map(parse_dtype, fill_defaults(name, fields, "")))
    eltwise_name = re.sub(r"_dst$", "_use_dst_for_bwd", name.removeprefix("eltwise_"))
    if eltwise_name not in keys.EltwiseAlg.__members__:
        return None
    check_field_count(name, fields, 3)
    return keys.Eltwise(keys.EltwiseAlg(eltwise_name), *map(parse_float, fields))


def _parse_operand_op(fields: list[str]) -> keys.Eltwise | keys.Cast:
    name, *parameters = fields or [""]
    if (op := _parse_unary_op(name, parameters)) is None:
        raise ValueError(f"operand_op must be an eltwise op or a cast, got {name!r}")
    return op


def _parse_depthwise(fields: list[str]) -> keys.Depthwise:
    shape, dst, weights, bias = fill_defaults("dw", fields, "", "f32", "f32", "undef")
    match = re.fullmatch(r"k([0-9]+)s([0-9]+)p([0-9]+)", shape)
    if not match:
        raise ValueError(f"post-op dw: expected a shape such as k3s1p1, got {shape!r}")
    kernel, stride, padding = map(parse_int, match.groups())
    return keys.Depthwise(
        kernel, stride, padding, parse_dtype(weights), parse_optional_dtype(bias), parse_dtype(dst)
    )
