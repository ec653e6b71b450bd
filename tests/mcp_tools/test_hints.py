"""Warnings about one call reach the model, even in a reply that had to be cut to fit."""

from support.trees import gated


def test_a_silent_wait_hints_at_buffering(client):
    command = "echo started >&2; (echo ready; sleep 30) | grep ready"
    run_id = client.call("run_start", command=command, until_output="started", wait_s=30)["run_id"]
    reply = client.call("run_poll", run_id=run_id, until_output="ready", wait_s=0.1)
    assert reply["woke_on"] == "timeout" and "pty" in reply["warnings"][0]
    client.call("run_stop", run_id=run_id)


def test_output_between_two_inputs_is_counted(client, sup, tmp_path):
    quotes = """yes '""\"""\"""' | head -c 20000"""
    command = f"echo ready; read; {gated(tmp_path / 'go')}; echo late; read; {quotes}"
    started = client.call("run_start", command=command, stdin="pty", until_output="ready")
    run = {"run_id": started["run_id"]}
    first = client.call("run_input", **run, text="a\n", until_quiet_s=0.3)
    (tmp_path / "go").touch()
    sup.get(run["run_id"]).wait(30, until_output="late\n")

    second = client.call("run_input", **run, text="b\n", wait_s=30, view="page")
    assert second["more"] and second["omitted_bytes"] == len("late\r\n")
    assert first["cursor"] in second["warnings"][0]
    assert client.call("run_poll", **run, cursor=first["cursor"])["stdout"].startswith("late\n")
