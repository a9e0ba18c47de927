"""SyncBatchNorm over two gloo processes gives what one process gives on the whole batch."""

import os
import re
import subprocess
import sys

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch_frontend import sync_worker
from torch_frontend.support import assert_all_close

import primkey.primitives.torch as pt


def run_ranks(directory, device):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    commands = [[sys.executable, sync_worker.__file__, directory, rank, device] for rank in "01"]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(directory / f"{rank}.pt") for rank in "01"]


def test_uneven_and_empty_ranks_train_like_one_process(device, tmp_path):
    first, second = run_ranks(tmp_path, device)
    for expected, *shards in zip(
        sync_worker.train_model(device), first["steps"], second["steps"], strict=True
    ):
        for name in ("y", "dx"):
            assert_all_close(torch.cat([shard[name] for shard in shards]), expected[name])
        assert_all_close(shards[0]["state"], expected["state"])
        assert_all_close(shards[1]["state"], shards[0]["state"], rtol=0, atol=0)
    message = "batch norm needs more than 1 value per channel over all ranks, got 1"
    assert first["edge_cases"] == second["edge_cases"] == ([1] * 8, [0] * 8, message)
    for results in (first, second):
        assert_all_close(*results["fused"]["results"])
        assert results["fused"]["post_ops"] == [["swish"], ["add", "relu"]]
        error = "SyncBatchNorm has no double backward across ranks"
        assert results["double_backward"] == (True, error)
        causes = [re.search("forward-mode|torch.func", e)[0] for e in results["transform_errors"]]
        assert causes == ["forward-mode"] * 2 + ["torch.func"] * 3


def test_converting_keeps_the_activation_and_the_parameters():
    layer = pt.BatchNorm2d(8, activation="relu")
    weight = layer.weight
    converted = pt.SyncBatchNorm.convert_sync_batchnorm(layer)
    assert type(converted) is pt.SyncBatchNorm and converted.weight is weight
    assert converted(torch.randn(3, 8, 5, 4)).min() == 0


def test_converting_rejects_a_layer_with_its_own_forward():
    class Shifted(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x) + 1

    model = nn.Sequential(nn.BatchNorm2d(8), Shifted(8))
    with pytest.raises(TypeError, match=r"1 \(Shifted\) has a forward of its own"):
        pt.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm2d


@pytest.mark.parametrize("convert", [pt.patch, pt.SyncBatchNorm.convert_sync_batchnorm])
def test_timm_freezes_the_running_statistics_of_a_converted_layer(convert):
    timm_utils = pytest.importorskip("timm.utils")
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.SyncBatchNorm(8))
    convert(model)
    timm_utils.freeze(model)
    model(torch.randn(3, 8, 5, 4) + 1)
    assert not model[1].running_mean.any()


def test_cpu_ddp_accepts_a_patched_layer_and_still_rejects_torchs(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group(
        "gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0
    )
    try:
        model = nn.Sequential(nn.SyncBatchNorm(8))
        with pytest.raises(ValueError, match="only work with GPU modules"):
            nn.parallel.DistributedDataParallel(model)
        pt.patch(model)
        assert nn.parallel.DistributedDataParallel(model).module is model
    finally:
        torch.distributed.destroy_process_group()
