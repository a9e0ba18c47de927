"""`KernelCache.load` shares a value between equivalent loaders, and only between those."""

from functools import partial

import pytest
from cache.support import Key, fail_if_called


class Module:
    def __init__(self, payload):
        self.payload = payload

    def append_payload(self, payload):
        return self.payload + payload


def attach_tag(payload, tag):
    return payload, repr(tag)


def make_closure(tag):
    return lambda payload: attach_tag(payload, tag)


def make_nested_closure(tag):
    inner_loader = make_closure(tag)
    return lambda payload: inner_loader(payload)


def make_recursive_closure(tag):
    def strip_payload(payload):
        return strip_payload(payload[1:]) if payload else repr(tag)

    return strip_payload


LOADER_FACTORIES = {
    "closure": make_closure,
    "nested closure": make_nested_closure,
    "recursive closure": make_recursive_closure,
    "default": lambda tag: lambda payload, tag=tag: attach_tag(payload, tag),
    "keyword default": lambda tag: lambda payload, *, tag=tag: attach_tag(payload, tag),
    "partial": lambda tag: partial(attach_tag, tag=tag),
}
parametrize_factories = pytest.mark.parametrize(
    "make_loader", LOADER_FACTORIES.values(), ids=LOADER_FACTORIES
)


@pytest.fixture(autouse=True)
def stored_payload(cache):
    cache.put(Key(1), b"code")


def load_key(cache, loader):
    return cache.load(Key(1), fail_if_called, loader)


def test_each_loader_gets_its_own_value(cache):
    loaders = len, bytes.decode, lambda payload: payload[:1], lambda payload: payload[1:]
    for outcome in ("disk", "memory"):
        actual = [load_key(cache, loader) for loader in loaders]
        assert actual == [(value, outcome) for value in (4, "code", b"c", b"ode")]


@parametrize_factories
def test_loaders_with_different_bound_values_get_their_own_values(cache, make_loader):
    for tag in (0, 1, True, 1.0, 0.0, -0.0, (1,), (True,), [1], [2], Key(1), Key(2)):
        assert load_key(cache, make_loader(tag)).value == make_loader(tag)(b"code")


@parametrize_factories
def test_new_loader_with_equal_bound_values_hits_memory(cache, make_loader):
    outcomes = [load_key(cache, make_loader(Key(1000))).outcome for _ in range(2)]
    assert outcomes == ["disk", "memory"]


def test_same_class_hits_memory(cache):
    assert load_key(cache, Module).value is load_key(cache, Module).value


def test_bound_method_is_shared_only_for_the_same_instance(cache):
    first, second = Module(b"1"), Module(b"2")
    actual = [load_key(cache, module.append_payload) for module in (first, second, first)]
    assert actual == [(b"1code", "disk"), (b"2code", "disk"), (b"1code", "memory")]


def test_rebound_global_gives_a_new_value(cache):
    namespace = {}
    loader = eval("lambda payload: payload * repeat_count", namespace)
    for repeat_count in (1, 2):
        namespace["repeat_count"] = repeat_count
        assert load_key(cache, loader).value == b"code" * repeat_count


def test_put_invalidates_the_value_of_every_loader(cache):
    assert [load_key(cache, loader).value for loader in (len, bytes)] == [4, b"code"]
    cache.put(Key(1), b"new")
    assert [load_key(cache, loader).value for loader in (len, bytes)] == [3, b"new"]
