"""What a task's network reaches, and what its proxy may take of this machine."""

import asyncio
import os
import socket
import socketserver
import subprocess
import sys
import threading
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import pytest

import harness_gym as hg
from harness_gym import background
from harness_gym.errors import UsageError
from harness_gym.sandbox.container import Container, Healthcheck
from harness_gym.sandbox.network import PORT, Rules, connection, is_public, proxy, to_address
from harness_gym.sandbox.network.rules import NAMESERVER
from harness_gym.tasks.task import task_hash
from tests.sandbox.clusters import PODS
from tests.sandbox.servers import GET, serving
from tests.support import IMAGE, as_a_user, eventually, python, sh, started, task
from tests.tasks.folders import harbor, passes_if

WITHOUT_PROXY = f"http_proxy= {GET}"
OWN_SERVER = """perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalPort => 8080, Listen => 5) or die;
exit if fork; close STDOUT; close STDERR; while ($c = $s->accept) {
$/ = "\\r\\n\\r\\n"; <$c>; print $c "HTTP/1.0 200 OK\\r\\n\\r\\nmine"; close $c }'"""
DNS_CODES = rf"""perl -MIO::Socket::INET -e '
$s = IO::Socket::INET->new(PeerAddr => "{NAMESERVER}:53", Proto => "udp");
for (@ARGV) {{ $s->send(pack("n6", 1, 256, 1, 0, 0, 0) . pack("(C/a)*", split /[.]/) . pack("xnn", 1, 1));
$s->recv($answer, 512); print unpack("x3C", $answer) & 15, " " }}'"""
FOUND, NO_SUCH_NAME, REFUSED = "0", "3", "5"


@pytest.fixture(params=["sandboxes", "docker", "cluster"])
def backend(request, monkeypatch):
    """On this machine, ours.example is a name of loopback."""
    look_up = socket.getaddrinfo

    def with_ours(host, *more, **named):
        return look_up("127.0.0.1" if host == "ours.example" else host, *more, **named)

    monkeypatch.setattr(socket, "getaddrinfo", with_ours)
    request.getfixturevalue(request.param)
    return {"sandboxes": hg.LocalSandbox(), "docker": hg.DockerSandbox(image=IMAGE), "cluster": PODS}[
        request.param
    ]


def test_only_global_unicast_addresses_are_public():
    public = "1.1.1.1 100.128.0.1 172.32.0.1 2606:4700::1 ::ffff:1.1.1.1 64:ff9b::1.1.1.1"
    others = """0.0.0.0 0.1.2.3 10.0.0.1 100.100.100.200 127.9.9.9 168.63.129.16 169.254.169.254 172.17.0.1
        192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
        :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2001::1 2001:db8::1 2002:a00:1::1
        fd00:ec2::254 fe80::1 fec0::1 ff0e::1"""
    assert [each for each in f"{public} {others}".split() if is_public(to_address(each))] == public.split()
    assert to_address("::ffff:127.0.0.1") == ip_address("127.0.0.1")


def test_a_wide_range_does_not_open_this_machine():
    wide, narrow = Rules(["0.0.0.0/0", "::/0"]), Rules(["127.0.0.0/8", "169.254.1.1"])
    hosts = ["10.0.0.1", "127.0.0.2", "169.254.1.1", "0.0.0.0", "::1", "::"]
    assert [host for host in hosts if wide.names(host, 80)] == ["10.0.0.1"]
    assert [host for host in hosts if narrow.names(host, 80)] == ["127.0.0.2", "169.254.1.1"]


@pytest.mark.parametrize(
    "network",
    ["pypi.org", [""], [3], ["https://pypi.org"], ["a.org/b"], ["a.*.org"], ["a.org:0"], ["10.1.2"], ["a b"]],
)
def test_what_is_no_list_of_hosts_is_refused(network):
    with pytest.raises(UsageError, match=r"network.*host"):
        task(network=network)


def test_the_hosts_are_in_the_hash_but_not_their_order():
    lists = ["a.org", "[::1]:80", "fd00::/8"], ["fd00::/8", "[::1]:80", "a.org"], ["a.org"], True, [], False
    first, same, other, public, empty, none = (task_hash(task(network=each)) for each in lists)
    assert (first, empty) == (same, none) and len({first, other, public, none}) == 4


def test_in_a_small_internet(sandboxes):
    own = ["unshare", "--net", "--mount", *["--map-root-user"] * bool(os.geteuid())]
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("internet.py"),
    ]
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    result = subprocess.run([*own, *tests], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_episodes_share_no_port_and_reach_only_the_servers_of_ours_that_they_name(backend):
    with (
        serving() as named,
        serving() as other,
        started(backend, network=True) as public,
        started(backend, network=[f"localhost:{named.port}", f"ours.example:{named.port}"]) as listed,
    ):
        assert sh(listed, OWN_SERVER).returncode == 0
        assert sh(listed, f"{GET} http://localhost:8080/").stdout == "mine"
        assert sh(listed, f"{GET} http://localhost:{named.port}/").stdout == "hello"
        assert "does not reach" in sh(listed, f"{GET} http://localhost:{other.port}/").stdout
        for port in 8080, other.port:
            assert "no connection" in sh(public, f"{GET} http://localhost:{port}/").stderr
            assert "does not reach" in sh(public, f"no_proxy= {GET} http://localhost:{port}/").stdout
        assert sh(public, f"{OWN_SERVER} && {GET} http://sandbox:8080/").stdout == "mine"
        assert sh(listed, f"{WITHOUT_PROXY} http://ours.example:{named.port}/").stdout == "hello"
        assert sh(listed, f"{WITHOUT_PROXY} http://ours.example:{other.port}/").stdout == ""
        assert "no connection" in sh(public, f"{WITHOUT_PROXY} http://ours.example:{other.port}/").stderr
        assert sh(public, "tail -n +2 /proc/net/route | cut -f 1").stdout == "lo\n"
    assert not other.seen


@pytest.mark.parametrize("backend", ["docker", "cluster"], indirect=True)
def test_services_and_verifiers_have_the_tasks_network_and_no_more(backend):
    with serving() as named, serving() as other:
        ask = f"for port in {named.port} {other.port}; do no_proxy= {GET} http://localhost:$port/; done"
        answers = f"helloThis task's network does not reach localhost on port {other.port}.\n"
        plain = Container(image=IMAGE, volumes={"/data": "data"})
        services = {
            "first": replace(plain, command=["bash", "-c", f"{ask} > /data/got"], runs_once=True),
            "web": replace(
                plain,
                command=["bash", "-c", f"{OWN_SERVER}; sleep 1000"],
                healthcheck=Healthcheck(["bash", "-c", f"{GET} http://localhost:8080/ | grep mine"]),
            ),
        }
        spec, network = (
            replace(plain, services=services),
            [f"localhost:{named.port}", f"ours.example:{named.port}"],
        )
        with started(backend, container=spec, network=network) as sandbox:
            assert sh(sandbox, f"cat /data/got; {GET} http://web:8080/").stdout == f"{answers}mine"
            assert sh(sandbox, f"{WITHOUT_PROXY} http://ours.example:{named.port}/").stdout == "hello"
            view = background.run(sandbox.with_tests({}))
            separate = background.run(sandbox.start_another(Container(image=IMAGE), network))
            assert sh(view, ask).stdout == sh(separate, ask).stdout == answers


def test_the_proxy_leaves_the_names_of_services_to_the_engine(docker):
    """Or else a resolver that asks both at once could hear first that there is no such service."""
    web = Container(image=IMAGE, command=["sleep", "1000"], aliases=["Shop.example"])
    spec = Container(image=IMAGE, services={"web": web})
    with started(hg.DockerSandbox(image=IMAGE), container=spec, network=["localhost:1"]) as sandbox:
        codes = sh(sandbox, f"{DNS_CODES} web shop.example other.example localhost").stdout.split()
        assert codes == [REFUSED, REFUSED, NO_SUCH_NAME, FOUND]
        assert sh(sandbox, "getent hosts web shop.example").returncode == 0


def test_a_list_that_is_given_to_a_harbor_task_holds_for_its_separate_verifier(make, docker, tmp_path):
    with serving() as site:
        toml = f'[environment]\ndocker_image = "{IMAGE}"\n[verifier]\nenvironment_mode = "separate"'
        test = passes_if(f"{GET} http://localhost:{site.port}/ | grep -q hello")
        [public] = hg.load_tasks(harbor(tmp_path, {"task.toml": toml, "tests/test.sh": test}))
        env = make(tasks=replace(public, network=[f"localhost:{site.port}"]))
        env.reset()
        _, reward, *_, info = env.step("Done.")
        assert reward == 1, info


def test_an_ordinary_users_sandbox_is_wired_too(sandboxes):
    script = """
        from tests.support import sh, started
        with started(network=["localhost:1"]) as sandbox:
            print(sh(sandbox, "tail -n +2 /proc/net/route | cut -f 1").stdout, end="")
        """
    assert python(script, prefix=as_a_user(), cwd=Path(__file__).parents[2]).communicate() == ("lo\n", "")


def test_bodies_arrive_whole_and_a_connection_serves_many_requests(sandboxes):
    with serving() as site, started(network=["127.0.0.1"]) as sandbox:
        url = f"http://127.0.0.1:{site.port}/"
        sh(sandbox, "head -c 5M /dev/urandom > big")
        for options in "", "--proxytunnel":
            assert sh(sandbox, f"curl -sS {options} --data-binary @big {url} | cmp big").returncode == 0
        assert sh(sandbox, f"curl -sS -w %{{num_connects}} {url} {url}").stdout == "hello1hello0"


@pytest.mark.parametrize(
    "line", ["nonsense", "GET / HTTP/1.0", "CONNECT a..b:80 HTTP/1.0", "CONNECT a:x HTTP/1.0"]
)
def test_a_bad_request_is_told_so(sandboxes, line):
    with started(network=["localhost:1"]) as sandbox:
        ask = f"exec 3<> /dev/tcp/127.0.0.1/{PORT}; printf '{line}\\r\\n\\r\\n' >&3; cat <&3"
        assert sh(sandbox, ask).stdout.startswith("HTTP/1.1 400")


def test_a_socks_proxy_of_the_users_is_explained(sandboxes, monkeypatch):
    monkeypatch.setenv("http_proxy", "socks5://ada:secret@127.0.0.1:9")
    with pytest.raises(UsageError, match="must be an HTTP proxy") as error, started(network=True):
        pass
    assert "secret" not in str(error.value)


TUNNEL = f"""
import os, socket, sys, time
def tunnel():
    s = socket.create_connection(("127.0.0.1", {PORT}))
    s.sendall(b"CONNECT 127.0.0.1:%s HTTP/1.0\\r\\n\\r\\n" % sys.argv[1].encode())
    return s
"""


def test_an_end_that_does_not_read_holds_up_the_other(sandboxes):
    """Both ends send until they are stuck. Without back pressure they would send all."""
    sent, is_done = [], threading.Event()

    class Flood(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.settimeout(1)
            count = 0
            try:
                while count < 100 << 20:
                    count += self.request.send(bytes(1 << 16))
            except TimeoutError:
                pass
            sent.append(count)
            is_done.wait()

    script = f"""{TUNNEL}
s, count = tunnel(), 0
s.settimeout(1)
try:
    while count < 100 << 20: count += s.send(bytes(1 << 16))
except TimeoutError: print(count, flush=True)
if os.fork() == 0: time.sleep(100)"""
    with serving(Flood) as server, started(network=[f"127.0.0.1:{server.port}"]) as sandbox:
        result = background.run(sandbox.run(["python3", "-c", script, str(server.port)]))
        eventually(lambda: sent)
        is_done.set()
    assert max(int(result.stdout), *sent) < 50 << 20


def test_connections_are_bounded_and_leave_the_models_port_free(sandboxes, monkeypatch):
    monkeypatch.setattr(proxy, "MAX_CONNECTIONS", 40)
    script = f"""{TUNNEL}
held = []
try:
    while len(held) < 50 and (s := tunnel()).recv(99): held.append(s)
except ConnectionError: pass
model = socket.create_connection(("127.0.0.1", int(sys.argv[2])))
print(len(held), model.recv(99).decode())"""

    class Greeter(asyncio.Protocol):
        def connection_made(self, transport):
            transport.write(b"free")

    with serving() as server, started(network=[f"127.0.0.1:{server.port}"]) as sandbox:
        ports = server.port, background.run(sandbox.serve(Greeter))
        assert background.run(sandbox.run(["python3", "-c", script, *map(str, ports)])).stdout == "40 free\n"
        eventually(lambda: sh(sandbox, f"{GET} http://127.0.0.1:{server.port}/").stdout == "hello")


def test_a_sandbox_waits_for_what_it_takes_beyond_its_rate(monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=lambda: 100))
    monkeypatch.setattr(connection, "asyncio", SimpleNamespace(sleep=sleep, Semaphore=asyncio.Semaphore))
    allowance = connection.Allowance()
    for _ in range(connection.REQUESTS_PER_SECOND):
        background.run(allowance.pay_for_request())
    background.run(allowance.pay_for(2 * connection.BYTES_PER_SECOND))
    assert waits[0] < 0 and waits[-2:] == pytest.approx([0.5, 2.5])
