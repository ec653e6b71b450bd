"""Figures as ratios to a peer, measured in the same run, interleaved, on the same work.

A benchmark takes the `figure` fixture. Nothing here fails on a miss: figures are printed at the
end and written as JSON.
"""

import statistics
import time
from dataclasses import asdict, dataclass, field


def timed(action):
    """A contender that does `action` once and gives the seconds it took."""

    def contender():
        began = time.perf_counter()
        action()
        return time.perf_counter() - began

    return contender


def each_timed(action, times):
    """A contender that does `action` many times in a row and gives every one's seconds."""
    return lambda: [timed(action)() for _ in range(times)]


def interleave(contenders, rounds, warm_up=1):
    """Calls each contender once a round, beginning each round with a different one.

    A contender returns a sample or a list of them. Returns the samples by contender.
    """
    names = list(contenders)
    samples = {name: [] for name in names}
    for number in range(-warm_up, rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            taken = contenders[name]()
            if number >= 0:
                samples[name].extend(taken if isinstance(taken, list) else [taken])
    return samples


def proc_field(path, name):
    """A number from a `name: value` file under /proc. Memory is in KiB."""
    with open(f"/proc/{path}") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(f"{name}:"))


def summarise(samples):
    ordered = sorted(samples)
    return {
        "median": statistics.median(ordered),
        "p99": ordered[min(len(ordered) - 1, len(ordered) * 99 // 100)],
        "mean": statistics.fmean(ordered),
        "samples": len(ordered),
    }


@dataclass
class Figure:
    title: str
    value: float
    #: "x" for a ratio.
    unit: str = "x"
    at_most: float | None = None
    at_least: float | None = None
    #: What each contender measured, in `sample_unit`.
    contenders: dict = field(default_factory=dict)
    sample_unit: str = "s"
    #: The module of the benchmark that recorded it.
    source: str = ""

    @property
    def verdict(self):
        if self.at_most is not None:
            return f"{'met' if self.value <= self.at_most else 'MISSED'}: at most {self.at_most:g}"
        if self.at_least is not None:
            met = self.value >= self.at_least
            return f"{'met' if met else 'MISSED'}: at least {self.at_least:g}"
        return "no goal"

    def lines(self):
        yield f"{self.title}: {self.value:,.2f} {self.unit} ({self.verdict})"
        scale, unit = (1000, "ms") if self.sample_unit == "s" else (1, self.sample_unit)
        for name, found in self.contenders.items():
            median, p99 = found["median"] * scale, found["p99"] * scale
            yield f"    {name:<34} median {median:>11,.3f} {unit}   p99 {p99:>11,.3f} {unit}"


class Figures:
    def __init__(self):
        self.all = []

    def ratio(self, title, samples, of, to, by="median", **goal):
        """Records the `by` of contender `of` over that of `to`, with every contender's numbers.

        `goal` may hold `at_most`, `at_least` and `sample_unit`.
        """
        found = {name: summarise(taken) for name, taken in samples.items()}
        self.all.append(Figure(title, found[of][by] / found[to][by], contenders=found, **goal))

    def value(self, title, value, unit, **goal):
        """Records a figure that is not a ratio."""
        self.all.append(Figure(title, value, unit, **goal))

    def to_json(self):
        return [asdict(figure) | {"verdict": figure.verdict} for figure in self.all]
