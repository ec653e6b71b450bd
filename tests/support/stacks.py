"""Writing stack files whose services end by themselves."""

import json

IDLE = "exec sleep 50"


def _toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + " }"
    return json.dumps(value)


def write_stack(directory, **services):
    """Each service is a command, or its fields. The deadline also bounds its restarts."""
    lines = []
    for name, service in services.items():
        fields = {"command": service} if isinstance(service, str) else service
        defaults = {"timeout_s": 55} | ({} if "argv" in fields else {"command": IDLE})
        lines.append(f"[services.{name}]")
        lines += [f"{key} = {_toml(value)}" for key, value in (defaults | fields).items()]

    directory.mkdir(exist_ok=True)
    (directory / "runward.toml").write_text("\n".join(lines) + "\n")
    return directory


def gated(gate, then=IDLE, **fields):
    """A service that is ready only once the file `gate` exists in its directory."""
    command = f"until test -e {gate}; do sleep 0.02; done; echo open; {then}"
    return {"command": command, "ready_output": "open", **fields}


def noting(name, on_stop="", **fields):
    """A service that adds to the file `events` when it is up, and when it has stopped."""
    trap = f"trap '{on_stop or ':'}; echo -{name} >>events; exit' TERM"
    command = f"{trap}; echo +{name} >>events; echo up; for _ in {{1..500}}; do sleep 0.1; done"
    return {"command": command, "ready_output": "up", **fields}


def events(directory):
    path = directory / "events"
    return path.read_text().split() if path.exists() else []
