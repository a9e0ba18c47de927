"""Parse the problem descriptors and flags that oneDNN's logs and benchdnn share into keys."""

import re
from typing import NamedTuple

from primkey.primitives import keys
from primkey.primitives.keys import Arg, DataType, NormDesc, NormKind, PropKind, TensorDesc
from primkey.primitives.utils.escaping import escape_unprintable

from .attrs_parser import AttrParser
from .layouts import compute_broadcast_dims
from .problem import Problem
from .tokens import FLOAT_PATTERN, Dims, parse_dims, parse_float, parse_int

# G: use_global_stats, C: use_scale, H: use_shift, R: fuse_norm_relu, A: fuse_norm_add_relu,
# M: rms_norm.
FLAGS_BY_DRIVER = {"bnorm": "GCHRA", "gnorm": "GCH", "lnorm": "GCHM"}

_DESCRIPTOR_FIELD = re.compile(rf"(?:(g|mb|ic|id|ih|iw)([0-9]+)|(eps)({FLOAT_PATTERN}))_?")
_LNORM_DESCRIPTOR = re.compile(r"([0-9]+(?:x[0-9]+)*)(?:_?n(.*))?")
_DEFAULT_BATCH_SIZE = 2


class ProblemDescriptor(NamedTuple):
    """A parsed benchdnn problem descriptor, such as g32mb2ic320ih64 or 8x128x768."""

    driver: str
    dims: Dims
    groups: int
    eps: float
    name: str


def infer_driver(text: str) -> str | None:
    """Return the benchdnn driver whose descriptors start like `text`, or None."""
    if re.match(r"[0-9]+x[0-9]", text):
        return "lnorm"
    if _DESCRIPTOR_FIELD.match(text):
        return "gnorm" if re.search(r"^[^n]*g[0-9]", text) else "bnorm"
    return None


def parse_descriptor(text: str, driver: str | None, default_eps: float) -> ProblemDescriptor:
    """Parse `text` as a descriptor of `driver`, which is inferred from `text` if it is None."""
    driver = driver or infer_driver(text)
    if not driver:
        raise ValueError(
            f"{text!r} is not a problem descriptor, such as g32mb2ic320ih64 or 8x128x768"
        )
    if driver == "lnorm":
        match = _LNORM_DESCRIPTOR.fullmatch(text)
        if not match:
            raise ValueError(f"{text!r} is not an lnorm descriptor, such as 8x128x768")
        dims, name = parse_dims(match[1]), _unquote_name(match[2] or "")
        return ProblemDescriptor(driver, dims, 0, default_eps, name)

    fields, name = _split_descriptor(text, driver)
    eps = parse_float(fields.pop("eps")) if "eps" in fields else default_eps
    sizes = {key: parse_int(value) for key, value in fields.items()}
    if "ic" not in sizes:
        raise ValueError(f"{text!r} lacks ic, the number of channels")
    if ("g" in sizes) != (driver == "gnorm"):
        raise ValueError(f"{text!r} must {'not ' * ('g' in sizes)}give g for {driver}")
    dims = (sizes.get("mb", _DEFAULT_BATCH_SIZE), sizes["ic"], *_get_spatial_dims(sizes))
    return ProblemDescriptor(driver, dims, sizes.get("g", 0), eps, _unquote_name(name))


def _unquote_name(name: str) -> str:
    return escape_unprintable(name.strip('"'))


def _split_descriptor(text: str, driver: str) -> tuple[dict[str, str], str]:
    """Split a bnorm or gnorm descriptor into its fields, such as {"ic": "64"}, and its name."""
    fields: dict[str, str] = {}
    position = 0
    while match := _DESCRIPTOR_FIELD.match(text, position):
        key, value = filter(None, match.groups())
        if key in fields:
            raise ValueError(f"{text!r} gives {key} twice")
        fields[key], position = value, match.end()
    suffix = text[position:]
    if suffix[:1] not in ("", "n") or not fields:
        raise ValueError(f"{text!r} is not a {driver} descriptor: unexpected {suffix!r}")
    return fields, suffix[1:]


def _get_spatial_dims(sizes: dict[str, int]) -> Dims:
    """Return the spatial dimensions in `sizes`. An omitted inner size repeats the outer one."""
    if "id" in sizes:
        if ("ih" in sizes) != ("iw" in sizes):
            raise ValueError("a descriptor with id must give both ih and iw, or neither")
        return sizes["id"], sizes.get("ih", sizes["id"]), sizes.get("iw", sizes["id"])
    if "ih" in sizes:
        return sizes["ih"], sizes.get("iw", sizes["ih"])
    return (sizes["iw"],) if "iw" in sizes else ()


def parse_flags(text: str, allowed_flags: str) -> str:
    """Return the flags in `text`, with oneDNN 2's S (use_scale_shift) replaced by CH."""
    flags = text.replace("S", "CH")
    for flag in flags:
        if flag not in allowed_flags:
            raise ValueError(f"unknown flag {flag!r}; expected any of {allowed_flags}")
    return flags


def make_problem(
    descriptor: ProblemDescriptor,
    prop: PropKind,
    flags: str,
    src: TensorDesc,
    attr_parser: AttrParser,
    weight_dtype: DataType,
    bias_dtype: DataType,
) -> Problem:
    """Convert a oneDNN problem to primkey's canonical form. `attr_parser` supplies dst too.

    oneDNN's src scale multiplies the result, so it becomes a leading `mul` post-op. Flag R becomes
    a `relu` post-op, and flag A becomes `add` and `relu`.
    """
    flags = parse_flags(flags, FLAGS_BY_DRIVER[descriptor.driver])
    attr_kwargs = attr_parser.kwargs.copy()
    values: dict[str | int, float] = {
        f"{arg[:3]}_{kind}": value for (kind, arg), value in attr_parser.runtime_values.items()
    }
    post_ops: list[keys.PostOp] = []
    scales = dict(attr_kwargs["scales"].entries) if "scales" in attr_kwargs else {}
    if src_scale := scales.pop(Arg.src0, None):
        post_ops.append(keys.Binary(keys.BinaryAlg.mul, _make_scale_operand(src_scale, src.dims)))
        attr_kwargs["scales"] = keys.Scales(scales)
        if "src_scale" in values:
            values[0] = values.pop("src_scale")
    if "A" in flags:
        post_ops.append(keys.Binary(keys.BinaryAlg.add, src))
    if "A" in flags or "R" in flags:
        post_ops.append(keys.Eltwise(keys.EltwiseAlg.relu))
    attr_kwargs["post_ops"] = keys.PostOps((*post_ops, *attr_kwargs.get("post_ops", ())))
    lnorm_kind = NormKind.rms if "M" in flags else NormKind.layer
    kinds = {"bnorm": NormKind.batch, "gnorm": NormKind.group, "lnorm": lnorm_kind}
    desc = NormDesc(
        kind=kinds[descriptor.driver],
        prop=prop,
        src=src,
        dst=attr_parser.dst,
        eps=descriptor.eps,
        groups=descriptor.groups,
        axis=src.rank - 1 if descriptor.driver == "lnorm" else 0,
        weight=weight_dtype if "C" in flags else None,
        bias=bias_dtype if "H" in flags else None,
        stats=DataType.f32 if "G" in flags else None,
        attrs=keys.Attributes(**attr_kwargs),
    )
    return Problem(desc, name=descriptor.name, values=values)


def _make_scale_operand(scale: keys.QuantEntry, dims: Dims) -> TensorDesc:
    """Return the operand of the `mul` post-op that applies `scale` to a tensor of shape `dims`."""
    if scale.groups or scale.mode is not keys.QuantMode.static_sazp:
        raise ValueError(
            "the src scale of a norm must be static and have no groups, "
            f"got mode {scale.mode} and groups {scale.groups}"
        )
    if scale.host_scalar:
        return TensorDesc.host_scalar(scale.dtype)
    return TensorDesc.from_tag(compute_broadcast_dims(dims, scale.mask), scale.dtype)
