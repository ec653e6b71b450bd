"""What `--agent` costs a model to read: the tool list, and how much of a reply is not output."""

import sys

import pytest

from support.mcp_client import serve

MODULE = '''\
"""Prices in whole cents."""


def subtotal(lines):
    return sum(price * count for price, count in lines)


def discount(cents, percent):
    return cents * percent // 100


def total(lines, percent=0):
    cents = subtotal(lines)
    return cents + discount(cents, percent)
'''
TESTS = """\
from shop.prices import discount, subtotal, total


def test_subtotal():
    assert subtotal([(250, 2), (100, 1)]) == 600


def test_discount_rounds_down():
    assert discount(999, 10) == 99


def test_total_takes_the_discount_off():
    assert total([(500, 2)], percent=10) == 900
"""
FETCH = 'python -c "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"'


@pytest.fixture
def agent(tmp_path):
    project = tmp_path / "project"
    (project / "shop").mkdir(parents=True)
    (project / "shop" / "prices.py").write_text(MODULE)
    (project / "test_prices.py").write_text(TESTS)
    (project / ".gitignore").write_text("__pycache__\n.pytest_cache\n")
    with serve("--agent", cwd=project) as client:
        yield client


def text_and_reply(client, tool, **arguments):
    """The size of the text that a host gives its model, and the same as an object."""
    result = client.portal.call(client.sdk.call_tool, tool, arguments)
    assert not result.is_error, result
    return len(result.content[0].text.encode()), result.structured_content


def test_size_of_the_tool_list(figure, agent):
    listed = agent.portal.call(agent.sdk.list_tools)
    size = len(listed.model_dump_json(by_alias=True, exclude_none=True).encode())
    figure.value("tools/list with --agent", size, "bytes", at_most=11_000)


def test_size_of_the_smallest_reply(figure, agent):
    size, reply = text_and_reply(agent, "run_start", command="echo hi")
    assert reply["stdout"] == "hi\n"
    figure.value("The reply to echo hi with --agent", size, "bytes", at_most=130)


def test_share_of_output_in_a_dev_loop(figure, agent):
    """Looks around, fixes a failing test, tries a server and a REPL, commits, and cleans up."""
    sizes, outputs = [], []

    def call(tool, **arguments):
        size, reply = text_and_reply(agent, tool, **arguments)
        sizes.append(size)
        outputs.append(len(reply.get("stdout", "").encode()))
        return reply

    def sh(command, exit_code=0, **fields):
        reply = call("run_start", command=command, session="dev", **fields)
        assert reply.get("exit_code", 0) == exit_code, reply
        return reply

    sh(f"export PATH={sys.prefix}/bin:$PATH PYTHONDONTWRITEBYTECODE=1")
    sh("git init -qb main && git config user.name A && git config user.email a@example.com")
    sh("git add . && git commit -m 'Add prices'")
    sh("ls -la . shop")
    sh("python --version")
    sh("cat -n shop/prices.py")
    sh("cat -n test_prices.py")
    failed = sh("python -m pytest", exit_code=1, wait_s=45)
    call("run_poll", run_id=failed["run_id"], grep="^E ")
    sh("grep -rn discount --include=*.py .")
    sh("python -m pytest -x --showlocals -k takes", exit_code=1, wait_s=45)
    sh("sed -i 's/cents + discount/cents - discount/' shop/prices.py")
    sh("git diff")
    sh("python -m pytest -v", wait_s=45)

    server = {"name": "web", "port": "auto", "until_ready": True, "timeout_s": 120}
    port = sh("python -m http.server -b 127.0.0.1 $PORT", **server)["port"]
    sh(f"{FETCH} http://127.0.0.1:{port}/")
    sh(f"{FETCH} http://127.0.0.1:{port}/prices.py", exit_code=1)
    call("run_poll", run_id="web")
    call("run_restart", run_id="web", until_ready=True)
    sh(f"{FETCH} http://127.0.0.1:{port}/shop/prices.py")

    sh("python", name="repl", stdin="pty", until_output=">>> $", timeout_s=120)
    for line in ("from shop.prices import total", "total([(500, 2)], 25)"):
        call("run_input", run_id="repl", text=f"{line}\n", until_output=">>> $")
    call("run_list", state="unfinished")
    call("run_stop", ids=["web", "repl"])

    sh("git status")
    sh("git commit -am 'Take the discount off'")
    sh("git log --stat")
    sh("python -m pytest -q", wait_s=45)
    sh("git status --short")

    assert len(sizes) == 30
    share = 100 * sum(outputs) / sum(sizes)
    figure.value("Program output in the replies of a 30-call dev loop", share, "%", at_least=70)
