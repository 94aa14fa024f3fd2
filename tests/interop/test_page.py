"""What the chat's page promises, in Chromium over HTTPS and in Firefox over HTTP, on a server with two threads."""

import itertools
import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from conftest import PATIENCE, run
from tabs import Chat, give_name, said, say, skip_ahead, take_screenshot

expect.set_options(timeout=PATIENCE * 1000)
# Its own background traffic goes to a closed port on loopback.
FIREFOX_SETTINGS = {"network.proxy.type": 1, "network.dns.disabled": True} | {
    f"network.proxy.{scheme}{part}": value
    for scheme in ["http", "ssl"]
    for part, value in [("", "127.0.0.1"), ("_port", 1)]
}
# For what is the same in any browser, and for touch, which Firefox cannot be given.
only_chromium = pytest.mark.parametrize("browser", ["chromium"], indirect=True, scope="module")


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    with sync_playwright() as playwright:
        if request.param == "chromium":
            flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
            path = os.environ.get("CHROMIUM") or shutil.which("chromium")
            launched = playwright.chromium.launch(executable_path=path, args=flags)
        else:
            path = os.environ.get("FIREFOX") or shutil.which("firefox-esr") or shutil.which("firefox")
            launched = playwright.firefox.launch(
                channel="moz-firefox", executable_path=path, firefox_user_prefs=FIREFOX_SETTINGS
            )
        launched.is_chromium = request.param == "chromium"
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("pem") / "both.pem"
    making = ["-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    run("openssl", "req", *making, "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", path, "-out", path)
    return path


@pytest.fixture
def chat(start, browser, certificate):
    chat = Chat(start, browser, certificate)
    yield chat
    chat.context.close()
    chat.relay.close()
    # Firefox reports a connection that the test has cut as the page's error.
    cut = re.compile("establish a connection|was interrupted")
    assert [error for error in chat.errors if not cut.search(error.message)] == []


def test_a_paste_is_its_lines_and_a_slash_loses_nothing(chat):
    bob = chat.member("bob")
    page = chat.tab("ann")
    say(page, "one\r\n\r\n  two\n/quit")
    say(page, "/usr/bin/foo is broken")
    say(page, "/msg bob for you\nand this")
    say(page, "/mgs bob a secret")
    expect(page.locator("#log .error")).to_contain_text("for one member, type /msg NAME TEXT")
    expect(page.locator("#text")).to_have_value("/mgs bob a secret")
    for count, start in enumerate(["\\mgs", "\uff0f\uff4d\uff53\uff47"], 2):
        say(page, f"{start} bob a secret")
        expect(page.locator("#log .error")).to_have_count(count)
    expect(said(page)).to_have_count(6)
    spoken = ["<ann> one", "<ann>   two", "<ann> /quit", "<ann> /usr/bin/foo is broken"]
    assert bob.news() == ["* ann joined", *spoken, "[ann] for you", "[ann] and this"]


def test_a_refused_line_shows_as_failed_and_can_be_edited(chat):
    page = chat.tab("ann")
    say(page, "/msg nobody hi")
    expect(page.locator("#log .failed")).to_contain_text("not sent: nobody is called nobody")
    expect(said(page)).to_have_count(0)
    say(page, "/msg nobody again")
    expect(page.locator("#log .failed")).to_have_count(2)
    page.get_by_role("button", name="Edit").last.dblclick()
    expect(page.locator("#text")).to_have_value("/msg nobody again")
    nobody = chat.member("nobody")
    say(page, "/msg nobody again, edited")
    expect(page.locator("#log .failed span")).to_have_text(["ann → nobody hi"])
    say(page, "/msg nobody hi")
    nobody.until("[ann] hi")
    expect(page.locator("#log .failed")).to_have_count(0)


def test_a_paste_with_a_later_join_or_a_mistyped_msg_is_held_back(chat):
    bob = chat.member("bob")
    page = chat.tab("ann")
    for count, later in enumerate(["/join den", "/jion den", "/joim den", "/j den", "/mgs bob", "/mag bob"], 1):
        say(page, f"hi\n{later}\na secret")
        expect(page.locator("#log .error")).to_have_count(count)
    say(page, "/say hi\n/join den")
    expect(said(page)).to_have_count(2)
    assert bob.news() == ["* ann joined", "<ann> hi", "<ann> /join den"]


def test_failed_lines_that_are_edited_together_keep_their_readers(chat):
    page = chat.tab("ann")
    for count, line in enumerate(["/msg cat one", "/msg cat two", "/msg dan three"], 1):
        say(page, line)
        expect(page.locator("#log .failed")).to_have_count(count)
    for index in [0, 1, 1, 2]:
        page.get_by_role("button", name="Edit").nth(index).click()
    expect(page.locator("#text")).to_have_value("/msg cat one\ntwo")
    expect(page.locator("#log")).to_contain_text("send or clear what you have typed")
    cat = chat.member("cat")
    page.locator("#text").press("Enter")
    cat.until("[ann] two")
    expect(page.locator("#log .failed span")).to_have_text(["ann → dan three"])


def test_lines_behind_a_refused_join_fail_with_their_text_kept(chat):
    bob = chat.member("bob")
    page = chat.tab("ann")
    failed = page.locator("#log .failed span")
    say(page, "/join two words\npasted")
    expect(failed).to_have_text(["/join two words", "ann pasted"])
    chat.relay.cut()
    bob.until("* ann left")
    page.locator("#room-name").fill("book club")
    page.keyboard.press("Enter")
    for line in ["for the club", "/me reads", "/msg bob in any room", "/join garden", "for the garden"]:
        say(page, line)
    chat.relay.mend()
    expect(said(page)).to_have_text(["ann → bob in any room", "ann for the garden"])
    expect(failed).to_have_text(["/join two words", "ann pasted", "/join book club", "ann for the club", "ann reads"])
    expect(page.locator("#room-name")).to_have_value("book club")
    assert bob.news() == ["* ann joined", "[ann] in any room", "* ann left"]


def test_what_may_be_a_mistyped_msg_is_held_back(chat):
    bob = chat.member("bob")
    page = chat.tab("ann")
    starts = ["/msg: bob", "/msg,bob", "/ msg bob", "//msg bob", "/msg/bob", "/mgs: bob", "\\msg bob", "／MSG bob"]
    for count, start in enumerate([*starts, "hello\n/msg bob", "/msg bob hi\n/msg cat"], 1):
        say(page, f"{start} secret")
        expect(page.locator("#log .error")).to_have_count(count)
        expect(page.locator("#text")).to_have_value(f"{start} secret")
    for line in ["\u200b/msg bob unseen", "/msg ANN to myself", "// a comment", "/say /msg: is a typo"]:
        say(page, line)
    assert bob.until("<ann> /msg: is a typo") == ["* ann joined", "[ann] unseen", "<ann> // a comment"]
    shown = ["ann → bob unseen", "ann → ann to myself", "ann // a comment", "ann /msg: is a typo"]
    expect(said(page)).to_have_text(shown)


@only_chromium
def test_back_in_a_room_each_missed_line_comes_once(chat):
    bob = chat.member("bob")
    page = chat.tab("ann")
    bob.say("seen", "/msg ann private")
    shown = ["bob seen", "bob → ann private"]
    expect(said(page)).to_have_text(shown)
    for count, gap in [(60, []), (201, ["some lines from here are no longer kept"])]:
        say(page, "/join garden")
        expect(page.locator("#room")).to_have_text("garden")
        lines = [f"{number} of {count}" for number in range(count)]
        bob.say(*lines)
        bob.news()
        page.reload()
        say(page, "/join LOBBY")
        shown += gap + [f"bob {line}" for line in lines[-200:]]
        expect(said(page)).to_have_text(shown)


def test_a_duplicated_tab_leaves_the_first_its_log_and_a_way_back(chat):
    bob = chat.member("bob")
    first = chat.tab("ann")
    say(first, "one")
    expect(said(first)).to_have_text(["ann one"])
    first.locator("#text").fill("draft")
    saved = first.evaluate("JSON.stringify(Object.entries(sessionStorage))")
    second = chat.open(f"if (location.host) for (const [key, value] of {saved}) sessionStorage.setItem(key, value)")
    expect(first.get_by_role("status")).to_have_text("in another tab")
    expect(first.locator("#log .notice").last).to_contain_text("open in another tab")
    expect(first.locator("#text")).to_have_value("draft")
    say(second, "two")
    assert bob.until("<ann> two") == ["* ann joined", "<ann> one"]
    first.get_by_role("button", name="Chat in this tab instead").click()
    say(first, "three")
    expect(said(first)).to_have_text(["ann one", "ann two", "ann three"])
    expect(second.get_by_role("status")).to_have_text("in another tab")
    assert bob.news() == ["<ann> three"]


def test_a_line_of_another_day_shows_that_day_and_one_time(chat):
    chat.context.clock.install()
    page = chat.tab("ann")
    say(page, "hello")
    expect(said(page)).to_have_count(1)
    page.clock.fast_forward(3 * 24 * 3600 * 1000)
    stamp = page.locator("#log .speech time")
    expect(stamp).to_have_text(re.compile(r"^[A-Z][a-z]+ \d+, .*\d\d:\d\d$"))
    say(page, "/history")
    expect(page.locator("#log .notice", has_text="<ann>")).to_have_text(f"{stamp.text_content()}<ann> hello")


@only_chromium
def test_a_restart_in_which_nothing_was_missed_shows_no_gap(chat):
    page = chat.tab("ann")
    say(page, "before")
    expect(said(page)).to_have_count(1)
    chat.server.stop()
    chat.start()
    expect(page.locator("#log .notice").last).to_contain_text("you are now in lobby")
    say(page, "after")
    expect(said(page)).to_have_text(["ann before", "ann after"])


@only_chromium
def test_a_long_restart_shows_a_gap_since_a_whole_run_may_have_been_missed(chat):
    chat.context.clock.install()
    page = chat.tab("ann")
    say(page, "before")
    expect(said(page)).to_have_count(1)
    chat.server.stop()
    expect(page.locator("#log")).to_contain_text("the server is shutting down")
    skip_ahead(page, 31)
    chat.start()
    skip_ahead(page, 10)
    expect(page.locator("#log .gap")).to_have_count(1)


def test_a_silent_outage_shows_within_10_seconds_and_ends_within_5(chat, browser):
    chat.context.clock.pause_at(0)
    bob = chat.member("bob")
    page = chat.open()
    give_name(page, "ann")
    expect(page.locator("#send")).to_be_enabled()
    # Its answer is the last that is under way, so the silence begins now.
    say(page, "here")
    expect(said(page)).to_have_count(1)
    page.evaluate("""() => {
        window.times = { sockets: [], probes: [] };
        const realFetch = fetch;
        window.fetch = (...request) => {
            times.probes.push(performance.now());
            return realFetch(...request);
        };
        window.WebSocket = class extends WebSocket {
            constructor(url) {
                super(url);
                times.sockets.push(performance.now());
            }
        };
    }""")
    chat.relay.swallow()
    skip_ahead(page, 10)
    expect(page.get_by_role("status")).to_have_text("reconnecting…")
    skip_ahead(page, 60)
    # Whenever the network returns, the next try is that close.
    times = page.evaluate(f"[...times.{'sockets' if browser.is_chromium else 'probes'}, performance.now()]")
    assert len(times) > 12 and max(later - earlier for earlier, later in itertools.pairwise(times)) < 4500
    chat.relay.mend()
    page.clock.resume()
    say(page, "back")
    bob.until("<ann> back")


@only_chromium
def test_the_page_says_when_nats_is_away(chat, nats_server):
    chat.start("--nats", nats_server.url)
    page = chat.tab("ann")
    nats_server.stop()
    expect(page.get_by_role("status")).to_have_text("NATS is away")
    expect(page.get_by_role("status")).not_to_have_class("online")
    page.reload()
    expect(page.get_by_role("status")).to_have_text("NATS is away")
    nats_server.start()
    expect(page.get_by_role("status")).to_have_text("ann")


@pytest.mark.parametrize("ways", [["up", "down"], ["down"]], ids=["both", "down"])
def test_after_a_silent_outage_every_line_comes_once(chat, ways):
    chat.context.clock.install()
    bob = chat.member("bob")
    page = chat.tab("ann")
    chat.relay.lose(*ways)
    bob.say("first", "/msg ann second", "/me is third")
    assert bob.news() == ["* ann joined"]
    say(page, "mine")
    say(page, "/msg bob private")
    if "up" not in ways:
        assert bob.until("[ann] private") == ["<ann> mine"]
    skip_ahead(page, 10)
    expect(page.locator("#log .waiting small")).to_have_text(["not delivered yet"] * 2)
    chat.relay.mend()
    expect(said(page)).to_have_text(["bob first", "bob → ann second", "bob is third", "ann mine", "ann → bob private"])
    expect(page.locator("#log .waiting")).to_have_count(0)
    # The server takes the page's close for a leave, where that reaches it.
    presence = [] if "up" in ways else ["* ann left", "* ann joined"]
    assert [line for line in bob.news() if line not in presence] == (
        ["<ann> mine", "[ann] private"] if "up" in ways else []
    )


def test_lines_wait_while_offline_and_the_tab_goes_straight_back_to_its_room(chat):
    lobby, bob = chat.member("cat"), chat.member("bob")
    bob.say("/join garden", "before")
    bob.news()
    page = chat.tab("ann")
    say(page, "/join garden")
    expect(said(page)).to_have_text(["bob before"])
    lobby.news()
    chat.relay.cut()
    bob.until("* ann left")
    say(page, "one")
    say(page, "two")
    expect(page.locator("#log .waiting span")).to_have_text(["ann one", "ann two"])
    bob.say(*[f"line {number}" for number in range(205)])
    bob.news()
    chat.relay.mend()
    missed = ["some lines from here are no longer kept", *[f"bob line {number}" for number in range(5, 205)]]
    expect(said(page)).to_have_text(["bob before", *missed, "ann one", "ann two"])
    assert (bob.news(), lobby.news()) == (["* ann joined", "<ann> one", "<ann> two"], [])


@only_chromium
def test_a_join_whose_answer_is_lost_misses_nothing_of_the_room(chat):
    bob = chat.member("bob")
    bob.say("/join garden")
    bob.news()
    page = chat.tab("ann")
    chat.relay.lose("down")
    say(page, "/join garden")
    bob.until("* ann joined")
    lines = [f"line {number}" for number in range(80)]
    bob.say(*lines)
    bob.news()
    chat.relay.cut()
    chat.relay.mend()
    expect(said(page)).to_have_text([f"bob {line}" for line in lines])


def test_a_line_whose_fate_a_restarted_server_cannot_know_is_not_sent_twice(chat):
    page = chat.tab("ann")
    chat.relay.lose("down")
    say(page, "in doubt")
    chat.server.stop()
    chat.relay.cut()
    expect(page.get_by_role("status")).to_have_text("reconnecting…")
    say(page, "never sent")
    chat.start()
    bob = chat.member("bob")
    chat.relay.mend()
    expect(said(page)).to_have_text(["the server lost its state, so lines may be missing here", "ann never sent"])
    expect(page.locator("#log .failed")).to_contain_text("in doubt")
    assert bob.news() == ["* ann joined", "<ann> never sent"]


def test_on_nats_the_page_goes_on_at_another_server_and_misses_nothing(chat, nats_url):
    chat.start("--nats", nats_url)
    first = chat.server
    page = chat.tab("ann")
    chat.start("--nats", nats_url)
    bob = chat.member("bob")
    chat.relay.lose("down")
    say(page, "unconfirmed")
    bob.until("<ann> unconfirmed")
    first.process.kill()
    chat.relay.cut()
    bob.say("missed", "/msg ann private")
    bob.news()
    say(page, "waiting")
    chat.relay.mend()
    expect(said(page)).to_have_text(["ann unconfirmed", "bob missed", "bob → ann private", "ann waiting"])
    assert [line for line in bob.news() if not line.startswith("* ")] == ["<ann> waiting"]


def test_a_reload_keeps_the_conversation_the_draft_and_waiting_lines_and_quitting_wipes_them(chat):
    bob = chat.member("bob")
    page = chat.tab("ann")
    bob.say("/msg ann a secret", "hello")
    expect(said(page)).to_have_count(2)
    chat.relay.lose("up")
    say(page, "waiting")
    page.locator("#text").fill("half a thought")
    chat.relay.cut()
    chat.relay.mend()
    page.reload()
    expect(said(page)).to_have_text(["bob → ann a secret", "bob hello", "ann waiting"])
    expect(page.locator("#text")).to_have_value("half a thought")
    assert bob.news().count("<ann> waiting") == 1

    say(page, "/quit")
    give_name(page, "eve")
    for _ in range(2):
        expect(said(page)).to_have_text(["bob hello", "ann waiting"])
        assert "secret" not in page.evaluate("JSON.stringify(sessionStorage)")
        page.reload()


def test_a_name_that_was_taken_during_an_outage_is_asked_for_at_once(chat):
    bob = chat.member("bob")
    page = chat.tab("ann")
    chat.relay.cut()
    bob.until("* ann left")
    say(page, "still me")
    thief = chat.member("ann")
    chat.relay.mend()
    expect(page.get_by_role("alert")).to_contain_text("the name ann is taken")
    give_name(page, "anna")
    assert thief.until("<anna> still me") == ["* anna joined"]


@pytest.mark.parametrize("is_typing", [True, False], ids=["typing", "idle"])
def test_a_name_that_comes_free_lets_no_key_reach_the_draft(chat, is_typing):
    bob = chat.member("bob")
    page = chat.tab("ann")
    page.locator("#text").fill("draft")
    chat.relay.cut()
    bob.until("* ann left")
    thief = chat.member("ann")
    chat.relay.mend()
    expect(page.get_by_role("alert")).to_contain_text("the name ann is taken")
    page.keyboard.type("an" if is_typing else "")
    thief.say("/quit")
    expect(page.locator("#status")).to_have_text("ann")
    expect(page.locator("#door")).to_be_visible(visible=is_typing)
    page.keyboard.type("na")
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_have_text("anna" if is_typing else "ann")
    expect(page.locator("#door")).to_be_hidden()
    expect(page.locator("#text")).to_have_value("draft")
    assert [line for line in bob.news() if not line.startswith("* ")] == []


def test_a_name_that_cannot_be_used_gets_a_reason(chat):
    page = chat.open()
    for name, reason in [("\u3164", "a name has no control characters"), ("a b", "no spaces")]:
        give_name(page, name)
        expect(page.get_by_role("alert")).to_contain_text(reason)
    chat.server.stop()
    give_name(page, "ann")
    expect(page.get_by_role("alert")).to_contain_text("the server cannot be reached")


TOP_LINE = "document.elementFromPoint(500, log.getBoundingClientRect().top + 30).closest('p').textContent"


@pytest.mark.parametrize("means", ["wheel", "touch"])
def test_the_view_stays_where_it_was_scrolled_to_while_lines_arrive(chat, browser, means):
    if means == "touch" and not browser.is_chromium:
        pytest.skip("only Chromium can be made to scroll by touch")
    bob = chat.member("bob")
    page = chat.tab("ann")
    bob.say(*[f"old {number}" for number in range(1200)])
    expect(said(page).last).to_have_text("bob old 1199")
    expect(said(page).last).to_be_in_viewport()
    if means == "touch":
        touch = chat.context.new_cdp_session(page)
        touch.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [{"x": 500, "y": 100}]})
    page.mouse.move(500, 300)
    for step in range(1, 11):
        bob.say(f"meanwhile {step}")
        if means == "wheel":
            page.mouse.wheel(0, -30)
        else:
            point = {"x": 500, "y": 100 + 30 * step}
            touch.send("Input.dispatchTouchEvent", {"type": "touchMove", "touchPoints": [point]})
    if means == "touch":
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    # Until the scroll has been at rest for 30 frames.
    page.wait_for_function("""() => {
        window.stillFor = window.top_ === log.scrollTop ? window.stillFor + 1 : 0;
        window.top_ = log.scrollTop;
        return window.stillFor > 30;
    }""")
    before = page.evaluate(TOP_LINE)
    bob.say(*[f"new {number}" for number in range(300)])
    expect(page.locator("#new-lines")).to_have_text(re.compile(r"3\d\d new lines"))
    expect(said(page).last).to_have_text("bob new 299")
    assert "old" in before and page.evaluate(TOP_LINE) == before
    page.reload()
    expect(page.locator("#new-lines")).to_have_text(re.compile(r"3\d\d new lines"))
    assert page.evaluate(TOP_LINE) == before
    page.locator("#new-lines").click()
    expect(said(page).last).to_be_in_viewport()
    expect(page.locator("#log p")).to_have_count(1000)


@only_chromium
def test_the_view_follows_again_after_a_touch_on_a_line_that_has_gone(chat):
    bob = chat.member("bob")
    page = chat.tab("ann")
    bob.say(*[f"old {number}" for number in range(50)])
    expect(said(page)).to_have_count(50)
    chat.relay.cut()
    say(page, "pending")
    expect(page.locator("#log .waiting")).to_be_in_viewport(ratio=1)
    box = page.locator("#log .waiting span").bounding_box()
    touch = chat.context.new_cdp_session(page)
    point = {"x": box["x"] + 50, "y": box["y"] + 5}
    touch.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [point]})
    chat.relay.mend()
    bob.until("<ann> pending")
    bob.say(*[f"held {number}" for number in range(30)])
    expect(page.locator("#new-lines")).to_have_text("31 new lines")
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    bob.say("last")
    expect(said(page).last).to_have_text("bob last")
    expect(said(page).last).to_be_in_viewport()


def test_right_to_left_names_keep_their_places_in_a_notice(chat):
    page = chat.tab("ann")
    chat.member("אבג").say("/nick דהו")
    notice = page.locator("#log .notice span", has_text="known as")
    expect(notice.locator("bdi")).to_have_text(["אבג", "דהו"])
    first, second = (name.bounding_box()["x"] for name in notice.locator("bdi").all())
    assert first == pytest.approx(notice.bounding_box()["x"], abs=1) and second > first + 80


def test_history_keeps_right_to_left_speech_together(chat):
    chat.member("bob").say("אבג דהו")
    page = chat.tab("ann")
    expect(said(page)).to_have_count(1)
    say(page, "/history")
    expect(page.locator("#log .notice", has_text="<bob>").locator("bdi")).to_have_text(["אבג דהו"])


def test_a_tab_with_old_numbers_loses_no_line(chat):
    bob = chat.member("bob")
    page = chat.tab("ann")
    saved = page.evaluate("Object.entries(sessionStorage).filter(([key]) => key.endsWith('session'))")
    assert saved
    say(page, "first")
    bob.until("<ann> first")
    page.add_init_script(f"for (const [key, value] of {json.dumps(saved)}) sessionStorage.setItem(key, value)")
    page.reload()
    expect(page.locator("#send")).to_be_enabled()
    say(page, "second")
    bob.until("<ann> second")


def test_only_web_addresses_are_links(chat):
    page = chat.tab("ann")
    text = "see (https://a.example/x_(y)), HTTP://b.example/?q=<i>. javascript:alert(1) https://bank.example@c.example/ http://"
    chat.member("bob").say(text)
    expect(said(page)).to_have_text([f"bob {text}"])
    links = page.locator("#log a").evaluate_all("links => links.map(link => [link.href, link.rel])")
    assert [address for address, _ in links] == ["https://a.example/x_(y)", "http://b.example/?q="]
    assert all("noopener" in rel for _, rel in links)


def test_a_link_ends_before_quotation_marks_and_full_width_punctuation(chat):
    page = chat.tab("ann")
    marks = ["\u201c\u201d", "\u2018\u2019", "\u00ab\u00bb", "``", "\uff08\uff09"]
    quoted = " ".join(f"{opening}https://a.example{closing}" for opening, closing in marks)
    chat.member("bob").say(f"{quoted} \u89c1https://a.example\uff0c\u7136\u540e")
    expect(page.locator("#log a")).to_have_text(["https://a.example"] * 6)


def test_a_click_on_the_present_room_undoes_a_move_that_waits(chat):
    bob = chat.member("bob")
    page = chat.tab("ann")
    say(page, "/join den")
    expect(page.get_by_role("button", name="den")).to_be_visible()
    bob.until("* ann left")
    chat.relay.cut()
    expect(page.get_by_role("status")).to_have_text("reconnecting…")
    for room in ["lobby", "den"]:
        page.get_by_role("button", name=room).click()
    say(page, "for the den")
    chat.relay.mend()
    expect(said(page)).to_have_text(["ann for the den"])
    assert bob.news() == ["* ann joined", "* ann left"]


def test_the_keyboards_focus_stays_put(chat):
    gardener = chat.member("dee")
    gardener.say("/join garden")
    gardener.news()
    bob = chat.member("bob")
    page = chat.tab("ann")
    expect(page.locator("#text")).to_be_focused()
    garden = page.get_by_role("button", name="garden")
    page.get_by_role("button", name="bob").focus()
    others = [chat.member(name) for name in ["abe", "zoe"]]
    expect(page.locator("#members bdi")).to_have_text(["abe", "ann", "bob", "zoe"])
    expect(page.get_by_role("button", name="bob")).to_be_focused()
    bob.say("/quit")
    expect(page.get_by_role("button", name="zoe")).to_be_focused()
    garden.focus()
    page.keyboard.press("Enter")
    others[0].until("* ann left")
    expect(page.locator("#members bdi")).to_have_text(["ann", "dee"])
    expect(garden).to_be_focused()
    page.locator("#send").focus()
    chat.relay.cut()
    expect(page.get_by_role("status")).to_have_text("reconnecting…")
    expect(page.locator("#send")).to_be_focused()

    page.set_viewport_size({"width": 320, "height": 560})
    page.locator("#menu").focus()
    page.keyboard.press("Enter")
    expect(garden).to_be_focused()
    page.keyboard.press("Shift+Tab")
    expect(page.get_by_role("button", name="dee")).to_be_focused()
    page.keyboard.press("Tab")
    expect(garden).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator("#menu")).to_be_focused()


LEAST_CONTRAST = """() => {
    const pen = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
    const luminance = (colour) => {
        pen.fillStyle = colour;
        pen.fillRect(0, 0, 1, 1);
        const linear = (byte) => (byte <= 10 ? byte / 255 / 12.92 : ((byte / 255 + 0.055) / 1.055) ** 2.4);
        const [red, green, blue] = Array.from(pen.getImageData(0, 0, 1, 1).data, linear);
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    };
    const name = document.querySelector(".name");
    const grounds = ["page", "panel", "line", "private", "chosen"].map((ground) => getComputedStyle(name).getPropertyValue(`--${ground}`));
    const inks = Array.from({ length: 360 }, (_, hue) => {
        name.style.setProperty("--hue", hue);
        return getComputedStyle(name).color;
    });
    inks.push(getComputedStyle(document.querySelector("[aria-current=true] small")).color);
    const ratios = inks.map(luminance).map((ink) => grounds.map(luminance).map((ground) => Math.max(ink / ground, ground / ink)));
    return Math.min(...ratios.flat());
}"""


def test_every_name_and_count_has_aa_contrast(chat, browser):
    page = chat.tab("ann")
    assert page.evaluate(LEAST_CONTRAST) >= 4.5
    if browser.is_chromium:
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(LEAST_CONTRAST) >= 4.5


def test_titles_fit_at_320_pixels_and_many_rooms_leave_the_members_in_view(chat, browser):
    members = [chat.member(f"m{number}") for number in range(60)]
    for number, member in enumerate(members):
        member.say(f"/join room{number}")
        member.news()
    page = chat.open()
    page.set_viewport_size({"width": 320, "height": 560})
    assert page.locator("#greeting").bounding_box()["height"] < 35
    give_name(page, "W" * 32)
    expect(page.locator("#send")).to_be_enabled()
    say(page, f"/join {'M' * 32}")
    expect(page.locator("#room")).to_have_text("M" * 32)
    assert page.evaluate("[document.body, room].every(box => box.scrollWidth <= box.clientWidth)")
    header, title = (page.locator(part).bounding_box() for part in ["header", "#room"])
    assert title["height"] < header["height"] == 56
    say(page, "/msg nobody see https://example.com/a")
    expect(page.locator("#log .failed")).to_be_in_viewport()
    take_screenshot(page, browser, "web_narrow")
    page.set_viewport_size({"width": 840, "height": 560})
    expect(page.locator("#rooms li")).to_have_count(62)
    expect(page.locator("#members li")).to_be_in_viewport(ratio=1)
    take_screenshot(page, browser, "web_rooms")
