"""Publishes a benchmark run, or prints tables of the norms' results.

    python tests/benchmarks/publish.py                              regenerate the docs' figures
    python tests/benchmarks/publish.py --store cuda build/bench/... store a run, then regenerate
    python tests/benchmarks/publish.py gpu.jsonl --compare tests/benchmarks/data/cuda/norms.csv
    python tests/benchmarks/publish.py random.jsonl --before old-random.jsonl

A FILE is a run log of `norms.py --json`, or a stored CSV file. Files of one GPU, or of one
thread count, count as one run. `--before` takes run logs, which need no peers: primkey's times in
them are compared with the peers' times in the other run logs.
"""

import argparse
import sys
from pathlib import Path

from harness import logs, performance_page, report, stored_runs, tables
from harness.results import PRIMKEY_NAMES, evaluate_record, read_results, select_timed


def get_machine_label(result):
    """Return the name of the GPU, or the core count of a CPU."""
    if result.threads:
        return f"{result.threads} core" + "s" * (result.threads > 1)
    return result.hardware


def read_files(paths):
    """Return the results in `paths`. If several files have a case, the last one counts."""
    results = [result for path in paths for result in read_results(path)]
    return list({(get_machine_label(result), result.key): result for result in results}.values())


def group_by_machine(results):
    groups = {}
    for result in sorted(results, key=lambda result: result.threads or 0):
        groups.setdefault(get_machine_label(result), []).append(result)
    return groups


def evaluate_with_later_peers(earlier_paths, later_paths):
    """Yield the results of the earlier run logs, with the peers' times of the later ones."""

    def read_records_by_key(paths):
        return {
            (get_machine_label(result := evaluate_record(record, run.header)), result.key): (
                record,
                run.header,
            )
            for run in map(logs.read_run, paths)
            for record in run.records
            if record["seconds"]
        }

    earlier_records = read_records_by_key(earlier_paths)
    for key, (later, header) in read_records_by_key(later_paths).items():
        if key in earlier_records:
            earlier, _ = earlier_records[key]
            seconds = {n: s for n, s in later["seconds"].items() if n not in PRIMKEY_NAMES}
            seconds |= {n: s for n, s in earlier["seconds"].items() if n in PRIMKEY_NAMES}
            combined = earlier | {"seconds": seconds, "preallocated": later["preallocated"]}
            yield evaluate_record(combined, header)


def format_failures(results):
    failed = [result for result in results if result.has_primkey_failure]
    return "\n".join(f"- primkey failed on `{result.name}`: {result.failed}" for result in failed)


def format_report(machine, results, earlier_results, row_count):
    """Yield the Markdown paragraphs that describe one machine's results."""
    yield f"## {machine}"
    yield tables.format_suites(results)
    yield "\n".join(f"- {line}" for line in report.format_metrics(results))
    versions = {machine: results}
    if earlier_results:
        before = {result.key: result for result in select_timed(earlier_results)}
        after = [result for result in select_timed(results) if result.key in before]
        versions = {"before": [before[result.key] for result in after], "after": after}
    yield tables.format_distribution(versions, "Run")
    yield tables.format_worst_cases(results, row_count)
    if random_results := [result for result in results if result.suite == "random"]:
        yield tables.format_interfaces(random_results)
        yield tables.format_memory_use(random_results, row_count)
    yield format_failures(results)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, add_mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("files", nargs="*", type=Path, metavar="FILE")
    add_mode("--store", choices=stored_runs.DEVICES, help="FILE is the directory of `make bench`")
    add_mode("--compare", nargs="+", metavar="FILE", help="the baseline for primkey's times")
    add_mode("--before", nargs="+", metavar="FILE", help="run logs of older code")
    add("--worst", type=int, default=10, metavar="N", help="the number of worst cases to list")
    arguments = parser.parse_args()
    if (arguments.store or arguments.compare or arguments.before) and not arguments.files:
        parser.error("--store, --compare and --before need a FILE")
    return arguments


def main():
    arguments = parse_arguments()
    if arguments.store:
        try:
            stored_runs.store_run(arguments.files[0], arguments.store)
        except stored_runs.IncompleteRunError as error:
            sys.exit(str(error))
    if arguments.store or not arguments.files:
        performance_page.update_pages()
        return
    results = read_files(arguments.files)
    if arguments.compare:
        print(tables.format_comparison(results, read_files(arguments.compare), arguments.worst))
        return
    earlier = {}
    if arguments.before:
        earlier = group_by_machine(evaluate_with_later_peers(arguments.before, arguments.files))
    for machine, machine_results in group_by_machine(results).items():
        paragraphs = format_report(machine, machine_results, earlier.get(machine), arguments.worst)
        print(*filter(None, paragraphs), sep="\n\n", end="\n\n")


if __name__ == "__main__":
    main()
