"""Replaces methods of one module instance, and restores them. Its class stays as it is.

A replacement is an attribute of the instance, so this module also handles what a method of the
class gets for free: copies bind it to themselves, a later change to the class takes precedence, and
the module is freed as soon as its last reference is gone.

Pickled models name `Binding`, `create_copy` and the factories, and store the arguments of those.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import cache, update_wrapper
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .observation import make_shallow_copy

# `factory(original, *arguments)` returns a function with the parameters of the method `original`,
# the module included. A factory is a module-level function, and is called once for each class.
type Factory = Callable[..., Callable[..., Any]]
type Recipe = tuple[Factory, tuple[Hashable, ...]]

# These make shallow copies of `__dict__`, whose methods would stay bound to the original module.
_COPYING_METHODS = ("__reduce_ex__", "_replicate_for_data_parallel")


class Binding:
    """The `__self__` of a module's replaced methods. It refers to the module weakly.

    A strong reference would be a cycle, and `del model` would not free the parameters. A method
    that outlives its module, as in `load_model().forward(x)`, continues on the module's last state.

    Attributes:
        recipes: The factory of each replaced method, by its name. Empty once they are restored.
        functions: The original function and its replacement, by the same names.
    """

    def __init__(self, module: nn.Module, recipes: dict[str, Recipe]) -> None:
        self.recipes = recipes
        self.functions: dict[str, tuple[object, object]] = {}
        self.get_module: Callable[[], Any] = weakref.ref(module, self._take_state)
        self.module_class = type(module)
        self._state = vars(module)
        for name in recipes:
            self.bind_method(name, type(module))

    def _take_state(self, _: object) -> None:
        """Break the cycle through the `__dict__` of the dead module, and keep its contents."""
        self._state = {n: v for n, v in self._state.items() if get_binding(v) is not self}
        state, cls = self._state, self.module_class
        self.get_module = lambda: make_shallow_copy(cls, state)

    def bind_method(self, name: str, cls: type) -> Any:
        """Return the replacement of the method `name` of `cls`."""
        if type(original := getattr(cls, name, None)) is not FunctionType:
            return original  # a mock has replaced it since it was installed
        function, replacement = _build_function(original, name, *self.recipes[name])
        self.functions[name] = original, replacement
        return MethodType(function, self)

    def __reduce__(self) -> tuple[object, ...]:
        return Binding, (self.get_module(), self.recipes)

    def __getattr__(self, name: str) -> Any:
        """Pickle restores a method by this look-up, and users read `forward.__self__.weight`."""
        if name in self.recipes:
            return self.bind_method(name, self.module_class)
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.get_module(), name)


def get_binding(method: object) -> Binding | None:
    """Return the binding of `method`, if it is a replaced one."""
    is_replaced = type(method) is MethodType and type(method.__self__) is Binding
    return method.__self__ if is_replaced else None  # type: ignore[attr-defined]


def _call_changed_method(
    module: nn.Module, name: str, original: FunctionType, args: Any, kwargs: Any
) -> Any:
    """Call the method `name` of a class that no longer has `original`."""
    if get_binding(module.__dict__.get(name)) is None:  # the caller is a wrapper of `original`
        return original(module, *args, **kwargs)
    if is_dynamo_compiling():
        return getattr(type(module), name)(module, *args, **kwargs)
    member = inspect.getattr_static(type(module), name)  # perhaps a static method or a mock
    method = member.__get__(module, type(module)) if hasattr(member, "__get__") else member
    return method(*args, **kwargs)


@cache
def _build_function(
    original: FunctionType, name: str, factory: Factory, arguments: tuple[Hashable, ...]
) -> tuple[FunctionType, object]:
    """Return the `__func__` of a replaced method, and the factory's function that it calls."""
    replacement = factory(original, *arguments)
    # The function below gets the globals of `original`, so it reads every name from its closure.
    get_type, get_attribute, get_length = type, getattr, len
    binding_class, call_changed_method = Binding, _call_changed_method

    def call_replacement(binding: Any, /, *args: Any, **kwargs: Any) -> Any:
        if get_type(binding) is not binding_class:  # accelerate binds `__func__` to the module
            return original(binding, *args, **kwargs)
        module = binding.get_module()
        if get_attribute(get_type(module), name) is not original:
            return call_changed_method(module, name, original, args, kwargs)
        # Dynamo in PyTorch 2.11 cannot guard this function's closure, only its binding.
        functions = binding.functions.get(name)
        function = functions[1] if functions and functions[0] is original else original
        if kwargs or get_length(args) != 1:
            return function(module, *args, **kwargs)
        return function(module, args[0])  # the interpreter inlines only such a call

    # Dynamo limits the compilations of each code object, so every class gets its own. TorchScript
    # compiles the source of `__wrapped__`, and resolves its names in these globals.
    code = call_replacement.__code__.replace()
    function = FunctionType(code, original.__globals__, closure=call_replacement.__closure__)
    update_wrapper(function, original)
    function.__name__ = name
    return function, replacement


def _list_slots(module: nn.Module, name: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each dictionary and key that holds the method `name`, replaced or as its class has it.

    The hooks of accelerate and diffusers wrap a method, and keep the wrapped one in such a slot.
    """
    attributes = vars(module)
    references = getattr(attributes.get("_diffusers_hook"), "_fn_refs", ())
    for dictionary in (attributes, *[each.__dict__ for each in references]):
        for key, value in list(dictionary.items()):
            if type(value) is not MethodType:
                continue
            if binding := get_binding(value):
                is_slot = value.__name__ == name and binding.get_module() is module
            else:
                is_slot = value.__self__ is module and value.__func__ is getattr(type(module), name)
            if is_slot:
                yield dictionary, key


def find_binding(module: nn.Module) -> Binding | None:
    """Return the binding of the replaced methods of `module`, if it has any."""
    return get_binding(module.__dict__.get(_COPYING_METHODS[0]))


def is_installed(module: nn.Module, *factories: Factory) -> bool:
    """Return whether the `forward` of `module` is replaced, by one of `factories` if given."""
    binding = find_binding(module)
    if not (recipe := binding and binding.recipes.get("forward")):
        return False
    return (not factories or recipe[0] in factories) and any(_list_slots(module, "forward"))


def is_wrapped(module: nn.Module, name: str = "forward") -> bool:
    """Return whether the instance has a method `name` other than its class's or a replaced one."""
    attributes = vars(module)
    slots = _list_slots(module, name)
    return name in attributes and not any(d is attributes and key == name for d, key in slots)


def get_replacement(module: nn.Module) -> Any:
    """Return the factory's function that `module.forward` runs, with no wrapper, or None."""
    method: Any = module.__dict__.get("forward")
    if type(method) is not MethodType or type(method.__self__) is not Binding:
        return None
    # Dynamo in PyTorch 2.11 cannot guard an attribute of `method.__func__`.
    original, replacement = method.__self__.functions.get("forward", (None, None))
    return replacement if type(module).forward is original else None


def is_replaceable(module: nn.Module, name: str = "forward") -> bool:
    """Return whether the method `name` of the class of `module` is a plain Python function."""
    return type(inspect.getattr_static(type(module), name, None)) is FunctionType


def install_method(module: nn.Module, name: str, factory: Factory, *arguments: Hashable) -> bool:
    """Replace the method `name` of `module` by `factory(original, *arguments)`.

    Return False if the class's method is not a plain function, or the instance never calls it.
    """
    if not is_replaceable(module, name):
        return False
    attributes = vars(module)
    slots = list(_list_slots(module, name))
    if name not in attributes:
        slots.append((attributes, name))
    if not slots:
        return False
    if (binding := find_binding(module)) is None or binding.get_module() is not module:
        binding = _bind_module(module, {})
    binding.recipes[name] = factory, arguments
    method = binding.bind_method(name, type(module))
    for dictionary, key in slots:
        dictionary[key] = method
    return True


def restore_methods(module: nn.Module) -> None:
    """Undo every `install_method` on `module`. A method that a wrapper holds runs the original."""
    if (binding := find_binding(module)) is None:
        return
    attributes = vars(module)
    for name in binding.recipes:
        for dictionary, key in list(_list_slots(module, name)):
            if dictionary is attributes and key == name:
                del attributes[name]
            else:
                dictionary[key] = MethodType(getattr(type(module), name), module)
    binding.recipes, binding.functions = {}, {}
    for name in _COPYING_METHODS:
        attributes.pop(name, None)


def _bind_module(module: nn.Module, recipes: dict[str, Recipe]) -> Binding:
    binding = Binding(module, recipes)
    methods = (MethodType(function, binding) for function in (_reduce_module, _replicate_module))
    vars(module).update(zip(_COPYING_METHODS, methods, strict=True))
    return binding


def _split_state(binding: Binding, state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return `state` without the methods of `binding`, and the method's name for each such key."""
    own_keys = [key for key, value in state.items() if get_binding(value) is binding]
    names = {key: state[key].__name__ for key in own_keys if key not in _COPYING_METHODS}
    return {key: value for key, value in state.items() if key not in own_keys}, names


def _install_copies(module: nn.Module, recipes: dict[str, Recipe], names: dict[str, str]) -> None:
    binding = _bind_module(module, dict(recipes))
    for key, name in names.items():
        if name in binding.functions:
            vars(module)[key] = binding.bind_method(name, type(module))


def create_copy(
    create_module: Callable[..., nn.Module],
    arguments: tuple[object, ...],
    recipes: dict[str, Recipe],
    names: dict[str, str],
) -> nn.Module:
    """Return a new module with replaced methods, whose state the caller then sets."""
    _install_copies(module := create_module(*arguments), recipes, names)
    return module


def _reduce_module(binding: Binding, protocol: int) -> Any:
    module = binding.get_module()
    cls: Any = type(module)
    reduced = cls.__reduce_ex__(module, protocol)
    if isinstance(reduced, str) or len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    create_module, arguments, state, *others = reduced
    state, names = _split_state(binding, state)
    return create_copy, (create_module, arguments, binding.recipes, names), state, *others


def _replicate_module(binding: Binding) -> nn.Module:
    module = binding.get_module()
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    _install_copies(replica, binding.recipes, _split_state(binding, vars(replica))[1])
    return replica
