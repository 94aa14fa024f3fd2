//! `maypole-chat serve --web`, below the page. `interop/` has the browser.

use crate::program::{Program, chat};
use maypole_tests::*;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use tungstenite::{ClientRequestBuilder, WebSocket};

fn fetch(address: SocketAddr, request: &str) -> String {
    let mut client = connect(address);
    client.write_all(request.as_bytes()).unwrap();
    String::from_utf8(read_all(client)).unwrap()
}

fn open<S: Read + Write>(socket: S, origin: &str) -> Result<WebSocket<S>, String> {
    let request = ClientRequestBuilder::new("ws://localhost/chat".parse().unwrap()).with_header("Origin", origin);
    tungstenite::client(request, socket).map(|(client, _)| client).map_err(|error| error.to_string())
}

fn hear(client: &mut WebSocket<impl Read + Write>) -> String {
    let message = client.read().unwrap();
    assert!(message.is_text(), "{message:?}");
    message.to_string()
}

#[test]
fn the_page_is_served_and_other_requests_get_their_status() {
    let (mut server, tcp) = Program::serve(chat(&["--web", "0"]));
    let web = server.listening_on();
    let page = fetch(web, "GET /?from=here HTTP/1.0\n\n");
    let (head, body) = page.split_once("\r\n\r\n").unwrap();
    assert!(head.contains(&format!("Content-Length: {}\r\n", body.len())) && head.contains("default-src 'self'"));
    assert!(body.starts_with("<!doctype html>"));
    assert_eq!(fetch(web, "HEAD / HTTP/1.1\r\nHost: localhost\r\n\r\n"), format!("{head}\r\n\r\n"));
    let long = format!("GET /{}", "a".repeat(16 * KIB));
    let cases = [("GET /../chat.js", 404), ("POST /", 405), ("GET /chat", 426), ("ann\n", 400), (&long, 431)];
    for (start, status) in cases {
        assert!(
            fetch(web, &format!("{start} HTTP/1.1\r\nHost: [::1]\r\n\r\n")).starts_with(&format!("HTTP/1.1 {status} ")),
            "{status}"
        );
    }
    assert!(fetch(web, "GET / HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 400 "));
    let refusal = fetch(web, "GET / HTTP/1.1\r\nHost: other.example\r\n\r\n");
    assert!(refusal.starts_with("HTTP/1.1 421 ") && refusal.contains("--web-host"), "{refusal}");
    let answer = fetch(tcp, "POST / HTTP/1.1\r\nHost: here\r\n\r\nann\nhello\n");
    assert!(answer.contains("--web") && !answer.contains("welcome"), "{answer}");
}

#[test]
fn websocket_and_tcp_members_share_rooms_over_tls_on_two_threads() {
    let files = Certificates::default();
    let (mut server, tcp) = Program::serve(crate::tls::with_tls(chat(&["--web", "0", "--threads", "2"]), &files));
    let (web, mut bob) = (server.listening_on(), BufReader::new(files.secure(connect(tcp))));
    bob.get_mut().write_all(b"bob\n").unwrap();
    let mut lines = bob.lines().map(Result::unwrap).skip(1);
    assert!(lines.next().unwrap().starts_with("* welcome"));
    assert!(open(files.secure(connect(web)), "https://elsewhere.example").unwrap_err().contains("403"));

    let mut ann = open(files.secure(connect(web)), "https://localhost").unwrap();
    for message in ["ann", "hello\r\n\n/ME waves\x1b", "/msg ann note"] {
        ann.send(message.into()).unwrap();
    }
    assert_eq!([(); 3].map(|()| hear(&mut ann))[2], "[ann] note");
    ann.send("x".repeat(4097).into()).unwrap();
    assert!(hear(&mut ann).starts_with("! line too long") && ann.read().unwrap().is_close());
    assert_eq!(lines.take(4).collect::<Vec<_>>(), ["* ann joined", "<ann> hello", "~ ann waves\u{fffd}", "* ann left"]);
}

#[test]
fn the_page_is_served_under_its_names_alone_however_they_are_spelled() {
    let (mut server, _) = Program::serve(chat(&["--web", "0", "--web-host", "chat.test", "--web-host", "[::1]:80"]));
    let web = server.listening_on();
    let cases = [
        ("/", "Host: CHAT.test.:8080\r\n", 200),
        ("/%63hat.js", "Host: [0:0::1]\r\n", 200),
        ("HTTP://chat.test?a", "Host: other.test\r\n", 200),
        ("http://other.test/", "Host: chat.test\r\n", 421),
        ("/chat", "Host: other.test\r\n", 421),
        ("/", "Host: [::1]:81\r\n", 421),
        ("/", "", 400),
        ("/", "Host: chat.test\r\nHost: chat.test\r\n", 400),
        ("http://chat.test@other.test/", "Host: chat.test\r\n", 400),
    ];
    for (target, headers, status) in cases {
        let answer = fetch(web, &format!("GET {target} HTTP/1.1\r\n{headers}\r\n"));
        assert!(answer.starts_with(&format!("HTTP/1.1 {status} ")), "{target} {headers}: {answer:.30}");
    }
}
