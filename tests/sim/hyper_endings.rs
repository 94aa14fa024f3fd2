//! HTTP exchanges that end before the client has finished.

use crate::hyper::{calm, get, has_ended};
use crate::prelude::*;

fn upload(sim: &mut Sim, path: &str, headers: &str) -> Peer {
    let client = sim.connect("server:80");
    client.write(format!("PUT {path} HTTP/1.1\r\nHost: test\r\n{headers}\r\n\r\n"));
    client
}

#[test]
fn a_client_that_reads_only_after_its_upload_gets_an_early_answer() {
    let long_head = format!("Content-Length: 99000\r\nCookie: {}", "a".repeat(17 * KIB));
    let chunk = format!("3e8\r\n{}\r\n", "u".repeat(1000));
    let cases = [
        ("/wait/0", "Content-Length: 999000", "200"),
        ("/late/", "Content-Length: 999000", "200"),
        ("/wait/0", "Transfer-Encoding: chunked", "200"),
        ("/wait/0", "Content-Length: 999000\r\nExpect: 100-continue", "200"),
        ("/wait/0", &long_head, "431"),
        ("/wait/0", "Content-Length: many", "400"),
    ];
    for (path, headers, status) in cases {
        let (mut sim, _) = calm(EventLoop::builder());
        let client = upload(&mut sim, path, headers);
        client.pause();
        for _ in 0..20 {
            sim.run_for(10 * SECOND).unwrap();
            client.write(&chunk);
        }
        client.resume();
        sim.run_for(SECOND).unwrap();
        let response = client.take_text();
        assert!(response.starts_with(&format!("HTTP/1.1 {status}")), "{response}");
        assert!(response.contains("connection: close") && client.has_eof() && client.error().is_none(), "{response}");
        assert_eq!(sim.descriptors("server"), 2);
        drop(client);
        sim.run_for(SECOND).unwrap();
        assert_eq!(sim.descriptors("server"), 1);
    }
}

#[test]
fn an_answered_upload_is_not_discarded_for_ever() {
    let (mut sim, _) = calm(EventLoop::builder());
    let [endless, _silent] = [(); 2].map(|()| upload(&mut sim, "/wait/0", "Content-Length: 999000"));
    let mut open = Vec::new();
    for _ in 0..4 {
        for _ in 0..9 {
            endless.write("u");
            sim.run_for(10 * SECOND).unwrap();
        }
        open.push(sim.descriptors("server") - 1);
    }
    assert_eq!(open, [1, 1, 1, 0]);

    let _uploading = upload(&mut sim, "/wait/0", "Content-Length: 999000");
    sim.run_for(SECOND).unwrap();
    sim.with("server", |event_loop| event_loop.shutdown_handle().shutdown());
    sim.run_for(3 * SECOND).unwrap();
    assert!(!sim.is_running("server"));
}

#[test]
fn an_unread_upload_that_has_arrived_leaves_the_connection_open() {
    let (mut sim, _) = calm(EventLoop::builder());
    let client = sim.connect("server:80");
    client.write("PUT /wait/0 HTTP/1.1\r\nHost: test\r\nContent-Length: 2\r\n\r\nhi".repeat(2));
    sim.run_for(SECOND).unwrap();
    let responses = client.take_text();
    assert!(responses.matches("done").count() == 2 && !responses.contains("close") && !has_ended(&client));
}

#[test]
fn a_client_that_expects_to_be_asked_for_its_upload_is_asked_if_it_is_wanted() {
    for (path, answer) in [("/length/", "<5>"), ("/echo/", "hello")] {
        let (mut sim, _) = calm(EventLoop::builder());
        let client = upload(&mut sim, path, "Content-Length: 5\r\nExpect: 100-Continue");
        sim.run_for(SECOND).unwrap();
        let mut response = client.take_text();
        assert!(response.starts_with("HTTP/1.1 100 Continue\r\n\r\n"), "{response}");
        client.write("hello");
        sim.run_for(SECOND).unwrap();
        response += &client.take_text();
        assert!(response.contains(answer) && response.ends_with("0\r\n\r\n") && !has_ended(&client), "{response}");
    }
    let (mut sim, _) = calm(EventLoop::builder());
    let client = upload(&mut sim, "/blocks/2", "Content-Length: 5\r\nExpect: 100-continue");
    sim.run_for(SECOND).unwrap();
    let response = client.take_text();
    assert!(response.starts_with("HTTP/1.1 200") && response.contains("connection: close") && client.has_eof());
    assert_eq!(response.matches('x').count(), 32 * KIB);
}

#[test]
fn half_a_head_gets_408_after_a_request_with_a_body() {
    for path in ["/length/", "/wait/0", "/early/"] {
        let (mut sim, _) = calm(EventLoop::builder());
        let [stopping, silent] = [(); 2].map(|()| upload(&mut sim, path, "Content-Length: 2"));
        for client in [&stopping, &silent] {
            client.write("hi");
        }
        sim.run_for(SECOND).unwrap();
        assert!(stopping.take_text().starts_with("HTTP/1.1 200") && silent.take_text().starts_with("HTTP/1.1 200"));
        stopping.write("GET /wait/0 HT");
        sim.run_for(90 * SECOND).unwrap();
        assert!(stopping.take_text().starts_with("HTTP/1.1 408") && stopping.has_eof());
        assert!(silent.take().is_empty() && silent.has_eof());
    }
}

#[test]
fn an_upload_that_is_read_after_its_answer_is_not_taken_for_half_a_head() {
    let (mut sim, _) = calm(EventLoop::builder());
    let client = upload(&mut sim, "/early/", "Content-Length: 2");
    sim.run_for(SECOND).unwrap();
    assert!(client.take_text().contains("done"));
    client.write("hi");
    sim.run_for(90 * SECOND).unwrap();
    assert!(client.take().is_empty() && client.has_eof());
}

#[test]
fn a_head_that_begins_just_before_the_idle_timeout_has_its_own_time() {
    let (mut sim, _) = calm(EventLoop::builder());
    let [finishing, stopping, silent] = [(); 3].map(|()| get(&mut sim, "/wait/0"));
    sim.run_for(74 * SECOND).unwrap();
    for client in [&finishing, &stopping, &silent] {
        assert!(client.take_text().contains("done"));
    }
    finishing.write("GET /wait/0 HT");
    stopping.write("GET /wait/0 HT");
    sim.run_for(30 * SECOND).unwrap();
    assert!(silent.has_eof() && silent.take().is_empty());
    finishing.write("TP/1.1\r\nHost: test\r\n\r\n");
    sim.run_for(50 * SECOND).unwrap();
    assert!(finishing.take_text().contains("done"));
    assert!(stopping.take_text().starts_with("HTTP/1.1 408") && stopping.has_eof());
}

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;

struct Frame {
    kind: u8,
    stream: u32,
    payload: Vec<u8>,
}

fn encode(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

fn request(stream: u32) -> Vec<u8> {
    encode(HEADERS, 5, stream, b"\x82\x86\x04\x07/wait/0\x01\x01a")
}

fn connect_http2(sim: &mut Sim) -> Peer {
    let client = sim.connect("server:80");
    client.write([&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &encode(SETTINGS, 0, 0, b"")].concat());
    client
}

fn take_frames(client: &Peer) -> Vec<Frame> {
    let bytes = client.take();
    let mut rest = &bytes[..];
    let mut frames = Vec::new();
    while let Some((head, after)) = rest.split_first_chunk::<9>() {
        let (payload, after) = after.split_at(u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize);
        let stream = u32::from_be_bytes([head[5], head[6], head[7], head[8]]);
        frames.push(Frame { kind: head[3], stream, payload: payload.into() });
        rest = after;
    }
    frames
}

fn has_answer(frames: &[Frame], stream: u32) -> bool {
    frames.iter().any(|frame| frame.kind == DATA && frame.stream == stream && frame.payload == b"done")
}

#[test]
fn many_cancelled_requests_cost_nothing_but_a_flood_costs_its_connection() {
    for (count, is_served) in [(30, true), (1000, true), (1500, false)] {
        let (mut sim, _) = calm(EventLoop::builder());
        let client = connect_http2(&mut sim);
        let cancelled = |stream| [request(stream), encode(RESET, 0, stream, &[0, 0, 0, 8])].concat();
        let last = 2 * count + 1;
        client.write([(1..last).step_by(2).flat_map(cancelled).collect(), request(last)].concat());
        sim.run_for(SECOND).unwrap();
        assert_eq!(has_answer(&take_frames(&client), last), is_served, "{count}");
        assert_eq!(has_ended(&client), !is_served);
    }
}

#[test]
fn a_request_that_crosses_a_goaway_is_answered_and_the_last_goaway_names_it() {
    for is_shutdown in [false, true] {
        let (mut sim, _) = calm(EventLoop::builder());
        let client = connect_http2(&mut sim);
        sim.run_for(SECOND).unwrap();
        if is_shutdown {
            sim.with("server", |event_loop| event_loop.shutdown_handle().shutdown());
        }
        client.take();
        let mut frames = Vec::new();
        let has_ping = |_: &Sim| {
            frames.extend(take_frames(&client));
            frames.iter().any(|frame| frame.kind == PING)
        };
        sim.run_until(80 * SECOND, has_ping).unwrap();
        assert_eq!(frames[0].kind, GOAWAY);
        sim.run_for(500 * MS).unwrap();
        client.write([request(1), encode(PING, 1, 0, &frames[1].payload)].concat());
        sim.run_for(100 * MS).unwrap();
        let frames = take_frames(&client);
        assert!(has_answer(&frames, 1) && client.has_eof());
        assert!(frames.iter().any(|frame| frame.kind == GOAWAY && frame.payload == [0, 0, 0, 1, 0, 0, 0, 0]));
    }
}

#[test]
fn an_idle_client_that_ignores_the_goaway_is_closed() {
    let (mut sim, _) = calm(EventLoop::builder());
    let client = connect_http2(&mut sim);
    sim.run_for(81 * SECOND).unwrap();
    assert!(client.has_eof() && sim.timeline().to_string().contains("no request for 60s"));
}

#[test]
fn a_route_gets_the_cookies_of_http2_in_one_field() {
    let (mut sim, _) = calm(EventLoop::builder());
    let client = connect_http2(&mut sim);
    client.write(encode(HEADERS, 5, 1, b"\x82\x86\x04\x08/cookie/\x01\x01a\x0f\x11\x03a=1\x0f\x11\x03b=2"));
    sim.run_for(SECOND).unwrap();
    assert!(take_frames(&client).iter().any(|frame| frame.kind == DATA && frame.payload == b"a=1; b=2"));
}
