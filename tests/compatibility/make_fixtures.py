"""Writes what a release stores for its users: keys, a cache directory, a bundle and models.

    PYTHONPATH=tests:$PYTHONPATH python tests/compatibility/make_fixtures.py OUTPUT_DIRECTORY

Run it with the release installed, and name the directory `fixtures/COMMIT`. Existing fixtures are
never made again. It needs the `torch` and `cuda` extras and transformers, but no GPU.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers  # noqa: F401  (`patch` recognizes Llama's norm only once this is imported)
from compatibility import user_models, user_records
from keys.test_golden import VALUES
from torch import nn
from torch_frontend.support import randomize_module

import primkey.primitives.torch as pt
from primkey.primitives import keys
from primkey.primitives.cache import default_cache
from primkey.primitives.dispatch import dispatcher
from primkey.primitives.gpu.planning import device_specs, tuned_configs
from primkey.primitives.gpu.tuning import autotuner
from primkey.serial import digest, registered, replace, serialize

H200 = device_specs.get_device_spec("H200")
IMAGES = keys.TensorDesc.from_tag((64, 256, 56, 56), "bf16", "nhwc")
ROWS = keys.TensorDesc.from_tag((128, 8), "f32", "ab")
BATCH_NORM = keys.NormDesc("batch", "forward_training", IMAGES, IMAGES, weight="f32", bias="f32")
LAYER_NORM = keys.NormDesc("layer", "forward_inference", ROWS, ROWS, axis=1, weight="f32")
TUNED_PROBLEMS = (BATCH_NORM, replace(LAYER_NORM, prop="backward"))


def write_keys(path):
    cpu_kernel, runtime = dispatcher.list_kernel_keys(LAYER_NORM, "x86-64-v3")
    gpu_kernel = dispatcher.list_kernel_keys(BATCH_NORM, "H200")[0]
    layout = autotuner.compute_problem_layout(BATCH_NORM)
    values = VALUES | {
        "KernelKey cpu": cpu_kernel,
        "KernelKey gpu": gpu_kernel,
        "KernelKey backward": dispatcher.list_kernel_keys(TUNED_PROBLEMS[1], "H200")[0],
        "KernelKey runtime": runtime,
        "KernelKey transposer": replace(cpu_kernel, kernel=keys.Transposer(2), config=None),
        "GpuConfig grid": autotuner.rank_plans(layout, H200)[0].config,
        "HwParams": H200,
    }
    values |= {f"user {name}": key for name, key in user_records.USER_KEYS.items()}
    for name, cls in registered().items():
        if name.startswith("primkey.") and hasattr(cls, "__members__"):
            values[f"members of {cls.__name__}"] = tuple(cls)
    covered = repr([serialize(value) for value in values.values()])
    missing = [name for name in registered() if name not in covered]
    assert missing == ["primkey.TuningKey"], missing  # that one is in the cache directory
    stored = {
        name: {"bytes": serialize(value).hex(), "digest": digest(value).hex()}
        for name, value in values.items()
    }
    path.write_text(json.dumps(stored, indent=1) + "\n")


def write_cache(output_directory):
    cache = default_cache()
    for key, payload, keep in user_records.USER_ENTRIES:
        assert cache.put(key, payload, keep=keep)
    for desc, target in ((LAYER_NORM, "x86-64-v3"), (LAYER_NORM, "H200")):
        key = dispatcher.list_kernel_keys(desc, target)[0]
        cache.get_or_build(key, lambda key=key: dispatcher.compile_kernel(key))
    for desc in TUNED_PROBLEMS:
        layout = autotuner.compute_problem_layout(desc)
        assert tuned_configs.store_tuned_config(
            layout, H200, autotuner.rank_plans(layout, H200)[0].config
        )
    cache.export_bundle(output_directory / "kernels.bundle")
    ignored = shutil.ignore_patterns("*.pklock", "*.pkpulse")
    shutil.copytree(cache.path, output_directory / "cache", ignore=ignored)


def build_models():
    """Yield (name, model, whether to patch it)."""
    yield "sequential", nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU()), True
    yield "residual_block", user_models.ResidualBlock(), True
    yield "subclasses", user_models.Stem(user_models.TaggedLayerNorm(16), nn.SiLU()), True
    yield "llama_norm", nn.Sequential(user_models.LlamaStyleNorm(16)), True
    yield "sync_batch_norm", nn.Sequential(nn.SyncBatchNorm(8), nn.ReLU()), True
    layers = nn.Sequential(
        pt.BatchNorm2d(8, activation="relu"),
        pt.GroupNorm(2, 8, activation="silu"),
        pt.InstanceNorm2d(8, affine=True, activation=nn.LeakyReLU(0.2)),
        pt.LayerNorm(16, activation="silu"),
        pt.RMSNorm(16),
        pt.SyncBatchNorm(8, activation="relu"),
        pt.BatchNorm2d(8),
    )
    yield "own_layers", layers, False


def write_models(output_directory):
    output_directory.mkdir()
    torch.manual_seed(0)
    expected = {"input": (x := torch.randn(2, 8, 2, 16))}
    for name, model, needs_patch in build_models():
        randomize_module(model).eval()
        with torch.no_grad():
            expected[name] = model(x)
        if needs_patch:
            report = pt.patch(model)
            assert report.replaced and not report.left, report
        torch.save(model, output_directory / f"{name}.pt")
    torch.save(expected, output_directory / "expected.pt")


if __name__ == "__main__":
    destination = Path(sys.argv[1])
    destination.mkdir(parents=True)
    with TemporaryDirectory() as cache_directory:
        os.environ["PRIMKEY_CACHE_DIR"] = cache_directory
        write_keys(destination / "keys.json")
        write_cache(destination)
        write_models(destination / "models")
