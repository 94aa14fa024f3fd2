"""Counts a server's user-space instructions for one message with callgrind, and compares them with docs/performance.md.

Run it through scripts/test-instructions, which builds the programs.
"""

import argparse
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DOC = ROOT / "docs/performance.md"
PEER_SOURCES = ROOT / "benches/compare/peers"
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
ALLOWED_PERCENT = 5
PATIENCE_SECONDS = 60
WARM_UP_ROUNDS = 5

TEXT = bytes(ord("a") + at % 23 for at in range(64))
MASK = b"\x12\x34\x56\x78"
CLIENT_FRAME = b"\x81\xc0" + MASK + bytes(byte ^ MASK[at % 4] for at, byte in enumerate(TEXT))
SERVER_FRAME = b"\x81\x40" + TEXT
UPGRADE = (
    b"GET /chat HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAECAwQFBgcICQoLDA0ODw==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)

Process = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Server:
    name: str
    program: Path | str
    # `{port}` stands for the port that it is to listen on.
    arguments: str
    # The command that builds a peer.
    build: tuple[Path | str, ...] = ()


@dataclass(frozen=True)
class Protocol:
    message: bytes
    answer: bytes
    ours: Server
    peer: Server
    is_websocket: bool = False


@dataclass(frozen=True)
class Work:
    protocol: Protocol
    connections: int
    # How many messages each connection sends at once.
    burst: int


LIBUV = TARGET / "tmp/libuv"
UWEBSOCKETS = TARGET / "tmp/uwebsockets"
ECHO = Protocol(
    message=TEXT,
    answer=TEXT,
    ours=Server("maypole", TARGET / "release/maypole-echo", "--listen {port}"),
    peer=Server("libuv", LIBUV, "echo {port}", ("cc", "-O2", PEER_SOURCES / "libuv.c", "-luv", "-o", LIBUV)),
)
WEBSOCKET = Protocol(
    message=CLIENT_FRAME,
    answer=SERVER_FRAME,
    ours=Server("maypole", TARGET / "release/examples/websocket", "127.0.0.1:{port}"),
    peer=Server("uWebSockets", UWEBSOCKETS, "{port}", (PEER_SOURCES / "build-uwebsockets", UWEBSOCKETS)),
    is_websocket=True,
)
RESP = Protocol(
    message=b"*1\r\n$4\r\nPING\r\n",
    answer=b"+PONG\r\n",
    ours=Server("maypole", TARGET / "release/examples/key_value", "127.0.0.1:{port}"),
    peer=Server("Redis", "redis-server", "--bind 127.0.0.1 --port {port}"),
)
WORKS = {
    "small": Work(ECHO, connections=256, burst=1),
    "pingpong": Work(ECHO, connections=1, burst=1),
    "ws-small": Work(WEBSOCKET, connections=256, burst=1),
    "ws-burst": Work(WEBSOCKET, connections=64, burst=32),
    "resp-burst": Work(RESP, connections=64, burst=32),
}


def receive(client: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        part = client.recv(size - len(data))
        if not part:
            sys.exit("the server closed a connection")
        data += part
    return data


def connect(server: Process, port: int) -> socket.socket:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            client = socket.create_connection(("127.0.0.1", port), timeout=PATIENCE_SECONDS)
        except ConnectionRefusedError:
            time.sleep(0.1)
        else:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return client
    sys.exit(f"the server does not listen on port {port}: {server.args!r}")


@contextmanager
def stopped(server: Process) -> Iterator[None]:
    server.send_signal(signal.SIGSTOP)
    os.waitpid(server.pid, os.WUNTRACED)
    yield
    server.send_signal(signal.SIGCONT)


def upgrade(server: Process, clients: list[socket.socket]) -> None:
    with stopped(server):
        for client in clients:
            client.sendall(UPGRADE)
    for client in clients:
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += receive(client, 1)
        if not head.startswith(b"HTTP/1.1 101"):
            sys.exit(f"the server refused the upgrade: {head!r}")


def run_round(server: Process, clients: list[socket.socket], request: bytes, answer: bytes) -> None:
    if len(clients) == 1:
        clients[0].sendall(request)
    else:
        # Each of the server's turns then finds the same work, however the two processes are scheduled.
        with stopped(server):
            for client in clients:
                client.sendall(request)
    for client in clients:
        if (received := receive(client, len(answer))) != answer:
            sys.exit(f"the server answered {received[:80]!r}, and not {answer[:80]!r}")


def count_run(work: Work, server: Server, rounds: int, profile: Path) -> int:
    """Returns the instructions from the server's start to its end."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["valgrind", "--quiet", "--tool=callgrind", f"--callgrind-out-file={profile}", str(server.program)]
    command += server.arguments.format(port=port).split()
    with ExitStack() as stack:
        # Redis leaves a file in its folder.
        process = stack.enter_context(subprocess.Popen(command, cwd=profile.parent, stdout=subprocess.DEVNULL))
        stack.callback(process.kill)
        clients = [stack.enter_context(connect(process, port))]
        # The server accepts the others in the same batches in each run.
        with stopped(process):
            clients += [stack.enter_context(connect(process, port)) for _ in range(work.connections - 1)]
        if work.protocol.is_websocket:
            upgrade(process, clients)
        for _ in range(rounds):
            run_round(process, clients, work.protocol.message * work.burst, work.protocol.answer * work.burst)
        # No server handles this signal, so callgrind writes its profile at once. The cost of a graceful end varies.
        process.send_signal(signal.SIGVTALRM)
        process.wait(PATIENCE_SECONDS)
    total = re.search(r"^(?:summary|totals): (\d+)", profile.read_text(), re.MULTILINE)
    if not total:
        sys.exit(f"callgrind wrote no total for {server.program}")
    return int(total[1])


def count(name: str, server: Server, keep: Path | None) -> int:
    """Returns the instructions for one message. The difference between two runs leaves out the start and the end."""
    work = WORKS[name]
    messages_in_round = work.connections * work.burst
    rounds = max(20_000 // messages_in_round, 50)
    with tempfile.TemporaryDirectory() as folder:
        short = count_run(work, server, WARM_UP_ROUNDS, Path(folder, "short"))
        long = count_run(work, server, WARM_UP_ROUNDS + rounds, Path(folder, "long"))
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(folder, "long"), keep / f"{name}.{server.name}.callgrind")
    return round((long - short) / (rounds * messages_in_round))


def read_table() -> dict[str, dict[str, str]]:
    """Returns the cells of the table under Instructions, by work and by column."""
    section = DOC.read_text(encoding="utf-8").partition("\n## Instructions\n")[2].partition("\n## ")[0]
    lines = [line.strip().strip("|") for line in section.splitlines() if line.startswith("|")]
    cells = [[cell.strip() for cell in line.split("|")] for line in lines]
    rows = [dict(zip(cells[0], row, strict=True)) for row in cells[2:]]
    names = [row["Workload"].strip("`") for row in rows]
    if sorted(names) != sorted(WORKS):
        sys.exit(f"the table under Instructions in {DOC} has rows for {names}, and needs one for each of {list(WORKS)}")
    for row in rows:
        if not re.fullmatch(r"[1-9][\d,]*", row.get("maypole", "")):
            sys.exit(f"{DOC} has no count for {row['Workload']} in the column `maypole`")
    return dict(zip(names, rows, strict=True))


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/test-instructions", description=__doc__.splitlines()[0])
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"{', '.join(WORKS)}; all, if none is named")
    parser.add_argument("--peers", action="store_true", help="count libuv, uWebSockets and Redis too")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the profiles there, for callgrind_annotate")
    flags = parser.parse_args()
    for name in flags.works:
        if name not in WORKS:
            parser.error(f"no work is called {name}")
    return flags


def main() -> None:
    flags = parse_flags()
    table = read_table()
    names = flags.works or list(table)
    failures = []
    for name in names:
        row = table[name]
        protocol = WORKS[name].protocol
        recorded = int(row["maypole"].replace(",", ""))
        counted = count(name, protocol.ours, flags.keep)
        print(f"{name:<12}{counted:>7,} instructions, {counted / recorded - 1:+.1%} from {recorded:,}", flush=True)
        if counted * 100 > recorded * (100 + ALLOWED_PERCENT):
            failures.append(f"{name} takes {counted:,} instructions, over {ALLOWED_PERCENT}% more than {recorded:,}")
        row["maypole"] = f"{counted:,}"
        if flags.peers:
            if protocol.peer.build:
                (TARGET / "tmp").mkdir(exist_ok=True)
                subprocess.run(protocol.peer.build, check=True)
            row["Peer"] = f"{protocol.peer.name}, {count(name, protocol.peer, flags.keep):,}"

    # Without --peers their column is left out, so that the output has only what this run counted.
    columns = [column for column in table[names[0]] if flags.peers or column != "Peer"]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in names:
        print(f"| {' | '.join(table[name][column] for column in columns)} |", flush=True)
    if failures:
        sys.exit("\n".join([*failures, f"--keep saves the profiles. If the cost is intended, record it in {DOC}."]))


if __name__ == "__main__":
    main()
