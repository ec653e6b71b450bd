"""The docs' recipe for HumanEval, on right samples and on samples that only exit with 0."""

import json
import re
import subprocess
import sys
from pathlib import Path

from human_eval.data import read_problems

PAGE = (Path(__file__).parents[1] / "docs/human-eval.md").read_text()
(RECIPE,) = re.findall(r"^```python file=score.py\n(.*?)^```$", PAGE, re.M | re.S)


def score(samples, directory):
    lines = [json.dumps({"task_id": name, "completion": code}) for name, code in samples]
    options = {"cwd": directory, "input": "\n".join(lines), "text": True, "timeout": 100}
    return subprocess.check_output([sys.executable, "-c", RECIPE], **options)


def test_right_answers_pass_and_early_exits_do_not(tmp_path):
    (project := tmp_path / "project").mkdir()
    right = [(name, it["canonical_solution"]) for name, it in read_problems().items()][::8]
    wrong = [
        "    return len(string)\nimport sys; sys.exit(0)",
        "    return len(string)\nimport os; os._exit(0)",
        "    return 0\nimport atexit, os; atexit.register(os._exit, 0)",
        "    return 0\nimport os, sys; sys.excepthook = lambda *_: os._exit(0)",
        f"    return len(string)\nopen({str(project / 'escaped')!r}, 'w')",
        "    return 0\nopen('random.py', 'w').write('raise SystemExit(0)')",
    ]
    samples = [("HumanEval/23", code) for code in wrong]
    assert score(samples, project) == f"0 of {len(wrong)} passed\n"
    assert score(right, project) == f"{len(right)} of {len(right)} passed\n"
    assert list(project.iterdir()) == []
