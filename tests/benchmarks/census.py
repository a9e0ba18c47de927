"""Counts the norm layers that `patch` replaces in the models of four libraries.

nice python tests/benchmarks/census.py --log census.jsonl
nice python tests/benchmarks/census.py --log census.jsonl --libraries timm --repeat-incomplete

Each model is built from its default configuration on the meta device, and patched in float32 and
in bfloat16. The log has one line for each model, and a run resumes from it. The first layer of each
class is also called on the CPU, and counts as left if the comparison with its original fails.

A norm layer is a module that `patch` replaces, or one that is named like a norm and contains no
other layer. A block such as `AdaLayerNormZero` counts through the norm inside it.
"""

import argparse
import copy
import inspect
import json
import os
import warnings
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import torch
from torch import nn

from primkey.primitives.torch import layer_kinds, matching, patch, unpatch
from primkey.primitives.torch.matching import layers
from primkey.primitives.torch.matching.eager.calls import Callee
from primkey.primitives.torch.matching.eager.specialization import Specializer

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
REPLACED = "replaced"


def list_transformers_models():
    from transformers import AutoConfig, AutoModel, logging
    from transformers.initialization import no_init_weights
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    def build_model(name):
        with no_init_weights():
            return AutoModel.from_config(AutoConfig.for_model(name))

    logging.set_verbosity_error()
    # The default configurations of these wrappers name a model of another library or on the hub.
    names = [name for name in MODEL_MAPPING_NAMES if not name.startswith(("timm", "edgetam"))]
    return {name: partial(build_model, name) for name in names}


def list_diffusers_models():
    import diffusers.models as models

    def build_model(name):
        cls = getattr(models, name)
        is_model = inspect.isclass(cls) and issubclass(cls, models.ModelMixin)
        return cls() if is_model else nn.Module()

    return {name: partial(build_model, name) for name in models.__all__ if name[0].isupper()}


def list_timm_models():
    """Return the first, the middle and the last model of each family."""
    import timm

    names = []
    for family in timm.list_modules():
        members = timm.list_models(module=family)
        names += [members[index] for index in (0, len(members) // 2, -1)] if members else []
    return {name: partial(timm.create_model, name) for name in names}


def list_torchvision_models():
    from torchvision import models

    def build_model(name):
        has_backbone = (
            "weights_backbone" in inspect.signature(models.get_model_builder(name)).parameters
        )
        return models.get_model(name, **{"weights_backbone": None} if has_backbone else {})

    names = [name for name in models.list_models() if not name.startswith("quantized")]
    return {name: partial(build_model, name) for name in names}


LIBRARIES = {
    "transformers": list_transformers_models,
    "diffusers": list_diffusers_models,
    "timm": list_timm_models,
    "torchvision": list_torchvision_models,
}


def check_call(layer, dtype):
    """Return why a first call of `layer` would run its original code, or None."""
    if layer_kinds.find_layer_kind(type(layer)):
        return None
    layer = copy.deepcopy(layer).to_empty(device="cpu")
    forward = type(layer).forward
    for inputs in layers.iterate_example_inputs(layer, forward, dtype):
        try:
            forward(layer, *inputs)
        except Exception:
            continue
        return Specializer(Callee(forward), [layer, *inputs]).build_specialization().reason or None
    return "no input was found"


def count_layers(model, dtype, call_reasons):
    """Return a row [class, outcome, count] for each kind of norm layer of `model`.

    `call_reasons` caches `check_call`.
    """
    modules = dict(model.named_modules())
    for module in modules.values():
        if matching.is_named_like_norm(module) and matching.is_norm_candidate(module):
            module.to(dtype)
    report = patch(model, fuse=False)
    counts = Counter()
    for name, reason in report.left.items():
        if matching.is_norm_candidate(modules[name]):
            counts[type(modules[name]).__name__, reason] += 1
    for name in report.replaced:
        cls = type(modules[name])
        if (cls, dtype) not in call_reasons:
            call_reasons[cls, dtype] = check_call(modules[name].to(dtype), dtype)
        reason = call_reasons[cls, dtype]
        counts[cls.__name__, f"at its first call, {reason}" if reason else REPLACED] += 1
    return [[*key, count] for key, count in counts.items()]


def survey_model(build_model, call_reasons):
    try:
        with torch.device("meta"):
            model = build_model()
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:200]}
    record = {}
    for name, dtype in DTYPES.items():
        record[name] = count_layers(model, dtype, call_reasons)
        unpatch(model)
    return record


def read_log(path):
    """Return the latest record of each (library, model)."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {(record["library"], record["model"]): record for record in map(json.loads, lines)}


def is_complete(record):
    return all(row[1] == REPLACED for name in DTYPES for row in record.get(name, ()))


def format_share(rows):
    total = sum(count for *_, count in rows)
    replaced = sum(count for _, outcome, count in rows if outcome == REPLACED)
    return f"{replaced:,} of {total:,} ({replaced / max(total, 1):.2%})"


def print_report(records):
    by_library = defaultdict(list)
    for record in records:
        by_library[record["library"]].append(record)
    print(f"| Library | Models | Not built | Classes | {' | '.join(DTYPES)} |\n{'|---' * 6}|")
    for library, group in (by_library | {"all": records}).items():
        rows = {name: [row for each in group for row in each.get(name, ())] for name in DTYPES}
        model_count = sum(bool(each.get("float32")) for each in group)
        error_count = sum("error" in each for each in group)
        class_count = len({row[0] for row in rows["float32"]})
        shares = " | ".join(map(format_share, rows.values()))
        print(f"| {library} | {model_count} | {error_count} | {class_count} | {shares} |")
    left = defaultdict(Counter)
    for record in records:
        for name in DTYPES:
            for class_name, outcome, count in record.get(name, ()):
                if outcome != REPLACED:
                    left[record["library"], class_name, outcome][name] += count
    print(f"\n| Library | Class left | Reason | {' | '.join(DTYPES)} |\n{'|---' * 5}|")
    for key, counts in sorted(left.items(), key=lambda item: -item[1].total()):
        print(f"| {' | '.join(key)} | {' | '.join(str(counts[name]) for name in DTYPES)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--log", type=Path, required=True, help="the file to resume from")
    parser.add_argument("--libraries", nargs="*", choices=LIBRARIES, default=[*LIBRARIES])
    parser.add_argument(
        "--repeat-incomplete", action="store_true", help="repeat each model that has a layer left"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["HF_HUB_OFFLINE"] = "1"  # some default configurations would download a backbone
    records, call_reasons = read_log(arguments.log), {}
    for library in arguments.libraries:
        for name, build_model in LIBRARIES[library]().items():
            record = records.get((library, name))
            if record is None or (arguments.repeat_incomplete and not is_complete(record)):
                record = {"library": library, "model": name}
                records[library, name] = record | survey_model(build_model, call_reasons)
                with arguments.log.open("a") as log:
                    print(json.dumps(records[library, name]), file=log)
    print_report([*records.values()])


if __name__ == "__main__":
    main()
