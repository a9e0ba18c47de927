"""Parse MIOpenDriver commands, typed by a user or logged with MIOPEN_ENABLE_LOGGING_CMD=1."""

import re
from collections.abc import Sequence

from primkey.primitives.keys import (
    Attributes,
    DataType,
    Eltwise,
    EltwiseAlg,
    NormDesc,
    NormKind,
    PostOps,
    PropKind,
    TensorDesc,
)

from .tokens import Dims, parse_bool, parse_choice, parse_dims, parse_float, parse_int

DRIVER_PATTERN = r"(bnorm|layernorm|groupnorm)(\w*)"

_Options = dict[str, str]  # option values by short name, such as {"-n": "32"}

_DATA_DTYPES = {
    "": DataType.f32,
    "fp32": DataType.f32,
    "fp16": DataType.f16,
    "bfp16": DataType.bf16,
    "fp64": DataType.f64,
    "fp16fp32": DataType.f16,
    "bfp16fp32": DataType.bf16,
}
_LAYOUT_TAGS = {"NCHW": "abx", "NCDHW": "abx", "NW": "abx", "NHWC": "axb", "NDHWC": "axb"}
_SPATIAL_OPTIONS = ("-D", "-H", "-W")

# Each entry is an option's short name, followed by its aliases.
_COMMON_OPTIONS = (
    *("-n --batchsize", "-c --in_channels", "-D --in_d", "-H --in_h", "-W --in_w", "-e --eps"),
    *("-F --forw", "-i --iter", "-t --time", "-V --verify", "-w --wall"),
)
_DRIVER_OPTIONS = {
    "bnorm": (
        "-m --mode -M",  # older releases log -M
        *("-b --back", "-s --save", "-r --run", "-L --layout", "-I --inverse_variance"),
        *("-f --activ_mode", "-x --activ_alpha", "-y --activ_beta", "-z --activ_gamma"),
        *("-A --alpha", "-B --beta", "-P --printconv", "-Q --ping_pong_buffers"),
        *("-& --tuning_policy", "-~ --gpubuffer_check", "-J --use_hip_graph"),
    ),
    "groupnorm": ("-m --mode", "-g --num_groups", "-u --mt"),
    "layernorm": (
        *("-m --mode", "-N --in_n", "-C --in_c", "-X --input", "-o --normalized_dim"),
        *("-L --layout", "-u --mt"),
    ),
}
# The drivers' defaults for N, C, D, H and W. A size of 0 means that the dimension is absent.
_DEFAULT_SIZES = {
    "bnorm": (32, 3, 0, 32, 32),
    "groupnorm": (32, 32, 14, 14, 14),
    "layernorm": (100, 3, 0, 32, 32),
}
_DEFAULT_GROUP_COUNT = "4"
_DEFAULT_NORMALIZED_DIM = 3
_DEFAULT_EPS = "1e-5"


def parse_command(args: Sequence[str], *, is_logged: bool) -> list[NormDesc]:
    """Return the problems of the command `MIOpenDriver *args`, or [] if it runs no norm.

    `is_logged` is true if MIOpen's log prefix preceded the command.
    """
    match = re.fullmatch(DRIVER_PATTERN, args[0]) if args else None
    if not match:
        return []
    driver, suffix = match.groups()
    dtype = parse_choice(f"{driver} suffix", suffix, _DATA_DTYPES)
    options = _parse_options(driver, args[1:])
    if is_logged:
        # Otherwise the drivers' defaults would replace what a truncated log line has lost.
        for name in ("-n", "-c", "-m", "-F") if driver == "bnorm" else ("-n", "-c", "-m"):
            if name not in options:
                raise ValueError(f"the logged {driver} command is truncated: {name} is missing")
    if driver == "bnorm":
        return [_make_batch_norm(options, dtype, suffix, is_logged=is_logged or "-M" in args)]
    if driver == "groupnorm":
        return [_make_group_norm(options, dtype, is_logged=is_logged)]
    return _make_layer_norms(options, dtype)


def _parse_options(driver: str, args: Sequence[str]) -> _Options:
    """Parse `args`, which alternate between an option of `driver` and its value."""
    short_names = {
        alias: aliases.split()[0]
        for aliases in (*_COMMON_OPTIONS, *_DRIVER_OPTIONS[driver])
        for alias in aliases.split()
    }
    options = {}
    for index in range(0, len(args), 2):
        short_name = parse_choice(f"{driver} option", args[index], short_names)
        if index + 1 == len(args):
            raise ValueError(f"option {args[index]} has no value")
        options[short_name] = args[index + 1]
    return options


def _parse_shape(options: _Options, defaults: Sequence[int]) -> Dims:
    """Return the shape that `options` give. `defaults` has the default N, C, D, H and W."""
    batch, *other_sizes = (
        parse_int(options.get(name, options.get(name.upper(), str(default))))
        for name, default in zip(("-n", "-c", *_SPATIAL_OPTIONS), defaults, strict=True)
    )
    return batch, *filter(None, other_sizes)


def _parse_logged_shape(options: _Options, defaults: Sequence[int]) -> Dims:
    """Return the shape under the log's convention: omitted leading spatial sizes are absent."""
    sizes = list(defaults)
    for index, name in enumerate(_SPATIAL_OPTIONS, 2):
        if name in options:
            break
        sizes[index] = 0
    return _parse_shape(options, sizes)


def _make_tensor(options: _Options, dims: Dims, dtype: DataType) -> TensorDesc:
    """Return a dense tensor in the layout that `--layout` names."""
    tag = parse_choice("--layout", options.get("-L", "NCHW"), _LAYOUT_TAGS)
    return TensorDesc.from_tag(dims, dtype, tag)


def _parse_mode(options: _Options) -> bool:
    """Return whether `-m` is 1: spatial batch norm, or a layer or group norm with weights."""
    return parse_choice("-m", options.get("-m", "0"), {"0": False, "1": True})


def _make_batch_norm(
    options: _Options, dtype: DataType, suffix: str, *, is_logged: bool
) -> NormDesc:
    """Return the problem of a bnorm command whose data has type `dtype`."""
    # As in the driver, a forward pass takes precedence over -b 1.
    is_backward = parse_bool(options.get("-b", "0"))
    props = {
        "0": PropKind.backward if is_backward else PropKind.forward_training,
        "1": PropKind.forward_training,
        "2": PropKind.forward_inference,
    }
    prop = parse_choice("--forw", options.get("-F", "0"), props)

    dims = _parse_shape(options, _DEFAULT_SIZES["bnorm"])
    if not _parse_mode(options):
        # Per-activation mode reduces over N only, like a batch norm with C*D*H*W channels.
        dims = (dims[0], TensorDesc.from_tag(dims[1:], dtype).size)

    # In "fp16fp32" and "bfp16fp32", fp32 is the type of dy, and the weight has the data's type.
    # In "fp16" and "bfp16", the weight is f32.
    stats_dtype = DataType.f64 if dtype is DataType.f64 else DataType.f32
    has_16_bit_weight = suffix.endswith("16fp32")
    weight_dtype = dtype if has_16_bit_weight else stats_dtype
    dst_dtype = DataType.f32 if has_16_bit_weight and prop is PropKind.backward else dtype

    # Releases that do not log -I print -s for running statistics and -r for saved ones.
    running_option = "-s" if is_logged and "-I" not in options else "-r"
    has_running_stats = parse_bool(options.get(running_option, "0"))
    return NormDesc(
        kind=NormKind.batch,
        prop=prop,
        src=_make_tensor(options, dims, dtype),
        dst=_make_tensor(options, dims, dst_dtype),
        eps=parse_float(options.get("-e", _DEFAULT_EPS)),
        weight=weight_dtype,
        bias=weight_dtype,
        stats=stats_dtype if prop is PropKind.forward_inference else None,
        running=stats_dtype if has_running_stats and prop is PropKind.forward_training else None,
        attrs=Attributes(PostOps(_parse_activation(options))),
    )


def _parse_activation(options: _Options) -> tuple[Eltwise, ...]:
    """Return the post-ops that compute the fused `miopenActivationMode_t` of option `-f`."""
    alpha, beta, gamma = (parse_float(options.get(name, "1")) for name in ("-x", "-y", "-z"))
    post_ops: dict[str, list[tuple[EltwiseAlg, *tuple[float, ...]]]] = {
        "0": [],
        "1": [(EltwiseAlg.logistic,)],
        "2": [(EltwiseAlg.linear, alpha), (EltwiseAlg.tanh, 0, 0, beta)],  # beta * tanh(alpha * x)
        "3": [(EltwiseAlg.relu,)],
        "4": [(EltwiseAlg.soft_relu, 1)],
        "5": [(EltwiseAlg.abs,)],
        "6": [(EltwiseAlg.linear, beta, alpha), (EltwiseAlg.pow, 1, gamma)],
        "7": [(EltwiseAlg.clip, 0, alpha)],
        "8": [(EltwiseAlg.relu, alpha)],
        "9": [(EltwiseAlg.elu, alpha)],
        "10": [(EltwiseAlg.clip, alpha, beta)],
    }
    selected = parse_choice("activation mode -f", options.get("-f", "0"), post_ops)
    return tuple(Eltwise(alg, *map(float, parameters)) for alg, *parameters in selected)


def _make_group_norm(options: _Options, dtype: DataType, *, is_logged: bool) -> NormDesc:
    """Return the problem of a groupnorm command. The driver has no backward pass."""
    prop = parse_choice(
        "groupnorm -F", options.get("-F", "1"), dict.fromkeys("01", PropKind.forward_training)
    )
    is_logged = is_logged or list(options) == ["-n", "-c", "-g", "-m", "-F"]
    if is_logged or options.keys() & _SPATIAL_OPTIONS:
        dims = _parse_logged_shape(options, _DEFAULT_SIZES["groupnorm"])
    else:
        dims = _parse_shape(options, _DEFAULT_SIZES["groupnorm"])
    group_count = parse_int(options.get("-g", _DEFAULT_GROUP_COUNT))
    return _make_desc(options, NormKind.group, prop, dims, dtype, groups=group_count)


def _make_layer_norms(options: _Options, dtype: DataType) -> list[NormDesc]:
    """Return the problems of a layernorm command: one for each pass that `-F` selects."""
    forward, backward = PropKind.forward_training, PropKind.backward
    passes = {"0": [forward, backward], "1": [forward], "2": [backward]}
    props = parse_choice("layernorm -F", options.get("-F", "1"), passes)
    # The log has -n and -c where the driver has -N and -C, and omits the normalized dimension.
    if options.keys() & ("-n", "-c") and "-X" not in options:
        dims = _parse_logged_shape(options, _DEFAULT_SIZES["layernorm"])
        default_axis = len(dims) - 1
    else:
        if "-X" in options:
            dims = parse_dims(options["-X"])
        else:
            dims = _parse_shape(options, _DEFAULT_SIZES["layernorm"])
        default_axis = min(_DEFAULT_NORMALIZED_DIM, len(dims) - 1)
    axis = parse_int(options.get("-o", str(default_axis)))
    return [_make_desc(options, NormKind.layer, prop, dims, dtype, axis=axis) for prop in props]


def _make_desc(
    options: _Options,
    kind: NormKind,
    prop: PropKind,
    dims: Dims,
    dtype: DataType,
    *,
    groups: int = 0,
    axis: int = 0,
) -> NormDesc:
    """Return a layer or group norm problem, in which every tensor has type `dtype`."""
    tensor = _make_tensor(options, dims, dtype)
    weight_dtype = dtype if _parse_mode(options) else None
    return NormDesc(
        kind=kind,
        prop=prop,
        src=tensor,
        dst=tensor,
        eps=parse_float(options.get("-e", _DEFAULT_EPS)),
        groups=groups,
        axis=axis,
        weight=weight_dtype,
        bias=weight_dtype,
    )
