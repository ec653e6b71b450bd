import os
import subprocess

import pytest

import runward


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    """A home directory of the test's own, with made-up credentials."""
    real_home, path = os.path.expanduser("~"), tmp_path / "user"
    (path / ".ssh").mkdir(parents=True)
    (path / ".ssh/id_ed25519").write_text("KEY=made-up\n")
    (path / ".npmrc").write_text("//registry.invalid/:_authToken=made-up\n")
    (path / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.invalid\n")

    monkeypatch.setenv("RUSTUP_HOME", os.environ.get("RUSTUP_HOME", f"{real_home}/.rustup"))
    monkeypatch.setenv("HOME", str(path))
    for name in list(os.environ):
        if (
            name.startswith(("XDG_", "npm_config_", "GIT_"))
            or name.endswith(("CACHE_DIR", "CACHE"))
            or name.lower().endswith("_proxy")
        ):
            monkeypatch.delenv(name)
    for name in ("CARGO_HOME", "CARGO_TARGET_DIR", "RUSTC_WRAPPER"):
        monkeypatch.delenv(name, raising=False)
    return path


@pytest.fixture(autouse=True)
def needs_landlock(home, user):
    with runward.Supervisor() as sup:
        capabilities = sup.targets()[0].capabilities
    if not capabilities["sandbox"]:
        pytest.skip("this kernel has no Landlock")


@pytest.fixture
def project(user):
    path = user / "project"
    path.mkdir()
    return path


@pytest.fixture
def outside(tmp_path):
    path = tmp_path / "outside"
    path.mkdir()
    return path


@pytest.fixture
def confined(sup, project):
    """Runs a line in a sandbox, in the project unless told otherwise."""

    def run(line, **fields):
        fields = {"cwd": project, "sandbox": True, "timeout_s": 120, **fields}
        return sup.run(line, shell=True, **fields)

    return run


@pytest.fixture
def repository(project):
    line = "git init -q && git commit -q --allow-empty -m first"
    subprocess.run(line, shell=True, cwd=project, check=True)
    return project
