"""Both programs, plain and with TLS, under mixed load and misbehaving clients: memory and descriptors stay flat.

cargo build --release -p maypole-apps && MAYPOLE_SOAK_MINUTES=20 scripts/test-interop -s -k soak
"""

import asyncio
import contextlib
import itertools
import os
import pathlib
import random
import socket
import ssl
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.asyncio.client import connect as connect_websocket
from websockets.exceptions import ConnectionClosed

from conftest import PATIENCE, connect

MINUTES = int(os.environ.get("MAYPOLE_SOAK_MINUTES", "0"))
ROUND_SECONDS = 30
CLIENTS = 24


class Server:
    def __init__(self, start, program, tls_flags, context):
        self.is_chat, self.context, self.name = (
            program[0] == "maypole-chat",
            context,
            program[0] + " TLS" * bool(context),
        )
        flags = ["--listen", 0, "--threads", 2, "--idle-timeout", "5s", *(tls_flags if context else [])]
        self.program = start(f"../release/{program[0]}", *program[1:], *flags)
        self.port, self.web = self.program.port(), self.program.port() if self.is_chat else None
        self.proc = pathlib.Path(f"/proc/{self.program.process.pid}")
        self.descriptors_at_rest, self.resident = self.descriptors(), []

    def descriptors(self):
        return len(list((self.proc / "fd").iterdir()))

    def resident_kib(self):
        return int((self.proc / "status").read_text().split("RssAnon:")[1].split()[0])

    def connect(self, port=None):
        client = connect(port or self.port)
        return self.context.wrap_socket(client, server_hostname="localhost") if self.context else client


def behave(server, dice, name):
    """It must be served, whatever the others do."""
    with server.connect() as client, client.makefile("rb") as reader:
        if server.is_chat:
            client.sendall(f"{name}\n/join r{dice.randrange(4)}\n".encode() + b"hello\n" * 50 + b"/who\n/quit\n")
            assert b"* goodbye\n" in reader
            return
        for _ in range(10):
            data = dice.randbytes(dice.choice([1, 64, 5000, 60_000]))
            client.sendall(data)
            assert reader.read(len(data)) == data


def browse(server, dice, name):
    if not server.is_chat:
        return behave(server, dice, name)
    with server.connect(server.web) as client, client.makefile("rb") as reader:
        client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert reader.read().endswith(b"</html>\n")
    asyncio.run(chat_on_websocket(server, dice, name))


# Not the threaded client, which reads and writes one SSL object from two threads at once.
async def chat_on_websocket(server, dice, name):
    url = f"{'wss' if server.context else 'ws'}://127.0.0.1:{server.web}/chat"
    async with connect_websocket(url, ssl=server.context, proxy=None, max_queue=None) as client:
        await client.send(f"{name}\nhello\n/msg {name} back")
        while await client.recv() != f"[{name}] back":
            pass
        with contextlib.suppress(ConnectionClosed):
            await client.send("x" * dice.choice([10, 5000, 70_000]))


def misbehave(server, dice, name):
    fault = dice.choice(
        ["flood", "junk", "long line", "deaf", "reset", "half a handshake", "bad request"] * 9 + ["silent"]
    )
    is_bare = fault in ["junk", "half a handshake"]
    port = server.web if fault == "bad request" else None
    with contextlib.suppress(OSError), connect(server.port) if is_bare else server.connect(port) as client:
        client.settimeout(0.5)
        data = {
            "flood": f"{name}\n/join r0\n".encode() + (b"x" * 200 + b"\n") * 10_000,
            "junk": dice.randbytes(20_000),
            "long line": b"x" * 300_000,
            "half a handshake": b"\x16\x03\x01\x02\x00\x01",
            "bad request": b"GET /chat HTTP/1.1\r\nUpgrade: websocket\r\n" + b"A: b\r\n" * dice.choice([1, 200]),
        }
        client.sendall(data.get(fault, f"{name}\n/join r0\n".encode()))
        time.sleep({"deaf": 3, "silent": 6}.get(fault, 0))
        if fault == "reset" or dice.random() < 0.3:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def visit_until(end, servers, seed):
    dice, visits = random.Random(seed), 0
    while time.monotonic() < end:
        dice.choice([behave, behave, browse, misbehave, misbehave])(dice.choice(servers), dice, f"m{seed}-{visits}")
        visits += 1
        time.sleep(dice.random() / 10)
    return visits


@pytest.mark.skipif(not MINUTES, reason="set MAYPOLE_SOAK_MINUTES")
@pytest.mark.parametrize("pem", ["rsa:2048"], indirect=True)
def test_soak(start, pem, tls_flags):
    programs = [["maypole-echo"], ["maypole-chat", "serve", "--web", 0]]
    contexts = [None, ssl.create_default_context(cafile=pem[0])]
    servers, visits = [Server(start, program, tls_flags, context) for program in programs for context in contexts], 0
    for number in range(MINUTES * 60 // ROUND_SECONDS):
        end = time.monotonic() + ROUND_SECONDS
        with ThreadPoolExecutor(CLIENTS) as pool:
            visits += sum(
                pool.map(visit_until, [end] * CLIENTS, [servers] * CLIENTS, itertools.count(number * CLIENTS))
            )
        for server in servers:
            while server.descriptors() != server.descriptors_at_rest:
                assert time.monotonic() < end + PATIENCE, f"{server.name} has {server.descriptors()} descriptors"
                time.sleep(0.05)
            server.resident.append(server.resident_kib())
    print(f"\n{visits} visits; KiB resident after each round:")
    for server in servers:
        print(server.name, *server.resident)
    for server in servers:
        half = len(server.resident) // 2
        assert max(server.resident[half:]) <= max(server.resident[:half]) * 1.25 + 512, server.name
        server.program.stop()
