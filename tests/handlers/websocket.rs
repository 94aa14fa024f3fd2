//! The WebSocket layer, against bytes written out by the RFC's rules and against itself.

use crate::prelude::*;
use maypole::framing::Lines;
use maypole_handlers::tls::Tls;
use maypole_handlers::websocket::{self, Kind, Options, WebSocket};

pub const TEXT: u8 = 0x81;
pub const BINARY: u8 = 0x82;
pub const CLOSE: u8 = 0x88;
pub const PING: u8 = 0x89;
pub const PONG: u8 = 0x8a;
/// Takes the last-fragment bit off.
pub const MORE: u8 = 0x7f;

pub fn request(extra: &str) -> String {
    let headers = "Host: here:1\r\nConnection: keep-alive, Upgrade\r\nUpgrade: WebSocket\r\nSec-WebSocket-Version: 13";
    format!("GET /a?b HTTP/1.1\r\n{headers}\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n{extra}\r\n")
}

/// A short frame from a client.
pub fn masked(first: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let payload = payload.as_ref();
    [first, 0x80 | payload.len() as u8, 7, 7, 7, 7].into_iter().chain(payload.iter().map(|byte| byte ^ 7)).collect()
}

#[track_caller]
pub fn next_frame(client: &TcpStream) -> (u8, Vec<u8>) {
    let header = read_exactly(client, 2);
    (header[0], read_exactly(client, header[1].into()))
}

pub fn read_head(client: &TcpStream) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.extend(read_exactly(client, 1));
    }
    String::from_utf8(head).unwrap()
}

pub fn knock(rig: &Rig, options: Options, request: &str) -> (TcpStream, StreamId, String) {
    let mut client = connect(rig.listen_with(ListenOptions::new().layer(move || WebSocket::server(options.clone()))));
    client.write_all(request.as_bytes()).unwrap();
    let head = read_head(&client);
    (client, expect!(rig, Event::Accept(stream, _) => stream), head)
}

pub fn opened(options: Options, react: impl React + Send) -> (Rig, TcpStream, StreamId) {
    let rig = Rig::new(react);
    let (client, stream, head) = knock(&rig, options, &request(""));
    assert!(head.starts_with("HTTP/1.1 101 ") && head.contains("s3pPLMBiTxaQ9kYGzzhZRbK+xOo="), "{head}");
    expect!(rig, Event::Handshake(_));
    (rig, client, stream)
}

pub fn echo_in_kind(cx: &mut Cx, event: &Event) -> Result {
    let Event::Read(stream, message) = event else { return echo(cx, event) };
    let kind = cx.layer::<WebSocket>(*stream).unwrap().kind();
    Ok(websocket::send(cx, *stream, kind, message))
}

#[test]
fn messages_keep_their_kinds_and_bounds_however_the_bytes_are_split() {
    let euro = "€".as_bytes();
    let fragments = [masked(TEXT & MORE, &euro[..1]), masked(PING, "p"), masked(0, ""), masked(0x80, &euro[1..])];
    let wire = [masked(TEXT, "one"), masked(BINARY, ""), fragments.concat(), masked(BINARY, [255])].concat();
    for piece in [1, 5, wire.len()] {
        let (rig, mut client, _) = opened(Options::new(), echo_in_kind);
        for piece in wire.chunks(piece) {
            client.write_all(piece).unwrap();
            rig.pending();
        }
        for (first, payload) in [(TEXT, &b"one"[..]), (BINARY, b""), (PONG, b"p"), (TEXT, euro), (BINARY, &[255])] {
            assert_eq!(next_frame(&client), (first, payload.into()));
        }
    }
}

#[test]
fn a_peers_close_is_eof_and_is_answered_after_late_replies() {
    let (rig, mut client, stream) = opened(Options::new(), ignore);
    client.write_all(&[masked(CLOSE, b"\x0f\xa0bye"), masked(TEXT, "unheard")].concat()).unwrap();
    expect!(rig, Event::Eof(_));
    rig.order(move |cx| {
        assert_eq!(cx.layer::<WebSocket>(stream).unwrap().close_status(), Some((4000, "bye")));
        cx.write(stream, "late");
        cx.close(stream);
    });
    assert_eq!(read_all(client), b"\x82\x04late\x88\x05\x0f\xa0bye");
    assert!(rig.closed(stream).error().is_none());
}

#[test]
fn a_close_sends_its_code_and_a_reason_cut_at_a_character() {
    let (rig, client, stream) = opened(Options::new(), ignore);
    rig.order(move |cx| websocket::close(cx, stream, 4001, &"é".repeat(70)));
    assert_eq!(read_all(client), [b"\x88\x7c\x0f\xa1", "é".repeat(61).as_bytes()].concat());

    let (rig, client, stream) = opened(Options::new(), ignore);
    rig.order(move |cx| websocket::close(cx, stream, 1006, ""));
    assert_eq!(read_all(client), b"\x88\x02\x03\xf3");
    assert_eq!(rig.closed(stream).to_string(), "WebSocket: the status code 1006 may not be sent");
}

#[test]
fn a_peer_that_breaks_a_rule_gets_the_code_for_it() {
    let endless = [&[BINARY, 0xff][..], &[0x7f; 8], &[0; 4]].concat();
    let cases = [
        (vec![TEXT, 1, b'x'], 1002, ErrorKind::Protocol),
        (masked(0x83, ""), 1002, ErrorKind::Protocol),
        (masked(TEXT | 0x40, "compressed"), 1002, ErrorKind::Protocol),
        (masked(0x80, "unbegun"), 1002, ErrorKind::Protocol),
        (masked(PING & MORE, ""), 1002, ErrorKind::Protocol),
        ([masked(TEXT & MORE, "a"), masked(TEXT, "b")].concat(), 1002, ErrorKind::Protocol),
        (masked(CLOSE, 999u16.to_be_bytes()), 1002, ErrorKind::Protocol),
        (masked(TEXT, [255]), 1007, ErrorKind::Protocol),
        (masked(BINARY, [0; 11]), 1009, ErrorKind::FrameTooLong),
        ([masked(BINARY & MORE, [0; 6]), masked(0, [0; 6])].concat(), 1009, ErrorKind::FrameTooLong),
        (endless, 1009, ErrorKind::FrameTooLong),
    ];
    for (wire, code, kind) in cases {
        let (rig, mut client, stream) = opened(Options::new().message_limit(10), ignore);
        client.write_all(&[masked(BINARY, [1; 10]), wire.clone()].concat()).unwrap();
        assert_eq!(rig.read(10), [1; 10]);
        assert_eq!(next_frame(&client), (CLOSE, u16::to_be_bytes(code).into()), "{wire:?}");
        assert_eq!(error_kind(&rig.closed(stream)), Some(kind));
    }
}

#[test]
fn the_close_code_says_why_the_stream_ended() {
    let fail = |_: &mut Cx, event: &Event| if matches!(event, Event::Read(..)) { Err("failed".into()) } else { Ok(()) };
    let (_rig, mut client, _) = opened(Options::new(), fail);
    client.write_all(&masked(TEXT, "x")).unwrap();
    assert_eq!(next_frame(&client), (CLOSE, 1011u16.to_be_bytes().into()));

    let fail = |_: &mut Cx, event: &Event| if matches!(event, Event::Eof(_)) { Err("failed".into()) } else { Ok(()) };
    let (_rig, mut client, _) = opened(Options::new(), fail);
    client.write_all(&masked(CLOSE, 1000u16.to_be_bytes())).unwrap();
    assert_eq!(next_frame(&client), (CLOSE, 1011u16.to_be_bytes().into()));

    let (rig, client, _) = opened(Options::new(), ignore);
    rig.order(|cx| cx.stop());
    assert_eq!(next_frame(&client), (CLOSE, 1001u16.to_be_bytes().into()));

    let (_rig, mut client, _) = opened(Options::new().message_limit(usize::MAX), ignore);
    client.write_all(&[&[BINARY, 0xff][..], &[0x3f; 8], &[0; 4]].concat()).unwrap();
    assert_eq!(next_frame(&client), (CLOSE, 1009u16.to_be_bytes().into()));
}

#[test]
fn half_a_line_is_no_message_after_a_failure() {
    let fail = |cx: &mut Cx, event: &Event| match *event {
        Event::Read(stream, _) => Err((cx.write(stream, "whole\nbalance 10"), "failed").1.into()),
        _ => Ok(()),
    };
    let (_rig, mut client, _) = opened(Options::new().lines(true), fail);
    client.write_all(&masked(TEXT, "x")).unwrap();
    assert_eq!(next_frame(&client), (BINARY, "whole".into()));
    assert_eq!(next_frame(&client), (CLOSE, 1011u16.to_be_bytes().into()));
}

#[test]
fn an_end_without_a_close_frame_is_truncation() {
    let (rig, client, stream) = opened(Options::new(), ignore);
    drop(client);
    assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::Truncated));
}

#[test]
fn only_the_answer_to_a_ping_counts_as_one() {
    let (rig, mut client, stream) = opened(Options::new(), ignore);
    rig.order(move |cx| websocket::ping(cx, stream));
    let (first, payload) = next_frame(&client);
    assert_eq!(first, PING);
    for (answer, still_waits) in [(b"other".into(), true), (payload, false)] {
        client.write_all(&[masked(PONG, answer), masked(TEXT, "!")].concat()).unwrap();
        rig.read(1);
        assert_eq!(rig.order(move |cx| cx.layer(stream).map(WebSocket::awaits_pong)), Some(still_waits));
    }
}

#[test]
fn a_handler_of_lines_runs_unchanged_and_text_must_be_utf_8() {
    let (rig, mut client, stream) = opened(Options::new().kind(Kind::Text).lines(true), ignore);
    rig.order(move |cx| cx.set_framing(stream, Lines::new(9)));
    client.write_all(&[masked(TEXT, "a"), masked(TEXT, "b\r\nc\n"), masked(TEXT, "")].concat()).unwrap();
    for expected in ["a", "b", "c", ""] {
        expect!(rig, Event::Read(_, line) if line == expected.as_bytes());
    }
    rig.order(move |cx| [&b"x\ny\xc3"[..], b"\xa9", b"\n\xff\n"].map(|data| cx.write(stream, data)));
    assert_eq!(read_all(client), b"\x81\x01x\x81\x03y\xc3\xa9\x88\x02\x03\xf3");
    assert!(rig.closed(stream).to_string().starts_with("WebSocket: cannot send bytes as text"));
}

#[test]
fn a_bad_request_or_another_origin_gets_the_status_for_it() {
    let origin = |origin: &str| request(&format!("Origin: {origin}\r\n"));
    let cases = [
        (origin("https://LOCALHOST:1").replace("here:1", "localhost:1"), 101),
        (origin("https://friend.example"), 101),
        (origin("http://friend.example"), 403),
        (origin("http://here:2"), 403),
        (origin("http://here:1.example"), 403),
        (origin("null"), 403),
        (origin("https://friend.example\r\nOrigin: http://é"), 403),
        ("GET / HTTP/1.1\r\nHost: here\r\n\r\n".into(), 426),
        (request("").replace("Host: here:1\r\n", ""), 400),
        (request("").replace(": 13", ": 8"), 426),
        (request("").replace("GET", "POST"), 400),
        (request("").replace("dGhl", ""), 400),
        ("\x16\x03\x01".into(), 400),
        (request(&"A: b\r\n".repeat(100)), 431),
        (request(&format!("A: {}\r\n", "b".repeat(16 * KIB))), 431),
    ];
    for (request, status) in cases {
        let rig = Rig::new(ignore);
        let (_client, stream, head) = knock(&rig, Options::new().allow_origin("https://friend.example/"), &request);
        assert!(head.starts_with(&format!("HTTP/1.1 {status} ")), "{request:.300}{head}");
        assert!(status == 101 || error_kind(&rig.closed(stream)) == Some(ErrorKind::Protocol));
    }
}

#[test]
fn a_slow_callback_times_out_no_handshake_that_came_meanwhile() {
    let rig = Rig::new(ignore);
    let client = connect(rig.listen_with(ListenOptions::new().layer(|| WebSocket::server(Options::new()))));
    let stream = expect!(rig, Event::Accept(stream, _) => stream);
    let mut writer = client.try_clone().unwrap();
    rig.order(move |cx| {
        cx.configure(stream, |options| options.handshake_timeout(MS)).unwrap();
        writer.write_all(request("").as_bytes()).unwrap();
        thread::sleep(50 * MS);
    });
    expect!(rig, Event::Handshake(_));
}

#[test]
fn a_client_says_why_it_was_not_let_in() {
    let wrong_key = "HTTP/1.1 101 x\r\nUpgrade: websocket\r\nConnection: upgrade\r\nSec-WebSocket-Accept: x\r\n\r\n";
    for (answer, problem) in
        [("HTTP/1.1 404 x\r\n\r\n", "404 Not Found"), ("* hi\n", "not HTTP"), (wrong_key, "mismatch")]
    {
        let (rig, (server, address)) = (Rig::new(ignore), listener());
        let options = ConnectOptions::new().layer(|| WebSocket::client("here:1", "/a?b", Options::new()));
        let stream = rig.order(move |cx| cx.connect_with(address, &options));
        let mut server = patient(server.accept().unwrap().0);
        assert!(read_head(&server).starts_with("GET /a?b HTTP/1.1\r\nHost: here:1\r\n"));
        server.write_all(answer.as_bytes()).unwrap();
        expect!(rig, Event::Connect(_));
        let closed = rig.closed(stream);
        assert!(error_kind(&closed) == Some(ErrorKind::Protocol) && closed.to_string().contains(problem), "{closed}");
    }
}

#[test]
fn a_server_that_pings_and_never_reads_meets_the_clients_queue_limit() {
    let (rig, (server, address)) = (Rig::new(ignore), listener());
    let options = ConnectOptions::new().stream(StreamOptions::new().queue_limit(64 * KIB).send_buffer(16 * KIB));
    let options = options.layer(|| WebSocket::client("here", "/", Options::new()));
    let stream = rig.order(move |cx| cx.connect_with(address, &options));
    let mut server = tungstenite::accept(patient(server.accept().unwrap().0)).unwrap().into_inner();
    let pings = [&[PING, 125][..], &[0; 125]].concat().repeat(100);
    assert!((0..10_000).any(|_| server.write_all(&pings).is_err()));
    expect!(rig, Event::Connect(_));
    expect!(rig, Event::Handshake(_));
    assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::Overflow));
}

#[test]
fn both_ends_work_over_tls_with_writes_that_came_before_the_connect() {
    let certificates = Certificates::default();
    let (server_config, config) = (certificates.server(), certificates.client());
    let (server, client) = (Rig::new(echo_in_kind), Rig::new(ignore));
    let options = ListenOptions::new().layer(move || Tls::server(server_config.clone()));
    let address = server.listen_with(options.layer(|| WebSocket::server(Options::new().protocol("v2").protocol("v1"))));
    let stream = client.order(move |cx| {
        let (stream, options) =
            (cx.connect(address), Options::new().protocol("v1").protocol("v2").header("Token", "t"));
        cx.add_layer(stream, Tls::client(config, "localhost"));
        cx.add_layer(stream, WebSocket::client("localhost", "/a?é", options));
        cx.write(stream, pattern(MIB));
        websocket::send(cx, stream, Kind::Text, "");
        stream
    });
    expect!(client, Event::Connect(_));
    expect!(client, Event::Handshake(_));
    expect!(client, Event::Read(_, message) if message == pattern(MIB));
    expect!(client, Event::Read(_, message) if message.is_empty());
    let served = expect!(server, Event::Accept(stream, _) => stream);
    server.order(move |cx| {
        let layer = cx.layer::<WebSocket>(served).unwrap();
        assert_eq!((layer.path(), layer.header("TOKEN"), layer.protocol()), ("/a?%C3%A9", Some("t"), Some("v2")));
    });
    client.order(move |cx| {
        let layer = cx.layer::<WebSocket>(stream).unwrap();
        assert_eq!((layer.kind(), layer.protocol()), (Kind::Text, Some("v2")));
        cx.shutdown_write(stream);
    });
    expect!(client, Event::Eof(_));
    assert!(client.closed(stream).error().is_none());
}

#[test]
fn text_is_refused_at_its_first_bad_byte_even_if_its_frame_never_ends() {
    let (rig, mut client, stream) = opened(Options::new(), ignore);
    let frame = masked(TEXT, b"fine \xf4\x90 and the rest");
    client.write_all(&frame[..6 + 6]).unwrap();
    rig.assert_quiet();
    client.write_all(&frame[6 + 6..][..1]).unwrap();
    assert_eq!(next_frame(&client), (CLOSE, 1007u16.to_be_bytes().into()));
    assert_eq!(rig.closed(stream).to_string(), "WebSocket: text is not UTF-8");
}

#[test]
fn close_codes_are_those_of_the_registry_in_both_directions() {
    let allowed = [1000, 1003, 1007, 1011, 1012, 1013, 1014, 3000, 4999];
    let forbidden = [0, 999, 1004, 1005, 1006, 1015, 1016, 2999, 5000u16];
    for code in allowed.into_iter().chain(forbidden) {
        let answer = |otherwise| (CLOSE, if allowed.contains(&code) { code } else { otherwise }.to_be_bytes().into());
        let (_rig, mut client, _) = opened(Options::new(), echo);
        client.write_all(&masked(CLOSE, code.to_be_bytes())).unwrap();
        assert_eq!(next_frame(&client), answer(1002), "{code}");

        let (rig, client, stream) = opened(Options::new(), ignore);
        rig.order(move |cx| websocket::close(cx, stream, code, ""));
        assert_eq!(next_frame(&client), answer(1011), "{code}");
    }
}

#[test]
fn a_peers_error_code_is_an_error_at_the_close() {
    let failed = |code| format!("WebSocket: the peer has closed with the code {code} and the reason \"no\\ndisk\"");
    let clean = [1000, 1001, 3000, 4999u16].map(|code| (code, "closed".into()));
    for (code, text) in clean.into_iter().chain([1002, 1009, 1011, 1013].map(|code| (code, failed(code)))) {
        let (rig, mut client, stream) = opened(Options::new(), echo);
        let payload = [&code.to_be_bytes()[..], b"no\ndisk"].concat();
        client.write_all(&[masked(TEXT, "last"), masked(CLOSE, &payload)].concat()).unwrap();
        assert_eq!([next_frame(&client).1, next_frame(&client).1], [b"last".into(), payload]);
        assert_eq!(read_all(&client), b"");
        expect!(rig, Event::Read(..));
        expect!(rig, Event::Eof(_));
        assert_eq!(rig.closed(stream).to_string(), text);
    }
}

#[test]
fn a_server_can_require_a_subprotocol() {
    for (offer, is_required, status) in
        [("", false, 101), ("", true, 400), ("v3", true, 400), ("v3, v1", true, 101), ("v3", false, 101)]
    {
        let rig = Rig::new(ignore);
        let header = if offer.is_empty() { String::new() } else { format!("Sec-WebSocket-Protocol: {offer}\r\n") };
        let options = Options::new().protocol("v2").protocol("v1").require_protocol(is_required);
        let (client, _, head) = knock(&rig, options, &request(&header));
        assert!(head.starts_with(&format!("HTTP/1.1 {status} ")), "{offer}: {head}");
        if status == 400 {
            assert_eq!(read_all(client), b"one of these subprotocols is required: v2, v1\n");
        }
    }
}

/// Connects a client to a server that consents with `extra` headers. Also returns the client's request.
pub fn consent(options: Options, extra: &str) -> (Rig, TcpStream, StreamId, String) {
    let rig = Rig::new(ignore);
    let (server, address) = listener();
    let options = ConnectOptions::new().layer(move || WebSocket::client("here:1", "/", options.clone()));
    let stream = rig.order(move |cx| cx.connect_with(address, &options));
    let mut server = patient(server.accept().unwrap().0);
    let head = read_head(&server);
    let key = head.lines().find_map(|line| line.strip_prefix("Sec-WebSocket-Key: ")).unwrap();
    let accept = tungstenite::handshake::derive_accept_key(key.as_bytes());
    let headers = format!("Upgrade: websocket\r\nConnection: upgrade\r\nSec-WebSocket-Accept: {accept}\r\n{extra}");
    write!(server, "HTTP/1.1 101 x\r\n{headers}\r\n").unwrap();
    expect!(rig, Event::Connect(_));
    (rig, server, stream, head)
}

#[test]
fn a_client_sends_the_host_that_it_is_given_and_no_other() {
    let (rig, _server, _, head) = consent(Options::new().header("host", "virtual.example"), "");
    let hosts: Vec<_> = head.lines().filter(|line| line.to_lowercase().starts_with("host:")).collect();
    assert_eq!(hosts, ["Host: virtual.example"]);
    expect!(rig, Event::Handshake(_));
}

#[test]
fn like_clients_share_their_headers_but_each_sees_only_its_own() {
    let rig = Rig::new(ignore);
    let clients = [("a", "dGhl"), ("a", "AAAA"), ("b", "AAAA")].map(|(cookie, key)| {
        let request = request(&format!("Cookie: {cookie}:1\r\nCookie: later\r\n")).replace("dGhl", key);
        let (client, stream, _) = knock(&rig, Options::new(), &request);
        expect!(rig, Event::Handshake(_));
        (client, stream, cookie, key)
    });
    for &(_, stream, cookie, key) in &clients {
        rig.order(move |cx| {
            let layer = cx.layer::<WebSocket>(stream).unwrap();
            assert_eq!(layer.header("cookie"), Some(&*format!("{cookie}:1")));
            assert_eq!(layer.header("sec-websocket-key"), Some(&*format!("{key}IHNhbXBsZSBub25jZQ==")));
            assert_eq!(layer.header("absent"), None);
        });
    }
}

#[test]
fn a_broadcast_reaches_each_member_in_the_form_that_its_own_state_gives() {
    let rig = Rig::new(ignore);
    let lines = Options::new().lines(true);
    let members = [lines.clone(), lines.clone(), lines.kind(Kind::Text), Options::new()].map(|options| {
        let (client, stream, _) = knock(&rig, options, &request(""));
        expect!(rig, Event::Handshake(_));
        (client, stream)
    });
    let streams = members.each_ref().map(|(_, stream)| *stream);
    rig.order(move |cx| {
        cx.write(streams[1], "begun ");
        for stream in streams {
            cx.write(stream, "hi\n");
        }
    });
    let expected = [(BINARY, "hi"), (BINARY, "begun hi"), (TEXT, "hi"), (BINARY, "hi\n")];
    for ((client, _), (first, payload)) in members.iter().zip(expected) {
        assert_eq!(next_frame(client), (first, payload.into()));
    }
}

#[test]
fn on_close_finds_the_layer_after_that_has_failed() {
    let (paths, found) = std::sync::mpsc::channel();
    let (_rig, client, _) = opened(Options::new(), move |cx: &mut Cx, event: &Event| {
        if let Event::Close(stream, _) = *event {
            paths.send(cx.layer::<WebSocket>(stream).map(|layer| layer.path().to_owned()))?;
        }
        Ok(())
    });
    drop(client);
    assert!(found.recv().unwrap().is_some_and(|path| path.starts_with('/')));
}

#[test]
fn a_long_handshake_counts_in_the_memory_budget() {
    let budget = MemoryBudget::new(100 * MIB);
    let rig = Rig::with(EventLoop::builder().memory_budget(budget.clone()), ignore);
    let knock = |number| {
        let (client, ..) = knock(&rig, Options::new(), &request(&format!("Cookie: {number:012000}\r\n")));
        expect!(rig, Event::Handshake(_));
        client
    };
    let _clients = Vec::from_iter((0..50).map(knock));
    wait_until(|| budget.used() > 50 * 7000);
}
