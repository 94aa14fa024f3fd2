"""The example `workers`, in several processes on a real nats-server."""

import re
import subprocess

import pytest

from conftest import PATIENCE, TARGET

WORKERS = TARGET / "debug/examples/workers"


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


def test_processes_share_the_work_and_without_any_the_asker_fails(spawn):
    server = spawn("nats-server", "--addr", "127.0.0.1", "--port", "-1")
    url = next(line.split()[-1] for line in server.stdout if "client connections on" in line)

    def ask():
        return subprocess.run([WORKERS, "ask", url], capture_output=True, text=True, timeout=PATIENCE, check=False)

    alone = ask()
    assert alone.returncode == 1 and 'cannot ask "square": no handler serves that name' in alone.stderr
    workers = [spawn(WORKERS, "work", url) for _ in range(3)]
    # Until all have subscribed.
    while len(set(re.findall(r"process (\d+)", output := ask().stdout))) < len(workers):
        assert all(worker.poll() is None for worker in workers)
    squares = sorted((int(number), int(square)) for number, square in re.findall(r"(\d+) squared is (\d+)", output))
    assert squares == [(number, number**2) for number in range(100)]
