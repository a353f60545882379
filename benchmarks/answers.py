"""Seeded functions with effects or hidden state, each run by memguard and by plain datasets, and compared.

python -m benchmarks.answers [--cases 1000] [--first SEED]    the table; fails if any is silently wrong
python -m benchmarks.answers --only SEED                      one case, with its source and its reports

memguard is called through its public API. So that a few cheap rows still get several workers and tasks, three
cases in four move some private thresholds: see `answer_kernels.as_a_long_job`. The rest run as small jobs.
Probes and audits follow the clock, so a case on the edge may not end the same way each time.
"""

import argparse
import re
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import datasets

from benchmarks.answer_cases import case_for, control_for
from benchmarks.answer_kernels import Plain, guarded, play, warm_up
from benchmarks.answer_places import BATCH, PURE

EQUAL = "equal to plain: rows, files, variables and prints"
CHANGE = "explained by a listed change"
ERROR = "explained by a memguard error"
FRESH = "equal to plain with no cache, after an edit that datasets' cache misses"
PLAIN_FAILS = "plain datasets fails under num_proc, and ours equals its serial result"
VARIES = "plain datasets differs from run to run, and ours agrees with it wherever it does not"
HEARD_ONCE = "equal to plain, but what resumed rows printed or logged was heard on the first call alone"
WRONG = "SILENTLY WRONG"
ENDINGS = (EQUAL, CHANGE, ERROR, FRESH, HEARD_ONCE, PLAIN_FAILS, VARIES, WRONG)

# The only lines that excuse a difference, each for the kind that it speaks of.
_ABOUT_STATE = "as you named them|any state passes from shard to shard"
_ABOUT_EFFECTS = f"{_ABOUT_STATE}|what it did for them was not done again"
_ABOUT_BATCHES = "may depend on its batch|reused rows were made in batches"
_ABOUT_FAILED_BATCHES = "a batch that failed was split"
_ABOUT_LOGS = "not to each process's copies"
_AS_WRITTEN = "Runs as written"
_MORE_PLAYS = 4  # of the oracle, for a case whose processes may race
_LIBRARIES = (
    "torch cv2 h5py matplotlib.pyplot pandas requests scipy.io.wavfile sklearn.preprocessing soundfile"
)
_ASPECTS = ("error", "features", "rows", "objects", "files", "heard")


@dataclass(frozen=True)
class Verdict:
    ending: str
    why: str = ""
    workers: int = (
        0  # the fewest of any call that ran to its end; one where it was held to the kernel or to order
    )


def _line(pattern, lines):
    return next((line for line in lines if re.search(pattern, line)), "")


def _same_rows(got, want):
    return (got.rows, got.features) == (want.rows, want.features)


def _differing(got, want):
    return [aspect for aspect in _ASPECTS if getattr(got, aspect) != getattr(want, aspect)]


def _same(got, want):
    return not _differing(got, want)


def _differing_rows(got, want):
    ours, theirs = (set(zip(*(seen.rows[name] for name in sorted(seen.rows)))) for seen in (got, want))
    return sorted({row[1] for row in ours ^ theirs})  # the columns are key, n and value


def _describe(got, want):
    if got.features != want.features:
        return f"features {got.features}, not {want.features}"
    if got.rows != want.rows:
        rows = _differing_rows(got, want)
        return f"{len(rows)} rows differ, from row {rows[0]}" if rows else "rows are repeated or out of order"
    if got.files != want.files:
        names = sorted(
            name for name in {*got.files, *want.files} if got.files.get(name) != want.files.get(name)
        )
        return f"{len(names)} files differ, such as {names[0]}"
    if got.heard != want.heard:
        return f"{len(got.heard)} lines were heard, against {len(want.heard)}"
    return f"objects are {str(got.objects)[:40]}, not {str(want.objects)[:40]}"


def _excuse(case, got, want):
    """The line that bears on how `got` differs from `want`, if any does."""
    if (
        case.where == "log handler"
        and _differing(got, want) == ["objects"]
        and (line := _line(_ABOUT_LOGS, got.said))
    ):
        return line
    if _same_rows(got, want):
        return _line(_ABOUT_EFFECTS, got.said)
    if case.keeps_state:
        return _line(_ABOUT_STATE, got.said)
    if case.what != BATCH or got.features != want.features:
        return ""
    reach = max(case.arguments.get("batch_size", 1000), 150)
    if all(any(abs(n - bad) < reach for bad in case.bad_rows) for n in _differing_rows(got, want)):
        return _line(f"{_ABOUT_BATCHES}|{_ABOUT_FAILED_BATCHES}", got.said)
    return _line(_ABOUT_BATCHES, got.said)


def _is_only_heard_once(case, got, want, before):
    """Plain datasets starts again, and so says the first rows' lines in both calls."""
    aspect = "objects" if case.where in ("log handler", "log file") else "heard"
    if not got.resumed_rows or _differing(got, want) != [aspect]:
        return False
    ours, theirs, earlier = (Counter(getattr(seen, aspect)) for seen in (got, want, before))
    return ours <= theirs and theirs.keys() <= (ours + earlier).keys()


def _judge_call(case, number, calls, want, oracle):
    """For a call that differs. `oracle` plays the case again, with another `Plain`."""
    got = calls[number]
    if got.is_memguard_error:
        return Verdict(ERROR, got.message)
    if want.error and not got.error and case.stop_row in got.skipped:
        line = _line("failed, and were left out", got.said)
        return Verdict(CHANGE if line else WRONG, f"{line} Good rows of the same batches were among them.")
    if want.error not in ("", case.stop) and "num_proc" in case.arguments:
        serial = oracle(Plain(is_serial=True))[number]
        if _same(got, serial):
            return Verdict(PLAIN_FAILS, want.error)
    if got.error != want.error:
        return Verdict(WRONG, f"ended with {got.error or 'no error'}: {got.message[-200:]!r}")
    if excuse := _excuse(case, got, want):
        return Verdict(CHANGE, excuse)
    if _is_only_heard_once(case, got, want, calls[0]):
        return Verdict(HEARD_ONCE)
    plain = Plain()
    # A batch that may not be called again fails as a whole. All else must be as if those rows were not there.
    if case.arguments.get("batched") and any(set(call.skipped) - set(case.bad_rows) for call in calls):
        plain = Plain(also_left_out=tuple(call.skipped for call in calls))
        want = oracle(plain)[number]
        if _same(got, want) and (line := _line("failed, and were left out", got.said)):
            return Verdict(CHANGE, f"{line} Good rows of the same batches were among them.")
        if excuse := _excuse(case, got, want):
            return Verdict(CHANGE, excuse)
        if _is_only_heard_once(case, got, want, calls[0]):
            return Verdict(HEARD_ONCE)
    if number and case.edit and _same(got, oracle(replace(plain, cached=False))[number]):
        return Verdict(FRESH)
    if "num_proc" in case.arguments:
        plays = [want, *(oracle(plain)[number] for _ in range(_MORE_PLAYS))]
        racing = {aspect for play in plays for aspect in _differing(play, want)}
        if racing >= set(_differing(got, want)):
            return Verdict(VARIES)
    return Verdict(WRONG, f"call {number + 1}: {_describe(got, want)}")


def judge(case, folder, caller=guarded, verbose=False):
    """The first finished call that differs decides, since the next one starts from other objects."""

    def oracle(plain):
        seen = play(case, plain, folder / "plain")
        if case.stop == "KeyboardInterrupt" and "abruptly died" in seen[0].message:
            seen[0].error = case.stop  # which is how datasets words an interrupt in one of its processes
        return seen

    calls, wanted = play(case, caller, folder / "guarded"), oracle(Plain())
    if (
        "num_proc" not in case.arguments
        and [want.error for want in wanted] != [case.stop or "", ""][: case.calls]
    ):
        raise AssertionError(f"Plain datasets failed on seed {case.seed}: {[w.message for w in wanted]}")
    for got in calls if verbose else ():
        print(
            replace(
                got, rows=None, files=len(got.files), heard=len(got.heard), objects=str(got.objects)[:200]
            )
        )
    ran = [got for got in calls if not got.error and not _line("^Reused", got.notes)]
    workers = min((1 if _line(_AS_WRITTEN, got.notes) else got.workers for got in ran), default=0)
    verdict = Verdict(EQUAL)
    for number, (got, want) in enumerate(zip(calls, wanted)):
        if _same(got, want):
            continue
        if verdict.ending == EQUAL:
            verdict = _judge_call(case, number, calls, want, oracle)
        elif case.restarts and (later := _judge_call(case, number, calls, want, oracle)).ending == WRONG:
            verdict = later
    return replace(verdict, workers=workers)


def lost_workers(case, verdict, folder):
    """Whether it ran alone, where the same call with a function that uses only its row does not."""
    return verdict.workers < 2 <= judge(control_for(case), folder).workers


def is_tuning(folder):
    return judge(control_for(case_for(1)), folder).workers > 1


def _kind_of(line):
    return re.sub(
        r"\d[\d,]*", "N", re.sub(r"^[Tt]he function (uses|writes|calls|makes|starts|was) .*?\. ", "", line)
    )


def _print_counts(counts):
    for text, count in counts.most_common():
        print(f"    {count:5}  {text}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--only", type=int, metavar="SEED")
    parser.add_argument("--explained", action="store_true", help="also list the explained differences")
    asked = parser.parse_args()
    seeds = range(asked.first, asked.first + asked.cases) if asked.only is None else [asked.only]
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()  # it warns of each function that it cannot hash
    warm_up(_LIBRARIES.split())
    with tempfile.TemporaryDirectory() as name:
        if not is_tuning(Path(name)):
            sys.exit("A plainly pure function gets only one worker here, so the cases would show little.")
    began, reasons, pure, lost = time.monotonic(), {ending: Counter() for ending in ENDINGS}, 0, Counter()
    for case in map(case_for, seeds):
        if asked.only is not None:
            print(f"# {case}\n{case.source}\n# The edit:\n{case.edit_source}\n")
        with tempfile.TemporaryDirectory() as name:
            verdict = judge(case, Path(name), verbose=asked.only is not None)
            if case.what in PURE and case.is_long and case.engine != "kernel":
                pure += 1
                if lost_workers(case, verdict, Path(name)):
                    lost[f"{case.where}, {case.what}"] += 1
        if verdict.ending == WRONG:
            print(f"seed {case.seed}: {verdict.why} ({case})", flush=True)
        elif verdict.ending != EQUAL and asked.explained:
            print(f"  seed {case.seed}: {verdict.ending}: {verdict.why} ({case})", flush=True)
        reason = case.where if verdict.ending in (WRONG, FRESH, VARIES) else _kind_of(verdict.why)
        reasons[verdict.ending][reason.removeprefix("memguard: ")[:100]] += 1
    print(f"\n{len(seeds):,} cases in {time.monotonic() - began:.0f} s")
    for ending, counts in reasons.items():
        print(f"{counts.total():5}  {ending}")
        _print_counts(Counter({text: count for text, count in counts.items() if text}))
    print(f"{lost.total():5}  of {pure} pure functions in long jobs lost their workers")
    _print_counts(lost)
    return int(bool(reasons[WRONG]))


if __name__ == "__main__":
    sys.exit(main())
