"""`Fragment`: the elementwise work of every kernel on one vector of tensor elements.

A kernel supplies the loops and the reductions. A fragment supplies the rest, specialized at
compile time for the `NormKernel`. Each stage is a class that extends the previous one:

1. `FragmentIO`: masked loads and stores.
2. `OpChain`: a chain of pre-ops or post-ops, and its gradients.
3. `Prologue`: dequantize x, apply the pre-ops, add the residual, subtract the mean.
4. `Epilogue`: apply weight, bias and post-ops; quantize and store y.
5. `Backward`: differentiate the post-ops, accumulate weight gradients, store dx.
6. `Rotary`: evaluate post-ops that include rope, which reads other columns.
"""

from .fragment_io import Coord
from .gradients import FragmentGrads
from .rotation import Rotary

__all__ = ["Coord", "Fragment", "FragmentGrads"]


class Fragment(Rotary):
    """`lanes` contiguous elements at `coord`, with all forward and backward operations on them."""
