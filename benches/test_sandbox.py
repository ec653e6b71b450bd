"""What the sandbox costs: for a task, for one run beside its peers, and for ordinary work."""

import io
import json
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

import peers
import runward
from harness import each_timed, interleave, timed

TASKS = 3000
PACKAGES, FILES_IN_A_PACKAGE = 40, 50
#: Ordinary work may take this many times as long as it does unconfined.
MOST = 1.3
GIT = ["git", "-c", "user.name=Bench", "-c", "user.email=bench@example.invalid"]


@pytest.fixture
def top():
    """In the home directory, where runward's state is by default.

    To hide a state directory that is in `/tmp`, a sandbox needs a rule for each other entry there.
    """
    with tempfile.TemporaryDirectory(prefix=".runward-bench-", dir=Path.home()) as path:
        yield Path(path)


@pytest.fixture
def sup(top, monkeypatch):
    monkeypatch.setenv("RUNWARD_HOME", str(top / "state"))
    with runward.Supervisor() as supervisor:
        yield supervisor


@pytest.fixture
def project(top):
    path = top / "project"
    path.mkdir()
    return path


@pytest.fixture
def against_unconfined(figure, sup, project):
    """Times a command in a sandbox and outside one. `prepare` is called before each, untimed."""

    def compare(title, argv, rounds, prepare=lambda: None, at_most=MOST, **fields):
        def contender(sandbox):
            def action():
                done = sup.run(argv, cwd=project, sandbox=sandbox, timeout_s=120, **fields)
                assert (done.success, done.denied) == (True, None), done.stderr

            def prepared():
                prepare()
                return timed(action)()

            return prepared

        samples = interleave({"sandboxed": contender(True), "plain": contender(False)}, rounds)
        title = f"{title} in a sandbox, against unconfined"
        figure.ratio(title, samples, "sandboxed", "plain", at_most=at_most)

    return compare


def write_tree(top, directories, files, text):
    for directory in range(directories):
        (top / f"d{directory}").mkdir(exist_ok=True)
        for file in range(files):
            (top / f"d{directory}/f{file}").write_text(f"{text} {directory} {file}\n" * 100)


def test_a_task(figure, rounds, sup, project):
    def per_task(**fields):
        def action():
            batch = sup.start_batch([peers.ARGV] * TASKS, concurrency=2, cwd=project, **fields)
            assert batch.wait().succeeded == TASKS

        return lambda: timed(action)() / TASKS

    samples = interleave({"sandboxed": per_task(sandbox=True), "plain": per_task()}, rounds(5))
    title = "Cost a sandboxed task, against a plain one"
    figure.ratio(title, samples, "sandboxed", "plain", at_most=1.15)


def test_a_scratch_task(figure, rounds, sup, project):
    tasks = [peers.ARGV] * (TASKS // 5)

    def per_task(**fields):
        def action():
            batch = sup.start_batch(tasks, concurrency=2, cwd=project, **fields)
            assert batch.wait().succeeded == len(tasks)

        return lambda: timed(action)() / len(tasks)

    contenders = {
        "sandboxed, with scratch": per_task(sandbox=True, scratch=True),
        "sandboxed": per_task(sandbox=True),
        "with scratch": per_task(scratch=True),
        "plain": per_task(),
    }
    samples = interleave(contenders, rounds(5))
    title = "Cost a sandboxed task with scratch, against a plain one"
    figure.ratio(title, samples, "sandboxed, with scratch", "plain", at_most=1.5)


def test_a_run(figure, rounds, sup, project):
    sandlock = pytest.importorskip("sandlock")
    if not peers.is_installed("bwrap"):
        pytest.skip("bubblewrap is not installed")

    # Each is given the nearest that it has to the same confinement of files and processes.
    # Bubblewrap is spared a network namespace, which is slow to make.
    wrapped = [
        *("bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"),
        *("--tmpfs", Path.home(), "--bind", project, project),
        *("--unshare-pid", "--cap-drop", "ALL", *peers.ARGV),
    ]
    system = [path for path in ("/usr", "/lib", "/lib64", "/bin", "/etc") if Path(path).exists()]

    def runs(argv, **fields):
        def action():
            assert sup.start(argv, cwd=project, **fields).wait().success

        return each_timed(action, 20)

    def under_sandlock():
        box = sandlock.Sandbox(fs_readable=system, fs_writable=[str(project)], cwd=str(project))
        assert box.run(peers.ARGV).success

    contenders = {
        "sandboxed": runs(peers.ARGV, sandbox=True),
        "under bubblewrap": runs(wrapped),
        "under sandlock": each_timed(under_sandlock, 20),
        "plain": runs(peers.ARGV),
    }
    samples = interleave(contenders, rounds(20))
    for peer in ("bubblewrap", "sandlock"):
        title = f"A sandboxed run, against the same under {peer}"
        figure.ratio(title, samples, "sandboxed", f"under {peer}", at_most=1)


def test_a_commit(against_unconfined, rounds, project):
    write_tree(project, 20, 50, "first")
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        subprocess.run([*GIT, *step], cwd=project, check=True)
    edits = iter(range(10**6))

    against_unconfined(
        "A commit of 10 files among 1,000",
        [*GIT, "-c", "gc.auto=0", "commit", "-qam", "more"],
        rounds(60),
        prepare=lambda: write_tree(project, 5, 2, f"edit {next(edits)}"),
    )


def test_npm_ci(against_unconfined, rounds, project):
    if not peers.is_installed("npm"):
        pytest.skip("npm is not installed")
    names = [f"package-{number}" for number in range(PACKAGES)]
    for name in names:
        files = {f"lib/{n % 5}/{n}.js": f"// {name} {n}\n" * 200 for n in range(FILES_IN_A_PACKAGE)}
        files["package.json"] = json.dumps({"name": name, "version": "1.0.0"})
        with tarfile.open(project / f"{name}.tgz", "w:gz") as archive:
            for path, text in files.items():
                entry = tarfile.TarInfo(f"package/{path}")
                entry.size = len(text)
                archive.addfile(entry, io.BytesIO(text.encode()))
    dependencies = {name: f"file:{name}.tgz" for name in names}
    (project / "package.json").write_text(json.dumps({"dependencies": dependencies}))

    options = ["--offline", "--no-audit", "--no-update-notifier", f"--cache={project}/cache"]
    options.append(f"--userconfig={project}/npmrc")
    locking = ["npm", "install", "-s", "--package-lock-only", *options]
    subprocess.run(locking, cwd=project, check=True)
    against_unconfined(
        f"`npm ci` of {PACKAGES * FILES_IN_A_PACKAGE:,} files",
        ["npm", "ci", *options],
        rounds(7),
        prepare=lambda: shutil.rmtree(project / "node_modules", ignore_errors=True),
    )


def test_a_cargo_build(against_unconfined, rounds, project):
    if not peers.is_installed("cargo"):
        pytest.skip("cargo is not installed")
    libraries = [f"part{number}" for number in range(4)]
    for name in (*libraries, "."):
        kind = ["--name", "whole"] if name == "." else ["--lib"]
        subprocess.run(["cargo", "init", "-q", "--vcs=none", *kind, name], cwd=project, check=True)
    with (project / "Cargo.toml").open("a") as manifest:
        manifest.writelines(f'{name} = {{ path = "{name}" }}\n' for name in libraries)

    against_unconfined(
        "A cargo build of 5 crates",
        ["cargo", "build", "-q", "--offline", "--target-dir", "target"],
        rounds(10),
        prepare=lambda: shutil.rmtree(project / "target", ignore_errors=True),
    )


def test_reading(against_unconfined, rounds, project):
    write_tree(project, 100, 100, "text")
    argv = ["grep", "-rL", "text", *["."] * 5]
    against_unconfined("Reading 50,000 files", argv, rounds(15), at_most=1.1)
