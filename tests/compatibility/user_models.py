"""A user's model classes. The saved models name this module and them, so the names must stay."""

import torch
from torch import nn


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU()

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return self.act(y)


class Stem(nn.Sequential):
    """A subclass of `nn.Sequential`, which `patch` mixes with its own."""


class TaggedLayerNorm(nn.LayerNorm):
    """A subclass that keeps the `forward` of `nn.LayerNorm`."""


class LlamaStyleNorm(nn.Module):
    """`patch` recognizes this `forward` by its bytecode, which includes the variable names."""

    def __init__(self, width):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.ones(width)), 1e-6

    def forward(self, hidden_states):
        input_dtype = hidden_states.dtype
        hidden_states = hidden_states.to(torch.float32)
        variance = hidden_states.pow(2).mean(-1, keepdim=True)
        hidden_states = hidden_states * torch.rsqrt(variance + self.variance_epsilon)
        return self.weight * hidden_states.to(input_dtype)
