"""Blocks with the operators that surround the norms of LLMs, diffusion models and CNNs."""

import torch
from torch import nn
from torch.nn import functional as F


class SpelledRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)
        self.eps = 1e-6

    def forward(self, x):
        y = x.float()
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self.eps)
        return self.weight * y.to(x.dtype)


def rotate_halves(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def rotate_pairs(x, cos, sin):
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    rotated = torch.stack([-imaginary, real], -1).flatten(3)
    return (x.float() * cos + rotated.float() * sin).to(x.dtype)


def rotate_leading_columns(x, cos, sin):
    width = cos.shape[-1]
    return torch.cat([rotate_halves(x[..., :width], cos, sin), x[..., width:]], -1)


class DecoderBlock(nn.Module):
    """Attention with QK norm and RoPE, and an MLP after a pre-norm."""

    def __init__(self, width=32, head_width=16):
        super().__init__()
        self.head_width = head_width
        self.query, self.key, self.mlp = (nn.Linear(width, width) for _ in range(3))
        self.query_norm, self.key_norm = SpelledRMSNorm(head_width), SpelledRMSNorm(head_width)
        self.mlp_norm = SpelledRMSNorm(width)

    def forward(self, x, cos, sin):
        shape = (*x.shape[:-1], -1, self.head_width)
        query = self.query_norm(self.query(x).view(shape)).transpose(1, 2)
        key = self.key_norm(self.key(x).view(shape)).transpose(1, 2)
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
        query, key = rotate_halves(query, cos, sin), rotate_halves(key, cos, sin)
        attention = F.scaled_dot_product_attention(query, key, key)
        x = x + attention.transpose(1, 2).reshape(x.shape)
        return x + self.mlp(self.mlp_norm(x))


class ModulatedBlock(nn.Module):
    """A gated residual, and then adaLN."""

    def __init__(self, width=32):
        super().__init__()
        self.attention, self.mlp = nn.Linear(width, width), nn.Linear(width, width)
        self.modulation = nn.Linear(width, 3 * width)
        self.norm = nn.LayerNorm(width, elementwise_affine=False)

    def forward(self, x, embedding):
        gate, scale, shift = self.modulation(embedding).chunk(3, 1)
        x = x + gate.unsqueeze(1) * self.attention(x)
        return x + self.mlp(self.norm(x) * (1 + scale[:, None]) + shift[:, None])


class ConvolutionBlock(nn.Module):
    """A convolution, the time embedding, group norm and SiLU; then batch norm, a skip and ReLU."""

    def __init__(self, width=8):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 1) for _ in range(2))
        self.group_norm, self.batch_norm = nn.GroupNorm(2, width), nn.BatchNorm2d(width)
        self.activation = nn.ReLU(inplace=True)

    def forward(self, x, embedding):
        y = F.silu(self.group_norm(self.first(x) + embedding[:, :, None, None]))
        y = self.batch_norm(self.second(y))
        y += x
        self.activation(y)
        return y
