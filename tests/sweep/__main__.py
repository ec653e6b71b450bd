"""Tries every fault at every point of each scenario, and checks what runward then says and does."""

import argparse
import gc
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import runward
from sweep import faults, ptrace
from sweep.faults import Case, Fault
from sweep.pool import Pool
from sweep.scenarios import SCENARIOS

#: Timing decides whether some calls are made, so each scenario is watched more than once.
SURVEYS = 2
#: The second fault of a pair comes within this many changes of the first.
PAIR_DISTANCE = 20
SHOWN = 3


def parse_options():
    listing = "\n".join(f"  {kind:12} {meaning}" for kind, meaning in faults.KINDS.items())
    parser = argparse.ArgumentParser(
        prog="python -m sweep",
        description=__doc__,
        epilog=f"scenarios:\n  {', '.join(SCENARIOS)}\n\nfaults:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help="by default, all")
    add("--match", type=re.compile, default="", metavar="REGEX", help="only cases that have this")
    add("--sample", type=int, metavar="N", help="only N cases, spread over scenarios and faults")
    add("--pairs", type=int, default=0, metavar="N", help="also N cases with two faults")
    add("--seed", type=int, default=1, help="chooses the sample and the pairs")
    add("--jobs", type=int, choices=(1, 2), default=1, help="cases at a time")
    add("--first", action="store_true", help="end at the first finding")
    add("--report", type=Path, metavar="FILE", help="write each case and its result here")
    add("--replay", type=Case.parse, metavar="CASE", help="run one case, and show all its steps")
    options = parser.parse_args()

    for name in [options.replay.scenario] if options.replay else options.scenarios:
        if name not in SCENARIOS:
            parser.error(f"no scenario is called {name!r}; there are {', '.join(SCENARIOS)}")
    if not ptrace.SUPPORTED:
        parser.error("the sweep needs Linux on x86-64")
    return options


def warm_up():
    """Does once what each caller would otherwise do first: imports, caches, compiling."""
    with tempfile.TemporaryDirectory() as home, runward.Supervisor(home) as sup:
        sup.list()
    import concurrent.futures.thread  # noqa: F401

    gc.freeze()


def sample(cases, count, chooser):
    """Takes from each scenario's faults in turn, so that a rare kind is not crowded out."""
    groups = defaultdict(list)
    for case in chooser.sample(cases, len(cases)):
        groups[case.scenario, case.faults[0].kind].append(case)
    rank = {case: at for group in groups.values() for at, case in enumerate(group)}
    chosen = set(sorted(rank, key=rank.get)[:count])
    return [case for case in cases if case in chosen]


def pairs(cases, count, chooser):
    firsts = [case for case in cases if case.faults[0].kind in ("kill", "torn", "freeze", "full")]
    for case in chooser.sample(firsts, min(count, len(firsts))):
        kind = chooser.choice(["kill", "kill", "freeze"])
        second = Fault(kind, f"+{chooser.randint(1, PAIR_DISTANCE)}")
        yield Case(case.scenario, (*case.faults, second))


class Sweep:
    def __init__(self, pool, options):
        self.pool, self.options = pool, options
        self.results = {}
        self.shown = Counter()
        self.known = 0

    def run(self):
        options, chooser = self.options, random.Random(self.options.seed)
        cases = [case for case in self.survey() if options.match.search(str(case))]
        self.known = len(cases)
        chosen = cases if options.sample is None else sample(cases, options.sample, chooser)
        print(f"{len(chosen):,} of {len(cases):,} cases to try", flush=True)

        self.try_all([*chosen, *pairs(cases, options.pairs, chooser)])
        self.try_all([case for case in chosen if self.is_missed(case)])

    def is_missed(self, case):
        return case in self.results and verdict(self.results[case]) == "not reached"

    def survey(self):
        """Finds the cases, by watching each scenario with no fault."""
        watched = []
        for name in self.options.scenarios or SCENARIOS:
            watched += [Case(name)] * SURVEYS
            watched += [Case(name, (Fault(kind, ""),)) for kind in faults.IN_PYTHON]

        found = set()
        for result in self.pool.run(watched):
            found.update(Case(result.case.scenario, (fault,)) for fault in result.possible)
            if result.findings:
                self.take(result)
        return sorted(found)

    def try_all(self, cases):
        def until_found():
            for case in cases:
                if self.options.first and self.shown:
                    return
                yield case

        for done, result in enumerate(self.pool.run(until_found()), 1):
            self.take(result)
            if done % 1000 == 0:
                print(f"{done:,} tried", flush=True)

    def take(self, result):
        self.results[result.case] = result
        for kind, detail in result.findings:
            group = (kind, result.case.scenario, *(fault.kind for fault in result.case.faults))
            self.shown[group] += 1
            if self.shown[group] <= SHOWN:
                print(f"FOUND {kind}: {detail}\n    make replay CASE={result.case}", flush=True)

    def summarize(self, seconds):
        results = self.results.values()
        made = [result.case for result in results if result.reached and result.case.faults]
        singles = [(case.scenario, *case.faults) for case in made if len(case.faults) == 1]
        print_table(Counter((scenario, fault.kind) for scenario, fault in singles))
        print_table(Counter((fault.role, fault.kind) for _, fault in singles))

        points = {(scenario, fault.point) for scenario, fault in singles}
        verdicts = Counter(map(verdict, results))
        print(
            f"\n{len(singles):,} of {self.known:,} single faults were made, at {len(points):,} "
            f"points, and {len(made) - len(singles):,} pairs, in {seconds:.0f} s"
        )
        if missed := verdicts.pop("not reached", 0):
            print(f"{missed:,} cases did not come to their point, which depends on timing")
        verdicts.pop("ok", 0)
        for kinds, count in verdicts.items():
            print(f"{count:,} FAILED with {kinds}")
        if not verdicts:
            print("the checker found nothing wrong")

        if report := self.options.report:
            report.parent.mkdir(parents=True, exist_ok=True)
            report.write_text("".join(f"{each.case}\t{verdict(each)}\n" for each in results))


def verdict(result):
    harms = ", ".join(kind for kind, _ in result.findings)
    return harms or ("ok" if result.reached else "not reached")


def print_table(counts):
    kinds = [kind for kind in faults.KINDS if any(kind == each for _, each in counts)]
    print("\n" + " " * 14, *(f"{kind:>6}" for kind in kinds))
    for row in dict.fromkeys(row for row, _ in counts):
        print(f"{row:14}", *(f"{counts[row, kind] or '':>{max(len(kind), 6)}}" for kind in kinds))


def replay(case):
    with Pool(verbose=True) as pool:
        (result,) = pool.run([case])
    for kind, detail in result.findings:
        print(f"FOUND {kind}: {detail}")
    print(verdict(result))
    return verdict(result) != "ok"


def main():
    options = parse_options()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.environ.pop("RUNWARD_FORCE_FALLBACK", None)
    warm_up()
    if options.replay:
        return replay(options.replay)

    began = time.monotonic()
    with Pool(options.jobs) as pool:
        sweep = Sweep(pool, options)
        try:
            sweep.run()
        finally:
            sweep.summarize(time.monotonic() - began)
    if not sweep.known:
        return "no case matches"
    return bool(sweep.shown)


if __name__ == "__main__":
    sys.exit(main())
