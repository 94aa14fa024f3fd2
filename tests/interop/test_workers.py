"""The example `workers`, in several processes on a real nats-server."""

import re
import subprocess

from conftest import PATIENCE, TARGET

WORKERS = TARGET / "debug/examples/workers"


def test_processes_share_the_work_and_without_any_the_asker_fails(spawn, nats_url):
    def ask():
        command = [WORKERS, "ask", nats_url]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)

    alone = ask()
    assert alone.returncode == 1 and 'cannot ask "square": no handler serves that name' in alone.stderr
    workers = [spawn(WORKERS, "work", nats_url) for _ in range(3)]
    # Until all have subscribed.
    while len(set(re.findall(r"process (\d+)", output := ask().stdout))) < len(workers):
        assert all(worker.poll() is None for worker in workers)
    squares = sorted((int(number), int(square)) for number, square in re.findall(r"(\d+) squared is (\d+)", output))
    assert squares == [(number, number**2) for number in range(100)]
