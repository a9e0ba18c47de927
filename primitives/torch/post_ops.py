"""Converts the ops of `ops` to and from a string, since an operator takes no Python object.

The string has one token for each op, as in "add clip_v2:0:6". A token is the name of an op, and
then its constants, each after a colon: an eltwise algorithm's alpha, beta and scale, the dtype of
`cast`, or the `interleaved` and `product_dtype` of `rope`. The `operand_ops` of a binary op follow
in brackets, as in "mul[swish:1,cast:bf16]".
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from primkey.primitives import ops
from primkey.primitives.keys import (
    MAX_POST_OPS,
    Binary,
    BinaryAlg,
    Cast,
    Eltwise,
    PRelu,
    Rope,
    Rotation,
)
from primkey.primitives.lowering.arg_table import POST_OP_ARG_NAMES, OpArgNames

_NAMES_WITH_OPERAND = frozenset({alg.value for alg in BinaryAlg} | {ops.prelu.__name__})


def format_key_op(op: object) -> str | None:
    """Return the token of an op of a key, or None if `primkey::norm` does not support it."""
    if isinstance(op, Eltwise):
        return f"{op.alg.value}:{op.alpha}:{op.beta}:{op.scale}"
    if isinstance(op, Cast):
        return f"cast:{op.dtype.value}"
    if isinstance(op, (Rope, Rotation)):
        product_dtype = "" if op.product_dtype is None else op.product_dtype.value
        return f"rope:{int(op.interleaved)}:{product_dtype}"
    if isinstance(op, Binary):
        return _append_operand_ops(op.alg.value, op.operand_ops)
    return ops.prelu.__name__ if isinstance(op, PRelu) else None


def _append_operand_ops(name: str, operand_ops: Sequence[object]) -> str | None:
    if not all([isinstance(op, (Eltwise, Cast)) for op in operand_ops]):  # noqa: C419
        return None
    tokens = [str(format_key_op(op)) for op in operand_ops]
    return f"{name}[{','.join(tokens)}]" if tokens else name


def format_post_op(post_op: ops.PostOp) -> str | None:
    """Return the token of `post_op`, or None if `primkey::norm` does not support it."""
    if isinstance(post_op.token, str):
        return _append_operand_ops(post_op.token, [each.op for each in post_op.operand_ops])
    return format_key_op(post_op.op)


def list_token_arg_names(token: str, names: OpArgNames) -> list[str]:
    """Return those of `names` that the op `token` takes, in the order of `PostOp.operands`."""
    name = token.split("[")[0].split(":")[0]
    if name == "rope":
        return [names.cos, names.sin]
    if name == "select":
        return [names.operand, names.condition]
    return [names.operand] if name in _NAMES_WITH_OPERAND else []


def format_chain(
    chain: Sequence[ops.PostOp] | None, op_arg_names: Sequence[OpArgNames], inputs: dict[str, Any]
) -> str | None:
    """Return the string of `chain` and add its operands to `inputs`, or return None."""
    tokens = []
    for index, op in enumerate(chain or ()):
        if index == MAX_POST_OPS or (token := format_post_op(op)) is None:
            return None
        tokens.append(token)
        for position, arg_name in enumerate(list_token_arg_names(token, op_arg_names[index])):
            inputs[arg_name] = op.operands[position]
    return " ".join(tokens)


def list_operand_names(
    post_ops: str, op_arg_names: Sequence[OpArgNames] = POST_OP_ARG_NAMES
) -> list[str]:
    """Return the argument names of the operands that the string `post_ops` takes, in order."""
    tokens = post_ops.split()
    if len(tokens) > MAX_POST_OPS:
        raise ValueError(f"post_ops must have at most {MAX_POST_OPS} tokens, got {len(tokens)}")
    return [
        arg_name
        for index, token in enumerate(tokens)
        for arg_name in list_token_arg_names(token, op_arg_names[index])
    ]


def parse_post_ops(post_ops: str, operands: Sequence[object]) -> list[ops.PostOp]:
    """Parse the string `post_ops`. Each op takes the next of `operands` that it needs."""
    remaining_operands = iter(operands)
    parsed = []
    for token in post_ops.split():
        head, _, operand_tokens = token.removesuffix("]").partition("[")
        name, *constants = head.split(":")
        arrays = [
            next(remaining_operands) for _ in list_token_arg_names(name, POST_OP_ARG_NAMES[0])
        ]
        if name == "rope":
            interleaved, product_dtype, *_ = *constants, "", ""
            cos, sin = arrays
            op = ops.rope(cos, sin, interleaved == "1", product_dtype=product_dtype or None)
        elif name == "cast":
            op = ops.cast(*constants)
        elif arrays:
            operand_ops = tuple(parse_post_ops(operand_tokens.replace(",", " "), ()))
            op = getattr(ops, name)(*arrays)._replace(operand_ops=operand_ops)
        else:
            op = ops.eltwise(name, *map(float, constants))
        parsed.append(op)
    return parsed
