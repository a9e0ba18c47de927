"""Drop-in norm layers for PyTorch, and `patch`, which puts them into a model.

Importing this package registers the `torch.ops.primkey` operators.
"""

from .modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    RMSNorm,
)
from .patching.patcher import patch, unpatch
from .patching.report import PatchReport
from .sync import SyncBatchNorm

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "PatchReport",
    "RMSNorm",
    "SyncBatchNorm",
    "patch",
    "unpatch",
]
