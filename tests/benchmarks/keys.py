"""Times building, digesting and decoding a nested key, against pickle and msgspec.

    python tests/benchmarks/keys.py

Each key is a NormDesc with three tensors, two post-ops and a scale. The peers' classes have the
same fields and defaults, and validate nothing. No two keys are equal. "New shapes" varies only the
batch size, as a running model does. "Random" also draws the other sizes, the dtypes, the post-ops
and their constants, so that few values repeat. Times are CPU time, with garbage collection on.
"""

import argparse
import dataclasses
import hashlib
import itertools
import json
import operator
import pickle
import platform
import random
import statistics
import time
from pathlib import Path
from types import SimpleNamespace

import msgspec
import xxhash

from primkey.primitives import keys
from primkey.primitives.keys import Arg, BinaryAlg, DataType, EltwiseAlg, NormKind, PropKind
from primkey.serial import deserialize, digest, fields, is_record, serialize

CLASSES = (
    *("TensorDesc", "Eltwise", "Binary", "PostOps", "QuantEntry", "Scales", "ZeroPoints"),
    *("PrecomputedReductions", "Attributes", "NormDesc"),
)


def make_equivalent_classes(make_class):
    """Return classes from `make_class` with the fields and defaults of primkey's records."""
    classes = {}
    for name in CLASSES:
        specs = []
        for field in fields(getattr(keys, name)):
            default = field.default
            if is_record(default):
                default = classes[type(default).__name__]()
            specs.append((field.name, object) if field.required else (field.name, object, default))
        classes[name] = make_class(name, specs)
    return SimpleNamespace(**classes)


def make_dataclass(name, specs):
    cls = dataclasses.make_dataclass(name, specs, frozen=True, slots=True)
    cls.__module__ = __name__
    globals()[name] = cls  # pickle finds classes by name
    return cls


def make_struct(name, specs):
    return msgspec.defstruct(name, specs, frozen=True, tag=True)


def generate_new_shapes():
    """Yield the arguments of `build_key` for one problem at every batch size."""
    for batch in itertools.count(2):
        yield (batch, 320, 96, 96), DataType.bf16, EltwiseAlg.swish, 1.0, BinaryAlg.add, 1e-5, 0


def generate_random_problems(rng):
    """Yield random arguments of `build_key`."""
    while True:
        yield (
            (
                rng.randint(2, 512),
                32 * rng.randint(1, 64),
                rng.randint(2, 999),
                rng.randint(2, 999),
            ),
            rng.choice([DataType.f32, DataType.f16, DataType.bf16]),
            rng.choice([EltwiseAlg.swish, EltwiseAlg.relu, EltwiseAlg.elu, EltwiseAlg.linear]),
            rng.random(),
            rng.choice([BinaryAlg.add, BinaryAlg.mul, BinaryAlg.max]),
            rng.random(),
            rng.randrange(16),
        )


def make_key_builder(classes):
    """Return a function that builds a key from the namespace `classes`."""
    s8, f32, dst = DataType.s8, DataType.f32, Arg.dst
    group, inference = NormKind.group, PropKind.forward_inference

    def build_key(problem):
        dims, dtype, eltwise_alg, alpha, binary_alg, eps, scale_mask, strides = problem
        ops = (
            classes.Eltwise(eltwise_alg, alpha),
            classes.Binary(binary_alg, classes.TensorDesc(dims, f32, strides)),
        )
        return classes.NormDesc(
            kind=group,
            prop=inference,
            src=classes.TensorDesc(dims, dtype, strides),
            dst=classes.TensorDesc(dims, s8, strides),
            eps=eps,
            groups=32,
            weight=f32,
            bias=f32,
            attrs=classes.Attributes(
                classes.PostOps(ops), classes.Scales({dst: classes.QuantEntry(scale_mask, f32)})
            ),
        )

    return build_key


def add_strides(problem):
    """Return `problem` followed by the channels-last strides of its dims."""
    _, channels, height, width = problem[0]
    return *problem, (height * width * channels, 1, width * channels, channels)


def measure_rounds_us(contestants, problems, round_count, batch_size=200):
    """Return the microseconds per key of each of `contestants`, in each of `round_count` rounds.

    A contestant is `(prepare, call)`. `prepare(problem)` is the argument of `call`, which is timed.
    Each round takes `batch_size` new `problems`, and reverses the order of the contestants.
    """
    times = [[] for _ in contestants]
    for round_index in range(1 + round_count):
        batch = list(itertools.islice(problems, batch_size))
        order = list(zip(contestants, times, strict=True))
        for (prepare, call), samples in order[:: -1 if round_index % 2 else 1]:
            inputs = list(map(prepare, batch))
            start = time.process_time()
            for item in inputs:
                call(item)
            samples.append((time.process_time() - start) / batch_size * 1e6)
    return [samples[1:] for samples in times]  # the first round is the warm-up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=101)
    parser.add_argument("--json", type=Path)
    options, results = parser.parse_args(), []

    build_primkey, build_dataclass, build_struct = (
        make_key_builder(keys),
        make_key_builder(make_equivalent_classes(make_dataclass)),
        make_key_builder(make_equivalent_classes(make_struct)),
    )
    encode = msgspec.msgpack.Encoder().encode

    def build_and_digest(problem):
        return digest(build_primkey(problem))

    def build_digested_key(problem):
        key = build_primkey(problem)
        digest(key)
        return key

    def pickle_key(problem):
        return pickle.dumps(build_dataclass(problem), 5)

    # The operation, the peer, the goal, and the (prepare, call) pairs of primkey and the peer.
    rows = [
        (
            "build and digest",
            "dataclasses + pickle + SHA-256",
            "2x",
            (tuple, build_and_digest),
            (tuple, lambda p: hashlib.sha256(pickle.dumps(build_dataclass(p), 5)).digest()),
        ),
        (
            "build and digest",
            "msgspec + XXH3",
            "",
            (tuple, build_and_digest),
            (tuple, lambda p: xxhash.xxh3_128_digest(encode(build_struct(p)))),
        ),
        (
            "digest again",
            "msgspec + XXH3",
            "2x",
            (build_digested_key, lambda key: digest(key)),
            (build_struct, lambda key: xxhash.xxh3_128_digest(encode(key))),
        ),
        (
            "decode and validate",
            "pickle.loads",
            "1x",
            (lambda p: serialize(build_primkey(p)), lambda data: deserialize(keys.NormDesc, data)),
            (pickle_key, lambda data: pickle.loads(data)),
        ),
    ]
    print(f"Python {platform.python_version()}, {platform.machine()}")
    for workload, problems in (
        ("New shapes", generate_new_shapes()),
        ("Random", generate_random_problems(random.Random(0))),
    ):
        problems = map(add_strides, problems)
        for problem in itertools.islice(problems, 100):
            key = build_primkey(problem)
            data = serialize(key)
            assert repr(deserialize(keys.NormDesc, data)) == repr(key)
            assert pickle.loads(pickle_key(problem)) == build_dataclass(problem)
            assert digest(key) == xxhash.xxh3_128_digest(data)
        print(f"\n{workload}; a key has about {len(data)} bytes")
        print(f"{'':20} {'primkey µs':>10} {'peer µs':>8} {'speed-up':>8} {'goal':>5}  peer")
        for operation, peer, goal, *contestants in rows:
            primkey_us, peer_us = measure_rounds_us(contestants, problems, options.rounds)
            speedup = statistics.median(map(operator.truediv, peer_us, primkey_us))
            print(
                f"{operation:20} {statistics.median(primkey_us):10.2f} "
                f"{statistics.median(peer_us):8.2f} {speedup:7.2f}x {goal:>5}  {peer}"
            )
            names = {"workload": workload, "operation": operation, "peer": peer}
            results.append(
                names | {"primkey_us": statistics.median(primkey_us), "speedup": speedup}
            )
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
