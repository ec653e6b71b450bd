"""Mistakes under [targets]. Each is refused with its line, before anything connects."""

import pytest

import runward

SSH = '[targets.tb]\nkind = "ssh"\n'


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("targets = 1", "line 1: targets must be a table"),
        ('[targets]\nkind = "ssh"', "line 2: .* kind must be a table"),
        ('[[targets.tb]]\nkind = "ssh"', "line 1: .* tb must be a table"),
        ('[targets.local]\nkind = "ssh"', "line 1: .* local always means this machine"),
        ('\n[targets.Big]\nkind = "ssh"', "line 2: .* not a target's name"),
        ('[targets.tb]\nhost = "box"', 'line 1: .* kind is missing. Write kind = "ssh"'),
        ('[targets.tb]\nkind = "SSH"', "line 2: .* 'SSH' is not a kind"),
        ('[targets.tb]\nkind = ["ssh"]', "line 2: .* is not a kind"),
        (SSH, "line 1: .* host is missing"),
        (SSH + 'hots = "box"', "line 3: .* unknown setting 'hots'. Did you mean host"),
        (SSH + 'host = "-oProxyCommand=true"', "line 3: .* is not a host"),
        (SSH + 'host = "box -p 22"', "line 3: .* is not a host"),
        (SSH + 'host = "box:2222"', "line 3: .* is not a host.*ssh://"),
        (SSH + 'host = "box\\n"', "line 3: .* is not a host"),
        (SSH + "host = 22", "line 3: .* host must be text"),
        (SSH + 'host = "box"\ncommand = " "', "line 4: .* command is empty"),
        (SSH + 'host = "box"\nconnect_timeout_s = 0', "line 4: .* at least 0.1"),
    ],
)
def test_a_mistake_is_refused_with_its_line(sup, home, monkeypatch, text, problem):
    # With no ssh to be found, a mistake that slipped through could reach nothing.
    monkeypatch.setenv("PATH", "/nowhere")
    home.mkdir()
    (home / "config.toml").write_text(text)
    with pytest.raises(runward.InvalidArgumentError, match=problem):
        sup.start(["true"], target="tb")
    assert sup.run(["/bin/sh", "-c", ":"]).success
