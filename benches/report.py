"""Draws the chart and rewrites the tables of docs/performance.md, from docs/performance.json."""

import json
import re
from pathlib import Path
from statistics import mode

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
#: The title of a figure, and that of its panel.
PANELS = {
    "Cost a task beside every peer": "A batch, two at a time: cost a task",
    "Start to final status, against subprocess.run": "One run: start to final status",
    "Stop until acknowledged, against killpg and wait": "One stop, until acknowledged",
}
#: How the titles of the first table's figures begin.
HEADLINES = (
    "Batch of ",
    "`runward batch` of 10,000 /bin/true",
    "HumanEval",
    "Start to final status, against",
    "Stop until acknowledged",
    "PSS for each of 5,000",
)
#: The benchmarks whose other figures go under each heading.
GROUPS = {
    "Batches": ("batch", "streaming", "forgetting", "warm"),
    "Runs and stops": ("spawn", "stop", "endings", "input", "subprocess", "sandbox"),
    "The command line and services": ("cli", "shell", "services", "edits", "watching"),
    "Output and scale": ("output", "scale"),
    "MCP": ("agent", "mcp_stdio", "mcp_http"),
    "SSH and Ray": ("ssh", "ray"),
}


def number(value):
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def contenders_of(figure):
    scale, unit = (1000, "ms") if figure["sample_unit"] == "s" else (1, figure["sample_unit"])
    for name, found in figure["contenders"].items():
        yield f"{name} {number(found['median'] * scale)} ({number(found['p99'] * scale)}) {unit}"


def heading_of(figure):
    if figure["title"].startswith(HEADLINES):
        return "What matters most"
    return next(heading for heading, sources in GROUPS.items() if figure["source"] in sources)


def row_of(figure, usual_release):
    title = figure["title"]
    if figure["release"] != usual_release:
        title += f" (release {figure['release']})"
    unit = "\N{MULTIPLICATION SIGN}" if figure["unit"] == "x" else figure["unit"]
    return f"| {title} | {number(figure['value'])} {unit} | {'; '.join(contenders_of(figure))} |"


def tables(report):
    machine = "{cpus} {architecture} CPUs, {kernel} and Python {python}".format(**report["machine"])
    release = mode(figure["release"] for figure in report["figures"])
    yield f"These figures are of the manylinux wheel of release {release}, on {machine}."
    for heading in ("What matters most", *GROUPS):
        yield f"\n## {heading}\n\n| Figure | Result | Medians (p99) |\n|---|---|---|"
        yield from (
            row_of(each, release) for each in report["figures"] if heading_of(each) == heading
        )


def chart(report):
    figures = {figure["title"]: figure["contenders"] for figure in report["figures"]}
    heights = [len(figures[title]) for title in PANELS]
    drawing = Figure(figsize=(7.5, 1.6 + 0.3 * sum(heights)), layout="constrained")
    panels = drawing.subplots(len(PANELS), sharex=True, height_ratios=heights)
    for panel, (title, caption) in zip(panels, PANELS.items(), strict=True):
        costs = sorted((found["median"] * 1000, name) for name, found in figures[title].items())
        for row, (cost, name) in enumerate(costs):
            panel.plot(cost, row, "o", color="#0b63c4" if name == "runward" else "#777777")
            panel.annotate(number(cost), (cost, row), (7, -3.5), textcoords="offset points")
        panel.set_yticks(range(len(costs)), [name for _, name in costs])
        panel.set(xscale="log", ylim=(len(costs) - 0.4, -0.6))
        panel.set_title(caption, loc="left", fontsize=11)
        panel.grid(axis="y", color="#eeeeee")
        panel.margins(x=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].xaxis.set_major_formatter("{x:g}")
    panels[-1].set_xlabel("median milliseconds, on a log scale: further left is faster")
    return drawing


def main():
    report = json.loads((DOCS / "performance.json").read_text())
    page = DOCS / "performance.md"
    rows = "\n".join(tables(report))
    marked = r"(?s)(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)"
    page.write_text(re.sub(marked, lambda _: f"{rows}\n", page.read_text()))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "runward"}):
        chart(report).savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
