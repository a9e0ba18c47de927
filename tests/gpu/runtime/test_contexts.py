"""Every kernel family runs beside a resident kernel, and in a green context."""

import contextlib
import functools
import time

import pytest
from norm_helpers import (
    BATCH,
    BATCH_LAST,
    BF16,
    GROUP,
    GROUP_LAST,
    LAYER,
    RMS,
    NormRunner,
    assert_same_bits,
    make_random_array,
    parametrize_libraries,
)

from primkey.primitives import GpuSync, backward, group_norm, layer_norm
from primkey.primitives.gpu.planning import class_ranking
from primkey.primitives.trace.program_table import clear_programs

torch = pytest.importorskip("torch")
cuda = pytest.importorskip("cuda.bindings.driver")
pytestmark = parametrize_libraries("torch-cuda")

CALLS = {
    "register_norm": lambda: GROUP.make_call((2, 16, 6, 8), BF16),
    "channels_first": lambda: GROUP.make_call((2, 64, 160, 160), BF16),
    "channels_last": lambda: GROUP_LAST.make_call((1, 256, 128, 128), BF16),
    "batch_channels_last": lambda: BATCH_LAST.make_call((16, 256, 28, 28), BF16),
    "batch_channels_first": lambda: BATCH.make_call((32, 24, 56, 56), BF16),
    "peeled_segments": lambda: GROUP.make_call((2, 16, 131, 67), BF16),
    "layer_norm": lambda: RMS.make_call((3000, 768), BF16),
    "layer_norm_cluster": lambda: LAYER.make_call((64, 32768), BF16),
    "transpose": lambda: LAYER.make_call(x=make_random_array((768, 300), BF16).T),
}
each_family = pytest.mark.parametrize("family", CALLS)
TIMEOUT_SECONDS = 30
IGNORE_SM_COSCHEDULING = 1
RESIDENT_BLOCK_COUNT = 16  # each fills a multiprocessor, as a pending NCCL receive does
SPIN_PTX = b"""
.version 7.0
.target sm_80
.address_size 64
.visible .entry spin(.param .u64 flags) {
  .reg .pred p; .reg .b32 released; .reg .b64 address;
  ld.param.u64 address, [flags];
  st.volatile.global.u32 [address+4], 1;
WAIT:
  nanosleep.u32 100000;
  ld.volatile.global.u32 released, [address];
  setp.eq.u32 p, released, 0;
  @p bra WAIT;
  ret;
}\0"""


def check_status(result):
    status, *values = result
    assert not status, status
    return values[0] if len(values) == 1 else values


def wait_until(condition):
    """Return whether `condition()` became true before the timeout."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return bool(condition())


@contextlib.contextmanager
def run_resident_kernel():
    """Occupy some multiprocessors, on a stream of its own, until the block exits."""
    module = check_status(cuda.cuModuleLoadData(SPIN_PTX))
    function = check_status(cuda.cuModuleGetFunction(module, b"spin"))
    shared_bytes = torch.cuda.get_device_properties().shared_memory_per_block_optin
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    check_status(cuda.cuFuncSetAttribute(function, limit, shared_bytes))
    flags = torch.zeros(2, dtype=torch.int32).pin_memory()  # released, started
    address = torch.tensor([flags.data_ptr()])
    parameters, stream = torch.tensor([address.data_ptr()]), torch.cuda.Stream()
    dimensions = (RESIDENT_BLOCK_COUNT, 1, 1, 32, 1, 1, shared_bytes)
    check_status(
        cuda.cuLaunchKernel(function, *dimensions, stream.cuda_stream, parameters.data_ptr(), 0)
    )
    try:
        assert wait_until(lambda: flags[1])
        yield
    finally:
        flags[0] = 1
        stream.synchronize()


@functools.cache
def create_green_context(sm_count, flags):
    """Return the context and a stream of it. They are never destroyed: PyTorch caches streams."""
    device = check_status(cuda.cuDeviceGet(torch.cuda.current_device()))
    kind = cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    all_sms = check_status(cuda.cuDeviceGetDevResource(device, kind))
    partitions, *_ = check_status(cuda.cuDevSmResourceSplitByCount(1, all_sms, flags, sm_count))
    description = check_status(cuda.cuDevResourceGenerateDesc(partitions, 1))
    default_stream = cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = check_status(cuda.cuGreenCtxCreate(description, device, default_stream))
    non_blocking = cuda.CUstream_flags.CU_STREAM_NON_BLOCKING
    stream = check_status(cuda.cuGreenCtxStreamCreate(green, non_blocking, 0))
    return check_status(cuda.cuCtxFromGreenCtx(green)), torch.cuda.ExternalStream(int(stream))


@contextlib.contextmanager
def use_green_context(entered_by, sm_count=4, flags=IGNORE_SM_COSCHEDULING):
    context, stream = create_green_context(sm_count, flags)
    torch.cuda.synchronize()
    if entered_by == "stream":
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()
        return
    check_status(cuda.cuCtxPushCurrent(context))
    try:
        yield
        assert int(check_status(cuda.cuCtxGetCurrent())) == int(context)
        torch.cuda.current_stream().synchronize()
    finally:
        check_status(cuda.cuCtxPopCurrent())


def run_both_passes(launch):
    result = launch(full_output=True)
    return result.y, backward(result, launch.x).x


@each_family
def test_a_norm_finishes_beside_a_kernel_that_waits_for_it(array_library, family):
    runner, finished = NormRunner(array_library, CALLS[family]()), torch.cuda.Event()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        expected = [array_library.download_array(array) for array in run_both_passes(runner)]
        with run_resident_kernel():
            actual = run_both_passes(runner)
            finished.record()
            assert wait_until(finished.query)
    for array, reference in zip(actual, expected, strict=True):
        assert_same_bits(array_library.download_array(array), reference)


@each_family
@pytest.mark.parametrize(
    ("entered_by", "sm_count", "flags"),
    [
        ("stream", 4, IGNORE_SM_COSCHEDULING),
        ("context", 4, IGNORE_SM_COSCHEDULING),
        ("stream", 16, 0),
    ],
)
def test_a_norm_meets_the_contract_in_a_green_context(
    array_library, family, entered_by, sm_count, flags
):
    runner = NormRunner(array_library, CALLS[family]())
    before = array_library.download_array(runner())
    with use_green_context(entered_by, sm_count, flags):
        runner.verify_backward()
    assert_same_bits(array_library.download_array(runner()), before)


def test_interleaved_passes_finish_on_fewer_sms_than_a_group_has_blocks(
    array_library, monkeypatch, request
):
    rank_size_class = class_ranking._rank_size_class

    def rank_interleaved_candidates(*arguments):
        ranking = rank_size_class(*arguments)
        return [each for each in ranking if each.candidate.sync is GpuSync.interleaved]

    def fail_test(*_):
        pytest.fail("no interleaved candidate was ranked")

    monkeypatch.setattr(class_ranking, "_rank_size_class", rank_interleaved_candidates)
    monkeypatch.setattr(class_ranking.candidates, "iterate_plans", fail_test)
    request.addfinalizer(clear_programs)
    x = torch.randn(2, 32, 512, 1024, device="cuda")
    with use_green_context("stream"):
        y = group_norm(x, 16)
    torch.testing.assert_close(y, torch.nn.functional.group_norm(x, 16), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("entered_by", ["context", "stream"])
def test_a_norm_in_a_green_context_waits_for_the_kernel_that_writes_x(array_library, entered_by):
    x, new_x = torch.randn(2, 64, 768, device="cuda")
    expected = layer_norm(new_x)
    with use_green_context(entered_by):
        for source in (x.clone(), new_x):  # the first iteration loads the kernels
            torch.cuda._sleep(200_000_000)
            x.copy_(source)
            actual = layer_norm(x)
    assert torch.equal(actual, expected)


def test_a_first_call_on_a_green_stream_can_be_captured_without_its_cluster(array_library):
    x = torch.randn(64, 32768, device="cuda", dtype=torch.bfloat16)
    expected, graph = layer_norm(x), torch.cuda.CUDAGraph()
    with use_green_context("stream"):
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            actual = layer_norm(x)
        graph.replay()
    torch.testing.assert_close(actual, expected)
