"""Runs the inputs of PyTorch's own module tests against patched layers.

Import it only in a subprocess: importing those inputs changes PyTorch's global settings.
"""

import warnings

import torch
from torch import nn
from torch.testing._internal.common_modules import module_db
from torch_frontend.outcomes import assert_same_outcome, call_or_catch, make_patched_pair
from torch_frontend.support import record_launches

import primkey.primitives.torch as pt

CLASS_NAMES = [name for name in pt.__all__ if "Norm" in name and name != "SyncBatchNorm"]


def iterate_samples(info, **options):
    yield from info.module_inputs_func(info, **options)
    if info.module_error_inputs_func:
        for error_input in info.module_error_inputs_func(info, **options):
            yield error_input.module_error_input


def check_class(name, device, dtype):
    """Return the number of samples, and of those that launched a kernel."""
    (info,) = [each for each in module_db if each.module_cls is getattr(nn, name)]
    outcomes = []
    with record_launches() as launches:
        for is_training in (True, False):
            options = {"device": device, "dtype": dtype, "requires_grad": False}
            for sample in iterate_samples(info, **options, training=is_training):
                arguments, call = sample.constructor_input, sample.forward_input
                layer = call_or_catch(info.module_cls, *arguments.args, **arguments.kwargs)
                if not isinstance(layer, Exception):
                    pair = make_patched_pair(layer.to(dtype).train(is_training), device)
                    outcomes.append(assert_same_outcome(*pair, *call.args, **call.kwargs))
    results = [each for each in outcomes if isinstance(each, torch.Tensor) and each.numel()]
    assert len(launches) == len(results) > 0, (name, len(launches), len(results))
    return len(outcomes), len(launches)


def check_classes(device, dtype_names):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for dtype_name in dtype_names:
        for name in CLASS_NAMES:
            print(name, dtype_name, *check_class(name, device, getattr(torch, dtype_name)))
