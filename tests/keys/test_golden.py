"""Stored keys must open in every later release. Add to golden.json; never change what is there."""

import json
from pathlib import Path

import msgpack
import pytest
from xxhash import xxh3_128_hexdigest

from primkey.fuzz.keys import list_key_classes
from primkey.primitives import keys as k
from primkey.serial import deserialize, diff, digest, serialize

GOLDEN_FILE = Path(__file__).with_name("golden.json")

X = k.TensorDesc.from_tag((2, 64, 3, 5), "bf16", "nhwc")
POST_OPS = k.PostOps((k.Eltwise("swish", 1.0), k.Sum()))
SCALES = k.Scales({"src0": k.QuantEntry(2, "bf16"), "dst": k.QuantEntry(0, "f32")})
GATE = k.Binary("mul", X, operand_ops=(k.Eltwise("swish", 1.0), k.Cast("bf16")))
ROTATION_TABLE = k.TensorDesc.from_tag((1, 7, 1, 64), "f32")

VALUES = {
    "scalars": (None, True, -33, 255, 2**64 - 1, -0.0, float("nan"), "é", b"\x00"),
    "map": {"bb": 1, "c": 2, 300: 3, "a": 4},
    "set": frozenset({-1, 1}),
    "enum": k.DataType.bf16,
    "TensorDesc": k.TensorDesc.from_tag((2, 20, 1), "s8", "aBc16b"),
    "Compensation": k.Compensation(1, None, 0.5),
    "Eltwise": k.Eltwise("swish", 1.0),
    "Binary": k.Binary("select", k.TensorDesc.host_scalar("f32"), X),
    "Sum": k.Sum(0.5, -3, "s8"),
    "PRelu": k.PRelu(2),
    "Depthwise": k.Depthwise(3, 2, 1),
    "PostOps": POST_OPS,
    "QuantEntry": k.QuantEntry(3, "e8m0", (1, 32), mode="dynamic_mx"),
    "Scales": SCALES,
    "ZeroPoints": k.ZeroPoints({"dst": k.QuantEntry(0, "s32", host_scalar=True)}),
    "PrecomputedReductions": k.PrecomputedReductions({"src0": k.QuantEntry(3, "s32", (1, 16))}),
    "Dropout": k.Dropout(None, "s64", use_offset=True),
    "Attributes": k.Attributes(deterministic=True, fpmath="tf32", rounding={"dst": "stochastic"}),
    "NormDesc": k.NormDesc(
        "group", "forward_inference", X, X, groups=32, attrs=k.Attributes(POST_OPS, SCALES)
    ),
    "HostInterpreter": k.HostInterpreter(),
    "Cast": k.Cast("bf16"),
    "Rope": k.Rope(ROTATION_TABLE, ROTATION_TABLE, True, "bf16"),
    "Binary with operand_ops": GATE,
    "per-block scale": k.QuantEntry(3, "f32", (1, 128), mode="dynamic_fp"),
    "mx_ceil scale": k.QuantEntry(3, "e8m0", (1, 32), mode="dynamic_mx_ceil"),
    "NormDesc with added fields": k.NormDesc(
        *("rms", "backward", X, X),
        axis=1,
        weight="bf16",
        pre_ops=k.PostOps((GATE,)),
        weight_offset=1.0,
        end_axis=2,
    ),
}


@pytest.fixture(scope="module")
def golden():
    return json.loads(GOLDEN_FILE.read_text("utf-8"))


@pytest.mark.parametrize("name", VALUES)
def test_bytes_and_digests_never_change(golden, name):
    data = bytes.fromhex(golden[name]["bytes"])
    assert serialize(VALUES[name]) == data
    assert digest(VALUES[name]).hex() == golden[name]["digest"]
    assert diff(deserialize(object, data), VALUES[name]) == []


def test_every_stable_key_has_golden_bytes():
    kernel_modules = ("primkey.primitives.keys.kernel", "primkey.primitives.keys.hardware")
    stable = {
        cls.__name__
        for cls in list_key_classes()
        if cls.__module__.startswith(k.__name__) and cls.__module__ not in kernel_modules
    }
    assert stable <= VALUES.keys()


def test_msgpack_and_xxhash_alone_reproduce_every_vector(golden):
    for vector in golden.values():
        data = bytes.fromhex(vector["bytes"])
        assert msgpack.packb(msgpack.unpackb(data)) == data
        assert xxh3_128_hexdigest(data) == vector["digest"]


def test_msgpack_alone_reads_what_the_format_describes(golden):
    def unpack_vector(name):
        version, value = msgpack.unpackb(bytes.fromhex(golden[name]["bytes"]))
        assert version == 1
        return value

    assert unpack_vector("PostOps") == {
        "@": "primkey.PostOps",
        "ops": [
            {"@": "primkey.Eltwise", "alg": "swish", "alpha": 1.0, "beta": 0.0, "scale": 1.0},
            {"@": "primkey.Sum", "scale": 1.0, "zero_point": 0, "dtype": None},
        ],
    }
    assert unpack_vector("map") == {"@": "map", "*": [["a", 4], ["c", 2], ["bb", 1], [300, 3]]}
    assert unpack_vector("set") == {"@": "set", "*": [1, -1]}
    assert unpack_vector("enum") == {"@": "primkey.DataType", "=": "bf16"}
    assert unpack_vector("NormDesc")["src"]["strides"] == [960, 1, 320, 64]


def test_format_page_shows_the_real_bytes(golden):
    page = (Path(__file__).parents[2] / "docs" / "format.md").read_text("utf-8")
    example = page.split("```text\n")[1].split("```")[0]
    assert "".join(line.split()[0] for line in example.splitlines()) == golden["Eltwise"]["bytes"]
    assert golden["Eltwise"]["digest"] in page
