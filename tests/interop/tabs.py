"""A chat server with its members and tabs, for the tests of the page."""

import ssl

from playwright.sync_api import expect

from conftest import TARGET, connect
from relay import Relay


class Member:
    """One who uses nc."""

    def __init__(self, socket, name):
        self.socket = socket
        self.lines = socket.makefile(encoding="utf-8")
        self.say(name)
        self.until(f"* welcome, {name}: you are in lobby, and /help lists the commands")

    def say(self, *lines):
        self.socket.sendall("".join(f"{line}\n" for line in lines).encode())

    def until(self, last):
        """The lines before that one."""
        heard = []
        while (line := self.lines.readline()) != f"{last}\n":
            assert line
            heard.append(line[:-1])
        return heard

    def news(self):
        """What has come so far. All that it has said has then been taken."""
        self.say("/msg nobody x")
        return self.until("! nobody is called nobody")


class Chat:
    """A server, and tabs that reach it through a relay."""

    def __init__(self, start, browser, certificate):
        self.start_program = start
        self.certificate = certificate if browser.is_chromium else None
        self.context = browser.new_context(ignore_https_errors=True, viewport={"width": 840, "height": 560})
        self.relay = Relay(None)
        self.errors = []
        self.start()

    def start(self, *flags):
        tls = ["--tls-cert", self.certificate, "--tls-key", self.certificate] if self.certificate else []
        self.server = self.start_program(
            "maypole-chat", "serve", "--listen", 0, "--web", 0, "--threads", 2, *tls, *flags
        )
        self.port = self.server.port()
        self.relay.target = self.server.port()

    def member(self, name):
        socket = connect(self.port)
        if self.certificate:
            socket = ssl.create_default_context(cafile=self.certificate).wrap_socket(
                socket, server_hostname="127.0.0.1"
            )
        return Member(socket, name)

    def open(self, first_script=None):
        page = self.context.new_page()
        if first_script:
            page.add_init_script(first_script)
        page.on("pageerror", lambda error: self.errors.append(error))
        page.goto(f"{'https' if self.certificate else 'http'}://127.0.0.1:{self.relay.port}/")
        return page

    def tab(self, name):
        page = self.open()
        give_name(page, name)
        expect(page.locator("#members small", has_text="you")).to_have_count(1)
        return page


def give_name(page, name):
    page.locator("#name").fill(name)
    page.keyboard.press("Enter")


def say(page, text):
    page.locator("#text").fill(text)
    page.keyboard.press("Enter")


def take_screenshot(page, browser, name):
    # In Firefox it takes an inline style, which the page forbids.
    if browser.is_chromium:
        page.screenshot(path=TARGET / f"screenshots/{name}.png")


def said(page):
    return page.locator("#log p:is(.speech, .action, .private, .gap):not(.waiting, .failed) span")


def skip_ahead(page, seconds):
    """For a tab with a fake clock. Its frames are on that clock too."""
    page.clock.run_for(seconds * 1000)
