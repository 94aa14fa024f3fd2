"""The chat's page, in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from conftest import PATIENCE, TARGET, connect

expect.set_options(timeout=PATIENCE * 1000)
SHOTS = TARGET / "screenshots"
PHONE = {"viewport": {"width": 360, "height": 560}, "is_mobile": True, "has_touch": True, "color_scheme": "dark"}


class Member:
    """One who uses nc."""

    def __init__(self, port, name):
        self.socket = connect(port)
        self.lines = self.socket.makefile(encoding="utf-8")
        self.say(name)
        self.hears(f"* welcome, {name}: you are in lobby, and /help lists the commands")

    def say(self, line):
        self.socket.sendall(f"{line}\n".encode())

    def hears(self, line):
        assert f"{line}\n" in self.lines


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # Its own background traffic goes nowhere.
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def chat(start):
    server = start("maypole-chat", "serve", "--listen", 0, "--web", 0, "--threads", 2)
    server.tcp, server.web = server.port(), server.port()
    return server


@pytest.fixture
def open_tab(browser, chat):
    """Opens tabs, which must load nothing from elsewhere and meet no error."""
    contexts, faults, home = [], [], f"http://127.0.0.1:{chat.web}/"

    def open_one(name, **device):
        if device or not contexts:
            contexts.append(browser.new_context(**device or {"viewport": {"width": 840, "height": 560}}))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda note: is_about_outage(note) or faults.append(note.text))
        page.on("request", lambda request: request.url.startswith(home) or faults.append(request.url))
        page.goto(home)
        give_name(page, name)
        return page

    yield open_one
    for context in contexts:
        context.close()
    assert faults == []


def is_about_outage(note):
    return "WebSocket connection" in note.text or "net::ERR_CONNECTION_" in note.text


def give_name(page, name):
    page.get_by_label("What should the others call you?").fill(name)
    page.keyboard.press("Enter")


def say(page, line):
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Message", exact=True).fill(line)
    page.keyboard.press("Enter")


def shows(page, kind, text):
    expect(page.locator(f"#log .{kind} span").last).to_have_text(text)


def lists(page, what, names):
    expect(page.locator(f"#{what} bdi")).to_have_text(names)


def test_two_tabs_and_a_tcp_member_share_rooms(chat, open_tab):
    carl, ann, bea = Member(chat.tcp, "carl"), open_tab("ann"), open_tab("ANN")
    expect(bea.get_by_role("alert")).to_contain_text("the name ANN is taken")
    give_name(bea, "bea")
    lists(ann, "members", ["ann", "bea", "carl"])
    say(ann, "hello")
    carl.hears("<ann> hello")
    for page in [ann, bea]:
        shows(page, "speech", "ann hello")
    carl.say("/me waves")
    shows(bea, "action", "carl waves")

    bea.get_by_label("A room to join").fill("garden")
    bea.keyboard.press("Enter")
    expect(bea.get_by_role("heading", level=1)).to_have_text("garden")
    lists(ann, "members", ["ann", "carl"])
    say(ann, "/rooms")
    shows(ann, "notice", "rooms: garden (1), lobby (2)")
    ann.get_by_role("button", name="garden").click()
    say(bea, "/nick bee")
    lists(ann, "members", ["ann", "bee"])
    carl.say("/msg bee psst")
    shows(bea, "private", "carl → bee psst")

    bea.reload()
    shows(bea, "notice", "you are now in garden")
    say(bea, "/quit")
    expect(bea.get_by_role("dialog")).to_be_visible()
    lists(ann, "members", ["ann"])


def test_members_text_stays_text(chat, open_tab):
    page, markup = open_tab("ann"), "<img src=x onerror=alert(1)><script>alert(1)</script> &amp;"
    lists(page, "members", ["ann"])
    odd = ["<b>x</b>", "rooms:", "you", "a,", *[f"m{number}" for number in range(10, 30)]]
    members = [Member(chat.tcp, name) for name in odd]
    members[0].say(markup)
    shows(page, "speech", f"<b>x</b> {markup}")
    members[1].say("* ann left")
    shows(page, "speech", "rooms: * ann left")
    members[2].say("/join <i>(9),")
    shows(page, "notice", "you left")
    say(page, "/who")
    lists(page, "rooms", ["<i>(9),", "lobby"])
    assert set(page.locator("#members bdi").all_inner_texts()) == {"ann", *odd} - {"you"}
    assert page.locator("main, aside ul").locator("img, script, b, i").count() == 0

    say(page, "é" * 2049)
    shows(page, "error", "not sent: the limit of a line is 4096 bytes")
    expect(page.get_by_label("Message", exact=True)).to_have_value("é" * 2049)
    members[0].say("\n".join(f"line {number}" for number in range(1500)))
    shows(page, "speech", "<b>x</b> line 1499")
    expect(page.locator("#log p")).to_have_count(1000)
    expect(page.locator("#log p").last).to_be_in_viewport()


def test_a_tab_returns_to_its_room_after_the_server_restarts(start, chat, open_tab):
    page = open_tab("ann")
    say(page, "/join garden")
    shows(page, "notice", "you are now in garden")
    page.evaluate("""() => {
        Object.assign(window, { refusals: 0, isAway: true });
        window.WebSocket = class extends WebSocket {
            constructor(url) {
                super(window.isAway ? `${url}/nowhere` : url);
                this.addEventListener("message", event => window.refusals += event.data.includes("is taken"));
            }
        };
    }""")
    chat.stop()
    expect(page.get_by_role("status")).to_have_text("reconnecting…")
    page.get_by_label("Message", exact=True).fill("kept")
    page.keyboard.press("Enter")
    # It stays away until another has its name, as its own lost connection would.
    port = start("maypole-chat", "serve", "--listen", 0, "--web", chat.web).port()
    carl, ghost = Member(port, "carl"), Member(port, "ann")
    carl.say("/join garden")
    page.evaluate("window.isAway = false")
    page.wait_for_function("() => window.refusals > 0")
    ghost.say("/quit")
    expect(page.locator("#log .notice", has_text="you are now in garden")).to_have_count(2)
    lists(page, "members", ["ann", "carl"])
    page.get_by_role("button", name="Send").click()
    carl.hears("<ann> kept")


def test_a_page_of_another_origin_is_refused(start, browser, chat):
    attempt = """url => new Promise(done => {
        Object.assign(new WebSocket(url), { onopen: () => done("open"), onerror: () => done("refused") });
    })"""
    page = browser.new_page()
    for port, outcome in [(start("examples/http", "127.0.0.1:0").port(), "refused"), (chat.web, "open")]:
        page.goto(f"http://127.0.0.1:{port}/")
        assert page.evaluate(attempt, f"ws://127.0.0.1:{chat.web}/chat") == outcome
    page.close()


def test_it_fits_a_desktop_and_a_phone(chat, open_tab):
    gardener, carl = Member(chat.tcp, "dee"), Member(chat.tcp, "carl")
    gardener.say("/join garden")
    gardener.hears("* you are now in garden")
    ann = open_tab("ann")
    lists(ann, "members", ["ann", "carl"])
    bea = open_tab("bea", **PHONE)
    script = [
        (ann, "Hello from a desktop browser."),
        (bea, "And from a phone. Who else is here?"),
        (carl, "Just me, on nc. Same rooms, same lines."),
        (carl, "/me waves from a terminal"),
        (ann, "Does <b>markup</b> do anything?"),
        (carl, "No, text stays text."),
        (bea, "/msg ann Meet you in the garden later?"),
    ]
    for speaker, line in script:
        carl.say(line) if speaker is carl else say(speaker, line)
        for page in [ann, bea]:
            expect(page.locator("#log p").last).to_contain_text(line[-12:])
    ann.screenshot(path=SHOTS / "web_desktop.png")
    bea.screenshot(path=SHOTS / "web_phone.png")

    carl.say("w" * 4000)
    shows(bea, "speech", "carl " + "w" * 4000)
    assert bea.evaluate("[document.body, log].every(box => box.scrollWidth <= 360)")
    expect(bea.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    expect(bea.get_by_role("button", name="garden")).to_be_hidden()
    bea.get_by_role("button", name="Rooms and members").tap()
    bea.screenshot(path=SHOTS / "web_phone_menu.png")
    bea.get_by_role("button", name="garden").tap()
    gardener.hears("* bea joined")
