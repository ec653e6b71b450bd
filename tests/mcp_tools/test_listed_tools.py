"""What `tools/list` says, and the flags that choose it."""

import json
import re
import subprocess

import jsonschema
import pytest

from runward.mcp.settings import McpSettings
from runward.mcp.tools.sets import select_tools
from support import RUNWARD
from support.mcp_client import serve, whole_schemas

SETS = {
    "core": "target_list run_start run_poll run_wait run_input run_stop run_list"
    " batch_start batch_poll batch_add batch_set batch_stop batch_retry",
    "services": "run_restart stack_up stack_down",
    "agent_runs": "agent_runs_start agent_runs_get agent_runs_list agent_runs_cancel",
    "execute": "execute execute_batch get_batch cancel_batch",
    "submit": "run_submit execute_code run_inspect run_cancel list_execution_providers",
    "jobs": "run_shell_command start_background_job get_background_job_status stop_background_job"
    " start_interactive_process stop_interactive_process list_interactive_processes"
    " send_interactive_process_input read_interactive_process_output",
    "processes": "process_list process_stop target_stop",
}


def subschemas(schema):
    yield schema
    for child in (*schema.get("properties", {}).values(), schema.get("items")):
        if child:
            yield from subschemas(child)


def test_each_era_is_really_spoken(client, era):
    assert (client.sdk.protocol_version >= "2026-07-28") == (era == "auto")
    assert "stop ends the whole process tree" in client.sdk.instructions


def test_all_is_every_set_with_a_harmless_tool_first(client):
    names = list(client.tools())
    assert sorted(names) == sorted(" ".join(SETS.values()).split())
    assert names[0] == "target_list"


def test_core_is_the_default_and_fits_its_budget(home):
    with serve() as client:
        tools = client.tools()
        assert client.refusal("execute").startswith("not_found: there is no tool named 'execute'")
    assert list(tools) == SETS["core"].split()
    for tool in tools.values():
        del tool["outputSchema"]
    assert len(json.dumps({"tools": list(tools.values())})) <= 13_000
    assert not home.exists(), "some clients start a server twice, so starting must change nothing"


def test_schemas_are_valid_flat_and_small(client):
    for name, tool in client.tools().items():
        assert len(name) <= 40
        for schema in (tool["inputSchema"], tool["outputSchema"]):
            jsonschema.Draft202012Validator.check_schema(schema)
            assert schema["type"] == "object"
            assert len(json.dumps(schema)) < 4000, name
            for part in subschemas(schema):
                assert isinstance(part["type"], str) or part["type"] == ["string", "integer"]
                assert part.keys().isdisjoint(("$ref", "anyOf", "oneOf", "allOf")), name


def test_every_tool_and_argument_is_described(client):
    for name, tool in client.tools().items():
        assert len(tool["description"]) > 40, name
        for part in subschemas(tool["inputSchema"]):
            assert all(field["description"] for field in part.get("properties", {}).values())


@pytest.mark.parametrize("flags", [["--tools", "all"], ["--agent"]], ids=str)
def test_an_argument_that_is_not_listed_is_named_and_passes_a_hosts_check(home, flags):
    with serve(*flags) as client:
        tools = client.tools()
    accepted = whole_schemas()
    for name, tool in tools.items():
        schema, said = tool["inputSchema"], tool["description"]
        unlisted = accepted[name]["properties"].keys() - schema["properties"].keys()
        jsonschema.validate(dict.fromkeys(unlisted, 1), schema | {"required": []})

        told = {"workspace", "target", *re.findall(r"\w+", said.partition("Also takes")[2])}
        if "arguments of run_start" in said:
            told |= accepted["run_start"]["properties"].keys()
        assert unlisted <= told, name


@pytest.mark.parametrize("flags", [[], ["--agent"]], ids=str)
def test_a_start_lists_what_widens_a_sandbox_and_a_port_in_both_forms(home, flags):
    with serve(*flags) as client:
        schema = client.tools()["run_start"]["inputSchema"]
    assert {"allow_hosts", "readable", "pass_env", "writable", "watch"} <= set(schema["properties"])
    for port in (3000, "3000", "auto"):
        jsonschema.validate({"command": "npm start", "port": port}, schema)


def test_only_arguments_that_exist_are_listed():
    # A misspelling would otherwise take the argument out of the schema unnoticed.
    for for_agent in (False, True):
        for tool in select_tools(["all"], McpSettings(), for_agent=for_agent):
            assert set(tool.listed or ()) <= tool.fields.keys(), tool.name


def test_annotations_are_true(client):
    for name, tool in client.tools().items():
        hints = tool["annotations"]
        reads = bool(re.search(r"(^|_)(list|poll|wait|get|inspect|read)", name))
        stops = bool(re.search("stop|cancel|down", name))
        assert hints["readOnlyHint"] == reads, name
        assert hints["openWorldHint"] == (not reads and not stops), name
        if not reads:
            assert hints["destructiveHint"], name
            # A second signal is a second effect.
            assert hints["idempotentHint"] == (stops and name != "process_stop"), name


def test_whatever_starts_stops_or_retries_takes_a_key(client):
    for name, tool in client.tools().items():
        # These name a state to reach, or act on whatever attempt there is.
        needs_none = name.endswith(("input", "_set", "_up", "_down", "_restart"))
        if not tool["annotations"]["readOnlyHint"] and not needs_none:
            assert "idempotency_key" in tool["inputSchema"]["properties"], name


def test_a_prefix_goes_before_every_name_and_every_mention(era):
    with serve("--tools", "jobs,processes", "--tool-prefix", "exza_", era=era) as client:
        tools = client.tools()
        assert set(tools) == {
            f"exza_{name}" for name in f"{SETS['jobs']} {SETS['processes']}".split()
        }
        assert "exza_stop_background_job" in tools["exza_start_background_job"]["description"]
        job = client.call("exza_start_background_job", command="sleep 30")["id"]
        refusal = client.refusal("exza_stop_interactive_process", id=job)
        assert refusal.endswith("Use exza_stop_background_job.")
        assert client.refusal("stop_background_job", id=job).startswith("not_found")
        stopped = client.call("exza_stop_background_job", id=job)
        assert (stopped["outcome"], stopped["acknowledged"]) == ("stopped", True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tools", "core,job"], "no tool set named 'job'. Choose from core,"),
        (["--tool-prefix", "a b"], "letters, digits"),
        (["--tools", "all", "--tool-prefix", "far_too_long_"], "at most 9"),
    ],
)
def test_a_bad_flag_stops_the_server_and_says_why(flags, words):
    done = subprocess.run([RUNWARD, "mcp", *flags], input="", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert words in " ".join(done.stderr.split())
