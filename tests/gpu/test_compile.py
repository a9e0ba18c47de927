"""Every family of GPU kernels compiles without a GPU, with vector loads and no spills."""

import re
from io import BytesIO

import ml_dtypes
import numpy as np
import pytest

pytest.importorskip("numba_cuda_mlir")

from norm_helpers import mark_exhaustive

from primkey.primitives import PropKind, ops
from primkey.primitives.api import validation
from primkey.primitives.cache import default_cache
from primkey.primitives.cache.disassembly import disassemble_code, find_cuda_tool
from primkey.primitives.dispatch import dispatcher
from primkey.primitives.gpu.codegen.cubin import get_stack_frame_bytes
from primkey.primitives.gpu.planning import device_specs
from primkey.primitives.gpu.runtime import kernel_loader
from primkey.primitives.lowering import arg_table
from primkey.primitives.lowering.index_mapping import compute_layout
from primkey.primitives.trace.arguments import get_by_path
from primkey.serial import replace

BF16 = ml_dtypes.bfloat16


def get_cubin(key):
    """Compile `key` once in a session: several tests inspect the same kernel."""
    return default_cache().get_or_build(key, lambda: dispatcher.compile_kernel(key))


def make_image(dtype=BF16, channels_last=False, side=96):
    array = np.ones((4, side, side, 64), dtype)
    return array.transpose(0, 3, 1, 2) if channels_last else array.reshape(4, 64, side, side)


def make_rows(dtype=BF16, width=4096):
    return np.ones((4, 16, width), dtype)


def make_desc(norm, x, backward=False, **options):
    weight_length = x.shape[-1 if norm in ("layer", "rms") and "axes" not in options else 1]
    arrays = {"x": x, "weight": np.ones(weight_length, x.dtype if x.itemsize > 1 else "f4")}
    arrays |= {} if norm == "rms" else {"bias": arrays["weight"]}
    option_paths = validation.locate_arguments(options).arrays
    arrays |= {name: get_by_path(options, path) for name, path in option_paths.items()}
    desc = validation.build_norm_desc(
        norm, 8 if norm == "group" else None, validation.inspect_arrays(arrays)[2], options
    )
    return replace(desc, prop=PropKind.backward) if backward else desc


SILU = {"post_ops": [ops.silu()]}
STATS = (np.ones(64, "f4"),) * 2
PER_SAMPLE = np.ones((4, 1, 4096), BF16)
QUERY, TABLE = np.ones((2, 16, 4, 128), BF16), np.ones((16, 1, 128), BF16)
ROUNDED_ROPE = [ops.cast("bfloat16"), ops.rope(TABLE, TABLE, product_dtype="bfloat16")]
GATED_RESIDUAL = {
    "pre_ops": [ops.mul(PER_SAMPLE)],
    "residual": make_rows(),
    "post_ops": [ops.mul(PER_SAMPLE, operand_ops=[ops.linear(1, 1)]), ops.add(PER_SAMPLE)],
}
TIME_EMBEDDING = {"pre_ops": [ops.add(np.ones((4, 64, 1, 1), BF16))], **SILU}
PROBLEMS = {
    "rope": lambda: make_desc("rms", QUERY, post_ops=ROUNDED_ROPE),
    "rope backward": lambda: make_desc("rms", QUERY, True, post_ops=ROUNDED_ROPE),
    "channels first": lambda: make_desc("group", make_image(), **SILU),
    "channels last": lambda: make_desc("group", make_image(channels_last=True), **SILU),
    "running": lambda: make_desc("batch", make_image("f4"), update_running=STATS),
    "given": lambda: make_desc("batch", make_image("f2", True), stats=STATS, post_ops=[ops.relu()]),
    "channels first backward": lambda: make_desc("group", make_image(), True, **SILU),
    "channels last backward": lambda: make_desc(
        "batch",
        make_image(channels_last=True),
        True,
        post_ops=[ops.add(make_image(channels_last=True)), ops.relu()],
    ),
    "peeled": lambda: make_desc("group", make_image(side=97), **SILU),
    "register": lambda: make_desc("group", make_image(side=8), **SILU),
    "register backward": lambda: make_desc("batch", make_image("f4", True, side=4), True, **SILU),
    "register given": lambda: make_desc("batch", make_image(side=8), stats=STATS),
    "layer": lambda: make_desc("layer", make_rows()),
    "layer modulated": lambda: make_desc(
        "layer", make_rows(), post_ops=[ops.mul(PER_SAMPLE), ops.add(PER_SAMPLE)]
    ),
    "wide layer": lambda: make_desc("layer", make_rows(width=131072)),
    "residual": lambda: make_desc("rms", make_rows(), residual=make_rows(), full_output=True),
    "per row": lambda: make_desc("rms", make_rows(), dtype="float8_e4m3fn", dst_scale="per_row"),
    "mx": lambda: make_desc("rms", make_rows(), dtype="float8_e5m2", dst_scale="mx"),
    "per block": lambda: make_desc(
        "rms", make_rows(), residual=make_rows(), dtype="float8_e4m3fn", dst_scale="per_block"
    ),
    "layer modulated backward": lambda: make_desc(
        "layer", make_rows(), True, post_ops=[ops.mul(PER_SAMPLE), ops.add(PER_SAMPLE)]
    ),
    "layer backward": lambda: make_desc("layer", make_rows(), True),
    "layer residual": lambda: make_desc(
        "layer", make_rows(), residual=make_rows(), full_output=True
    ),
    "wide layer backward": lambda: make_desc("rms", make_rows("f4", 131072), True),
    "layer data": lambda: replace(PROBLEMS["layer modulated backward"](), prop="backward_data"),
    "channels last data": lambda: replace(
        PROBLEMS["channels last backward"](), prop="backward_data"
    ),
    "register data": lambda: replace(PROBLEMS["register backward"](), prop="backward_data"),
    "gated residual": lambda: make_desc("rms", make_rows(), **GATED_RESIDUAL),
    "gated residual backward": lambda: make_desc("rms", make_rows(), True, **GATED_RESIDUAL),
    "per-row operand backward": lambda: make_desc(
        "rms", make_rows(), True, post_ops=[ops.mul(make_rows(width=1))]
    ),
    "time embedding backward": lambda: make_desc(
        "group", make_image(channels_last=True), True, **TIME_EMBEDDING
    ),
    "per-pixel operand backward": lambda: make_desc(
        "group", make_image(), True, post_ops=[ops.mul(make_image()[:, :1])]
    ),
    "strided": lambda: make_desc("rms", make_image(), axes=(1,), **SILU),
    "strided backward": lambda: make_desc("layer", make_image(), True, axes=(1,)),
}
UNUSUAL_PROBLEMS = {
    "wide strided": lambda: make_desc(
        "layer", np.ones((2, 20_000, 8), "f4"), axes=(1,), dtype="int8", dst_scale="per_row"
    ),
    "rope on an odd axis": lambda: make_desc(
        "rms", make_rows("f4", 7), post_ops=[ops.rope(TABLE[..., 0, :6], TABLE[..., 0, :6], True)]
    ),
    "f64": lambda: make_desc(
        "group", make_image("f8"), True, post_ops=[ops.gelu(), ops.mish(), ops.elu()]
    ),
    "f64 layer": lambda: make_desc(
        "layer", make_rows("f8"), dtype="int8", post_ops=[ops.log(), ops.round()]
    ),
    "f64 per block": lambda: make_desc(
        "rms", make_rows("f8", 128), dtype="int8", dst_scale="per_block"
    ),
    "integers": lambda: make_desc(
        "group",
        make_image("i1", True),
        src_scale=0.5,
        dst_zero_point=3,
        dtype="uint8",
        post_ops=[ops.select(1.0, make_image("?", True)), ops.pow(1, 2.5), ops.gelu()],
    ),
}


requires_nvdisasm = pytest.mark.skipif(not find_cuda_tool("nvdisasm"), reason="needs nvdisasm")


@requires_nvdisasm
@pytest.mark.parametrize("problem", PROBLEMS)
def test_kernel_uses_128_bit_loads_and_spills_no_registers(problem):
    for key in dispatcher.list_kernel_keys(PROBLEMS[problem](), "sm_90"):
        cubin = get_cubin(key)
        assert get_stack_frame_bytes(cubin) == 0
        loads = re.findall(r"\bLDG\S*", disassemble_code(cubin))
        assert any(".128" in load for load in loads)
        # ptxas would hoist ld.global.nc above the wait of programmatic dependent launch.
        assert not any(".CONSTANT" in load for load in loads)


@requires_nvdisasm
def test_rope_with_rounded_products_converts_each_pair_of_values_once():
    (key,) = dispatcher.list_kernel_keys(PROBLEMS["rope"](), "sm_90")
    conversions = re.findall(r"F2FP\.BF16", disassemble_code(get_cubin(key)))
    assert len(conversions) == key.config.unroll * key.config.vector // 2


@requires_nvdisasm
def test_cp_async_with_cache_policy_has_no_offset_that_ptxas_miscompiles():
    x = make_image("f4", True)
    keys = dispatcher.list_warmup_keys(make_desc("group", x, True, residual=x), "sm_90")
    key = next(key for key in keys if "dsum" in key.config.staged)
    code = disassemble_code(get_cubin(key))
    copies = re.findall(r"LDGSTS\S* \[(\S+)\], desc\[UR(\d+)\]", code)
    assert copies
    assert not [copy for copy in copies if "UR" in copy[0] or int(copy[1]) % 2]


@requires_nvdisasm
def test_scalar_loads_of_unaligned_row_share_one_address_register_per_array():
    (key,) = dispatcher.list_kernel_keys(make_desc("rms", make_rows("f4", 245)), "sm_90")
    code = disassemble_code(get_cubin(key))
    loads = re.findall(r"LDG\S* \w+, desc\[\w+\]\[(R\d+)", code)
    assert len(loads) >= 2 * key.config.unroll > 16
    assert len(set(loads)) <= 3


@pytest.mark.parametrize(
    ("size", "device_name"), [(1, "A100"), (2, "H100"), (4, "RTX4090"), (8, "B200")]
)
def test_transpose_kernel_spills_no_registers(size, device_name):
    key = kernel_loader.make_transpose_key(size, device_specs.get_device_spec(device_name))
    assert get_stack_frame_bytes(get_cubin(key)) == 0


@pytest.mark.parametrize("problem", UNUSUAL_PROBLEMS)
def test_every_kernel_of_an_unusual_problem_compiles(problem):
    keys = dispatcher.list_warmup_keys(UNUSUAL_PROBLEMS[problem](), "sm_90")
    for key in {(key.config.resident, key.config.aligned): key for key in keys}.values():
        assert get_cubin(key).startswith(b"\x7fELF")


# sm_80 has code of its own in every family, sm_89 only for fp8, and sm_100 has sm_90's.
@pytest.mark.parametrize(
    ("problem", "target"),
    [
        (problem, target) if target in default_targets else mark_exhaustive(problem, target)
        for problem, default_targets in (
            ("channels last", ("sm_80", "sm_100")),
            ("register", ("sm_80",)),
            ("rope", ("sm_80",)),
            ("per row", ("sm_80", "sm_89")),
            ("layer backward", ("sm_80", "sm_100")),
            ("strided backward", ("sm_80",)),
        )
        for target in ("sm_80", "sm_89", "sm_100")
    ],
)
def test_other_architectures_compile(problem, target):
    (key,) = dispatcher.list_kernel_keys(PROBLEMS[problem](), target)
    assert key.config.hopper == (target == "sm_100")
    assert get_cubin(key).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("problem", "frozen"),
    [
        ("layer modulated backward", {"weight", "operand0"}),
        ("channels last backward", {"weight", "bias"}),
        ("register backward", {"weight"}),
        ("channels first backward", {"weight"}),
    ],
)
def test_a_partly_frozen_backward_kernel_compiles(problem, frozen):
    desc = PROBLEMS[problem]()
    layout = compute_layout(desc, arg_table.get_arg_descs(desc), frozen=frozen)
    assert not {f"d{arg_name}" for arg_name in frozen} & layout.arg_layouts.keys()
    (key,) = kernel_loader.list_kernel_keys(layout, device_specs.get_device_spec("H200"))
    assert get_stack_frame_bytes(get_cubin(key)) == 0


def list_kernel_symbols(cubin):
    from elftools.elf.elffile import ELFFile

    symbols = ELFFile(BytesIO(cubin)).get_section_by_name(".symtab").iter_symbols()
    return [
        symbol.name
        for symbol in symbols
        if (symbol["st_info"]["type"], symbol["st_info"]["bind"]) == ("STT_FUNC", "STB_GLOBAL")
    ]


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        ("per row", "primkey_rms_norm_forward_bf16_to_f8_e4m3"),
        ("layer residual", "primkey_layer_norm_forward_bf16_residual"),
        ("channels last", "primkey_channel_norm_channels_last_forward_bf16_swish"),
        ("register given", "primkey_register_norm_channels_first_forward_bf16"),
    ],
)
def test_kernel_symbol_names_algorithm_direction_dtype_and_fusions(problem, expected):
    (key,) = dispatcher.list_kernel_keys(PROBLEMS[problem](), "sm_90")
    assert list_kernel_symbols(get_cubin(key)) == [expected]


def test_transpose_symbol_names_element_size():
    key = kernel_loader.make_transpose_key(2, device_specs.get_device_spec("H100"))
    assert list_kernel_symbols(get_cubin(key)) == ["primkey_transpose_16bit"]
