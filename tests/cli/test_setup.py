"""`setup`, `host` and `doctor` on the hosts' files. `tests/hosts` runs the hosts themselves."""

import json
import os
import shutil
import stat
import subprocess
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from runward import _native
from runward.cli.commands.setup import setup as setup_command
from runward.cli.hosts.host import ACTING_TOOLS
from runward.cli.hosts.known import judge_hosts
from support import RUNWARD
from support.mcp_client import serve
from support.shell import SHELL

HOSTS = ["claude", "codex", "gemini", "opencode"]
SETTINGS = {
    "claude": ".claude/settings.json",
    "codex": ".codex/config.toml",
    "gemini": ".gemini/settings.json",
    "opencode": ".config/opencode/opencode.json",
}
#: As people keep them: with comments, their own layout, and entries in the tables that we edit.
THEIRS = {
    "claude": '{\n\t"zeta": "é",\n\t"env": {"A": "1"},\n\t"permissions": {"ask": ["Read"]}\n}',
    "codex": '# mine\nmodel = "é"  # why\n\n[mcp_servers.other]\ncommand = "x"\n\n[tui]\na = 1\n',
    "gemini": '// mine\n{\n  "zeta": "é", /* why */\n  "mcpServers": {\n    "other": {}\n  }\n}\n',
    "opencode": '{\n    // mine\n    "zeta": "é",\n    "permission": {"bash": "ask"},\n}\n',
}
_OF_A_HOST = ("CLAUDE", "CODEX", "GEMINI", "OPENCODE", "RUNWARD_SHELL", "RUNWARD_OWNER", "XDG_")
each_host = pytest.mark.parametrize("name", HOSTS)
each_scope = pytest.mark.parametrize("scope", [[], ["--project"]], ids=["user", "project"])


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    """A home directory, with the current project inside it."""
    for name in list(os.environ):
        if name.startswith((*_OF_A_HOST, "BASH_ENV", "ZDOTDIR")):
            monkeypatch.delenv(name)
    user = tmp_path / "a user's"
    (user / "project/.git").mkdir(parents=True)
    monkeypatch.chdir(user / "project")
    monkeypatch.setenv("HOME", str(user))
    monkeypatch.setenv("SHELL", "/bin/bash")
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    monkeypatch.setattr("sys.argv", [RUNWARD])
    return user


def setup(*words):
    return CliRunner().invoke(setup_command, words, catch_exceptions=False).output


def refusal(*words):
    done = subprocess.run([RUNWARD, "setup", *words], capture_output=True, text=True)
    assert done.returncode and "Traceback" not in done.stderr
    return " ".join(done.stderr.split())


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def read(path):
    text = path.read_bytes().decode("utf-8-sig")
    return tomllib.loads(text) if path.suffix == ".toml" else json.loads(_native.read_jsonc(text))


def files(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def server(user, name):
    """Its command, and its state directory."""
    if name == "opencode":
        entry = read(user / SETTINGS[name])["mcp"]["runward"]
        return entry["command"], entry["environment"]["RUNWARD_HOME"]
    values = read(user / (".claude.json" if name == "claude" else SETTINGS[name]))
    entry = values["mcp_servers" if name == "codex" else "mcpServers"]["runward"]
    return [entry["command"], *entry["args"]], entry["env"]["RUNWARD_HOME"]


def as_the_host(user, name, line):
    """Runs a line by the host's route. As under Codex, it inherits no variable of ours."""
    env = {"HOME": str(user), "PATH": "/usr/bin:/bin"}
    settings = read(user / SETTINGS[name])
    if name == "claude":
        argv = [settings["env"]["CLAUDE_CODE_SHELL_PREFIX"], line]
    elif name == "codex":
        argv, env = ["bash", "-c", line], env | settings["shell_environment_policy"]["set"]
    elif name == "opencode":
        argv = [settings["shell"], "-c", line]
    else:
        put(user / "bin/gemini", '#!/bin/sh\nbash -c "$1"\n').chmod(0o755)
        env["PATH"] += f":{user}/bin"
        argv = ["bash", "-c", '. ~/.bashrc; gemini "$0"', line]
    return subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def commands():
    runs = json.loads(subprocess.check_output([RUNWARD, "ps", "--all", "--json"]))
    return [(run["shell_host"], run["title"]) for run in runs]


def finding(name):
    (found,) = (it for it in judge_hosts() if it.check == name)
    return f"{found.level}: {found.detail}"


@each_host
def test_a_command_becomes_a_run_under_the_limits_and_the_server_is_added(user, home, name):
    assert f"{name} is set up" in setup(name, "--max-processes", "20")
    assert server(user, name) == ([RUNWARD, "mcp", "--agent", "--sandbox"], str(home))

    done = as_the_host(user, name, "echo $0; exit 3")
    assert (done.returncode, done.stdout, done.stderr) == (3, "bash\n", "")
    assert commands() == [(name, "echo $0; exit 3")]
    done = as_the_host(user, name, "for _ in $(seq 30); do sleep 20 & done; wait")
    assert "over its limit (max_processes" in done.stderr

    setup(name, "--no-sandbox")
    assert server(user, name)[0] == [RUNWARD, "mcp", "--agent"]
    assert as_the_host(user, name, "echo ${RUNWARD_SHELL_MAX_PROCESSES-none}").stdout == "none\n"


@each_host
@each_scope
@pytest.mark.parametrize("form", ["absent", "plain", "from Windows"])
def test_it_can_be_tried_repeated_and_undone_to_the_byte(user, name, scope, form):
    if form != "absent":
        text = THEIRS[name] if form == "plain" else "\ufeff" + THEIRS[name].replace("\n", "\r\n")
        put(user / SETTINGS[name], text)
        put(user / ".bashrc", b"alias l=ls  # caf\xe9" + (b"\n" if form == "plain" else b""))
    before = files(user)

    planned = setup(name, *scope, "--dry-run").splitlines()
    assert files(user) == before
    said = setup(name, *scope).splitlines()
    assert [line for line in planned if line not in said] == [
        "Nothing was changed, because of --dry-run."
    ]

    after = files(user)
    assert "already set up" in setup(name, *scope)
    assert files(user) == after != before

    assert "no longer set up" in setup(name, *scope, "--undo")
    assert files(user) == before
    assert "was not set up" in setup(name, *scope, "--undo")


@each_host
def test_comments_order_mode_and_links_are_kept(user, name):
    real = put(user / "dotfiles" / Path(SETTINGS[name]).name, THEIRS[name])
    real.chmod(0o640)
    (user / SETTINGS[name]).parent.mkdir(parents=True)
    (user / SETTINGS[name]).symlink_to(real)
    setup(name)

    written = iter(real.read_text())
    assert all(character in written for character in THEIRS[name])
    assert "runward" in real.read_text()
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


def test_undo_keeps_what_the_user_has_changed_since(user):
    setup("claude")
    path = user / SETTINGS["claude"]
    values = read(path)
    values["env"]["MINE"] = "1"
    values["permissions"]["ask"].append("Read")
    path.write_text(json.dumps(values))

    setup("claude", "--undo")
    assert read(path) == {"env": {"MINE": "1"}, "permissions": {"ask": ["Read"]}}


def test_undo_keeps_a_space_that_the_user_has_put_in_a_value(user):
    path = put(user / SETTINGS["gemini"], '{"a": "bc"}')
    setup("gemini")
    path.write_text(path.read_text().replace('"bc"', '"b c"'))
    setup("gemini", "--undo")
    assert read(path) == {"a": "b c"}


def test_undo_names_a_set_up_that_still_applies():
    setup("claude", "--project")
    assert "Add --project" in setup("claude", "--undo")
    setup("claude")
    assert "Leave out --project" in setup("claude", "--undo", "--project")


@each_host
@pytest.mark.parametrize("damage", ['{"a": 1,, =', '{"a": "é"}'.encode("utf-16"), "[1]"])
def test_a_file_that_cannot_be_read_is_named_and_nothing_changes(user, name, damage):
    if (name, damage) == ("codex", "[1]"):
        damage = "mcp_servers = 1"
    put(user / SETTINGS[name], damage)
    before = files(user)

    said = refusal(name)
    assert SETTINGS[name] in said and "No file was changed" in said
    assert files(user) == before
    assert SETTINGS[name] in finding(name)


def test_a_read_only_file_or_a_strangers_server_stops_the_whole_set_up(user):
    servers = put(user / ".claude.json", '{"mcpServers": {"runward": {"command": "other"}}}')
    assert "not `runward mcp`" in refusal("claude")
    servers.write_text("{}")
    servers.chmod(0o400)
    assert "read-only" in refusal("claude")
    assert not (user / ".claude").exists()


def test_an_entry_that_the_user_added_keeps_its_options_and_comes_back(user, monkeypatch):
    text = (
        '[mcp_servers.runward]\ncommand = "runward"\nargs = ["mcp", "--workspace", "w"]\n'
        f'env = {{ RUNWARD_HOME = "{user}/state" }}\n'
    )
    path = put(user / SETTINGS["codex"], text)
    monkeypatch.delenv("RUNWARD_HOME")

    setup("codex")
    argv = [RUNWARD, "mcp", "--agent", "--sandbox", "--workspace", "w"]
    assert server(user, "codex") == (argv, f"{user}/state")
    setup("codex", "--undo")
    assert path.read_text() == text


@pytest.mark.parametrize("name", ["claude", "codex", "opencode"])
def test_the_users_own_route_still_gets_each_command(user, name):
    own = put(user / "own", '#!/bin/sh\nOWN=seen exec bash -c "${2-$1}"\n')
    own.chmod(0o755)
    start_up = json.dumps(str(put(user / "start-up", "OWN=seen\n")))
    texts = {
        "claude": json.dumps({"env": {"CLAUDE_CODE_SHELL_PREFIX": str(own)}}),
        "codex": f"[shell_environment_policy.set]\nBASH_ENV = {start_up}\n",
        "opencode": json.dumps({"shell": str(own)}),
    }
    before = read(put(user / SETTINGS[name], texts[name]))

    setup(name)
    setup(name)
    assert as_the_host(user, name, "echo $OWN").stdout == "seen\n"
    assert commands() == [(name, "echo $OWN")]
    setup(name, "--undo")
    assert read(user / SETTINGS[name]) == before


@each_host
def test_once_runward_has_moved_the_shell_works_and_doctor_says_so(user, monkeypatch, name):
    old = user / "old"
    old.mkdir()
    shutil.copy(RUNWARD, old)
    (old / "runward-shell").symlink_to(SHELL)
    monkeypatch.setattr("sys.argv", [str(old / "runward")])
    setup(name)
    shutil.rmtree(old)

    done = as_the_host(user, name, "echo $0; exit 3")
    assert (done.returncode, done.stdout, done.stderr) == (3, "bash\n", "")
    assert commands() == []
    assert f"{old}/runward is gone" in finding(name)

    monkeypatch.setattr("sys.argv", [RUNWARD])
    setup(name)
    as_the_host(user, name, "true")
    assert commands() == [(name, "true")]


@each_host
@each_scope
def test_doctor_says_what_goes_through_runward(user, monkeypatch, name, scope):
    assert list(judge_hosts()) == []
    trust = f'[projects."{user}/project"]\ntrust_level = "trusted"\n'
    put(user / SETTINGS[name], trust if name == "codex" else "{}")
    assert finding(name).startswith(
        "warning: its shell does not go through runward; it does not have runward's tools."
        f" Run `runward setup {name}`"
    )

    setup(name, *scope)
    if name == "gemini":
        assert "its shell does not go through runward" in finding(name)
        path = subprocess.check_output(["bash", "-c", '. ~/.bashrc; printf %s "$PATH"'], text=True)
        monkeypatch.setenv("PATH", path)
    assert finding(name).startswith("ok: its shell and its tools (sandboxed) go through runward")
    assert ("Inside its own sandbox" in finding(name)) == (name == "codex")

    monkeypatch.setenv("RUNWARD_HOME", str(user / "elsewhere"))
    assert "another state directory" in finding(name)


def test_doctor_knows_what_a_host_ignores_or_cannot_find(user):
    setup("codex", "--project")
    (user / ".codex").mkdir(exist_ok=True)
    assert "its shell does not go through runward" in finding("codex")

    setup("opencode")
    path = user / SETTINGS["opencode"]
    path.write_text(path.read_text().replace('"type"', '"enabled": false, "type"'))
    assert "does not have runward's tools" in finding("opencode")

    setup("claude")
    shutil.rmtree(user / ".claude/runward")
    assert "prefix, which is gone" in finding("claude")
    setup("claude")
    assert finding("claude").startswith("ok")


def test_an_entry_from_claude_mcp_add_is_brought_up_to_date(user):
    """Claude Code keeps it under the project's path, and prefers it to any other."""
    entry = {"type": "stdio", "command": "runward", "args": ["mcp", "--agent"], "env": {}}
    before = {"projects": {str(user / "project"): {"mcpServers": {"runward": entry}}}}
    path = put(user / ".claude.json", json.dumps(before))

    setup("claude")
    (project,) = read(path)["projects"].values()
    assert project["mcpServers"]["runward"]["args"] == ["mcp", "--agent", "--sandbox"]
    assert finding("claude").startswith("ok")
    setup("claude", "--undo")
    assert read(path) == before


def test_the_tools_that_hosts_must_ask_about_are_all_that_act():
    with serve("--agent") as client:
        tools = client.tools()
    acting = {name for name, it in tools.items() if not it["annotations"].get("readOnlyHint")}
    assert acting == set(ACTING_TOOLS)


def test_no_rule_is_loosened(user):
    rules = {"deny": ["mcp__runward__run_stop"], "allow": ["mcp__*"]}
    claude = put(user / SETTINGS["claude"], json.dumps({"permissions": rules}))
    setup("claude")
    asked = [f"mcp__runward__{tool}" for tool in ACTING_TOOLS if tool != "run_stop"]
    assert read(claude)["permissions"] == rules | {"ask": asked}

    opencode = put(user / SETTINGS["opencode"], '{"permission": "deny"}')
    setup("opencode")
    assert read(opencode)["permission"] == "deny"
    opencode.write_text('{"permission": "allow"}')
    setup("opencode")
    asked = {f"runward_{tool}": "ask" for tool in ACTING_TOOLS}
    assert list(read(opencode)["permission"].items()) == [("*", "allow"), *asked.items()]


CODEX_RULES = """\
prefix_rule(pattern=["ls"])
prefix_rule(pattern=["git", ["push", "reset"]], decision="forbidden", justification="mine")
prefix_rule(["curl"], "prompt")
for name in ["dd"]:
    prefix_rule(pattern=[name], decision="forbidden")
"""
OPENCODE_RULES = {"*": "ask", "git push*": "deny", "git * reset *": "deny", "cat *.env": "deny"}


@pytest.mark.parametrize("name", ["codex", "opencode"])
def test_the_tools_follow_the_hosts_rules_as_they_are_at_its_start(user, monkeypatch, name):
    setup(name)
    put(user / ".codex/rules/default.rules", CODEX_RULES)
    put(user / "project/opencode.json", json.dumps({"permission": {"bash": OPENCODE_RULES}}))
    assert ("default.rules:5" if name == "codex" else "cat *.env") in finding(name)

    monkeypatch.setenv("RUNWARD_HOST_RULES", name)
    with serve("--agent") as client:
        for verb in ("push", "reset"):
            said = client.refusal("run_start", command=f"cd . && git {verb} -h")
            assert f"{name}'s rule says deny for git {verb}" in said
        assert client.call("run_start", command="git --version && ls")["exit_code"] == 0
        if name == "codex":
            assert "approval_required" in client.refusal("run_start", command="curl --version")


def test_a_project_cannot_be_the_home_directory(user, monkeypatch):
    monkeypatch.chdir(user)
    assert "no project" in refusal("claude", "--project")


def test_any_host_can_be_started_with_no_file_changed(user):
    host = put(user / "agent", "#!/bin/sh\nbash -c 'echo one'\n/bin/bash -c 'echo two'\nexit 5\n")
    host.chmod(0o755)
    before = files(user)

    done = subprocess.run(
        [RUNWARD, "host", "--", host], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (5, "one\ntwo\n", "")
    assert sorted(commands()) == [("agent", "echo one"), ("agent", "echo two")]
    assert files(user) == before


def test_a_limit_given_to_runward_host_wins_over_that_of_a_set_up(user):
    setup("claude", "--max-processes", "20")
    prefix = read(user / SETTINGS["claude"])["env"]["CLAUDE_CODE_SHELL_PREFIX"]
    argv = [RUNWARD, "host", "--max-processes", "7", "--", prefix]
    assert subprocess.check_output([*argv, "echo $RUNWARD_SHELL_MAX_PROCESSES"]) == b"7\n"
