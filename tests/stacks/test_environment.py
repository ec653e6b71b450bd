"""`runward exec` and `runward env`."""

import json
import shutil
import subprocess
import sys

import pytest

from support import RUNWARD
from support.stacks import IDLE, write_stack

VALUES = [
    *("it's", '"', "$(touch it-ran)", "`touch it-ran`", "'; touch it-ran; '", "a\nb\n", "\\"),
    *("", " * ", "!!", "~", "é\x1b[31m", "-n"),
]
PRINT = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


@pytest.mark.parametrize("shell", ["sh", "bash", "zsh"])
def test_what_env_prints_is_safe_to_eval(project, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    values = {f"V{n}": value for n, value in enumerate(VALUES)}
    odd = {'"A;touch it-ran"': "1", "RANDOM": "a[$(touch it-ran)]", "UID": "7"}
    odd |= {"ZLE_RPROMPT_INDENT": "path[$(touch it-ran)]", "ARGC": "1"}
    write_stack(project, web={"env": values | odd})

    line = f'set -e; eval "$({RUNWARD} env web)"; exec "$@"'
    done = subprocess.run([shell, "-c", line, shell, *PRINT], cwd=project, capture_output=True)
    assert json.loads(done.stdout).items() >= values.items()
    assert done.stderr.count(b"is left out") == len(odd)
    assert not (project / "it-ran").exists()


def test_exec_has_the_variables_of_the_stack_or_of_a_service(project, cli):
    (project / "api").mkdir()
    (project / ".env").write_text("A=1\n")
    write_stack(project, api={"cwd": "api", "port": "auto", "env": {"B": "2"}})
    with (project / "runward.toml").open("a") as file:
        file.write('[defaults.env]\nURL = ":${API_PORT}"\nOWN = "${PORT}"\n')

    port = json.loads(cli("env", "--json").stdout)["API_PORT"]
    echo = ["sh", "-c", 'echo "$A,$B,$URL,$OWN,${PWD##*/},$1"; exit 7', "sh", "--"]
    common = cli("exec", "--", *echo, code=7)
    assert (common.stdout, "OWN is left out" in common.stderr) == (
        f"1,,:{port},,project,--\n",
        True,
    )
    assert cli("exec", "api", "--", *echo, code=7).stdout == f"1,2,:{port},{port},api,--\n"

    assert "Put -- before" in cli("exec", "echo", "x", code=125).stderr
    assert "Did you mean api" in cli("exec", "apy", "--", "true", code=125).stderr
    cli("exec", "--", "no-such-program", code=127)
    assert cli("exec", "--", "sh", "-c", "yes | head -1").stderr.count("Broken pipe") == 0


def test_exported_ports_do_not_reach_another_checkout(project, cli, tmp_path):
    (other := tmp_path / "other").mkdir()
    for each in (project, other):
        (each / "Procfile").write_text(f"web: {IDLE}\n")
    ours = json.loads(cli("env", "web", "--json").stdout)
    inner = [RUNWARD, "env", "web", "--json", "--cwd", other]
    theirs = json.loads(cli("exec", "web", "--", *inner).stdout)
    assert theirs["PORT"] == theirs["WEB_PORT"] != ours["PORT"]
