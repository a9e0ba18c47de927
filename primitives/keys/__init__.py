"""Immutable descriptors of a computation, validated on construction and on decoding."""

from .attributes import AccumulationMode, Attributes, Dropout, FpMathMode, RoundingMode, Scratchpad
from .dtypes import DataType
from .errors import ShapeError
from .hardware import CpuTarget, CpuVariant, GpuConfig, GpuSync, GpuTarget, GpuVariant, HwParams
from .kernel import (
    Access,
    HostInterpreter,
    KernelKey,
    NormKernel,
    Operand,
    Pattern,
    ThreadRuntime,
    Transposer,
)
from .norm import NormDesc, NormKind, PropKind
from .post_ops import (
    MAX_POST_OPS,
    Binary,
    BinaryAlg,
    Depthwise,
    Eltwise,
    EltwiseAlg,
    PostOp,
    PostOps,
    PRelu,
    Sum,
)
from .quant import Arg, PrecomputedReductions, QuantEntry, QuantMode, Scales, ZeroPoints
from .tags import MAX_RANK
from .tensor import Compensation, FormatKind, TensorDesc

__all__ = [
    "MAX_POST_OPS",
    "MAX_RANK",
    "Access",
    "AccumulationMode",
    "Arg",
    "Attributes",
    "Binary",
    "BinaryAlg",
    "Compensation",
    "CpuTarget",
    "CpuVariant",
    "DataType",
    "Depthwise",
    "Dropout",
    "Eltwise",
    "EltwiseAlg",
    "FormatKind",
    "FpMathMode",
    "GpuConfig",
    "GpuSync",
    "GpuTarget",
    "GpuVariant",
    "HostInterpreter",
    "HwParams",
    "KernelKey",
    "NormDesc",
    "NormKernel",
    "NormKind",
    "Operand",
    "PRelu",
    "Pattern",
    "PostOp",
    "PostOps",
    "PrecomputedReductions",
    "PropKind",
    "QuantEntry",
    "QuantMode",
    "RoundingMode",
    "Scales",
    "Scratchpad",
    "ShapeError",
    "Sum",
    "TensorDesc",
    "ThreadRuntime",
    "Transposer",
    "ZeroPoints",
]
