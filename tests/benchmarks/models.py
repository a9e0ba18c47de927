"""Times whole models with and without `patch`, eager and compiled.

python tests/benchmarks/models.py --device cuda --json models.json
python tests/benchmarks/models.py --device cpu --models bert llama --modes eager
python tests/benchmarks/models.py --device cuda --models qwen3_prefill bert --modes eager
python tests/benchmarks/models.py --device cpu --layers

Each variant runs in its own process, and a model's variants are timed in interleaved rounds.
Weights are random, from one seed. Needs timm, transformers and diffusers. On a GPU, all models warm
up concurrently, and eager ones are also timed with Liger's patch, if it is installed and has one.
"""

import argparse
import importlib.util
import itertools
import json
import os
import statistics
import sys
import time
import timeit
import traceback
from pathlib import Path

from harness import hardware, workers
from harness.model_workloads import EAGER_ONLY_MODELS, LIGER_FAMILIES, MODELS

MAX_STEPS = 150  # per round; limited by Llama's key-value cache and Qwen3's unused lengths
MAX_ERROR = {"cuda": 0.1, "cpu": 1e-3}  # between two whole models in bfloat16, and in float32


def list_variants(model, mode, device):
    has_liger = device == "cuda" and model in LIGER_FAMILIES and mode == "eager"
    return ["unpatched", "patched"] + ["liger"] * bool(
        has_liger and importlib.util.find_spec("liger_kernel")
    )


def apply_variant(variant, model, module):
    if variant == "patched":
        from primkey.primitives.torch import patch

        patch(module)
    elif variant == "liger":
        from liger_kernel import transformers as liger

        patch = getattr(liger, f"apply_liger_kernel_to_{LIGER_FAMILIES[model]}")
        patch(fused_linear_cross_entropy=False, model=module)


def compile_workload(torch, workload):
    torch._dynamo.config.recompile_limit = 64  # the blocks of a VAE have many shapes
    for block in workload.blocks:
        block.compile(dynamic=False)
    return workload.module if workload.blocks else torch.compile(workload.module, dynamic=False)


def measure_peak_mib(torch, device, run_step):
    """Return the peak size of the tensors in a step. On a CPU it counts only the step's own."""
    if device == "cpu":
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            run_step()
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        sizes = (event.nbytes() for event in events if event.name() == "[memory]")
        return max(itertools.accumulate(sizes)) / 2**20
    torch.cuda.reset_peak_memory_stats()
    run_step()
    torch.cuda.empty_cache()
    return torch.cuda.max_memory_allocated() / 2**20


def serve_timings(pipe, warmup_semaphore, options, model, mode, variant):
    """Reply once after the warm-up, then with the seconds per step for each requested count."""
    try:
        with warmup_semaphore:
            import torch

            torch.manual_seed(0)
            with torch.device(options.device):
                workload = MODELS[model](torch, options.device, options.small)
            apply_variant(variant, model, workload.module)
            call = compile_workload(torch, workload) if mode == "compiled" else workload.module
            synchronize = torch.cuda.synchronize if options.device == "cuda" else lambda: None
            workload.warm_up(call)
            first_output = workload.step(call).flatten()[:4096].float().tolist()

            def time_steps(steps):
                workload.reset()
                if steps > 1:  # a step that is timed alone is too long to need a warm-up
                    workload.step(call)
                synchronize()
                start = time.perf_counter()
                for _ in range(steps):
                    workload.step(call)
                synchronize()
                return (time.perf_counter() - start) / steps

            peak_mib = measure_peak_mib(torch, options.device, lambda: time_steps(1))
        if options.device == "cuda":
            # A step is often CPU-bound and cores differ in speed, so all variants use one core.
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        machine = (
            torch.cuda.get_device_name() if options.device == "cuda" else hardware.get_cpu_name()
        )
        setting = {"hardware": machine, "threads": torch.get_num_threads()}
        setting |= {"about": workload.description, "torch": str(torch.__version__)}
        pipe.send((setting, first_output, peak_mib))
        while steps := pipe.recv():
            pipe.send(time_steps(steps))
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


def receive_reply(pipe):
    reply = pipe.recv()
    if isinstance(reply, Exception):
        raise reply
    return reply


def summarize_rounds(rounds, variants=("unpatched", "patched")):
    """Return the median times and the speed-up, from each round's seconds for each variant."""
    samples = zip(variants, zip(*rounds, strict=True), strict=True)
    times = {f"{variant}_ms": 1e3 * statistics.median(seconds) for variant, seconds in samples}
    return times | {"speedup": times["unpatched_ms"] / times["patched_ms"]}


def compare_variants(pipes, options):
    """Return a row of results, given `pipes` to each variant of a model, by name."""
    replies, row = {}, {}
    for variant, pipe in pipes.items():
        try:
            replies[variant] = receive_reply(pipe)
        except RuntimeError as error:
            if variant != "liger":
                raise
            row["liger_failed"] = str(error).splitlines()[-1]
    pipes = [pipes[variant] for variant in replies]
    (setting, expected, _), (_, actual, _), *_ = replies.values()
    row |= {f"{variant}_peak_mib": round(reply[-1]) for variant, reply in replies.items()}
    error = max(abs(a - b) for a, b in zip(actual, expected, strict=True)) / max(map(abs, expected))
    if not error <= MAX_ERROR[options.device]:
        raise RuntimeError(f"the outputs differ by {error:.2g} of their largest value")

    def request_timing(pipe, steps):
        pipe.send(steps)
        return receive_reply(pipe)

    seconds_per_sample = options.seconds / options.rounds / len(pipes)
    # All variants run every request, so that they see the same sequence of inputs.
    step_seconds, *_ = (request_timing(pipe, 1) for pipe in pipes)
    steps = min(max(int(seconds_per_sample / step_seconds), 1), MAX_STEPS)
    rounds = [[request_timing(pipe, steps) for pipe in pipes] for _ in range(options.rounds)]
    return {**setting, "error": error, **row, **summarize_rounds(rounds, replies)}


def time_models(options):
    """Yield a row for each model and mode."""
    cases = [
        (model, mode)
        for mode in options.modes
        for model in options.models
        if mode == "eager" or model not in EAGER_ONLY_MODELS
    ]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    if options.device == "cuda":
        yield from time_cases(cases, options)
        return
    # Page faults would take most of a step and vary between steps, so malloc keeps freed memory.
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 40))
    for case in cases:
        yield from time_cases([case], options)


def time_cases(cases, options):
    """Warm up all of `cases` concurrently, and then yield the row of each."""
    context = workers.set_up_fork_server(
        options.device, "timm", "transformers.modeling_utils", "diffusers.models.modeling_utils"
    )
    warmup_semaphore, pipes, processes = context.Semaphore(options.jobs), {}, {}
    try:
        for case in cases:
            for variant in list_variants(*case, options.device):
                parent_pipe, child_pipe = context.Pipe()
                arguments = (child_pipe, warmup_semaphore, options, *case, variant)
                processes[parent_pipe] = context.Process(target=serve_timings, args=arguments)
                processes[parent_pipe].start()
                child_pipe.close()
                pipes.setdefault(case, {})[variant] = parent_pipe
        deadline = time.monotonic() + options.warm_limit
        timed_out = [
            pipe for pipe in processes if not pipe.poll(max(deadline - time.monotonic(), 0))
        ]
        for pipe in timed_out:
            processes[pipe].kill()
        for (model, mode), variant_pipes in pipes.items():
            try:
                if set(variant_pipes.values()) & set(timed_out):
                    raise RuntimeError(f"not warm within {options.warm_limit} s")
                row = compare_variants(variant_pipes, options)
            except (RuntimeError, EOFError, OSError) as error:
                row = {"failed": str(error) or "the worker process exited"}
            for pipe in variant_pipes.values():
                processes[pipe].kill()
            yield {"model": model, "mode": mode, **row}
    finally:
        for process in processes.values():
            process.kill()
            process.join()


def time_layers(options):
    """Yield the wall time of an eager inference call of each layer on a small tensor."""
    import torch

    import primkey.primitives.torch as primkey_nn

    image = (2, 8, 4, 4)
    layers = [("LayerNorm", (64,), (2, 64)), ("RMSNorm", (64,), (2, 64))]
    layers += [("GroupNorm", (2, 8), image), ("BatchNorm2d", (8,), image)]
    layers += [("InstanceNorm2d", (8,), image), ("LayerNorm", (768,), (8, 768))]
    for name, arguments, shape in layers:
        x, timers = torch.randn(shape, device=options.device), []
        for namespace in (torch.nn, primkey_nn):
            layer = getattr(namespace, name)(*arguments, device=options.device).eval()
            timers.append(timeit.Timer("layer(x)", globals={"layer": layer, "x": x}))
        with torch.no_grad():
            rounds = [[timer.timeit(200) / 200 for timer in timers] for _ in range(51)]
        times = summarize_rounds(rounds)
        yield {"model": f"{name} {'x'.join(map(str, shape))}", "mode": "eager", **times}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, modes = parser.add_argument, ["eager", "compiled"]
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--modes", nargs="+", choices=modes, default=modes)
    add("--layers", action="store_true", help="time single small layers instead")
    add("--json", type=Path, help="rewritten after each result")
    add("--jobs", type=int, default=8, help="processes that warm up at once")
    add("--warm-limit", type=float, default=3600, help="seconds; timeout of the warm-up")
    add("--seconds", type=float, default=2.5, help="spent timing each model and mode, at least")
    add("--rounds", type=int, default=5)
    add("--small", action="store_true", help="tiny models, to try this script; not for quoting")
    options, rows = parser.parse_args(), []
    for row in (time_layers if options.layers else time_models)(options):
        rows.append({"device": options.device, "small": options.small, **row})
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1) + "\n")
        times = "{unpatched_ms:9.4g} ms -> {patched_ms:9.4g} ms  {speedup:5.2f}x"
        times += "  peak {unpatched_peak_mib} -> {patched_peak_mib} MiB" * ("error" in row)
        times += "  Liger {liger_ms:.4g} ms, {liger_peak_mib} MiB" * ("liger_ms" in row)
        outcome = f"failed: {row['failed']}" if "failed" in row else times.format(**row)
        print(f"{row['model']:<24}{row['mode']:<9}{outcome}", flush=True)
    return any("failed" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
