"""The official scenarios, but for those that are all about the runner's own example server."""

import json
from pathlib import Path

import pytest

WITH_INITIALIZE, STATELESS = "2025-11-25", "2026-07-28"
SCENARIOS = {
    WITH_INITIALIZE: [
        "server-initialize",
        "server-session-lifecycle",
        "ping",
        "tools-list",
        "server-sse-multiple-streams",
        "dns-rebinding-protection",
    ],
    STATELESS: [
        "server-stateless",
        "tools-list",
        "server-sse-multiple-streams",
        "dns-rebinding-protection",
        "http-header-validation",
        "caching",
        "input-required-result-unsupported-methods",
    ],
    None: ["tasks-capability-negotiation", "tasks-dispatch-and-envelope"],
}
#: Checks that only the example server can pass, by what they need of it. Any other must pass.
NOT_FOR_US = {
    "server-stateless": {
        "sep-2575-server-rejects-undeclared-capability": "the tool test_missing_capability",
        "sep-2575-missing-capability-http-400": "the tool test_missing_capability",
        "sep-2575-server-sends-tools-list-changed-on-subscription": "a tool that changes the list",
    },
    "caching": {
        "sep-2549-prompts-list-caching-hints": "prompts",
        "sep-2549-resources-list-caching-hints": "resources",
        "sep-2549-resources-templates-list-caching-hints": "resources",
    },
    "tasks-capability-negotiation": {"tasks-per-request-meta-opt-in": "the tool slow_compute"},
    "tasks-dispatch-and-envelope": {
        "tasks-server-directed-creation-no-hint": "the tool failing_job",
        "sep-2663-durable-create-strong-consistency": "the tool slow_compute",
    },
}


@pytest.mark.parametrize(
    ("revision", "scenario"), [(key, name) for key, names in SCENARIOS.items() for name in names]
)
def test_scenario(node_tool, server, tmp_path, revision, scenario):
    done = node_tool(
        "conformance",
        *("server", "--url", server.url, "--scenario", scenario, "--output-dir", tmp_path),
        *(("--spec-version", revision) if revision else ()),
        NODE_OPTIONS=f"--import={Path(__file__).with_name('bearer.mjs').as_uri()}",
        SERVER_URL=server.url,
        SERVER_TOKEN=server.stored_token,
    )
    print(done.stdout, done.stderr)
    [report] = tmp_path.glob("*/checks.json")
    checks = json.loads(report.read_text())
    failed = {check["id"] for check in checks if check["status"] in ("FAILURE", "WARNING")}
    assert failed == NOT_FOR_US.get(scenario, {}).keys()
    assert any(check["status"] == "SUCCESS" for check in checks)
