"""Fused normalization kernels for NumPy, PyTorch and CuPy arrays, and the keys that describe them.

Names load on first use, so that the keys, the cache and its tool start without NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Reads the sources before any other module of this package is imported.
from .jit import snapshot as _snapshot  # noqa: F401

# isort: split
from . import settings as settings  # resolves relative cache paths before any `os.chdir`

if TYPE_CHECKING:
    from . import ops as ops
    from .api.backward_pass import Gradients as Gradients
    from .api.functional import batch_norm as batch_norm
    from .api.functional import group_norm as group_norm
    from .api.functional import instance_norm as instance_norm
    from .api.functional import layer_norm as layer_norm
    from .api.functional import rms_norm as rms_norm
    from .api.prepared import Prepared as Prepared
    from .api.prepared import prepare as prepare
    from .api.results import NormResult as NormResult
    from .api.results import backward as backward
    from .cache import CompileDisabledError as CompileDisabledError
    from .cache import KernelCache as KernelCache
    from .cpu.runtime.thread_pool import get_num_threads as get_num_threads
    from .cpu.runtime.thread_pool import set_num_threads as set_num_threads
    from .errors import DeviceError as DeviceError
    from .errors import UnsupportedError as UnsupportedError
    from .keys import *  # noqa: F403

_NAMES_BY_MODULE = {
    "cache": ("CompileDisabledError", "KernelCache"),
    "cpu.runtime.thread_pool": ("get_num_threads", "set_num_threads"),
    "errors": ("DeviceError", "UnsupportedError"),
    "api.functional": ("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"),
    "api.backward_pass": ("Gradients",),
    "api.results": ("NormResult", "backward"),
    "api.prepared": ("Prepared", "prepare"),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}


def _list_public_names() -> list[str]:
    return [*_MODULE_BY_NAME, "ops", *import_module(f"{__name__}.keys").__all__]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__all__":
            return _list_public_names()
        if name == "ops":
            return import_module(f"{__name__}.ops")
        if name not in _MODULE_BY_NAME and not (name[0].isupper() and name in _list_public_names()):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(import_module(f"{__name__}.{_MODULE_BY_NAME.get(name, 'keys')}"), name)
        return globals().setdefault(name, value)

    def __dir__() -> list[str]:
        return _list_public_names()
