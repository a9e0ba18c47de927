"""The workloads. Each suite yields forward cases for a device and a type."""

from dataclasses import replace

from . import random_problems
from .cases import Case

CPU_CASE_BYTES = 256 << 20

# Every group norm of Stable Diffusion's VAE and UNet at 768x768, a batch, and a video VAE.
DIFFUSION_SHAPES = [
    (1, 512, 9216),
    *((1, c, n, n) for c, n in ((128, 768), (256, 384), (256, 768), (512, 192), (512, 384))),
    (1, 512, 96, 96),
    *((2, c, 12, 12) for c in (1280, 2560)),
    *((2, c, 24, 24) for c in (640, 1280, 1920, 2560)),
    *((2, c, 48, 48) for c in (320, 640, 960, 1280, 1920)),
    *((2, c, 96, 96) for c in (320, 640, 960)),
    (16, 320, 64, 64),
    (1, 128, 16, 256, 256),
]
# The channels of every batch norm of ResNet-50, by image size.
RESNET_CHANNELS = {112: (64,), 56: (64, 256), 28: (128, 512), 14: (256, 1024), 7: (512, 2048)}
ROW_COUNTS = (1, 8, 512, 4096, 32768)
ROW_WIDTHS = (128, 768, 4096, 5120, 16384)


def generate_group_cases(device, dtype, seed):
    for shape in DIFFUSION_SHAPES:
        yield Case("group", "group", shape, dtype, "silu", groups=32)


def generate_batch_cases(device, dtype, seed):
    samples = 16 if device == "cpu" else 128
    for size, channels in RESNET_CHANNELS.items():
        for count in channels:
            for fusion in ("relu", "add_relu"):
                yield Case("batch", "batch", (samples, count, size, size), dtype, fusion)


def generate_row_cases(device, dtype, seed):
    for kind in ("layer", "rms"):
        for fusion in ("plain", "residual", "s8" if device == "cpu" else "fp8", "modulate"):
            for count in ROW_COUNTS:
                for width in ROW_WIDTHS:
                    yield _make_row_case(kind, count, width, dtype, fusion)


def generate_awkward_cases(device, dtype, seed):
    for kind in ("layer", "rms"):
        for count, width in ((65536, 1), (16384, 33), (2048, 4097), (64, 131072)):
            yield Case("awkward", kind, (count, width), dtype)
        for view in ("offset", "sliced"):
            yield Case("awkward", kind, (2048, 4096), dtype, view=view)
    yield Case("awkward", "batch", (32, 3, 224, 224), dtype, "relu")
    yield Case("awkward", "batch", (4096, 1024), dtype, "relu")
    yield Case("awkward", "group", (8, 3, 256, 256), dtype, "silu", groups=3)
    yield Case("awkward", "group", (4, 256, 64, 64), dtype, "silu", groups=1)
    yield Case("awkward", "group", (8, 64, 128, 128), dtype, groups=64)
    for view in ("offset", "sliced"):
        yield Case("awkward", "group", (2, 320, 64, 64), dtype, "silu", groups=32, view=view)


SUITES = {
    "group": generate_group_cases,
    "batch": generate_batch_cases,
    "rows": generate_row_cases,
    "awkward": generate_awkward_cases,
    "random": random_problems.generate_cases,
}


def list_problems(suite, device, dtype, seed):
    """Return a list of cases, one per direction, for each shape and layout of `suite`.

    A random problem has one layout and one direction. If `dtype` is None, a random problem has its
    own dtype, and the other suites use f32 on a CPU and bf16 on a GPU.
    """
    if suite == "random":
        return [
            [case] for case in dict.fromkeys(random_problems.generate_cases(device, dtype, seed))
        ]
    dtype = dtype or ("f32" if device == "cpu" else "bf16")
    cases_by_problem = {}
    for case in SUITES[suite](device, dtype, seed):
        for layout in ("first", "last") if len(case.shape) > 3 else ("first",):
            problem = replace(_shrink_for_cpu(case) if device == "cpu" else case, layout=layout)
            cases_by_problem[problem] = [
                replace(problem, direction=direction) for direction in _list_directions(case)
            ]
    return [cases for cases in cases_by_problem.values() if cases]


def _list_directions(case):
    if case.dtype == "s8":
        if case.fusion not in ("plain", "silu", "relu"):
            return ()
        return ("inference",) if case.kind == "batch" else ("forward",)
    if case.result_dtype != case.dtype:
        return ("forward",)
    return ("forward", "backward") + ("step", "inference") * (case.kind == "batch")


def _make_row_case(kind, count, width, dtype, fusion):
    samples = min(count, 8)
    shape = (samples, count // samples, width) if fusion == "modulate" else (count, width)
    return Case("rows", kind, shape, dtype, fusion)


def _shrink_for_cpu(case):
    """Halve the batch, or else the height, until x and y fit in `CPU_CASE_BYTES`."""
    while 2 * case.x_bytes > CPU_CASE_BYTES:
        shape = list(case.shape)
        shape[1 if case.fusion == "modulate" else 0 if shape[0] > 1 else 2] //= 2
        case = replace(case, shape=tuple(shape))
    return case
