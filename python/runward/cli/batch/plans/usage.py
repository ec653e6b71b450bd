"""Advice for a `runward batch` command line that is written as for xargs or GNU parallel."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

_OUR_SPELLINGS = {
    ("-P", "--jobs", "--max-procs"): "write -j N",
    ("-a", "--arg-file"): "give the file before --, as in: runward batch FILE -- PROGRAM",
    ("-d",): "write --delimiter CHAR",
    ("-L", "-N", "--max-lines"): "write -n N",
    ("-X", "-m", "--xargs"): "write -n auto",
    ("-i",): "write {} in the command, or give -I TEXT",
    ("-r", "--no-run-if-empty"): "leave it out, since an empty input runs nothing",
    ("-C",): "write --colsep CHAR",
    ("-u", "--ungroup", "--lb"): "write --line-buffer",
    ("-S", "--sshlogin"): "write --target NAME",
    ("--pipepart", "--pipe-part", "--spreadstdin"): "write --pipe",
    ("--block-size",): "write --block SIZE",
    ("--recend",): "write --delimiter CHAR",
    ("--header",): "leave it out, and write {column} in the command",
    ("--joblog", "--results"): "every batch has a record: see `runward results BATCH --csv`",
    ("--link", "--xapply"): "join the lists with :::+, as in ::: a b :::+ x y",
    ("--memfree",): "write --min-free-mb MIB",
    ("--nice",): "put nice in the command, as in: runward batch -- nice -n 10 PROGRAM",
    ("--retry-failed",): "use `runward retry BATCH`",
    ("--resume-failed",): "write --resume BATCH",
    ("--workdir", "--wd"): "write --cwd DIR",
    ("--bar", "--eta", "--progress"): "leave it out, since a terminal shows progress",
}


def for_unknown_option(option: str) -> str | None:
    for spellings, ours in _OUR_SPELLINGS.items():
        if option in spellings:
            return f"{option} is an option of xargs or GNU parallel. Here, {ours}."
    return None


def for_missing_dashes(command: Sequence[str]) -> str:
    """`command` stands where runward's options and FILE belong."""
    if len(command) == 1 and " " in command[0]:
        return f"Give a shell line after -c, as in: runward batch -c {shlex.join(command)} ::: ..."
    return f"Put -- before the command, as in: runward batch -- {' '.join(command):.200} ::: ..."
