import asyncio

import pytest

import harness_gym as hg
from harness_gym import background


class Collector(asyncio.Protocol):
    def __init__(self):
        self.received, self.lost = b"", asyncio.Event()

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.received += data

    def connection_lost(self, exc):
        self.lost.set()


@pytest.fixture
def spawn(sandboxes):
    sandbox = background.run(hg.LocalSandbox().start())

    async def talk(argv, act=lambda transport: None, **options):
        sandbox.spawn(argv, collector := Collector(), **options)
        act(collector.transport)
        await asyncio.wait_for(collector.lost.wait(), 20)
        return collector.received, collector.transport.get_extra_info("code")

    yield lambda *arguments, **options: background.run(talk(*arguments, **options))
    background.run(sandbox.close())


def test_a_process_echoes_more_than_its_buffers_hold(spawn):
    data = bytes(range(256)) * 20_000
    assert spawn(["head", "-c", str(len(data))], lambda transport: transport.write(data)) == (data, 0)


def test_it_ends_with_its_first_process(spawn):
    script = "sleep 99 & echo $A $PWD; echo dropped >&2; exit 3"
    assert spawn(["sh", "-c", script], env={"A": "a"}) == (b"a /workspace\n", 3)
    assert spawn(["no-such-program"]) == (b"", 127)


def test_closing_kills_it(spawn):
    assert spawn(["sleep", "99"], lambda transport: transport.close()) == (b"", 137)


def test_it_can_have_a_terminal(spawn):
    assert spawn(["sh", "-c", "stty size < /dev/tty >&2"], terminal=(10, 33)) == (b"10 33\r\n", 0)
