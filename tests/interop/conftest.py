"""The programs under test, which scripts/test-interop has built."""

import os
import pathlib
import socket
import subprocess

import pytest

TARGET = pathlib.Path(os.environ.get("CARGO_TARGET_DIR", pathlib.Path(__file__).parents[2] / "target"))
# Only a failing test ever waits this long.
PATIENCE = 60


def run(*command, feed=b""):
    """The output of a command that must succeed."""
    result = subprocess.run(
        [str(part) for part in command], input=feed, capture_output=True, timeout=PATIENCE, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.decode()


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=PATIENCE)


def read_all(client):
    return b"".join(iter(lambda: client.recv(65536), b""))


class Program:
    def __init__(self, name, *args):
        self.process = subprocess.Popen([TARGET / "debug" / name, *map(str, args)], stdout=subprocess.PIPE, text=True)

    def port(self):
        """That of its next listener."""
        line = self.process.stdout.readline()
        assert line.startswith("listening on 127.0.0.1:"), line
        return int(line.split(":")[1])

    def stop(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0


@pytest.fixture
def start():
    programs = []

    def start_one(*command):
        programs.append(Program(*command))
        return programs[-1]

    yield start_one
    for program in programs:
        program.process.kill()
        program.process.communicate()


@pytest.fixture(scope="session", params=["rsa:2048", "ec -pkeyopt ec_paramgen_curve:P-256"], ids=["rsa", "ec"])
def pem(request, tmp_path_factory):
    """A certificate and its key, made as docs/programs.md says."""
    folder = tmp_path_factory.mktemp("pem")
    cert, key = folder / "cert.pem", folder / "key.pem"
    extensions = ["-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    making = ["-x509", "-newkey", *request.param.split(), "-nodes", "-subj", "/CN=localhost", *extensions]
    run("openssl", "req", *making, "-keyout", key, "-out", cert)
    return cert, key


@pytest.fixture
def tls_flags(pem):
    return ["--tls-cert", pem[0], "--tls-key", pem[1]]


@pytest.fixture
def spawn():
    processes = []

    def spawn(*command):
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return processes[-1]

    yield spawn
    for process in processes:
        process.kill()
        process.communicate()


class NatsServer:
    """It starts again with the same port and data."""

    def __init__(self, spawn, folder):
        self.spawn = spawn
        self.folder = folder
        self.port = "-1"
        self.start()

    def start(self):
        self.process = self.spawn("nats-server", "--addr", "127.0.0.1", "--port", self.port, "-js", "-sd", self.folder)
        self.url = next(line.split()[-1] for line in self.process.stdout if "client connections on" in line)
        self.port = self.url.split(":")[-1]

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def nats_server(spawn, tmp_path):
    return NatsServer(spawn, tmp_path / "jetstream")


@pytest.fixture
def nats_url(nats_server):
    return nats_server.url
