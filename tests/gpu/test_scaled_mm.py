"""`torch._scaled_mm` takes FP8 results and their scales as primkey writes them."""

import pytest

from primkey.primitives import rms_norm

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

FP8 = torch.float8_e4m3fn
WIDTH, OUTPUT_WIDTH = 1024, 256


@pytest.fixture(autouse=True)
def require_hopper():
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no CUDA device with these scaled GEMMs, which need sm_90")


def make_inputs(row_count):
    """Return x, a residual, a weight whose magnitude varies by block, and an FP8 matrix."""
    generator = torch.Generator("cuda").manual_seed(0)
    x, residual, matrix = (
        torch.randn(count, WIDTH, device="cuda", generator=generator).bfloat16()
        for count in (row_count, row_count, OUTPUT_WIDTH)
    )
    x[:, 5] *= torch.arange(row_count, device="cuda")  # gives each row another scale
    weight = torch.logspace(-1, 1, WIDTH, device="cuda").bfloat16()
    return x, residual, weight, matrix.to(FP8).t()


def assert_matches_unquantized_product(product, x, residual, weight, matrix):
    y = torch.nn.functional.rms_norm((x + residual).double(), (WIDTH,), weight.double(), 1e-5)
    expected = y @ matrix.double()
    relative_errors = (product - expected).norm(dim=1) / expected.norm(dim=1)
    # Rounding to e4m3 errs by up to 1/16 of each value, and by 2.7% in root mean square.
    assert relative_errors.max() < 0.04


@pytest.mark.parametrize("row_count", [1, 100])
def test_per_row_scales(row_count):
    x, residual, weight, matrix = inputs = make_inputs(row_count)
    result = rms_norm(
        x, weight, residual=residual, dtype=FP8, dst_scale="per_row", full_output=True
    )
    matrix_scale = torch.ones(1, OUTPUT_WIDTH, device="cuda")
    product = torch._scaled_mm(
        result.y, matrix, result.scale[:, None], matrix_scale, out_dtype=torch.bfloat16
    )
    assert_matches_unquantized_product(product, *inputs)


@pytest.mark.parametrize("row_count", [4, 100, 256])
@pytest.mark.parametrize("matrix_block_columns", [1, 128])
def test_column_major_block_scales(row_count, matrix_block_columns):
    x, residual, weight, matrix = inputs = make_inputs(row_count)
    scale = torch.empty(WIDTH // 128, row_count, device="cuda").t()
    y = rms_norm(x, weight, residual=residual, dtype=FP8, dst_scale="per_block", scale_out=scale)
    if matrix_block_columns == 1:
        matrix_scale = torch.ones(WIDTH // 128, OUTPUT_WIDTH, device="cuda")
    else:
        matrix_scale = torch.ones(OUTPUT_WIDTH // 128, WIDTH // 128, device="cuda").t()
    product = torch._scaled_mm(y, matrix, scale, matrix_scale, out_dtype=torch.bfloat16)
    assert_matches_unquantized_product(product, *inputs)
