"""What each host makes of the MCP server's tools."""

import json

from support.programs import free_port

LISTEN = "python3 -m http.server --bind 127.0.0.1 $PORT"


def test_it_passes_a_port_in_both_forms_and_an_argument_that_is_not_listed(host):
    host.runward("setup", host.name, "--project", "--no-sandbox")
    host.allow_tools_in_project()
    host.start()

    for port in (free_port(), "auto"):
        said = host.use("runward", "run_start", command=LISTEN, port=port, timeout_s=30)
        assert "woke_on" in said and "ready" in said.partition("woke_on")[2][:16]
    assert "3072" in host.use("runward", "run_start", command="ulimit -s", max_stack_mb=3)
    host.finish()


def test_the_model_is_told_why_the_server_did_not_start(host):
    host.runward("setup", host.name)
    host.state.mkdir(exist_ok=True)
    (host.state / "config.toml").write_text("[policy]\ndefault = deny\n")

    request = json.dumps(host.start())
    host.finish()
    (host.state / "config.toml").unlink()
    assert "runward could not start" in request
