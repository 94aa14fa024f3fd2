"""The examples, against the tools of their protocols."""

import re
import socket
import time

import pytest

from conftest import PATIENCE, connect, read_all, run

HELLO = "hello from maypole\n"


@pytest.fixture(params=["direct", "through the proxy"])
def serve(request, start):
    def serve_one(example):
        port = start(f"examples/{example}", "127.0.0.1:0").port()
        return port if request.param == "direct" else start("examples/proxy", "127.0.0.1:0", f"localhost:{port}").port()

    return serve_one


def exchange(port, data):
    with connect(port) as client:
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        return read_all(client).decode()


def test_curl_keeps_its_connection(serve):
    url = f"http://127.0.0.1:{serve('http')}/"
    curl = ["--silent", "--noproxy", "*", "--write-out", "%{http_code} %{num_connects}\n"]
    output = run("curl", *curl, url, "--next", *curl, "--data", "a=b", url, "--next", *curl, url + "?q", url + "x")
    assert output == f"{HELLO}200 1\ntry GET\n405 0\n{HELLO}200 0\ntry /\n404 0\n"


def test_a_pipeline_is_answered_in_order_and_a_body_is_never_taken_for_a_request(serve):
    port, get = serve("http"), b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
    post = b"POST / HTTP/1.1\r\nHost: a\r\n%b\r\n\r\n" + get
    cases = [
        (get * 1000 + b"GET /x HTTP/1.1\nHost: a\n\n", ["200"] * 1000 + ["404"]),
        (post % b"content-LENGTH: 27" + get, ["405", "200"]),
        (post % b"Content-Length: 0\r\nContent-Length: 27", ["400"]),
        (post % b"Content-Length: +27", ["400"]),
        (post % b"Content-Length: 2000000", ["413"]),
        (post % b"Transfer-Encoding: chunked", ["411"]),
        (b"GET / HTTP/1.0\r\n\r\n" + get, ["200"]),
        (b"GET / HTTP/1.1\r\nHost: a\r\nConnection: Close\r\n\r\n" + get, ["200"]),
        (b"GET / HTTP/1.1\r\n\r\n", ["400"]),
        (b"\x00\r\n", ["400"]),
        (b"GET /" + b"a" * 20_000, ["431"]),
    ]
    for data, statuses in cases:
        assert re.findall(r"HTTP/1\.1 (\d+)", exchange(port, data)) == statuses, data[:80]
    assert exchange(port, b"HEAD / HTTP/1.1\r\nHost: a\r\n\r\n") + HELLO == exchange(port, get)


def test_wrk_meets_no_error(serve):
    output = run("wrk", "-t1", "-c50", "-d1s", "--timeout", f"{PATIENCE}s", f"http://127.0.0.1:{serve('http')}/")
    assert int(re.search(r"(\d+) requests in", output)[1]) > 0
    assert "errors" not in output and "Non-2xx" not in output


def test_redis_cli_gets_redis_answers(serve):
    port = serve("key_value")

    def cli(line, **options):
        return run("redis-cli", "-p", port, "--no-raw", *line.split(), **options).strip()

    assert [cli("PING"), cli("get a"), cli("expire a 5")] == ["PONG", "(nil)", "(integer) 0"]
    assert [cli("-x set a", feed=b"1\r\n\x00"), cli("GET a")] == ["OK", '"1\\r\\n\\x00"']
    assert [cli("set b 2"), cli("del a b c"), cli("get b")] == ["OK", "(integer) 2", "(nil)"]
    assert "wrong number" in cli("get") and "unknown command 'nope'" in cli("nope") and "integer" in cli("expire a x")
    # A new value takes the old one's expiry away, and that is due first.
    assert exchange(port, b"set a 1\nexpire a 1\nset a 2\r\n\n set b 3\nexpire b 1\nget b").endswith(
        ":1\r\n$1\r\n3\r\n"
    )
    deadline = time.monotonic() + PATIENCE
    while cli("get b") != "(nil)":
        assert time.monotonic() < deadline
    assert cli("get a") == '"2"'
    for data in [b"*1\r\n$1\r\nab\r\n", b"*-1\r\n", b"*1\r\n$99999999999999999999\r\n", b"*2\r\n$3\r\nget\r\n"]:
        assert "Protocol error" in exchange(port, data)
    assert exchange(port, b'set \'a b\' "x y"\nget "a b"\n') == "+OK\r\n$3\r\nx y\r\n"
    assert "a quote is open" in exchange(port, b'set a "x\n')
    assert exchange(port, b"POST / HTTP/1.1\r\nHost: localhost\r\n\r\ndel a\r\n") == ""
    assert cli("get a") == '"2"'


def test_redis_benchmark_runs_its_pipelines(serve):
    port = serve("key_value")
    for size, count in [(3, 20_000), (100_000, 160)]:
        output = run(
            "redis-benchmark", "-p", port, "-t", "get,set", "-P", 16, "-n", count, "-d", size, "-c", 10, "--csv"
        )
        assert [line.split(",")[0] for line in output.splitlines()[1:]] == ['"SET"', '"GET"']
        assert exchange(port, b"get key:__rand_int__\n").startswith(f"${size}\r\n")
