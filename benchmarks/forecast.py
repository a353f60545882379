"""Forecasts against plain Dataset.map, metered from outside.

python -m benchmarks.forecast [--unseen] [--keep-truth] [--pasted] [--conditions] [NAME ...]
"""

import argparse
import collections
import gc
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from unittest import mock

from benchmarks.meter import LOADS, Meter, other_programs

FOLDER = Path(os.environ.get("MEMGUARD_BENCH_DIR") or Path(tempfile.gettempdir(), "memguard-benchmarks"))
ROOM = 3_000_000_000  # the profile's own limit, above what its process holds


def everything():
    from benchmarks import short_workloads, unseen_workloads, workloads

    return {**workloads.WORKLOADS, **short_workloads.WORKLOADS}, unseen_workloads.WORKLOADS


def subject(name):
    """The metered process. It does each task that it is sent, and answers with one line."""
    import datasets

    import memguard
    from memguard.core.machine.memory import tree_use
    from memguard.core.process.native import trim_heap

    datasets.disable_progress_bars()
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    tuned_on, unseen = everything()
    dataset, function, arguments = {**tuned_on, **unseen}[name](FOLDER / name)
    arguments = {**arguments, "load_from_cache_file": False}
    window = arguments.get("batch_size" if arguments.get("batched") else "writer_batch_size", 1000)
    first_rows = min(1000, len(dataset) // 10)
    answer = {"window": min(window or len(dataset), len(dataset)), "first_rows": first_rows}
    answer["row_bytes"] = input_bytes(dataset) / len(dataset)
    trim_heap()
    while True:
        print(json.dumps(answer), file=answers)
        task, _, room = sys.stdin.readline().strip().partition(" ")
        if task == "profile":
            report = memguard.profile(dataset, function, **arguments, memory_limit=tree_use() + int(room))
            answer = {**report.to_dict(), "has_plan": "Plan:" in repr(report)}
        elif task == "run":
            answer = shown_by_a_run(dataset, function, {**arguments, "memory_limit": tree_use() + int(room)})
        elif task == "trim":
            function = {**tuned_on, **unseen}[name](FOLDER / name)[1]  # without the state that it has gained
            gc.collect()
            trim_heap()
        elif task == "first":  # in a fork, to leave this process as it was for the real thing
            if (pid := os.fork()) == 0:
                dataset.select(range(first_rows)).map(function, **arguments)
                os._exit(0)
            answer = {"status": os.waitpid(pid, 0)[1]}
        elif task in ("plain", "pasted"):
            result = dataset.map(
                function, **{**arguments, **(report.plan.map_arguments() if task == "pasted" else {})}
            )
            answer = {"disk": sum(os.path.getsize(file["filename"]) for file in result.cache_files)}
        else:
            dataset.cleanup_cache_files()
            os._exit(0)


def shown_by_a_run(dataset, function, arguments):
    """The forecasts of a real run, as it shows them before its first chunk."""
    import memguard
    from memguard.mapping.run.job import Job

    shown, run = [], Job.run
    with mock.patch.object(Job, "run", lambda job: shown.append(job._context.planned) or run(job)):
        memguard.map(dataset, function, **arguments)
    return {"as_written": asdict(shown[0].written), "tuned": asdict(shown[0].tuned)}


def input_bytes(dataset):
    """Stored bytes, with the files that rows point to."""
    folder = Path(dataset.cache_files[0]["filename"]).parent.parent if dataset.cache_files else None
    files = [] if folder is None else [*folder.glob("clips/*"), *folder.glob("images/*")]
    return dataset.data.nbytes + sum(file.stat().st_size for file in files)


def measure(name, *tasks, load="quiet"):
    if not (FOLDER / name).exists():  # a process that has just made the data has a heap full of holes
        (FOLDER / name).mkdir(parents=True)
        measure(name)
    command = [sys.executable, "-m", "benchmarks.forecast", "--subject", name]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as process:
        facts, found = json.loads(process.stdout.readline()), []
        for task in tasks:
            with other_programs(load), Meter(process.pid, rest=10) as meter:
                print(task, file=process.stdin)
                answer = json.loads(process.stdout.readline())
            if task.startswith("run"):  # or the next task would work in what this one has freed
                print("trim", file=process.stdin)
                process.stdout.readline()
            found.append({**facts, **answer, "ram": meter.extra, "took": meter.seconds})
        process.communicate("\n")
    return found


def compare(name, keep_truth):
    file = FOLDER / name / "truth.json"
    if keep_truth and file.exists():
        (report,), truth = measure(name, f"profile {ROOM}"), json.loads(file.read_text())
    else:
        report, first, plain = measure(name, f"profile {ROOM}", "first", "plain")
        file.write_text(json.dumps(truth := {"first": first, "plain": plain}))
    plain, forecast = truth["plain"], report["as_written"]
    return {
        "name": name,
        "truth": plain["ram"],
        "error": forecast["extra_ram"]["expected"] / plain["ram"] - 1,
        "high": forecast["extra_ram"]["high"] / plain["ram"],
        "first": truth["first"]["ram"] * max(plain["window"] / plain["first_rows"], 1) / plain["ram"] - 1,
        "bytes": plain["row_bytes"] * plain["window"] / plain["ram"] - 1,
        "disk": forecast["disk"]["expected"] / plain["disk"] - 1 if plain["disk"] else None,
        "time": forecast["seconds"]["expected"] / plain["took"] - 1,
        "took": report["took"],
        "ram": report["ram"],
    }


def table(names, keep_truth):
    print(
        "| Workload | Truth, MB | memguard | `.high` / truth | First rows | Input bytes | Disk | Time | Profile |"
    )
    print("|---" * 9 + "|")
    rows = []
    for name in names:
        rows.append(row := compare(name, keep_truth))
        disk = "" if row["disk"] is None else f"{row['disk']:+.0%}"
        print(
            f"| {name} | {row['truth'] / 1e6:,.0f} | {row['error']:+.0%} | {row['high']:.2f} | {row['first']:+.0%} | "
            f"{row['bytes']:+.0%} | {disk} | {row['time']:+.0%} | {row['took']:.1f} s, {row['ram'] / 1e6:,.0f} MB |",
            flush=True,
        )

    def median(key):
        return statistics.median(abs(row[key]) for row in rows if row[key] is not None)

    print(
        f"| **Median, unsigned** | | {median('error'):.0%} | {median('high'):.2f} | {median('first'):.0%} | "
        f"{median('bytes'):.0%} | {median('disk'):.0%} | {median('time'):.0%} | {median('took'):.1f} s |"
    )
    each_holds = all(abs(row["error"]) <= 0.3 and row["high"] >= 1 and row["ram"] <= ROOM for row in rows)
    limits = {"error": 0.1, "high": 1.4, "disk": 0.1, "time": 0.3}
    return each_holds and all(median(key) <= most for key, most in limits.items())


def pasted(names):
    """Plan for half of what the last run found the call to need, and run that plan in plain datasets."""
    fitted = []
    for name in names:
        room = json.loads((FOLDER / name / "truth.json").read_text())["plain"]["ram"] // 2
        report, run = measure(name, f"profile {room}", "pasted")
        caveat = (
            "" if report["has_plan"] and "# Warning" not in report["plan"]["code"] else "; it had said so"
        )
        print(f"{name}: {run['ram'] / 1e6:,.0f} MB of {room / 1e6:,.0f} MB{caveat}", flush=True)
        fitted.append(run["ram"] <= room or caveat)
    return all(fitted)


def conditions(names, loads):
    """A run's forecasts of itself and of the call as written, against both. Each truth is measured under that load."""
    errors = collections.defaultdict(list)
    for name, load in itertools.product(names, loads):
        run, plain = measure(name, f"run {ROOM}", "plain", load=load)
        shown = []
        for way, truth in (("as_written", plain), ("tuned", run)):
            for figure, real, unit in (("extra_ram", truth["ram"], 1e6), ("seconds", truth["took"], 1)):
                told = run[way][figure]
                errors[load, way, figure].append(
                    (told["expected"] / real, told["low"] <= real <= told["high"])
                )
                shown.append(f"{told['expected'] / unit:,.1f} for {real / unit:,.1f}")
        print(name, load, *shown, sep="; ", file=sys.stderr, flush=True)
    print("| Machine | Forecast | Figure | Median error | Worst | Truth in the range |\n" + "|---" * 6 + "|")
    met = []
    for (load, way, figure), results in errors.items():
        ratios, inside = zip(*results)
        median = statistics.median(abs(ratio - 1) for ratio in ratios)
        worst = max(ratios, key=lambda ratio: max(ratio, 1 / ratio))
        print(
            f"| {load} | {way} | {figure} | {median:.0%} | {worst - 1:+.0%} | {sum(inside)} of {len(inside)} |"
        )
        met.append(median < (0.2 if figure == "seconds" else 0.05) and 0.5 < worst < 2)
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--unseen", action="store_true", help="the workloads written after tuning")
    parser.add_argument("--keep-truth", action="store_true", help="reuse the last run's plain measurements")
    parser.add_argument("--pasted", action="store_true", help="check plan.map_arguments() in plain datasets")
    parser.add_argument("--conditions", action="store_true", help="a run's own forecasts, quiet and busy")
    parser.add_argument("--subject", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--load", choices=LOADS, action="append", help="only this condition")
    given = parser.parse_args()
    if given.subject:
        return subject(given.names[0])
    os.environ["MEMGUARD_CACHE_DIR"] = str(FOLDER / "store")
    names = given.names or list(everything()[given.unseen])
    if given.conditions:
        return not conditions(names, given.load or LOADS)
    return 0 if (pasted(names) if given.pasted else table(names, given.keep_truth)) else 1


if __name__ == "__main__":
    sys.exit(main())
