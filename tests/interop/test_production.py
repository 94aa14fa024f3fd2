"""The programs behind HAProxy, under systemd's socket activation, and scraped by Prometheus's own parser."""

import pathlib
import re
import socket
import ssl
import subprocess
import threading
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from conftest import PATIENCE, TARGET, connect, read_all


def echoes(client):
    client.sendall(b"ping")
    return client.recv(4) == b"ping"


@pytest.fixture
def haproxy(tmp_path):
    """Starts one in front of a port, and returns its own."""
    started = []

    def start_one(port, version):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            timeouts = "".join(f"  timeout {kind} 60s\n" for kind in ("connect", "client", "server"))
            config = tmp_path / "haproxy.cfg"
            config.write_text(
                f"listen front\n  mode tcp\n{timeouts}  bind fd@{listener.fileno()}\n"
                f"  server one 127.0.0.1:{port} {version} check inter 100ms\n"
            )
            started.append(subprocess.Popen(["/usr/sbin/haproxy", "-db", "-f", config], pass_fds=[listener.fileno()]))
            return listener.getsockname()[1]

    yield start_one
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize("version", ["send-proxy", "send-proxy-v2"])
def test_clients_behind_haproxy_count_by_their_own_addresses(start, haproxy, pem, tls_flags, version):
    server = start("maypole-echo", "--listen", 0, "--proxy-protocol", "--max-per-address", 1, *tls_flags)
    port = haproxy(server.port(), version)
    context = ssl.create_default_context(cafile=pem[0])

    def connect_from(source):
        plain = socket.create_connection(("127.0.0.1", port), timeout=PATIENCE, source_address=(source, 0))
        return context.wrap_socket(plain, server_hostname="localhost")

    with connect_from("127.0.0.2") as first, connect_from("127.0.0.3") as other:
        assert echoes(first) and echoes(other)
        with pytest.raises((ssl.SSLEOFError, ConnectionResetError)):
            connect_from("127.0.0.2")
        assert echoes(first)


def test_prometheus_parses_the_metrics_of_all_threads(start):
    server = start("maypole-echo", "--listen", 0, "--threads", 2, "--metrics", 0, "--memory-limit", "32MiB")
    port, metrics_port = server.port(), server.port()
    for _ in range(4):
        with connect(port) as client:
            client.sendall(bytes(10_000))
            client.shutdown(socket.SHUT_WR)
            assert len(read_all(client)) == 10_000
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{metrics_port}/metrics", timeout=PATIENCE) as answer:
        families = list(text_string_to_metric_families(answer.read().decode()))
    values = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert 40_000 < values["maypole_read_bytes_total",] < 41_000
    assert values["maypole_closes_total", "finished"] == 4
    assert values["maypole_memory_limit_bytes",] == 32 << 20
    assert {family.type for family in families} == {"counter", "gauge", "histogram"}


def test_systemd_activates_the_server_and_hears_that_it_is_ready(tmp_path):
    path, notify = tmp_path / "echo", tmp_path / "notify"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, socket.socket(socket.AF_UNIX) as client:
        manager.bind(str(notify))
        manager.settimeout(PATIENCE)
        client.settimeout(PATIENCE)
        settings = ["-E", f"NOTIFY_SOCKET={notify}", "-E", "WATCHDOG_USEC=200000"]
        command = ["systemd-socket-activate", "-l", path, *settings, TARGET / "debug" / "maypole-echo", "--threads=2"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as server:
            try:
                assert server.stderr.readline().startswith(b"Listening on")
                client.connect(str(path))
                assert echoes(client)
                assert [manager.recv(64), manager.recv(64)] == [b"READY=1", b"WATCHDOG=1"]
            finally:
                server.kill()


def test_restarts_under_load_refuse_no_connection(request):
    outcomes, is_over = [], threading.Event()
    request.addfinalizer(is_over.set)

    def load(port):
        while not is_over.is_set():
            try:
                with connect(port) as client:
                    outcomes.append(echoes(client))
            except OSError as error:
                outcomes.append(error)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        clients = [threading.Thread(target=load, args=[listener.getsockname()[1]], daemon=True) for _ in range(4)]
        script = 'LISTEN_FDS=1 LISTEN_PID=$$ exec "$0" 3<&0 </dev/null'
        for client in clients:
            client.start()
        for is_last in [False] * 4 + [True]:
            with subprocess.Popen(["sh", "-c", script, TARGET / "debug" / "maypole-echo"], stdin=listener) as server:
                enough, deadline = outcomes.count(True) + 100, time.monotonic() + PATIENCE
                while outcomes.count(True) < enough and time.monotonic() < deadline:
                    time.sleep(0.01)
                if is_last:
                    is_over.set()
                    for client in clients:
                        client.join()
                server.terminate()
    # A client that the echo had accepted when it stopped is closed, or reset if its request was unread.
    assert outcomes.count(True) >= 500 and len(outcomes) - outcomes.count(True) <= 4 * 4
    assert all(isinstance(outcome, (bool, ConnectionResetError)) for outcome in outcomes)


def test_systemd_accepts_the_units_in_the_manual(tmp_path):
    manual = (pathlib.Path(__file__).parents[2] / "docs" / "production.md").read_text()
    units = re.findall(r"system/([\w.]+)`:\s+```ini\n(.*?)```", manual, re.DOTALL)
    assert [name for name, _ in units] == ["chat.socket", "chat.service"]
    for name, text in units:
        (tmp_path / name).write_text(text.replace("/usr/local/bin", str(TARGET / "debug")))
    command = ["systemd-analyze", "verify", *(tmp_path / name for name, _ in units)]
    verdict = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "chat." not in verdict.stderr


def test_the_group_example_serves_on_every_loop(start):
    port = start("examples/group", "127.0.0.1:0").port()
    for _ in range(8):
        with connect(port) as client:
            assert echoes(client)
