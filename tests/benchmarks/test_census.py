"""The census counts each norm layer once, with the outcome of its first call."""

import pytest

pytest.importorskip("torch")

import torch
from benchmarks import census
from torch import nn


class UnweightedNorm(nn.Module):
    def forward(self, x):
        return x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()


class NoNorm(nn.Module):
    def forward(self, x):
        return x


class NormBlock(nn.Sequential):
    """It is named like a norm, and only contains some."""


@pytest.mark.parametrize(
    "dtype, outcome",
    [
        (torch.float32, "replaced"),
        (torch.bfloat16, "at its first call, it rounds its statistics to bfloat16"),
    ],
)
def test_layers_are_counted_by_class_and_outcome(dtype, outcome):
    with torch.device("meta"):
        model = NormBlock(nn.LayerNorm(8), nn.LayerNorm(4), UnweightedNorm(), NoNorm(), nn.ReLU())
    assert sorted(census.count_layers(model, dtype, {})) == [
        ["LayerNorm", "replaced", 2],
        ["NoNorm", "it computes no norm that has a kernel", 1],
        ["UnweightedNorm", outcome, 1],
    ]
