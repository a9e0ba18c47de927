"""The patches in docs/architecture.md apply to the package, and the extended package works."""

import re
from pathlib import Path

from cache.fixtures import copied_package  # noqa: F401
from jit.support import append_text, run_script

# ruff: noqa: F811

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
SETUP = """
    import numpy as np
    import pytest
    from primkey.primitives import UnsupportedError, backward, group_norm, layer_norm, ops
    from primkey.primitives.reference import (
        Call, Gradients, Op, Outputs, check_backward, check_forward
    )

    def assert_passed(results):
        assert results and all(result.passed for result in results), results

    x, other = np.random.default_rng(0).standard_normal((2, 3, 8, 37), np.float32)
"""


def apply_recipe(package, heading):
    """Apply the diff blocks under `heading`. The old text of each hunk must occur exactly once."""
    section = PAGE.split(f"### {heading}\n")[1].split("\n#")[0]
    patch = "".join(re.findall(r"^```diff\n(.*?)^```", section, re.DOTALL | re.MULTILINE))
    for hunk in re.split(r"^--- ", patch, flags=re.MULTILINE)[1:]:
        file_name, *lines = hunk.splitlines(keepends=True)
        old_text = "".join(line[1:] for line in lines if line[0] != "+")
        new_text = "".join(line[1:] for line in lines if line[0] != "-")
        path = package / file_name.strip()
        source = path.read_text(encoding="utf-8") if path.exists() else ""
        assert source.count(old_text) == 1, f"{file_name} must contain once:\n{old_text}"
        path.write_text(source.replace(old_text, new_text), encoding="utf-8")


def test_the_added_post_op_matches_its_reference_in_both_directions(copied_package):
    apply_recipe(copied_package, "Adding a post-op")
    script = """
    result = group_norm(x, 2, post_ops=[ops.softsign()], full_output=True)
    call = Call("group", x, groups=2, post_ops=(Op("softsign"),))
    assert_passed(check_forward(call, Outputs(result.y)))
    grads = Gradients(backward(result, other).x, operands=(None,))
    assert_passed(check_backward(call, grads, other))
    """
    run_script(SETUP + script, copied_package)


def test_the_added_argument_is_applied_and_validated(copied_package):
    apply_recipe(copied_package, "Adding an argument")
    script = """
    result = group_norm(x, 2, gate=other, full_output=True)
    assert_passed(check_forward(Call("group", x * other, groups=2), Outputs(result.y)))
    with pytest.raises(ValueError, match="gate has shape"):
        group_norm(x, 2, gate=other[:1])
    with pytest.raises(UnsupportedError, match="gate has no gradient"):
        backward(result, other)
    """
    run_script(SETUP + script, copied_package)


def test_the_added_kernel_is_compiled_and_matches_the_reference(copied_package, tmp_path):
    apply_recipe(copied_package, "Adding a kernel")
    marker = tmp_path / "built"
    append_text(
        copied_package / "cpu/kernels/given_stats.py",
        f"""
        def build_kernel(builder, build=build_kernel):
            open({str(marker)!r}, "w").close()
            return build(builder)
        """,
    )
    script = """
    weight, stats = other[0, 0], (x.mean(-1) + 1, x.var(-1) * 2)
    y = layer_norm(x, weight, stats=stats, post_ops=[ops.tanh()])
    call = Call("layer", x, weight, stats=stats, post_ops=(Op("tanh"),))
    assert_passed(check_forward(call, Outputs(y)))
    """
    run_script(SETUP + script, copied_package)
    assert marker.exists()


def test_every_path_on_the_page_exists():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", PAGE)
    assert len(paths) > 50
    bases = ROOT, ROOT / "primitives", ROOT / "primitives/cpu"
    assert [path for path in paths if not any((base / path).exists() for base in bases)] == []
