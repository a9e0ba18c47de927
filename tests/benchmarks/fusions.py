"""Times each fusion, forward and backward, beside its floor, torch.compile and the specialists.

python tests/benchmarks/fusions.py --device cuda --json fusions.json
python tests/benchmarks/fusions.py --device cuda --fusions rope adaln --tokens 64 4096 --peers
python tests/benchmarks/fusions.py --device cpu --tokens 16 1024 --jobs 1

Each fusion has a process. All compile concurrently, and then take turns to time. A GPU's times are
device times of graph replays, on inputs rotated through four times the L2 cache, and `wall_us` is
that of an eager call. The floor is an elementwise copy of the bytes that must move.
"""

import argparse
import functools
import json
import os
import sys
import threading
from pathlib import Path

import torch
import torch._dynamo
import torch._functorch.config
from harness import hardware, timing, workers
from harness.fusion_workloads import FUSIONS
from harness.specialist_peers import FORWARD_ONLY_PEERS, SPECIALISTS

PEERS = ("eager", "compile", "quack", "flashinfer", "liger", "cudnn", "fla", "fla_fused")
MAX_ROTATIONS, MIN_CALLS_PER_GRAPH, ROUNDS = 16, 8, 7
MAX_ERROR = 0.05  # in the L2 norm, relative to float32; an FP8 value's own rounding is 0.03
# The goal is `factor * floor + 2 us`.
FLOOR_FACTORS = {"forward": 1.15, "backward": 1.3}


def make_inputs(fusion, tokens, options, seed=0):
    generator = torch.Generator(options.device).manual_seed(seed)
    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    return fusion.make_inputs(
        lambda *shape: torch.randn(shape, generator=generator, dtype=dtype, device=options.device),
        tokens,
    )


def bind_call(fusion, function, direction, inputs):
    """Return a function without arguments that runs one pass, and the gradients that it reads."""
    if direction == "forward":
        return functools.partial(function, **inputs), ()
    variables = {
        name: tensor.detach().requires_grad_()
        for name, tensor in inputs.items()
        if name not in fusion.constants
    }
    outputs = function(**inputs | variables)
    grads = [inputs["x"].roll(index + 1, -1).to(y.dtype) for index, y in enumerate(outputs)]
    grads = [torch.empty_like(y).copy_(grad) for y, grad in zip(outputs, grads, strict=True)]
    arguments = outputs, [*variables.values()], grads
    return functools.partial(torch.autograd.grad, *arguments, retain_graph=True), grads


def count_moved_bytes(fusion, direction, inputs):
    call, grads = bind_call(fusion, fusion.run_primkey, direction, inputs)
    unread = fusion.unsaved if direction == "backward" else ()
    tensors = [*(inputs[name] for name in inputs if name not in unread), *grads, *call()]
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def list_implementations(name, direction, options):
    fusion = FUSIONS[name]
    tuning = {"coordinate_descent_tuning": True} if options.device == "cuda" else None
    peers = {
        "eager": fusion.run_torch,
        "compile": torch.compile(fusion.run_torch, dynamic=False, fullgraph=True, options=tuning),
        **(SPECIALISTS.get(name, {}) if options.device == "cuda" else {}),
    }
    return {"primkey": fusion.run_primkey} | {
        peer: function
        for peer, function in peers.items()
        if peer in options.peers and (direction == "forward" or peer not in FORWARD_ONLY_PEERS)
    }


def check_implementation(fusion, function, direction, tokens, options):
    """Run `function` once, which compiles it, and compare it with PyTorch in float32."""
    wide_inputs = {n: t.float() for n, t in make_inputs(fusion, tokens, options).items()}
    expected = bind_call(fusion, fusion.run_torch, direction, wide_inputs)[0]()
    actual = bind_call(fusion, function, direction, make_inputs(fusion, tokens, options))[0]()
    for index, (result, reference) in enumerate(zip(actual, expected, strict=True)):
        error = (result.float() - reference.float()).norm() / reference.float().norm()
        if not error <= MAX_ERROR:
            raise ValueError(f"output {index} has a relative error of {error:.3g}")


def measure_case(fusion, implementations, direction, tokens, options):
    """Return the microseconds of each of `implementations` and of the floor."""
    moved_bytes = count_moved_bytes(fusion, direction, make_inputs(fusion, tokens, options))
    rotation_count = 1
    if options.device == "cuda":
        cache_bytes, _ = hardware.get_last_level_cache("cuda")
        rotation_count = min(-(-4 * cache_bytes // moved_bytes), MAX_ROTATIONS)
    input_sets = [make_inputs(fusion, tokens, options, seed) for seed in range(rotation_count)]
    calls = {
        name: [bind_call(fusion, function, direction, inputs)[0] for inputs in input_sets]
        for name, function in implementations.items()
    }
    copy_shape = (rotation_count, 2, moved_bytes // 128 * 16)
    buffers = torch.rand(copy_shape, device=options.device)
    calls["floor"] = [
        functools.partial(torch.abs, source, out=result) for result, source in buffers
    ]
    first_calls = {name: rotation[0] for name, rotation in calls.items()}
    if options.device == "cpu":
        for call in first_calls.values():
            call()  # it starts the threads
        pin = timing.pin_worker_threads
        return {"us": timing.measure_wall_times(first_calls, ROUNDS, 0.01, before_batch=pin)}
    for rotation in calls.values():
        for call in rotation:
            call()
    call_count = max(rotation_count, MIN_CALLS_PER_GRAPH)
    graphs = {name: timing.CapturedGraph(rotation, call_count) for name, rotation in calls.items()}
    return {
        "us": timing.measure_device_times(graphs, ROUNDS),
        "wall_us": timing.measure_wall_times(first_calls, 3, 0.002, torch.cuda.synchronize),
    }


def format_row(row):
    times = row["us"]
    if "primkey" not in times:
        return f"{row['fusion']:<18}{row['direction']:<9}{row['tokens']:>6}  {row['failed']}"
    goal = FLOOR_FACTORS[row["direction"]] * times["floor"] + 2
    peers = {name: time for name, time in times.items() if name in PEERS}
    misses = ["floor"] * (times["primkey"] > goal)
    misses += [name for name, time in peers.items() if times["primkey"] > 1.03 * time]
    return "  ".join(
        [
            f"{row['fusion']:<18}{row['direction']:<9}{row['tokens']:>6}",
            f"{times['primkey']:8.1f} us {times['primkey'] / times['floor']:5.2f}x floor",
            *(f"{name} {time / times['primkey']:.2f}x" for name, time in peers.items()),
            *(f"MISSES {name}" for name in misses),
            *(f"{name} failed: {reason}" for name, reason in row["failed"].items()),
        ]
    )


def run_fusion(name, options, compile_semaphore, compiled_barrier, timing_lock):
    """Compile and check every implementation of the fusion `name`, and then time them."""
    fusion, cases = FUSIONS[name], []
    torch._functorch.config.donated_buffer = False  # a backward pass is replayed
    torch._dynamo.config.recompile_limit = 64
    if options.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    with compile_semaphore:
        for direction in FLOOR_FACTORS if fusion.constants is not None else ["forward"]:
            for tokens in options.tokens:
                implementations, failures = list_implementations(name, direction, options), {}
                for peer, function in [*implementations.items()]:
                    try:
                        check_implementation(fusion, function, direction, tokens, options)
                    except Exception as error:  # a peer may be absent, or reject the problem
                        failures[peer] = f"{type(error).__name__}: {error}"[:200]
                        del implementations[peer]
                cases.append((direction, tokens, implementations, failures))
        torch.cuda.empty_cache()
    try:
        compiled_barrier.wait(options.compile_limit)
    except threading.BrokenBarrierError:
        print(f"{name}: timing although another process still compiles", file=sys.stderr)
    with timing_lock:
        for direction, tokens, implementations, failures in cases:
            row = {"fusion": name, "direction": direction, "tokens": tokens, "us": {}}
            if "primkey" in implementations:
                seconds = measure_case(fusion, implementations, direction, tokens, options)
                for field, times in seconds.items():
                    row[field] = {peer: round(time * 1e6, 2) for peer, time in times.items()}
            row["failed"] = failures
            print(format_row(row), flush=True)
            if options.json:
                rows = [*json.loads(options.json.read_text()), row]
                options.json.write_text("[" + ",\n".join(map(json.dumps, rows)) + "]\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--fusions", nargs="+", choices=FUSIONS, default=list(FUSIONS))
    add(
        "--tokens",
        nargs="+",
        type=int,
        help="multiples of 4; default: 16 and 16384, or 2048 on a CPU",
    )
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add("--json", type=Path, help="rewritten after each result")
    add("--jobs", type=int, default=os.cpu_count(), help="processes that compile at once")
    add("--compile-limit", type=float, help="seconds that a process waits for the others")
    options = parser.parse_args()
    options.tokens = options.tokens or [16, 16384 if options.device == "cuda" else 2048]
    if options.json:
        options.json.write_text("[]")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context = workers.set_up_fork_server(options.device)
    shared = context.Semaphore(options.jobs), context.Barrier(len(options.fusions)), context.Lock()
    processes = [
        context.Process(target=run_fusion, args=(name, options, *shared))
        for name in options.fusions
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return any(process.exitcode for process in processes)


if __name__ == "__main__":
    sys.exit(main())
