"""The `[mcp]` table, and the flags that place work."""

import pytest

import runward
from runward.mcp.settings import load_mcp_settings
from support.mcp_client import serve


def write_settings(home, text):
    home.mkdir(mode=0o700)
    (home / "config.toml").write_text(text)


def test_a_default_deadline_languages_and_a_workspace(home):
    write_settings(
        home,
        """
        [mcp]
        default_timeout_s = 0.2
        [mcp.languages]
        sh = ["sh", "-c"]
        awk = ["awk", "BEGIN { {code} }"]
        """,
    )
    with serve("--tools", "core,submit", "--workspace", "agent") as client:
        slow = {"command": "sleep 30", "wait_s": 20}
        reply = client.call("run_start", **slow)
        assert (reply["outcome"], reply["workspace"]) == ("timeout", "agent")
        batch = client.call("batch_start", tasks=[{"command": "sleep 30"}], wait_s=20)
        assert batch["failures"][0]["outcome"] == "timeout"
        assert "deadline_at" not in client.call("run_start", argv=["true"], timeout_s=0)
        for language, code in [("sh", "echo $((6 * 7))"), ("awk", "print 6 * 7")]:
            reply = client.call("execute_code", language=language, code=code, timeout=30)
            assert reply["stdout"] == "42\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[mcp]\ndefault_timeout = 5", "line 2: .* Did you mean default_timeout_s"),
        ("[mcp]\ndefault_timeout_s = '5m'", "line 2: .* must be a number"),
        ("[mcp.languages]\nruby = 'ruby -e'", "line 2: .* ruby must be a list"),
        ("[mcp.languages]\nruby = []", "line 2: .* names no program"),
    ],
)
def test_a_mistake_is_named_with_its_line(home, text, words):
    write_settings(home, text)
    with pytest.raises(runward.InvalidArgumentError, match=words):
        load_mcp_settings(str(home))


def test_a_state_directory_that_cannot_be_made_is_a_storage_error(home, tmp_path):
    with serve() as client:
        home.touch()
        refusal = client.refusal("run_start", argv=["touch", str(tmp_path / "ran")])
    assert refusal.startswith("storage: ")
    assert "RUNWARD_HOME" in refusal
    assert not (tmp_path / "ran").exists()
