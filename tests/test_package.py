"""The wheel contains every module and runs once installed, and the tests need no other extra."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCE_DIRECTORIES = ("serial", "primitives", "fuzz")
OPTIONAL_MODULES = (
    *("torch", "torchvision", "timm", "transformers", "diffusers", "accelerate"),
    *("cuda", "cupy", "numba_cuda_mlir", "elftools", "matplotlib", "msgspec", "scipy"),
)


def list_source_files():
    return [path for directory in SOURCE_DIRECTORIES for path in (ROOT / directory).rglob("*.py")]


def test_wheel_contains_every_module_and_does_not_conflict_with_pyserial(tmp_path):
    project = tmp_path / "project"
    site = tmp_path / "site"
    for directory in SOURCE_DIRECTORIES:
        shutil.copytree(
            ROOT / directory, project / directory, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run(command, cwd=project, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        modules = {name for name in wheel.namelist() if name.endswith(".py")}
        wheel.extractall(site)
    assert modules == {
        f"primkey/{path.relative_to(ROOT).as_posix()}" for path in list_source_files()
    }

    (site / "serial").mkdir()
    (site / "serial" / "__init__.py").write_text("PORT = 'COM1'\n")
    code = (
        "import serial, primkey.serial, primkey.primitives.cli as cli\n"
        f"assert serial.PORT == 'COM1' and cli.__file__.startswith({str(site)!r})\n"
        "raise SystemExit(cli.run_command(['run']))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)


def test_suite_is_collected_with_only_the_test_extra():
    """`make test` installs no other extra, but CI installs them all."""
    code = (
        "import sys, pytest\n"
        f"sys.modules.update(dict.fromkeys({OPTIONAL_MODULES}))\n"
        "sys.exit(pytest.main(['--collect-only', '-qq', '-rE', '-p', 'no:cacheprovider']))"
    )
    command = [sys.executable, "-P", "-c", code]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr
