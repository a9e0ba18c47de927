"""Prevents tools that replace or fold a layer from silently dropping its `activation`.

Such a tool treats the layer as its torch.nn base class. It must read `eps` to reproduce the layer,
and must register a module to insert the result, so this module checks both. The registration hooks
are global, and are installed only once a layer has an activation.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NoReturn

from torch import nn
from torch.nn.modules import module as module_hooks

from primkey.primitives.arrays.torch_internals import get_children

_REMEDY = (
    "Set `layer.activation = None`, make the activation a separate layer, and let `patch` fuse it"
)


class GuardedEps(float):
    """The `eps` of a layer with an activation: a float that tensor arithmetic rejects."""

    def __init__(self, value: float) -> None:
        self.value = float(value)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        # The layer's own fallback calls a norm function, which only Dynamo dispatches to here.
        if not function.__name__.endswith("_norm"):
            _reject_eps("tensor arithmetic, as in folding the layer into a convolution,")
        args = [arg.value if isinstance(arg, cls) else arg for arg in args]
        kwargs = {
            name: arg.value if isinstance(arg, cls) else arg for name, arg in (kwargs or {}).items()
        }
        return function(*args, **kwargs)

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (self.value,)


class GuardedLayer(nn.Module):
    """A layer whose `eps` is a `GuardedEps` for as long as it has an `activation` module."""

    activation: nn.Module | None
    eps: Any  # a float; optional in `nn.RMSNorm`
    _plain_eps: float | None = None  # the value of `eps` while that is a `GuardedEps`

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("eps", "activation"):
            self._update_eps_guard(getattr(self, "activation", None))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._update_eps_guard(getattr(self, "activation", None))

    def _update_eps_guard(self, activation: object) -> None:
        """Wrap `eps` if `activation` is a module, and unwrap it otherwise."""
        attributes = vars(self)
        attributes.pop("_plain_eps", None)
        eps = attributes.get("eps")
        has_activation = isinstance(activation, nn.Module)
        if has_activation:
            _install_hooks()
        if has_activation and isinstance(eps, int | float):
            attributes.update(eps=GuardedEps(eps), _plain_eps=float(eps))
        elif isinstance(eps, GuardedEps):
            attributes["eps"] = float(eps)

    def _get_eps(self) -> Any:
        """Return `eps` without its guard, which Dynamo cannot trace."""
        return self.eps if self._plain_eps is None else self._plain_eps


# A torch.nn layer of a key's class takes the value's class when a tool copies an activation to it.
PROMOTED_CLASSES: dict[type[nn.Module], type[GuardedLayer]] = {}


def _reject_eps(usage: str) -> NoReturn:
    # Not a TypeError, which Tensor's operators turn into NotImplemented.
    raise RuntimeError(
        f"this eps belongs to a primkey layer with activation=, and using it in {usage} would drop "
        f"the activation. {_REMEDY}. To use only the number, pass `float(layer.eps)`"
    )


def _has_guarded_eps(module: nn.Module) -> bool:
    return type(vars(module).get("eps")) is GuardedEps


def _check_tensor_registration(module: nn.Module, name: str, tensor: object) -> None:
    """Reject a layer that is being constructed with the `eps` of one with an activation."""
    if _has_guarded_eps(module) and not (
        isinstance(module, GuardedLayer) or type(module) in PROMOTED_CLASSES
    ):
        _reject_eps(f"a new {type(module).__name__}")


def _check_module_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Reject a `child` that lacks the activation of the layer that it replaces in `parent`."""
    if name == "activation" and type(parent) in PROMOTED_CLASSES and _has_guarded_eps(parent):
        # `convert_sync_batchnorm` copies the children to a layer that would never call them.
        parent.__class__ = PROMOTED_CLASSES[type(parent)]
        assert isinstance(parent, GuardedLayer)
        parent._update_eps_guard(child)
        return
    original = get_children(parent).get(name)
    if child is None or not isinstance(original, GuardedLayer) or original.activation is None:
        return
    if isinstance(child, GuardedLayer) and child.activation is not None:
        return
    activation_class = type(original.activation)
    # A torch.nn norm layer never calls a child that was copied to it.
    is_torch_norm = type(child).__module__.startswith("torch.nn.") and hasattr(child, "eps")
    if is_torch_norm or activation_class not in map(type, child.modules()):
        raise RuntimeError(
            f"replacing the {type(original).__name__} {name!r} by {type(child).__name__} would "
            f"drop its activation={activation_class.__name__}. {_REMEDY}"
        )


@cache
def _install_hooks() -> None:
    module_hooks.register_module_module_registration_hook(_check_module_registration)
    module_hooks.register_module_parameter_registration_hook(_check_tensor_registration)
    module_hooks.register_module_buffer_registration_hook(_check_tensor_registration)
