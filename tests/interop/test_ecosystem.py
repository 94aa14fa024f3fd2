"""hyper and axum against curl, nghttp2 and wrk, and the tokio bridge against Redis."""

import asyncio
import os
import random
import re
import socket
import ssl
import subprocess
import time

import pytest
from websockets.asyncio.client import connect as connect_websocket
from websockets.exceptions import InvalidStatus

from conftest import PATIENCE, connect, run

HELLO = "hello from maypole\n"
CURL = ["curl", "--silent", "--show-error", "--noproxy", "*"]


def eventually(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(("flag", "version"), [("--http1.1", "1.1"), ("--http2-prior-knowledge", "2")])
def test_axum_answers_curl_on_one_thread(start, tmp_path, flag, version):
    server = start("examples/axum", "127.0.0.1:0")
    url = f"http://127.0.0.1:{server.port()}"
    curl = [*CURL, flag, "--write-out", "%{http_code} %{http_version}"]
    assert run(*curl, url) == f"{HELLO}200 {version}"
    assert run(*curl, f"{url}/count") == f"0\n200 {version}"
    assert run(*curl, f"{url}/nothing") == f"404 {version}"
    assert run(*curl, f"{url}/ws") == f"426 {version}"
    body = random.Random(1).randbytes(20_000_000)
    run(*curl, "--data-binary", "@-", "--output", tmp_path / "back", f"{url}/echo", feed=body)
    assert (tmp_path / "back").read_bytes() == body
    assert "content-type: application/octet-stream" in run(*curl, "--include", "--data", "<html>", f"{url}/echo")
    assert len(os.listdir(f"/proc/{server.process.pid}/task")) == 1
    server.stop()


def test_alpn_chooses_the_version_and_a_websocket_goes_to_the_handler(start, pem):
    port = start("examples/axum", "127.0.0.1:0", *pem).port()
    curl = [*CURL, "--cacert", pem[0], "--write-out", "%{http_version}"]
    assert run(*curl, f"https://localhost:{port}") == f"{HELLO}2"
    assert run(*curl, "--http1.1", f"https://localhost:{port}") == f"{HELLO}1.1"

    async def talk(**options):
        trust = ssl.create_default_context(cafile=pem[0])
        async with connect_websocket(f"wss://localhost:{port}/ws", ssl=trust, proxy=None, **options) as client:
            for message in ["text", b"\xff" * 500_000]:
                await client.send(message)
                assert await client.recv() == message

    asyncio.run(talk())
    with pytest.raises(InvalidStatus, match="403"):
        asyncio.run(talk(origin="https://elsewhere.example"))
    assert run(*curl, f"https://localhost:{port}/count") == "2\n2"


def test_wrk_and_h2load_meet_no_error(start):
    url = f"http://127.0.0.1:{start('examples/axum', '127.0.0.1:0').port()}/count"
    output = run("wrk", "-t1", "-c50", "-d1s", "--timeout", f"{PATIENCE}s", url)
    assert int(re.search(r"(\d+) requests in", output)[1]) > 0
    assert "errors" not in output and "Non-2xx" not in output
    assert "status codes: 5000 2xx" in run("h2load", "-n", 5000, "-c", 10, "-m", 50, url)


class Redis:
    def __init__(self, folder):
        self.path = folder / "redis.sock"
        self.start()

    def start(self):
        flags = ["--port", "0", "--unixsocket", self.path, "--save", "", "--dir", self.path.parent]
        self.process = subprocess.Popen(["redis-server", *flags], stdout=subprocess.DEVNULL)
        eventually(self.path.exists)

    def stop(self):
        self.process.terminate()
        self.process.wait(PATIENCE)

    def cli(self, *words):
        return run("redis-cli", "-s", self.path, *words).split()


@pytest.fixture
def redis(tmp_path_factory):
    server = Redis(tmp_path_factory.mktemp("redis"))
    yield server
    server.stop()


def test_a_handler_uses_redis_through_the_bridge(start, redis):
    gateway = start("examples/redis", "127.0.0.1:0", f"redis+unix://{redis.path}")
    port = gateway.port()
    with connect(port) as client, client.makefile() as lines:
        client.sendall(b"incr visits\r\n\n" * 1000)
        assert [lines.readline() for _ in range(1000)] == [f"{count}\n" for count in range(1, 1001)]
        assert redis.cli("get", "visits") == ["1000"]
        redis.cli("set", "name", "ann")
        client.sendall(b"INCR name\n")
        assert "not an integer" in lines.readline()

        def ask():
            client.sendall(b"incr visits\n")
            return lines.readline()

        redis.stop()
        assert ask().startswith("error: ")
        redis.start()
        eventually(lambda: ask() == "1\n")
    gateway.stop()


def test_neither_a_request_of_a_page_nor_half_a_line_is_a_command(start, redis):
    port = start("examples/redis", "127.0.0.1:0", f"redis+unix://{redis.path}").port()
    for sent in [b"POST / HTTP/1.1\r\n\r\nincr visits\n", b"incr visits"]:
        with connect(port) as client, client.makefile() as lines:
            client.sendall(sent)
            client.shutdown(socket.SHUT_WR)
            assert lines.read() == ""
    assert redis.cli("dbsize") == ["0"]


def test_a_subscription_streams_in_order_and_ends_with_its_client(start, redis):
    port = start("examples/redis", "127.0.0.1:0", f"redis+unix://{redis.path}").port()
    with connect(port) as client, client.makefile() as lines:
        client.sendall(b"follow news\n")
        eventually(lambda: redis.cli("pubsub", "numsub", "news") == ["news", "1"])
        redis.cli("eval", "for i = 1, 5000 do redis.call('publish', 'news', i) end", 0)
        assert [lines.readline() for _ in range(5000)] == [f"{number}\n" for number in range(1, 5001)]
    eventually(lambda: redis.cli("pubsub", "numsub", "news") == ["news", "0"])


def test_a_follower_that_reads_nothing_is_disconnected(start, redis):
    port = start("examples/redis", "127.0.0.1:0", f"redis+unix://{redis.path}").port()
    with connect(port) as client:
        client.sendall(b"follow news\n")
        eventually(lambda: redis.cli("pubsub", "numsub", "news") == ["news", "1"])
        redis.cli("eval", "for i = 1, 2000 do redis.call('publish', 'news', string.rep('x', 10000)) end", 0)
        eventually(lambda: redis.cli("pubsub", "numsub", "news") == ["news", "0"])
