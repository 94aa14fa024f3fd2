//! What the heads of requests and answers mean, by RFC 9110 and 9112.

use crate::prelude::*;
use crate::websocket::{knock, read_head, request};
use maypole_handlers::http::{RequestHead, Target, httparse, items};
use maypole_handlers::websocket::{Options, WebSocket};

fn parsed<T>(head: &str, look: impl FnOnce(&httparse::Request) -> T) -> T {
    let head = format!("{head}\r\n\r\n");
    let mut headers = [httparse::EMPTY_HEADER; 8];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(head.as_bytes()).unwrap();
    look(&request)
}

#[test]
fn a_list_may_be_spread_over_lines_and_have_empty_and_quoted_items() {
    let head = "GET / HTTP/1.1\r\nA: ,one ,\ttwo\r\nB: no\r\na:\r\nA: x=\"a,\\\",b\", three";
    let found = parsed(head, |request| items(request.headers, "a").collect::<Vec<_>>().join(&b'|'));
    assert_eq!(found, b"one|two|x=\"a,\\\",b\"|three");
}

#[test]
fn a_target_is_a_path_or_a_url() {
    let cases = [
        ("GET /a%2fb%2E%41?%41", Some(("/a%2fb.A", Some("%41")))),
        ("GET //a/http://b", Some(("//a/http://b", None))),
        ("GET /%%32%65", Some(("/%%32e", None))),
        ("GET hTTps://a:1", Some(("/", None))),
        ("GET http://[::1]?", Some(("/", Some("")))),
        ("OPTIONS *", Some(("*", None))),
        ("CONNECT a:443", Some(("/", None))),
        ("GET *", None),
        ("GET a", None),
        ("GET ftp://a/", None),
        ("GET http:///a", None),
        ("GET http://a:65536/", None),
        ("GET http://a:+1/", None),
        ("GET http://user@a/", None),
        ("GET http://a\\b/", None),
    ];
    for (start, expected) in cases {
        let target = parsed(&format!("{start} HTTP/1.1\r\nHost: a"), Target::of).ok();
        assert_eq!(target.as_ref().map(|target| (target.path(), target.query())), expected, "{start}");
    }
}

#[test]
fn a_websockets_request_may_spell_its_headers_in_any_way() {
    let plain = request("");
    let with_origin = |host: &str, origin: &str| request(&format!("Origin: {origin}\r\n")).replace("here:1", host);
    let cases = [
        (plain.replace("keep-alive, ", "keep-alive\r\nConnection: \t"), 101),
        (plain.replace("keep-alive, ", "keep-alive,\t"), 101),
        (plain.replace("Upgrade: WebSocket", "Upgrade: h2c\r\nUpgrade: foo/2, WEBSOCKET"), 101),
        (plain.replace("Upgrade: WebSocket", "Upgrade: websockets"), 426),
        (plain.replace("/a?b", "ws://here:1/a?b"), 101),
        (request("Content-Length: 0\r\n"), 101),
        (request("Content-Length: 5\r\n"), 400),
        (request("Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"), 400),
        (request("Host: here:1\r\n"), 400),
        (with_origin("here:80", "http://HERE"), 101),
        (with_origin("here", "https://here:443"), 101),
        (with_origin("here:", "http://here:080"), 101),
        (with_origin("[0:0:0:0:0:0:0:1]:8", "http://[::1]:8"), 101),
        (plain.replace("here:1", "[::1%25lo]:1"), 101),
        (with_origin("here", "https://friend.example:443"), 101),
        (with_origin("here", "http://here:443"), 403),
        (with_origin("here:80", "https://here"), 403),
        (with_origin("here", "http://here").replace("/a?b", "http://[::1]/a?b"), 403),
        (with_origin("rebound.example", "http://rebound.example"), 421),
    ];
    for (request, status) in cases {
        let rig = Rig::new(ignore);
        let options = Options::new().allow_origin("https://Friend.example").allow_host("here").allow_host("[::1]");
        let (_client, stream, head) = knock(&rig, options, &request);
        assert!(head.starts_with(&format!("HTTP/1.1 {status} ")), "{request}{head}");
        if status == 101 {
            assert_eq!(rig.order(move |cx| cx.layer::<WebSocket>(stream).unwrap().path().to_owned()), "/a?b");
        }
    }
}

#[test]
fn a_websockets_answer_may_too() {
    let usual = "HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: KEY\r\n\r\n";
    let cases = [
        (usual.replace(": Upgrade", ": keep-alive, UPGRADE"), true),
        (usual.replace(": Upgrade", ": keep-alive\r\nconnection: upgrade"), true),
        (usual.replace(": Upgrade", ": keep-alive,\r\n upgrade"), true),
        (format!("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n{usual}"), true),
        (usual.replace(": Upgrade", ": close"), false),
        (usual.replace("websocket", "h2c"), false),
        (usual.replace("KEY", "other"), false),
        (usual.replace("KEY", "KEY\r\nSec-WebSocket-Protocol: unasked"), false),
    ];
    for (answer, is_taken) in cases {
        let rig = Rig::new(ignore);
        let (listener, address) = listener();
        let options = ConnectOptions::new().layer(|| WebSocket::client("here", "/", Options::new()));
        let stream = rig.order(move |cx| cx.connect_with(address, &options));
        let mut server = patient(listener.accept().unwrap().0);
        let head = read_head(&server);
        let key = head.lines().find_map(|line| line.strip_prefix("Sec-WebSocket-Key: ")).unwrap();
        let proof = tungstenite::handshake::derive_accept_key(key.as_bytes());
        server.write_all(answer.replace("KEY", &proof).as_bytes()).unwrap();
        expect!(rig, Event::Connect(_));
        if is_taken {
            expect!(rig, Event::Handshake(_));
        } else {
            assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::Protocol), "{answer}");
        }
    }
}

#[test]
fn only_http_1_0_may_lack_a_host() {
    assert!(parsed("GET / HTTP/1.0", Target::of).is_ok());
    for head in ["GET / HTTP/1.1", "GET http://a/ HTTP/1.1"] {
        assert_eq!(parsed(head, Target::of).unwrap_err().to_string(), "the Host header is missing");
    }
}

#[test]
fn a_foreign_name_is_suspect_only_over_loopback() {
    let is_suspect = |host: &str, peer: &str| {
        let target = parsed(&format!("GET / HTTP/1.1\r\nHost: {host}"), Target::of).unwrap();
        target.may_be_rebound(peer.parse().unwrap())
    };
    for peer in ["127.0.0.1:1", "127.9.9.9:1", "[::1]:1", "[::ffff:127.0.0.1]:1"] {
        for local in ["localhost", "LOCALHOST.:80", "app.localhost", "127.0.0.1:8", "192.168.0.1", "[::1]"] {
            assert!(!is_suspect(local, peer), "{local}");
        }
        for foreign in ["a.example", "localhost.example", "notlocalhost", "127.0.0.1.example"] {
            assert!(is_suspect(foreign, peer), "{foreign}");
        }
    }
    assert!(!is_suspect("a.example", "192.0.2.1:1"));
}

#[test]
fn a_browser_on_loopback_needs_a_local_name_or_an_allowed_one() {
    let browser = |host: &str| request(&format!("Origin: http://{host}\r\n")).replace("here:1", host);
    let cases = [
        (browser("localhost:1"), Options::new(), 101),
        (browser("127.0.0.1:1"), Options::new(), 101),
        (request(""), Options::new(), 101),
        (browser("a.example"), Options::new().allow_host("a.example"), 101),
        (browser("a.example"), Options::new().allow_origin("http://a.example"), 101),
        (browser("a.example"), Options::new().allow_host("https://a.example/"), 101),
        (browser("[2001:db8::1]"), Options::new().allow_host("2001:db8::1"), 101),
        (browser("a.example"), Options::new().allow_host("a.example").header("X-User", "José"), 101),
        (browser("xn--bcher-kva.example"), Options::new().allow_host("Bücher.example"), 101),
        (browser("xn--bcher-kva.example"), Options::new().allow_origin("http://bücher.example/"), 101),
        (browser("a.example"), Options::new(), 421),
        (browser("a.example"), Options::new().allow_origin("http://b.example"), 421),
    ];
    for (request, options, status) in cases {
        let rig = Rig::new(ignore);
        let (client, _, head) = knock(&rig, options, &request);
        assert!(head.starts_with(&format!("HTTP/1.1 {status} ")), "{request}{head}");
        assert!(status == 101 || String::from_utf8(read_all(client)).unwrap().contains("`Options::allow_host`"));
    }
}

#[test]
fn blank_lines_after_the_last_request_are_no_request() {
    for ending in ["\r\n", "\n", "\r\n\r\n\n"] {
        let rig = Rig::new(|cx: &mut Cx, event: &Event| match *event {
            Event::Accept(stream, _) => Ok(cx.set_framing(stream, RequestHead::new())),
            _ => Ok(()),
        });
        let (mut client, _) = rig.accept();
        client.write_all(format!("GET / HTTP/1.0\r\n\r\n{ending}").as_bytes()).unwrap();
        client.shutdown(std::net::Shutdown::Write).unwrap();
        expect!(rig, Event::Read(_, head) if head == b"GET / HTTP/1.0\r\n\r\n");
        expect!(rig, Event::Eof(_));
    }
}
