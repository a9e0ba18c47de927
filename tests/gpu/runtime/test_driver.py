"""Devices, contexts and driver failures, against a fake driver with two devices."""

import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from fake_driver import (
    GREEN_CONTEXT,
    GREEN_SM_COUNT,
    GREEN_STREAM,
    bindings,
    create_norm_call,
    parse_layout,
)

from primkey.primitives import DeviceError
from primkey.primitives.arrays.cupy_backend import CuPyBackend
from primkey.primitives.cache import default_cache
from primkey.primitives.dispatch import dispatcher
from primkey.primitives.gpu import backend as backend_module
from primkey.primitives.gpu.planning import device_specs
from primkey.primitives.gpu.runtime import driver, kernel_loader
from primkey.primitives.text import read_problems
from primkey.primitives.trace.program_table import count_programs

LAYOUT = parse_layout("--lnorm --dt=bf16 8x64")
CLUSTER_LAYOUT = parse_layout("--lnorm --dt=bf16 64x32768")
IMAGE_LAYOUT = parse_layout("--gnorm --dt=bf16 --tag=axb g1mb1ic64ih512")


def test_a_kernel_runs_on_its_arrays_device_and_leaves_the_current_one(fake):
    for device in (0, 1, 0):
        create_norm_call(device)(LAYOUT)
    assert [(each.context, each.function) for each in fake.launches] == [
        (100, 100),
        (101, 101),
        (100, 100),
    ]
    assert fake.contexts == [100]


def test_each_launch_goes_to_the_stream_that_is_current_then(fake):
    call = create_norm_call()
    for stream in (0, 4096, 8192, 0):
        call(LAYOUT, stream)
    assert [launch.stream for launch in fake.launches] == [0, 4096, 8192, 0]


def test_the_streams_of_one_context_share_a_subprogram(fake):
    call = create_norm_call()
    call(LAYOUT, 4096)
    program_count = count_programs()
    for stream in range(8192, 8292):
        call(LAYOUT, stream)
    assert (count_programs(), len(fake.launches)) == (program_count, 101)


def test_threads_launch_their_own_arguments_on_their_own_streams(fake):
    call = create_norm_call()

    def launch_repeatedly(stream):
        for _ in range(50):
            call(LAYOUT, stream, x=16 * stream)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(launch_repeatedly, range(4096, 4100)))
    x_index = list(LAYOUT.arg_layouts).index("x")
    assert len(fake.launches) == 200
    assert all(launch.arguments[x_index] == 16 * launch.stream for launch in fake.launches)


def test_an_address_within_a_vector_takes_another_kernel_and_within_an_item_raises(fake):
    call = create_norm_call()
    call(LAYOUT)
    call(LAYOUT, x=258)
    with pytest.raises(ValueError, match="address of x must be a multiple of its item size, 2"):
        call(LAYOUT, x=257)
    assert len(fake.launches) == 2
    assert len(default_cache().entries(target="sm_90")) == 2


def test_a_launch_is_made_in_the_context_of_its_stream(fake):
    call = create_norm_call()
    for current in (100, GREEN_CONTEXT, 0, 101) * 2:
        fake.contexts, fake.launches = [current], []
        for stream in (0, 4096, GREEN_STREAM):
            call(LAYOUT, stream)
        default_context = GREEN_CONTEXT if current == GREEN_CONTEXT else 100
        assert [each.context for each in fake.launches] == [default_context, 100, GREEN_CONTEXT]
        assert fake.contexts == [current]


def test_a_green_context_gets_a_plan_for_its_own_multiprocessors(fake):
    call = create_norm_call()
    call(IMAGE_LAYOUT)
    call(IMAGE_LAYOUT, GREEN_STREAM)
    assert fake.launches[-1].grid[0] <= 8 * GREEN_SM_COUNT < 100 < fake.launches[0].grid[0]


def test_a_new_context_with_a_reused_handle_gets_a_new_plan(fake):
    call = create_norm_call()
    call(IMAGE_LAYOUT, GREEN_STREAM)
    fake.green_context_id, fake.green_sm_count = 8, 64
    call(IMAGE_LAYOUT, GREEN_STREAM)
    assert fake.launches[0].grid[0] <= 8 * GREEN_SM_COUNT < fake.launches[-1].grid[0]


def test_a_cluster_larger_than_the_driver_reports_is_never_launched(fake):
    create_norm_call()(CLUSTER_LAYOUT)
    fake.reported_cluster_limit = 2
    create_norm_call()(CLUSTER_LAYOUT)
    assert fake.cluster_sizes == [8, 1]


@pytest.mark.parametrize("stream", [0, GREEN_STREAM])
def test_a_refused_cluster_launch_is_planned_again_once(fake, stream):
    fake.enforced_cluster_limit = 2
    call = create_norm_call()
    call(CLUSTER_LAYOUT, stream)
    call(CLUSTER_LAYOUT, stream)
    assert (fake.cluster_sizes, fake.contexts) == ([8, 1, 1], [100])


def test_another_cached_variant_serves_when_compiling_is_disabled(fake, monkeypatch):
    call = create_norm_call()
    call(parse_layout("--gnorm --dt=bf16 g8mb2ic64ih256"))
    monkeypatch.setenv("PRIMKEY_NO_COMPILE", "1")
    small_layout = parse_layout("--gnorm --dt=bf16 g8mb2ic64ih4")
    (preferred,) = kernel_loader.list_kernel_keys(small_layout, driver.query_hw_params(0))
    fake.launches.clear()
    call(small_layout)
    assert fake.launches and preferred not in default_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("name", driver.FUNCTION_VERSIONS)
def test_host_programs_call_the_same_driver_functions_as_the_bindings(name):
    internal = pytest.importorskip("cuda.bindings._internal.driver")
    address = driver.find_function_address(name)
    suffix = "_v2" if name in ("cuCtxPopCurrent", "cuCtxPushCurrent") else ""
    pointers = {
        key.lstrip("_"): value for key, value in internal._inspect_function_pointers().items()
    }
    assert address == pointers[name + suffix]


def test_warming_a_wide_row_covers_a_partition_without_clusters(fake):
    warmed = kernel_loader.list_kernel_keys(
        CLUSTER_LAYOUT, device_specs.get_device_spec("H100"), every=True
    )
    fake.reported_cluster_limit = 1
    ((key, _),) = backend_module.load_norm_kernels(CLUSTER_LAYOUT, 0)
    assert key.config.cluster == 1 and key in warmed


def test_a_rocm_build_of_cupy_is_refused():
    runtime = types.SimpleNamespace(is_hip=True)
    cupy = CuPyBackend(types.SimpleNamespace(cuda=types.SimpleNamespace(runtime=runtime)))
    with pytest.raises(TypeError, match="ROCm"):
        cupy.get_device(None)


def test_a_target_may_be_a_gpu_name_and_not_a_malformed_device():
    desc = read_problems("--lnorm --dt=bf16 8x64")[0].desc
    assert dispatcher.list_kernel_keys(desc, "H100") == dispatcher.list_kernel_keys(desc, "sm_90")
    with pytest.raises(ValueError, match=r'"cuda:N", got .cuda:x'):
        dispatcher.list_kernel_keys(desc, "cuda:x")


def test_a_failed_launch_raises_with_the_drivers_error_name(fake):
    fake.launch_status = bindings.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    with pytest.raises(DeviceError, match="to launch a kernel: CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        create_norm_call(1)(LAYOUT)
    assert fake.contexts == [100]


@pytest.mark.filterwarnings("ignore::primkey.primitives.cache.CacheWarning")
def test_a_cubin_that_the_driver_rejects_is_built_again(fake):
    (key,) = kernel_loader.list_kernel_keys(LAYOUT, device_specs.get_device_spec("H100"))
    default_cache().get_or_build(key, lambda: b"bad")
    assert backend_module.load_norm_kernels(LAYOUT, 0) == ((key, "built"),)
    assert default_cache().get(key) == b"good"


def test_only_a_machine_without_the_compiler_takes_another_versions_kernel(fake, monkeypatch):
    def load_with(versions):
        monkeypatch.setattr(kernel_loader, "_get_compiler_versions", lambda: versions)
        return backend_module.load_norm_kernels(LAYOUT, 0)[0][0]

    built = load_with({"numba_cuda_mlir": "1", "nvidia_nvvm": "1"})
    monkeypatch.setenv("PRIMKEY_NO_COMPILE", "1")
    assert load_with({}) == built
    with pytest.raises(Exception, match="nvidia_nvvm"):
        load_with({"numba_cuda_mlir": "1", "nvidia_nvvm": "2"})
