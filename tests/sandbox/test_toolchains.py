"""Real toolchains inside a sandbox with default settings, in a home that has no cache yet."""

import io
import json
import subprocess
import sys
import tarfile

import pytest

from sandbox.samples import JAVA, write_wheel
from support import eventually
from support.programs import require

POOL = """
import multiprocessing

if __name__ == "__main__":
    for method in ("fork", "forkserver", "spawn"):
        context = multiprocessing.get_context(method)
        with context.Manager() as manager, context.Pool(1) as pool:
            print(sum(pool.map(abs, manager.list([-1, -2]))))
"""

INTERFACES = """
import java.net.*;

public class Main {
    public static void main(String[] words) throws Exception {
        NetworkInterface.networkInterfaces().forEach(each -> System.out.println(each.getName()));
        // As Gradle does when it starts.
        new DatagramSocket(0).close();
    }
}
"""
STACK = """
[services.web]
command = "exec {python} -m http.server $PORT"
port = "auto"
ready_http = "/"
sandbox = true
timeout_s = 60
"""
TEST_OF_THE_STACK = """
import os, urllib.request

def test():
    assert urllib.request.urlopen(os.environ["URL"] + "/page").read() == b"served"
"""


@pytest.fixture
def works(confined):
    def run(line, **fields):
        done = confined(line, **fields)
        assert done.success, (done.stdout, done.stderr, done.error)
        return done.stdout.decode()

    return run


@pytest.fixture(params=[1, 2, 4, 6, 9])
def each_landlock(request, monkeypatch):
    """For the tools that move, link and truncate files, which the versions treat differently."""
    monkeypatch.setenv("RUNWARD_FORCE_LANDLOCK", str(request.param))


@pytest.fixture
def wheel(outside):
    return write_wheel(outside)


@pytest.mark.parametrize("place", ["worktree", "submodule"])
def test_git_commits(works, repository, outside, place):
    preparations = {
        "worktree": f"git worktree add -q {outside}/worktree",
        "submodule": f"git clone -q . {outside}/origin && "
        f"git -c protocol.file.allow=always submodule -q add {outside}/origin submodule",
    }
    subprocess.run(preparations[place], shell=True, cwd=repository, check=True)
    cwd = (outside if place == "worktree" else repository) / place

    line = (
        "echo 1 >file && git add file && git commit -qm second && git gc -q && git log --format=%s"
    )
    assert works(f"{line} && ! touch {repository}/beside", cwd=cwd) == "second\nfirst\n"


def test_gits_everyday_commands(each_landlock, works, repository, outside):
    subprocess.run(["git", "clone", "-q", "--bare", repository, outside / "origin"], check=True)
    steps = (
        "git branch -M main",
        "git checkout -qb topic && echo 1 >one && git add one && git commit -qm topic",
        "git checkout -q main && mkdir sub && echo 2 >two && git add two && git mv two sub/",
        "git commit -qm main && git checkout -q topic && git rebase -q main",
        "echo 3 >one && git stash -q && git stash pop -q && git checkout -q one",
        f"git remote add origin {outside}/origin && git fetch -q origin HEAD:refs/remotes/origin/a",
        "git checkout -q --track origin/a && git config branch.a.remote",
        "git worktree add -q linked topic && git -C linked commit -q --allow-empty -m linked",
        "git log --format=%s topic",
    )
    assert works(" && ".join(steps)).split() == ["origin", "linked", "topic", "main", "first"]


@pytest.mark.parametrize("writable", [[], ["@caches"]])
def test_uv_makes_an_environment_and_installs(works, user, wheel, writable):
    uv = require("uv")
    (user / ".cache/uv").mkdir(parents=True)
    line = f"{uv} venv -q -p {sys.executable} && {uv} pip install -q --offline -p .venv {wheel}"
    assert works(f"{line} && .venv/bin/sample", writable=writable) == "imported\nran\n"
    assert any((user / ".cache/uv").iterdir()) == bool(writable)


def test_uv_run_and_uvx(each_landlock, works, user, wheel):
    uv = require("uv")
    (user / ".config/uv").mkdir(parents=True)
    (user / ".config/uv/uv.toml").touch()
    env = {"UV_OFFLINE": "1", "UV_PYTHON": sys.executable}

    line = f"{uv} init -q --bare && {uv} add -q {wheel} && {uv} run -q sample"
    assert works(line, env=env) == "imported\nran\n"
    assert works(f"{uv} tool run -q --from {wheel} sample", env=env) == "imported\nran\n"


def test_a_venv_with_pip(works, wheel):
    line = f"{sys.executable} -m venv .venv && .venv/bin/pip install -q --no-index {wheel}"
    assert works(f"{line} && .venv/bin/sample") == "imported\nran\n"


def test_npm_installs_and_runs_a_script(works, user, project, outside):
    require("npm")
    files = {"package.json": '{"name": "sample", "version": "1.0.0"}', "index.js": "console.log(7)"}
    with tarfile.open(outside / "sample.tgz", "w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    (project / "package.json").write_text(json.dumps({"scripts": {"test": "node -r sample -e 0"}}))

    line = f"npm install -s --offline --no-audit {outside}/sample.tgz && npm test -s"
    assert works(line, no_network=True) == "7\n"
    assert works("npm ci -s --offline --no-audit && npm test -s", no_network=True) == "7\n"
    assert not (user / ".npm").exists()


def test_cargo_fetches_a_dependency_and_builds(each_landlock, works, user, project, outside):
    require("cargo")
    line = "cargo new -q --lib sample && cd sample && git add . && git commit -qm first"
    subprocess.run(line, shell=True, cwd=outside, check=True)
    (user / ".cargo").mkdir(exist_ok=True)
    (user / ".cargo/credentials.toml").write_text('[registry]\ntoken = "made-up"\n')
    (user / ".cargo/config.toml").write_text('[alias]\ngo = "run -q"\n')

    line = f"cargo init -q --vcs none && cargo add -q --git file://{outside}/sample && cargo go"
    refused = "! cat ~/.cargo/credentials.toml && ! echo >>~/.cargo/config.toml"
    assert works(f"{line} && {refused}", no_network=True) == "Hello, world!\n"
    assert not (user / ".cargo/git").exists()
    assert works("cargo go --offline") == "Hello, world!\n"
    assert "go" in works("cargo --list", cwd=outside).split()


def test_cargo_new_needs_no_repository(works):
    assert works(f"{require('cargo')} new -q app && cd app && cargo run -q") == "Hello, world!\n"


def test_java_compiles_and_makes_a_temporary_file(works, project):
    (project / "Main.java").write_text(JAVA)
    assert works(f"{require('javac')} Main.java && {require('java')} Main") == "written\n"


def test_java_and_node_list_the_machines_interfaces(works, project):
    (project / "Main.java").write_text(INTERFACES)
    assert "lo" in works(f"{require('java')} Main.java").split()
    assert works(f"{require('node')} -p 'os.networkInterfaces().lo[0].address'") == "127.0.0.1\n"


def test_headless_chromium_renders_a_page(works, project):
    (project / "page.html").write_text("<script>document.write(6 * 7 + '!')</script>")
    # Its own sandbox needs namespaces or privileges, which containers lack too.
    browser = f"{require('chromium')} --headless --no-sandbox --disable-gpu"
    line = f"{browser} --dump-dom file://$PWD/page.html"
    assert "42!" in works(line, no_network=True, leftovers="kill")


def test_pdb_on_a_terminal(sup, project):
    (project / "bug.py").write_text("answer = 6\nbreakpoint()\nprint(answer * 7)\n")
    run = sup.start(
        [sys.executable, "bug.py"], cwd=project, sandbox=True, stdin="pty", timeout_s=60
    )
    run.wait(30, until_output="Pdb")
    run.send("!answer = 7\ncontinue\n")
    assert run.wait().success
    assert b"49" in run.output()


def test_tests_against_a_whole_stack(sup, works, project):
    (project / "runward.toml").write_text(STACK.format(python=sys.executable))
    (project / "page").write_text("served")
    (project / "test_it.py").write_text(TEST_OF_THE_STACK)
    with sup.up(project) as stack:
        url = f"http://127.0.0.1:{stack.services['web'].status().port}"
        env = {"URL": url, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        assert "1 passed" in works(f"{sys.executable} -m pytest -q", env=env)


def test_pytest_with_its_temporary_files(works, project):
    (project / "test_it.py").write_text("def test(tmp_path): (tmp_path / 'file').touch()\n")
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    assert "1 passed" in works(f"{sys.executable} -m pytest -q", env=env)


def test_multiprocessing(works, project):
    (project / "pool.py").write_text(POOL)
    assert works(f"{sys.executable} pool.py") == "3\n3\n3\n"


def test_a_terminal_with_job_control_and_a_terminal_inside_it(sup, project):
    run = sup.start(["bash", "--norc"], cwd=project, sandbox=True, stdin="pty", timeout_s=60)
    run.send("stty size </dev/tty; script -qc tty /dev/null; echo $((6 * 7)); sleep 30\n")
    run.wait(30, until_output="42")
    eventually(lambda: any(process.command.startswith("sleep") for process in run.processes()))
    run.send(keys=["ctrl-c"])
    run.send("exit 3\n")
    assert run.wait().exit_code == 3
    assert b"24 80" in run.output()
    assert b"/dev/pts/" in run.output()
