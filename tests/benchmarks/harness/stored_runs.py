"""The published run of each device: the scripts' output files, in data/cpu/ and data/cuda/."""

import json
import shutil

from .results import DATA_DIRECTORY, read_results, select_timed, write_results

DEVICES = ("cuda", "cpu")


class IncompleteRunError(ValueError):
    pass


def list_script_names(device):
    """Return the scripts whose output for `device` is published, as NAME.json."""
    names = "fusions", "models", "overhead"
    return names + ("startup", "user_kernels", "keys", "cache") * (device == "cpu")


def store_run(run_directory, device, data_directory=DATA_DIRECTORY):
    """Replace the stored run of `device` with the files of `make bench` in `run_directory`.

    Raises `IncompleteRunError`, before writing, if a file is missing. A run is replaced whole, so
    that no figure of older code remains.
    """
    paths = [run_directory / f"{name}.json" for name in list_script_names(device)]
    log_paths = sorted(run_directory.glob("norms*.jsonl"))
    missing = [path.name for path in paths if not path.exists()]
    if missing := missing + ["norms*.jsonl"] * (not log_paths):
        raise IncompleteRunError(f"{run_directory} lacks {', '.join(missing)}")
    output_directory = data_directory / device
    output_directory.mkdir(parents=True, exist_ok=True)
    results = [result for path in log_paths for result in read_results(path)]
    write_results(output_directory / "norms.csv", results)
    for path in paths:
        shutil.copyfile(path, output_directory / path.name)


def read_output(device, script_name):
    return json.loads((DATA_DIRECTORY / device / f"{script_name}.json").read_text("utf-8"))


def read_norm_results(device):
    return select_timed(read_results(DATA_DIRECTORY / device / "norms.csv"))
