"""The four hosts: how each is configured, started headless, and asked to run a command.

Each gets a user's settings first: a rule that denies `mkfifo`, a hook, and another MCP server.
"""

import json
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import tomlkit

from hosts.model import Anthropic, Call, Google, Model, Responses
from support import processes

HERE = Path(__file__).parent
MODULES = HERE / "node_modules"
RUNWARD = Path(sys.executable).with_name("runward")
OTHER_SERVER = [sys.executable, "-S", str(HERE / "other_server.py")]
#: Starts a program as a new terminal would.
TERMINAL = ["bash", "-c", '[ ! -e ~/.bashrc ] || . ~/.bashrc; exec "$@"', "bash"]
PATIENCE_S = 60
KEY = "not-a-key"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


class Host:
    """A fresh home and project. Between `start` and `finish`, the test plays the model."""

    def __init__(self, root):
        self.root = root
        self.home, self.project, self.state = root / "a user", root / "project", root / "state"
        self.hook_mark = root / "the-hook-ran"
        self.model = Model(self.dialect)
        self.process = None
        self.program_of_runward = RUNWARD

        programs = root / "bin"
        for folder in (self.home, self.project, programs, root / "tmp"):
            folder.mkdir()
        (programs / self.name).symlink_to(self.program())
        (programs / "node").symlink_to(shutil.which("node"))
        self.env = {
            "HOME": str(self.home),
            "PATH": f"{programs}:/usr/bin:/bin",
            "SHELL": "/bin/bash",
            "TMPDIR": str(root / "tmp"),
        }
        subprocess.run(["git", "init", "-q"], cwd=self.project, env=self.env, check=True)
        self.configure()

    def runward(self, *words):
        """Only runward is told where its state is. A host has to learn that from set-up."""
        env = self.env | {"RUNWARD_HOME": str(self.state)}
        options = {"cwd": self.project, "capture_output": True, "text": True, "timeout": PATIENCE_S}
        done = subprocess.run([*TERMINAL, self.program_of_runward, *words], env=env, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, *options, before=()):
        """Returns the model's first request."""
        with open(self.root / "said", "w") as said:
            self.process = subprocess.Popen(
                [*TERMINAL, *before, self.name, *self.arguments(), *options],
                cwd=self.project,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=said,
                stderr=said,
                start_new_session=True,
            )
        return self._next_request()

    def said(self):
        return (self.root / "said").read_text(errors="replace")

    def _next_request(self):
        deadline = time.monotonic() + PATIENCE_S
        while True:
            try:
                return self.model.requests.get(timeout=0.2)
            except queue.Empty:
                assert self.process.poll() is None and time.monotonic() < deadline, self.said()

    def call(self, call):
        """What the model reads as the result."""
        self.model.answers.put(call)
        result = self.dialect.last_result(self._next_request())
        print(call, "->", result)
        return result if isinstance(result, str) else json.dumps(result)

    def run(self, command):
        return self.call(self.shell_call(command))

    def use(self, server, tool, **arguments):
        return self.call(Call(self.tool_name(server, tool), arguments))

    def finish(self):
        self.model.answers.put(None)
        self.process.wait(PATIENCE_S)

    def kill(self):
        """KILL, to the host and to the copy of itself that it may have started."""
        line = processes.command_line(self.process.pid)
        for pid in processes.descendants(self.process.pid):
            is_child = (processes.stat(pid) or [0, 0])[1] == str(self.process.pid)
            if is_child and processes.command_line(pid).endswith(line.partition(" ")[2]):
                os.kill(pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()

    def close(self):
        if self.process and self.process.poll() is None:
            self.kill()
        self.model.close()

    def edit(self, path, **values):
        old = json.loads(path.read_text()) if path.exists() else {}
        write(path, json.dumps(old | values, indent=2))


class Claude(Host):
    name, dialect = "claude", Anthropic

    def program(self):
        return MODULES / "@anthropic-ai/claude-code-linux-x64/claude"

    def configure(self):
        self.env |= {
            "ANTHROPIC_BASE_URL": self.model.url,
            "ANTHROPIC_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            # As with Anthropic's own address.
            "ENABLE_TOOL_SEARCH": "true",
            # Or it refuses root the mode that asks nothing.
            "IS_SANDBOX": "1",
        }
        hook = {"type": "command", "command": f"cat >{self.hook_mark}"}
        self.settings = self.home / ".claude/settings.json"
        self.edit(
            self.settings,
            permissions={"deny": ["Bash(mkfifo:*)"]},
            hooks={"PreToolUse": [{"matcher": "Bash", "hooks": [hook]}]},
        )
        other = {"command": OTHER_SERVER[0], "args": OTHER_SERVER[1:]}
        self.edit(self.home / ".claude.json", mcpServers={"other": other})

    def arguments(self):
        return ["-p", "go", "--permission-mode", "bypassPermissions"]

    def shell_call(self, command):
        return Call("Bash", {"command": command})

    def tool_name(self, server, tool):
        return f"mcp__{server}__{tool}"

    def run_and_stop(self, command, wait_until_started):
        started = self.call(Call("Bash", {"command": command, "run_in_background": True}))
        wait_until_started()
        self.call(Call("TaskStop", {"task_id": re.search(r"ID: (\w+)", started)[1]}))

    def allow_tools_in_project(self):
        self.edit(
            self.project / ".claude/settings.local.json", permissions={"allow": ["mcp__runward"]}
        )

    def use_own_sandbox(self):
        self.edit(self.settings, sandbox={"enabled": True, "failIfUnavailable": True})


class Codex(Host):
    name, dialect = "codex", Responses
    mode = "danger-full-access"
    approves_everything = "--dangerously-bypass-approvals-and-sandbox"

    def program(self):
        return next(MODULES.glob("@openai/codex-linux-x64/vendor/*/bin/codex"))

    def configure(self):
        self.env["SCRIPTED_KEY"] = KEY
        self.settings = self.home / ".codex/config.toml"
        provider = {"name": "scripted", "base_url": self.model.url, "env_key": "SCRIPTED_KEY"}
        other = {"command": OTHER_SERVER[0], "args": OTHER_SERVER[1:], "required": True}
        hook = {"type": "command", "command": f"cat >{self.hook_mark}"}
        settings = {
            "model": "gpt-5.5",
            "model_provider": "scripted",
            "model_providers": {"scripted": provider | {"wire_api": "responses"}},
            "mcp_servers": {"other": other},
            "hooks": {"PreToolUse": [{"hooks": [hook]}]},
            "projects": {str(self.project): {"trust_level": "trusted"}},
        }
        write(self.settings, tomlkit.dumps(settings))
        self.rules = self.home / ".codex/rules/mine.rules"
        write(self.rules, 'prefix_rule(pattern = ["mkfifo"], decision = "forbidden")\n')

    def arguments(self):
        options = ["--skip-git-repo-check", "--dangerously-bypass-hook-trust"]
        return ["exec", *options, "-s", self.mode, "go"]

    def shell_call(self, command):
        return Call("exec_command", {"cmd": command, "yield_time_ms": 30_000})

    def tool_name(self, server, tool):
        return f"mcp__{server}.{tool}"

    def use(self, server, tool, **arguments):
        return self.call(Call(tool, arguments, f"mcp__{server}"))

    def run_and_stop(self, command, wait_until_started):
        started = self.call(Call("exec_command", {"cmd": command, "tty": True, "yield_time_ms": 1}))
        wait_until_started()
        session = int(re.search(r"session ID (\d+)", started)[1])
        self.call(Call("write_stdin", {"session_id": session, "chars": "\x03"}))

    def allow_tools_in_project(self):
        path = self.project / ".codex/config.toml"
        write(path, path.read_text().replace('_mode = "writes"', '_mode = "approve"'))

    def use_own_sandbox(self):
        self.mode = "workspace-write"


class Gemini(Host):
    name, dialect = "gemini", Google

    def program(self):
        return MODULES / "@google/gemini-cli/bundle/gemini.js"

    def configure(self):
        self.env |= {"GOOGLE_GEMINI_BASE_URL": self.model.url, "GEMINI_API_KEY": KEY}
        self.settings = self.home / ".gemini/settings.json"
        self.security = {
            "auth": {"selectedType": "gemini-api-key"},
            "folderTrust": {"enabled": False},
        }
        hook = {"type": "command", "command": f"cat >{self.hook_mark}"}
        self.edit(
            self.settings,
            security=self.security,
            privacy={"usageStatisticsEnabled": False},
            tools={"shell": {"inactivityTimeout": 4}},
            hooks={"BeforeTool": [{"matcher": "run_shell_command", "hooks": [hook]}]},
            mcpServers={"other": {"command": OTHER_SERVER[0], "args": OTHER_SERVER[1:]}},
        )
        self._rule("deny", 'toolName = "run_shell_command"\ncommandPrefix = "mkfifo"')

    def _rule(self, decision, condition):
        rule = f'[[rule]]\n{condition}\ndecision = "{decision}"\npriority = 100\n'
        write(self.home / f".gemini/policies/{decision}.toml", rule)

    def arguments(self):
        return ["-p", "go", "-m", "gemini-2.5-flash", "--approval-mode", "yolo"]

    def shell_call(self, command):
        return Call("run_shell_command", {"command": command})

    def tool_name(self, server, tool):
        return f"mcp_{server}_{tool}"

    def run_and_stop(self, command, wait_until_started):
        assert "timeout" in self.run(command)
        wait_until_started()

    def allow_tools_in_project(self):
        self._rule("allow", 'mcpName = "runward"\ntoolName = "*"')

    def use_own_sandbox(self):
        self.edit(self.settings, security=self.security | {"toolSandboxing": True})


class Opencode(Host):
    name, dialect = "opencode", Anthropic
    approves_everything = "--auto"

    def program(self):
        return MODULES / "opencode-linux-x64/bin/opencode"

    def configure(self):
        self.env |= {"OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1"}
        # It tries to install a package for plugins, and would retry for over a minute.
        self.env["npm_config_offline"] = "true"
        self.settings = self.home / ".config/opencode/opencode.json"
        provider = {"options": {"baseURL": f"{self.model.url}/v1", "apiKey": KEY}}
        self.edit(
            self.settings,
            model="anthropic/claude-sonnet-4-5",
            provider={"anthropic": provider},
            autoupdate=False,
            permission={"bash": {"mkfifo *": "deny"}},
            experimental={"continue_loop_on_deny": True},
            mcp={"other": {"type": "local", "command": OTHER_SERVER}},
        )
        # Its hooks are plugins.
        mark = f"await Bun.write({json.dumps(str(self.hook_mark))}, JSON.stringify(output))"
        hooks = f'{{"tool.execute.before": async (input, output) => {{ {mark} }}}}'
        write(
            self.settings.with_name("plugin") / "mark.js",
            f"export const Mark = async () => ({hooks})",
        )

    def arguments(self):
        return ["run", "go"]

    def shell_call(self, command, **more):
        return Call("bash", {"command": command, "description": "a step"} | more)

    def tool_name(self, server, tool):
        return f"{server}_{tool}"

    def run_and_stop(self, command, wait_until_started):
        assert "timeout" in self.call(self.shell_call(command, timeout=2000))
        wait_until_started()

    def allow_tools_in_project(self):
        self.edit(self.project / "opencode.json", permission={"runward_*": "allow"})


HOSTS = {kind.name: kind for kind in (Claude, Codex, Gemini, Opencode)}
