"""The vectorized f64 functions match libm over their whole domains."""

import ctypes
import math

import numpy as np
import pytest

from primkey.primitives.codegen.values import load, store
from primkey.primitives.cpu import host
from primkey.primitives.cpu.codegen import math_f64
from primkey.primitives.cpu.codegen.frontend import compile_object_file, intrinsic
from primkey.primitives.cpu.runtime.object_loader import LoadedObject

LANES = 4
SMALL = np.geomspace(1e-300, 1, 2000)
SIGNED = [*SMALL, *-SMALL, 0.0, math.inf, -math.inf, math.nan]
INPUTS = {
    "exp": [*SIGNED, *np.linspace(-800, 800, 9001), 709.78, 709.79],
    "expm1": [*SIGNED, *np.linspace(-40, 40, 9001), 709.78, 800],
    "tanh": [*SIGNED, *np.linspace(-50, 50, 9001)],
    "log": [*SIGNED, *np.geomspace(5e-324, 1e308, 9001), *(1 + SMALL), *(1 - SMALL)],
    "log1p": [*SMALL, *np.linspace(0, 1, 9001), math.nan],
    "erfc": [*SIGNED, *np.linspace(-30, 30, 9001)],
}


def build_in_place_loop(function):
    apply_function = intrinsic(
        lambda address: store(address, function(load(address, "f64", LANES)))
    )

    def run_loop(start, stop):
        for address in range(start, stop, 8 * LANES):
            apply_function(address)
        return 0

    return run_loop


@pytest.mark.parametrize("name", math_f64.FUNCTIONS)
def test_a_function_matches_the_math_library(name):
    x = np.resize(INPUTS[name], len(INPUTS[name]) * LANES)
    with np.errstate(all="ignore"):
        expected = np.vectorize(math.erfc)(x) if name == "erfc" else getattr(np, name)(x)
    code = LoadedObject(
        compile_object_file(
            {"run_loop": build_in_place_loop(math_f64.FUNCTIONS[name])}, host.get_default_target()
        )
    )
    run_loop = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(code.get_address("run_loop"))
    run_loop(x.ctypes.data, x.ctypes.data + x.nbytes)
    np.testing.assert_allclose(x, expected, rtol=2e-13, atol=1e-320)
