"""The gateway example and the metrics server's page, in headless Chromium and curl."""

import contextlib
import subprocess

from playwright.sync_api import expect

from conftest import PATIENCE, connect, run
from test_browser import SHOTS, browser  # noqa: F401

SUBSCRIBE = """async () => {
    window.got = [[], []];
    const sources = [new EventSource("/events/news"), new WebSocket(`ws://${location.host}/ws/news`)];
    sources.forEach((source, place) => (source.onmessage = (event) => got[place].push(event.data)));
    await Promise.all(sources.map((source) => new Promise((onopen, onerror) => Object.assign(source, {onopen, onerror}))));
}"""


def test_an_event_source_and_a_websocket_get_text_as_it_was_published(start, browser):  # noqa: F811
    backend = start("examples/http", "127.0.0.1:0").port()
    url = f"http://127.0.0.1:{start('examples/gateway', '127.0.0.1:0', f'http://127.0.0.1:{backend}/').port()}"
    page = browser.new_page()
    # Any answer with a body makes a page of the gateway's origin.
    page.goto(f"{url}/ws/%ff")
    page.evaluate(SUBSCRIBE)
    texts = ["plain", " space", "a\n\nevent: forged\ndata: x\n", "", ": é"]
    for text in texts:
        run("curl", "--fail", "--noproxy", "*", "--data-binary", "@-", f"{url}/publish/news", feed=text.encode())
    page.wait_for_function(f"got.every((texts) => texts.length === {len(texts)})")
    assert page.evaluate("got") == [texts, texts]


def test_curl_follows_events_from_http2_to_http1(start):
    backend = start("examples/http", "127.0.0.1:0").port()
    url = f"http://127.0.0.1:{start('examples/gateway', '127.0.0.1:0', f'http://127.0.0.1:{backend}/').port()}"
    curl = ["curl", "--silent", "--no-buffer", "--noproxy", "*", "--http2-prior-knowledge", "--dump-header", "-"]
    with subprocess.Popen([*curl, "--max-time", str(PATIENCE), f"{url}/events/news"], stdout=subprocess.PIPE) as client:
        status = client.stdout.readline()
        client.kill()
    assert status == b"HTTP/1.1 200 OK\r\n"


def test_the_page_plots_each_loop_names_the_worst_stream_and_loads_nothing_else(start, browser):  # noqa: F811
    server = start("maypole-echo", "--listen", 0, "--metrics", 0, "--inspect", "--threads", 2)
    port, url = server.port(), f"http://127.0.0.1:{server.port()}/"
    page, requests = browser.new_page(viewport={"width": 1000, "height": 600}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)
    with connect(port) as stalled:
        stalled.settimeout(0.5)
        with contextlib.suppress(TimeoutError):
            stalled.sendall(bytes(1 << 26))
        expect(page.locator("#streams")).to_contain_text(f"127.0.0.1:{stalled.getsockname()[1]}")
        expect(page.locator("#loops polyline")).to_have_count(6)
        page.screenshot(path=SHOTS / "inspect.png")
    assert all(request.startswith(url) for request in requests)
    rebound = ["--noproxy", "*", "--header", "Host: other.example", "--output", "/dev/null"]
    assert run("curl", *rebound, "--write-out", "%{http_code}", f"{url}dump") == "421"
