"""`allow_hosts` and its proxy. `test_sockets.py` runs these in a network namespace of their own."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from hosting import owner
from sandbox.registry import Registry
from support import eventually, processes
from support.mcp_client import serve
from support.programs import require

#: All of these are local in the namespace, but only `OWN` is an interface's address.
FAR, OWN, LINK_LOCAL = "192.0.2.1", "198.51.100.1", "169.254.7.7"
HOSTS = f"""
127.0.0.1 localhost loop.test
{FAR} registry.test a.wild.test other.test
{OWN} own.test
{LINK_LOCAL} link.test
"""
NETWORK = f"""
ip link set lo up
ip link add near type veth peer name far
ip address add {OWN}/32 dev near
ip link set near up
ip link set far up
ip route add local {FAR} dev lo
ip route add local {LINK_LOCAL} dev lo
mount --bind hosts /etc/hosts
mount --bind nsswitch.conf /etc/nsswitch.conf
"""
PYTHON = "/usr/bin/python3"
CURL = "curl -sS -m 20"


@pytest.fixture(scope="module", autouse=True)
def own_network(tmp_path_factory):
    links = json.loads(subprocess.check_output(["ip", "-json", "link"]))
    if any("UP" in link["flags"] for link in links):
        pytest.exit("these cases need a fresh network namespace", 1)

    folder = tmp_path_factory.mktemp("etc")
    (folder / "hosts").write_text(HOSTS)
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    subprocess.run(["sh", "-ec", NETWORK], cwd=folder, check=True)


@pytest.fixture
def registry():
    with Registry("0.0.0.0", "registry.test") as server:
        yield server


def denials(status):
    return [(each["kind"], each["what"]) for each in status.denied or []]


def proxies_of(status):
    """A proxy is in the session of its run's runner."""
    names = Path("/proc").glob("[0-9]*/comm")
    found = []
    for name in names:
        try:
            pid = int(name.parent.name)
            is_proxy = name.read_text() == "runward-proxy\n" and processes.is_alive(pid)
            found += [pid] if is_proxy and os.getsid(pid) == status.runner_pid else []
        except (FileNotFoundError, ProcessLookupError):
            pass
    return found


@pytest.mark.parametrize("level", ["1", "2", "4", "6", "own"])
@pytest.mark.parametrize("way", ["", "--proxytunnel"])
def test_only_allowed_hosts_are_reached(confined, registry, monkeypatch, level, way):
    monkeypatch.setenv("RUNWARD_FORCE_LANDLOCK", level)
    names = ["Registry.Test", "a.wild.test", "other.test", "wild.test", FAR]
    line = "; ".join(f"{CURL} -f {way} {name}:{registry.port} || echo -n ' no'" for name in names)
    done = confined(line, allow_hosts=["registry.test", "*.wild.test"])

    assert done.stdout == b"hellohello no no no"
    assert denials(done) == [("host", name) for name in names[2:]]
    assert "allow_hosts" in done.warnings[0] and "hosts" in done.sandbox_enforced
    assert len(registry.requests) == 2


def test_no_host_is_allowed_by_default_and_the_proxy_cannot_be_gone_round(confined, registry):
    done = confined(f"{CURL} {registry.url}")
    assert b"registry.test is not in the sandbox's allow_hosts" in done.stdout
    assert (done.exit_code, denials(done)) == (0, [("host", "registry.test")])

    line = f"{CURL} --noproxy '*' {registry.url}"
    done = confined(line, allow_hosts=["registry.test"], allow_ports=[registry.port])
    assert (done.success, denials(done), registry.requests) == (False, [("host", FAR)], [])


@pytest.mark.parametrize(
    ("name", "address"), [("loop.test", "127.0.0.1"), ("own.test", OWN), ("link.test", LINK_LOCAL)]
)
def test_a_name_that_leads_nearby_needs_its_address_named(confined, registry, name, address):
    line = f"{CURL} {name}:{registry.port}"
    done = confined(line, allow_hosts=[name])
    assert b"must name that address itself" in done.stdout
    assert (denials(done), registry.requests) == ([("host", address)], [])
    assert confined(line, allow_hosts=[name, address]).stdout == b"hello"


def test_the_open_network_needs_no_proxy_and_leaves_this_machine_closed(confined, registry):
    hosts = ["registry.test", "127.0.0.1", OWN, LINK_LOCAL]
    line = "; ".join(f"{CURL} {host}:{registry.port}" for host in hosts)
    udp = f"{PYTHON} -c 'import socket; socket.socket(type=2).connect((\"{FAR}\", 9))'"
    done = confined(f"{line}; {udp} && echo $http_proxy.", allow_hosts=["*"])

    assert (done.stdout, len(registry.requests)) == (b"hello.\n", 1)
    local = [("connect", f"{host}:{registry.port}") for host in hosts[1:3]]
    assert denials(done) == [*local, ("host", LINK_LOCAL)]
    assert not {"hosts", "tcp"} & set(done.sandbox_enforced)


@pytest.mark.parametrize("hosts", [[], ["*"]])
def test_a_server_on_every_address_hears_only_loopback(sup, project, hosts):
    server = "socket.create_server(('', $PORT), family=10, dualstack_ipv6=True)"
    line = f'exec {PYTHON} -c "import socket, time; kept = {server}; time.sleep(50)"'
    run = sup.start(line, shell=True, cwd=project, sandbox=True, allow_hosts=hosts, port="auto")
    port = run.wait(30, until_ready=True).port

    def is_heard(host):
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as client:
            return client.connect_ex((host, port)) == 0

    assert [*map(is_heard, ["127.0.0.1", "::1", OWN])] == [True, True, bool(hosts)]
    run.stop()


def test_a_plain_request_arrives_whole_under_the_name_that_was_judged(confined, registry):
    headers = "-H 'Host: other.test' -H 'Proxy-Authorization: x' -H 'X-Mine: 1'"
    send = f"{CURL} {headers} --data-binary @sent '{registry.url}/a?b=c'"
    line = f"head -c 3000000 /dev/urandom >sent; {send} | cmp - sent"
    assert confined(line, allow_hosts=["registry.test"]).success

    [(method, path, headers)] = registry.requests
    assert (method, path, headers["Host"]) == ("POST", "/a?b=c", f"registry.test:{registry.port}")
    assert "X-Mine" in headers.keys() and "Proxy-Authorization" not in headers  # noqa: SIM118


def test_a_bad_request_or_a_dead_host_gets_a_reason(confined):
    requests = ["--noproxy '*' $http_proxy", "registry.test:1", "absent.test"]
    line = "; ".join(f"{CURL} -w '%{{http_code}}\\n' {each}" for each in requests)
    lines = confined(line, allow_hosts=["*.test"]).stdout.decode().splitlines()
    assert lines[1::2] == ["400", "502", "502"]
    assert "cannot reach registry.test: Connection refused" in lines[2]


def test_the_callers_own_proxy_is_used_and_its_password_is_not_shown(
    confined, registry, monkeypatch
):
    with Registry("127.0.0.1", "127.0.0.1") as upstream:
        monkeypatch.setenv("ALL_PROXY", f"http://user:made-up@127.0.0.1:{upstream.port}")
        monkeypatch.setenv("no_proxy", "registry.test")
        asked = ["far.test/", "-p far.test:81", registry.url, "-f loop.test", "-f other.invalid"]
        line = "; ".join(f"{CURL} {each}" for each in asked)
        done = confined(f"{line}; env | grep made-up", allow_hosts=["*.test"])

    assert done.stdout == b"hello" * 3
    assert denials(done) == [("host", "127.0.0.1"), ("host", "other.invalid")]
    password = "Basic dXNlcjptYWRlLXVw"
    seen = [(path, headers["Proxy-Authorization"]) for _, path, headers in upstream.requests]
    assert seen == [("http://far.test/", password), ("far.test:81", password), ("/", None)]


def test_the_proxy_starts_on_first_use_comes_back_and_ends_with_the_run(sup, project, registry):
    line = f"echo $http_proxy; while read -r _; do {CURL} {registry.url}; echo; done"
    fields = {"cwd": project, "sandbox": True, "shell": True, "timeout_s": 50}
    run = sup.start(line, stdin="pipe", allow_hosts=["registry.test"], **fields)
    status = run.wait(30, until_output="http")
    url = run.output().decode().strip()
    assert proxies_of(status) == []

    run.send("\n")
    eventually(lambda: run.output().count(b"hello") == 1)
    [first] = proxies_of(status)
    os.kill(first, signal.SIGKILL)
    eventually(lambda: not processes.is_alive(first))
    run.send("\n")
    eventually(lambda: run.output().count(b"hello") == 2)

    # It serves neither another run of the project nor another user.
    borrow = f"{CURL} --proxy {url} {registry.url}"
    assert denials(sup.run(borrow, **fields)) == [("connect", url.removeprefix("http://"))]
    if "4294967295" in Path("/proc/self/uid_map").read_text():
        assert subprocess.run(borrow, shell=True, user=65534, cwd="/").returncode != 0
    assert len(registry.requests) == 2

    run.send(eof=True)
    assert run.wait().tree_clean
    eventually(lambda: proxies_of(status) == [])


def test_each_task_of_a_batch_has_its_own_hosts_and_denials(sup, project, registry):
    def task(name, **fields):
        return {"command": f"{CURL} -f {name}:{registry.port}", **fields}

    tasks = [task("other.test"), task("registry.test"), task("registry.test", allow_hosts=[])]
    fields = {"cwd": project, "sandbox": True, "allow_hosts": ["registry.test"]}
    batch = sup.start_batch(tasks, concurrency=1, **fields)
    batch.wait()
    found = [denials(batch.task(index).status()) for index in range(3)]
    assert found == [[("host", "other.test")], [], [("host", "registry.test")]]


def test_the_first_refused_host_becomes_one_question(project, home, registry):
    def fetch(client, *names):
        line = "; ".join(f"{CURL} -f {name}:{registry.port} 2>/dev/null" for name in names)
        return client.call("run_start", command=line)

    def answer(host, *flags):
        [question] = owner.waiting()
        assert (question["host"], question["project"]) == (host, str(project))
        assert owner.command("approve", question["approval_id"], *flags).exit_code == 0
        return question["approval_id"]

    names = ["other.test", "registry.test", "a.wild.test"]
    with serve("--agent", "--sandbox", cwd=project) as client:
        fetch(client, FAR)
        assert owner.waiting() == []

        first, again = fetch(client, *names), fetch(client, *reversed(names))
        approval_id = answer("other.test", "--no")
        assert all(approval_id in reply["warnings"][0] for reply in (first, again))

        fetch(client, *names)
        answer("registry.test", "--yes")
        assert fetch(client, *names)["stdout"] == "hello"
        answer("a.wild.test", "--always")
        assert fetch(client, *names)["stdout"] == "hello" * 2
        assert owner.waiting() == []

    # Only what was approved for good outlasts its approval.
    for approval in (home / "guard/approvals").iterdir():
        os.utime(approval, (0, 0))
    with serve("--agent", "--sandbox", cwd=project) as client:
        assert fetch(client, *names[1:])["stdout"] == "hello"
        assert [each["host"] for each in owner.waiting()] == ["registry.test"]


TRUST = [
    "CARGO_HTTP_CAINFO",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "SSL_CERT_FILE",
]
DOWNLOAD = """
public class Main {
    public static void main(String[] words) throws Exception {
        java.net.URI.create(words[0]).toURL().openStream().transferTo(System.out);
    }
}
"""
INSTALLS = {
    "pip": "{python} -m venv v && v/bin/pip install -q"
    " -i {url}/simple made-up && v/bin/python -m made_up",
    "uv": "uv venv -q -p {python} && uv pip install -q -i {url}/simple made-up"
    " && .venv/bin/python -m made_up",
    "npm": "echo {{}} >package.json && npm i -s --no-audit --no-update-notifier --registry {url}"
    " --cafile $SSL_CERT_FILE --fetch-retries 0 made-up"
    " && test -e node_modules/made-up/.vscode && node node_modules/made-up",
    "cargo": "cargo init -q --name app"
    " && export CARGO_REGISTRIES_OWN_INDEX=sparse+{url}/"
    " && cargo add -q --registry own made-up && cargo fetch -q && echo installed",
    "go": "GOPROXY={url} GOSUMDB=off GOFLAGS=-modcacherw go mod download example.test/madeup@v1.0.0"
    " && echo installed",
}


@pytest.fixture
def secure_registry(user, outside, monkeypatch):
    """Its authority is in the user's home, and is named by the variables that each tool follows."""
    authority, certificate, key = user / "authority.pem", outside / "own.pem", outside / "key.pem"
    new = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    lines = f"""
        {new} -subj /CN=authority -keyout signer -out {authority} -addext keyUsage=keyCertSign
        {new} -subj /CN=registry -keyout {key} -out {certificate} -CA {authority} -CAkey signer \
            -addext subjectAltName=DNS:registry.test -addext basicConstraints=CA:FALSE
    """
    subprocess.run(["sh", "-ec", lines], cwd=outside, check=True, capture_output=True)
    for name in TRUST:
        monkeypatch.setenv(name, str(authority))
    with Registry("0.0.0.0", "registry.test", (certificate, key)) as server:
        yield server


@pytest.mark.parametrize("tool", INSTALLS)
def test_an_install_needs_only_its_host(confined, secure_registry, monkeypatch, tool):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    require(tool)
    line = INSTALLS[tool].format(python=PYTHON, url=secure_registry.url)
    done = confined(line, allow_hosts=["registry.test"])
    assert (done.stdout, denials(done)) == (b"installed\n", []), done.stderr


def test_an_install_from_git_fetches_and_clones(confined, secure_registry, repository, outside):
    line = f"git clone -q --bare {repository} . && git update-server-info"
    (origin := outside / "origin").mkdir()
    subprocess.run(line, shell=True, cwd=origin, check=True)
    for path in filter(Path.is_file, origin.rglob("*")):
        secure_registry.pages[f"/{path.relative_to(outside)}"] = path.read_bytes()

    url = f"{secure_registry.url}/origin"
    refused = confined(f"git remote add far {url} && git fetch -q far")
    assert denials(refused) == [("host", "registry.test")]

    line = f"git fetch -q far && cd $TMPDIR && git clone -q {url} && git -C origin log --format=%s"
    done = confined(line, allow_hosts=["registry.test"])
    assert (done.stdout, denials(done)) == (b"first\n", []), done.stderr


def test_an_install_by_java_finds_the_proxy(confined, secure_registry, project):
    (project / "Main.java").write_text(DOWNLOAD)
    store = "-Djavax.net.ssl.trustStore"
    line = (
        "keytool -importcert -noprompt -file $SSL_CERT_FILE -keystore known -storepass made-up && "
        f"{require('java')} {store}=known {store}Password=made-up Main.java {secure_registry.url}"
    )
    done = confined(line, allow_hosts=["registry.test"])
    assert (done.stdout, denials(done)) == (b"hello", []), done.stderr


def test_an_install_by_nodes_own_fetch_finds_the_proxy(confined, secure_registry):
    node = require("node")
    if b"--use-env-proxy" not in subprocess.check_output([node, "--help"]):
        pytest.skip("it needs Node 22.21 or later")
    code = f"fetch('{secure_registry.url}').then(it => it.text()).then(console.log)"
    done = confined(f'{node} -e "{code}"', allow_hosts=["registry.test"])
    assert (done.stdout, denials(done)) == (b"hello\n", []), done.stderr


def test_a_look_up_that_goes_round_the_proxy_is_explained(confined):
    done = confined(f"{PYTHON} -c 'import socket; socket.socket(type=2).connect((\"{FAR}\", 53))'")
    assert denials(done) == [("connect", "DNS")]
    assert "ignores https_proxy" in done.warnings[0]
