"""Disassembles stored machine code with external tools, without executing it."""

import shutil
import subprocess
import tempfile

from .errors import CacheError
from .key_trees import iterate_leaves

_ELF_MAGIC = b"\x7fELF"
_ELF_MACHINE = slice(18, 20)
_CUDA_MACHINE = (190).to_bytes(2, "little")
_CPU_TOOLS = tuple((tool, "-dr", "--no-show-raw-insn") for tool in ("objdump", "llvm-objdump"))
_GPU_TOOLS = (("nvdisasm", "--print-code"), ("cuobjdump", "--dump-sass"))
_TIMEOUT_S = 60


def get_code_kind(data: bytes) -> str | None:
    """Return "cubin" or "object file" if `data` is one, and otherwise None."""
    if not data.startswith(_ELF_MAGIC):
        return None
    return "cubin" if data[_ELF_MACHINE] == _CUDA_MACHINE else "object file"


def disassemble_value(tree: object) -> str:
    """Return the assembly of each object file and cubin in the stored value `tree`."""
    listings = [
        f"{path}:\n{disassemble_code(leaf)}" if path else disassemble_code(leaf)
        for path, leaf in iterate_leaves(tree)
        if isinstance(leaf, bytes) and get_code_kind(leaf)
    ]
    if not listings:
        raise CacheError(
            "the payload is not an ELF object file or a cubin, and has no such code inside it"
        )
    return "\n\n".join(listings)


def disassemble_code(payload: bytes) -> str:
    """Return the assembly of `payload`, which is an ELF object file or a cubin."""
    if (kind := get_code_kind(payload)) is None:
        raise CacheError("the payload is not an ELF object file or a cubin, so it has no assembly")
    is_cubin = kind == "cubin"
    tools = _GPU_TOOLS if is_cubin else _CPU_TOOLS
    find_tool = find_cuda_tool if is_cubin else shutil.which
    command = next(
        ([path, *options] for name, *options in tools if (path := find_tool(name))), None
    )
    if command is None:
        raise CacheError(
            f"showing assembly needs {' or '.join(name for name, *_ in tools)}; "
            f"install {'nvidia-cuda-nvdisasm from PyPI' if is_cubin else 'binutils'}"
        )
    with tempfile.NamedTemporaryFile(prefix="primkey-") as file:
        file.write(payload)
        file.flush()
        try:
            process = subprocess.run(
                [*command, file.name], capture_output=True, errors="replace", timeout=_TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            raise CacheError(f"{command[0]} did not finish in {_TIMEOUT_S} s") from None
    if process.returncode:
        raise CacheError(f"{command[0]} failed: {process.stderr.strip()}")
    return process.stdout.replace(file.name, "payload").strip("\n")


def find_cuda_tool(name: str) -> str | None:
    """Return the path of the tool `name` on PATH, in the CUDA toolkit or in NVIDIA's wheels."""
    try:
        from cuda.pathfinder import find_nvidia_binary_utility
    except ImportError:
        return shutil.which(name)
    tool_path: str | None = shutil.which(name) or find_nvidia_binary_utility(name)
    return tool_path
