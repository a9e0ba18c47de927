"""Coverage-guided fuzzing of the decoder and the text readers, with atheris.

    python -m primkey.fuzz.guided [--seconds 600] [--corpus DIRECTORY] [decoder] [text]

The targets run in sequence on one core. A failing input is saved in the corpus directory.
"""

import argparse
import subprocess
import sys
from pathlib import Path

_TARGETS = ("decoder", "text")
_SEEDS_PER_CLASS = 12


def _generate_seeds(target: str) -> list[bytes]:
    """Return valid inputs for the initial corpus of `target`."""
    from hypothesis import HealthCheck, given, settings

    from primkey.primitives.keys import NormDesc
    from primkey.primitives.text import format_line
    from primkey.serial import serialize

    from .keys import list_key_classes
    from .samples import SAMPLE_TEXTS
    from .strategies import values

    seeds = [text.encode() for text in SAMPLE_TEXTS] if target == "text" else []
    hints: list[type] = [NormDesc] if target == "text" else [object, *list_key_classes()]
    for hint in hints:

        @settings(
            max_examples=_SEEDS_PER_CLASS,
            derandomize=True,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(values(hint))
        def collect_seed(obj: NormDesc) -> None:
            seeds.append(format_line(obj).encode() if target == "text" else serialize(obj))

        collect_seed()
    return seeds


def _run_fuzz_target(target: str, corpus_root: Path, seconds: int) -> None:
    """Fuzz `target` in this process for `seconds`. libFuzzer never returns."""
    import atheris

    # Running this module has imported the decoder already, without instrumentation.
    for name in [name for name in sys.modules if name.startswith("primkey.")]:
        del sys.modules[name]
    with atheris.instrument_imports(include=["primkey"]):
        import primkey.primitives.text  # noqa: F401
    from .keys import check_text
    from .properties import check_bytes

    def test_one_input(data: bytes) -> None:
        if target == "text":
            check_text(data.decode(errors="replace"))
        else:
            check_bytes(data)

    corpus = corpus_root / target
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(_generate_seeds(target)):
        (corpus / f"seed-{index}").write_bytes(seed)
    options = [
        f"-max_total_time={seconds}",
        f"-artifact_prefix={corpus_root}/{target}-",
        "-timeout=30",
    ]
    atheris.Setup(
        [target, str(corpus), *options, "-max_len=5000", "-print_final_stats=1"], test_one_input
    )
    atheris.Fuzz()


def main() -> int:
    """Run the chosen targets, and return 1 if any of them failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help="decoder or text")
    parser.add_argument("--seconds", type=int, default=600, help="total over all targets")
    parser.add_argument("--corpus", type=Path, default=Path("build/fuzz"))
    args = parser.parse_args()
    targets = args.targets or _TARGETS
    if not set(targets) <= set(_TARGETS):
        parser.error(f"the targets are {' and '.join(_TARGETS)}")
    seconds = max(1, args.seconds // len(targets))
    if len(targets) == 1:
        _run_fuzz_target(targets[0], args.corpus, seconds)
    command = [
        sys.executable,
        "-m",
        __spec__.name,
        f"--seconds={seconds}",
        f"--corpus={args.corpus}",
    ]
    return int(any([subprocess.call([*command, target]) for target in targets]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
