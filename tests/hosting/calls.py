"""A call of every tool that starts work or names some, so that a test can go through them all."""

import shlex


def starts(marker):
    """Each would make the file `marker`."""
    argv = ["touch", str(marker)]
    line = {"command": shlex.join(argv)}
    code = {"language": "bash", "code": line["command"]}
    return {
        "run_start": {"argv": argv},
        "batch_start": {"tasks": [{"argv": argv}]},
        "agent_runs_start": {"argv": argv},
        "execute": line,
        "execute_batch": {"tasks": [line]},
        "run_submit": code,
        "execute_code": code,
        "run_shell_command": line,
        "start_background_job": line,
        "start_interactive_process": {"argv": argv},
    }


def changes(run, batch, pid):
    return {
        "run_input": {"run_id": run, "text": "typed\n"},
        "run_stop": {"run_id": run},
        "run_restart": {"run_id": run, "wait_s": 0},
        "batch_stop": {"batch_id": batch},
        "batch_retry": {"batch_id": batch},
        "batch_add": {"batch_id": batch, "tasks": [{"argv": ["true"]}]},
        "batch_set": {"batch_id": batch, "concurrency": 1},
        "agent_runs_cancel": {"workspace": "default", "run": run, "idempotency_key": "k"},
        "cancel_batch": {"batch_id": batch},
        "run_cancel": {"run_id": run},
        "stop_background_job": {"id": run},
        "stop_interactive_process": {"id": run},
        "send_interactive_process_input": {"id": run, "text": "typed\n"},
        "process_stop": {"pid": pid},
    }


def reads(run, batch):
    return {
        "run_poll": {"run_id": run},
        "run_wait": {"ids": [run, batch], "wait_s": 0},
        "batch_poll": {"batch_id": batch},
        "agent_runs_get": {"run": run},
        "get_batch": {"batch_id": batch},
        "run_inspect": {"run_id": run},
        "get_background_job_status": {"id": run},
        "read_interactive_process_output": {"id": run},
        "process_list": {"run_id": run},
    }


STOP_ALL = {"target_stop": {"target": "local"}}
STACKS = {"stack_up": {}, "stack_down": {}}
LISTS = ("run_list", "agent_runs_list", "list_interactive_processes", "process_list")
#: A program that takes input, and ends by itself.
LISTENER = {"argv": ["timeout", "50", "cat"], "stdin": "pipe", "wait_s": 0}
SLEEPER = {"argv": ["sleep", "50"]}
