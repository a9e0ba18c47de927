"""Small norms for the host-time benchmarks, on primkey and on PyTorch eager."""

import math
import random
from functools import partial

import torch
import torch.nn.functional as F

from primkey import primitives

GROUP_COUNT = 8
# The normalized width or channel count. It is small, so that the kernels take little time.
FEATURE_COUNTS = {"cpu": 32, "cuda": 256}
MAX_POSITION_COUNT = 3000  # the product of the other dimensions; allows over 100,000 shapes
SILU = [primitives.ops.silu()]

# For each norm, primkey's function and PyTorch's.
NORMS = {
    "rms": (primitives.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-5)),
    "layer": (primitives.layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
    "group+silu": (
        lambda x, w, b: primitives.group_norm(x, GROUP_COUNT, w, b, post_ops=SILU),
        lambda x, w, b: F.silu(F.group_norm(x, GROUP_COUNT, w, b)),
    ),
    "instance": (primitives.instance_norm, lambda x, w, b: F.instance_norm(x, None, None, w, b)),
    "batch": (primitives.batch_norm, lambda x, w, b: F.batch_norm(x, None, None, w, b, True)),
}


def get_synchronize(device):
    return torch.cuda.synchronize if device == "cuda" else lambda: None


def assert_close(actual, expected):
    """Compare two tensors, relative to the largest expected value."""
    tolerance = 3e-2 if actual.dtype == torch.bfloat16 else 1e-3
    atol = tolerance * expected.abs().max().item()
    torch.testing.assert_close(actual.float(), expected.float(), atol=atol, rtol=0)


def shuffle_sizes(sizes):
    return random.Random(0).sample(sizes, len(sizes))


def list_rotation_sizes(count):
    """Return the `count` smallest (batch, height, width), in random order."""
    sizes = [
        (batch, height, width)
        for batch in range(1, MAX_POSITION_COUNT + 1)
        for height in range(1, MAX_POSITION_COUNT // batch + 1)
        for width in range(1, MAX_POSITION_COUNT // (batch * height) + 1)
        if height * width > 1  # PyTorch's instance norm rejects a single position
    ]
    return shuffle_sizes(sorted(sizes, key=math.prod)[:count])


class VariableSizeNorm:
    """One norm on views of one buffer. With `has_backward`, a call also runs autograd.

    A size is (batch, height, width). Layer and RMS norm have their features after these
    dimensions, and the other norms after the batch.
    """

    def __init__(self, name, has_backward, device):
        self.has_backward, self.normalizes_rows = has_backward, name in ("rms", "layer")
        self.functions = dict(zip(("primkey", "eager"), NORMS[name], strict=True))
        self.synchronize, self._feature_count = get_synchronize(device), FEATURE_COUNTS[device]
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        make_tensor = partial(torch.randn, dtype=dtype, device=device)
        self._x, self._dy = (make_tensor(MAX_POSITION_COUNT * self._feature_count) for _ in "xy")
        self._parameters = [
            make_tensor(self._feature_count, requires_grad=has_backward)
            for _ in range(1 if name == "rms" else 2)
        ]

    def list_new_sizes(self):
        """Return sizes with distinct row counts or image areas, in random order."""
        if self.normalizes_rows:
            return shuffle_sizes([(1, 1, row_count) for row_count in range(2, 402)])
        sides = range(4, 39)
        return shuffle_sizes(list({h * w: (2, h, w) for h in sides for w in sides}.values()))

    def make_inputs(self, size):
        """Return the arguments of the norm at `size`, and dy or None."""
        features = self._feature_count
        shape = (*size, features) if self.normalizes_rows else (size[0], features, *size[1:])
        x = self._x[: math.prod(shape)].view(shape)
        if not self.has_backward:
            return (x, *self._parameters), None
        dy = self._dy[: x.numel()].view(shape)
        return (x.detach().requires_grad_(), *self._parameters), dy

    def bind_call(self, contestant, arguments, dy):
        """Return a function without parameters that returns y, or the gradients if `dy` is set."""
        forward = partial(self.functions[contestant], *arguments)
        if dy is None:
            return forward
        return lambda: torch.autograd.grad(forward(), arguments, dy)

    def check_result(self, size):
        """Compare primkey's result at `size` with PyTorch's in float32."""
        arguments, dy = self.make_inputs(size)
        widened = [a.detach().float().requires_grad_(self.has_backward) for a in arguments]
        actual = self.bind_call("primkey", arguments, dy)()
        if dy is None:
            assert_close(actual, self.bind_call("eager", widened, None)())
            return
        for pair in zip(actual, self.bind_call("eager", widened, dy.float())(), strict=True):
            assert_close(*pair)
