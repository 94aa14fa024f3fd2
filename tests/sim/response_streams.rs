//! Responses that a handler writes.

use crate::prelude::*;
use hyper::service::service_fn;
use hyper::{Request, Response};
use maypole_handlers::hyper::{self as http, ResponseStream, Server};
use maypole_handlers::sim::{HttpPeer, WebSocketPeer};
use maypole_handlers::websocket::{Options, WebSocket};

fn serve() -> Sim {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::mild());
    add_server(&mut sim);
    sim
}

/// `/events` has events. `/fail` and `/error` fail halfway. `/open` never ends, `/idle` times out, and `/stop` stops
/// its handler.
pub fn add_server(sim: &mut Sim) {
    sim.host("server", |event_loop| {
        let writer = event_loop.spawn(Probe::new(|cx, event| {
            let &Event::Adopt(stream) = event else { return Ok(()) };
            cx.write(stream, b"a\r\n\rb\xff");
            cx.write(stream, "");
            match &*cx.take_state::<String>(stream).unwrap() {
                "/events" => http::Event::new(" c").name("n\ndata: x").id("7").send(cx, stream),
                "/fail" => return Err("on purpose".into()),
                "/error" => return Ok(cx.close_with_error(stream, Error::new(ErrorKind::Custom, "on purpose"))),
                "/open" => return Ok(()),
                "/idle" => return Ok(cx.configure(stream, |options| options.idle_timeout(SECOND))?),
                "/stop" => return Ok(cx.stop()),
                _ => {}
            }
            Ok(cx.close(stream))
        }));
        let writer = writer.id();
        let server = event_loop.spawn(Server::new(service_fn(move |request: Request<_>| {
            let path = request.uri().path().to_owned();
            let stream = if path == "/events" { ResponseStream::events(writer) } else { ResponseStream::new(writer) };
            std::future::ready(Ok::<Response<String>, Error>(stream.state(path).into_response()))
        })));
        let options = ListenOptions::new().stream(StreamOptions::new().read_timeout(90 * SECOND));
        event_loop.with(&server, |_, cx| cx.listen_with("0.0.0.0:80", &options)).unwrap().unwrap();
    });
}

#[test]
fn a_response_outlasts_the_listeners_read_timeout() {
    let mut sim = serve();
    let client = sim.connect("server:80");
    client.write("GET /open HTTP/1.1\r\nHost: test\r\n\r\n");
    sim.run_for(200 * SECOND).unwrap();
    assert!(!client.take().is_empty() && !client.has_eof() && client.error().is_none());
}

#[test]
fn a_handler_writes_the_body_text_stays_data_and_a_failure_does_not_look_whole() {
    let mut sim = serve();
    let [plain, events, failed, head] =
        [("GET", "/"), ("POST", "/events"), ("GET", "/fail"), ("HEAD", "/events")].map(|(method, path)| {
            let client = HttpPeer::new(sim.connect("server:80"));
            client.request(method, path, &[], "");
            client
        });
    let old = sim.connect("server:80");
    old.write("GET / HTTP/1.0\r\n\r\n");
    sim.run_for(SECOND).unwrap();
    assert_eq!(plain.take().unwrap().body, b"a\r\n\rb\xff");
    let events = events.take().unwrap();
    assert_eq!(
        events.text(),
        "data: a\ndata: \ndata: b\u{fffd}\n\ndata: \n\ndata:  c\nevent: n\u{fffd}data: x\nid: 7\n\n"
    );
    assert!(failed.take().is_none() && failed.peer().error().is_some());
    assert_eq!(
        [&events, &head.take().unwrap()].map(|response| response.header("content-type")),
        [Some("text/event-stream"); 2]
    );
    assert!(old.take().ends_with(b"GMT\r\n\r\na\r\n\rb\xff") && old.has_eof());
}

#[test]
fn a_body_does_not_look_whole_after_its_clients_eof_an_error_or_its_handlers_stop() {
    let mut sim = serve();
    for path in ["/open", "/error", "/stop"] {
        let client = sim.connect("server:80");
        client.write(format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n"));
        sim.run_for(SECOND).unwrap();
        client.shutdown_write();
        sim.run_for(SECOND).unwrap();
        assert!(client.take().ends_with(b"b\xff\r\n") && client.has_eof(), "{path}");
    }
}

#[test]
fn in_http_1_0_a_body_that_is_cut_short_ends_in_a_reset() {
    for (path, half_closes) in [("/stop", false), ("/open", true), ("/idle", false)] {
        let mut sim = serve();
        let client = sim.connect("server:80");
        client.write(format!("GET {path} HTTP/1.0\r\n\r\n"));
        sim.run_for(SECOND).unwrap();
        if half_closes {
            client.shutdown_write();
        }
        sim.run_for(5 * SECOND).unwrap();
        assert!(client.take().ends_with(b"b\xff") && client.error().is_some(), "{path}");
    }
}

#[test]
fn a_client_that_has_left_while_its_route_waited_is_not_handed_over() {
    let mut sim = Sim::new(1);
    sim.host("server", |event_loop| {
        let member = event_loop.spawn(Probe::new(|_, event| Ok(assert!(!matches!(event, Event::Adopt(_)))))).id();
        let server = event_loop.spawn(Server::per_connection(move |cx, _| {
            let clock = cx.clock();
            service_fn(move |request: Request<_>| {
                let authorized = clock.sleep(SECOND);
                let response: Response<String> = match request.uri().path() {
                    "/events" => ResponseStream::events(member).into_response(),
                    _ => http::Upgrade::new(member, Options::new()).into_response(),
                };
                async { Ok::<_, Error>((authorized.await, response).1) }
            })
        }));
        event_loop.with(&server, |_, cx| cx.listen("0.0.0.0:80")).unwrap().unwrap();
    });
    let upgrade = "Upgrade: websocket\r\nConnection: upgrade\r\nSec-WebSocket-Version: 13\r\n\
        Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n";
    for (path, headers) in [("/events", ""), ("/socket", upgrade)] {
        let client = sim.connect("server:80");
        client.write(format!("GET {path} HTTP/1.1\r\nHost: test\r\n{headers}\r\n"));
        client.shutdown_write();
        sim.run_for(5 * SECOND).unwrap();
        assert!(client.has_eof() && client.take().is_empty(), "{path}");
    }
}

#[test]
fn a_client_of_http2_is_sent_to_http1() {
    let mut sim = serve();
    let client = sim.connect("server:80");
    client
        .write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0\0\0\x06\x01\x05\0\0\0\x01\x82\x86\x84\x01\x01a");
    sim.run_for(SECOND).unwrap();
    assert!(client.take().windows(13).any(|frame| frame == b"\0\0\x04\x03\0\0\0\0\x01\0\0\0\x0d"));
}

#[test]
fn one_with_other_requests_under_way_is_sent_to_a_new_connection_and_none_runs_twice() {
    let mut sim = Sim::new(1);
    let paths = Rc::new(RefCell::new(Vec::new()));
    let shared = paths.clone();
    sim.host("server", move |event_loop| {
        let writer = event_loop.spawn(Probe::new(ignore));
        let clock = event_loop.with(&writer, |_, cx| cx.clock()).unwrap();
        let writer = writer.id();
        let paths = shared.clone();
        let server = event_loop.spawn(Server::new(service_fn(move |request: Request<_>| {
            paths.borrow_mut().push(request.uri().path().to_owned());
            let payment = (request.uri().path() == "/p").then(|| clock.sleep(5 * SECOND));
            async move {
                let Some(payment) = payment else { return Ok(ResponseStream::events(writer).into_response()) };
                payment.await;
                Ok::<_, Error>(Response::new("paid".to_owned()))
            }
        })));
        event_loop.with(&server, |_, cx| cx.listen("0.0.0.0:80")).unwrap().unwrap();
    });
    let client = sim.connect("server:80");
    client.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0");
    // The last crosses the GOAWAY.
    for (stream, name) in [(1, b'p'), (3, b'e'), (5, b'l')] {
        client.write([&b"\0\0\x09\x01\x05\0\0\0"[..], &[stream], b"\x82\x86\x04\x02/", &[name], b"\x01\x01a"].concat());
        sim.run_for(SECOND).unwrap();
    }
    sim.run_for(5 * SECOND).unwrap();
    let output = client.take();
    let find = |bytes: &[u8]| output.windows(bytes.len()).position(|window| window == bytes).unwrap();
    let refusal = |stream| find(&[0, 0, 4, 3, 0, 0, 0, 0, stream, 0, 0, 0, 7]);
    assert!([find(b"\0\0\x08\x07\0\0\0\0\0"), refusal(3), refusal(5), find(b"paid")].is_sorted());
    assert_eq!(*paths.borrow(), ["/p", "/e"]);
}

#[test]
fn a_scripted_websocket_server_serves_a_client() {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::mild());
    let listener = sim.listen(80);
    let log = add_probe(&mut sim, "client", |cx, event| match event {
        Event::Start => {
            let stream = cx.connect("tester:80");
            cx.add_layer(stream, WebSocket::client("tester", "/", Options::new()));
            None
        }
        Event::Read(stream, data) => Some((cx.write(*stream, data.repeat(2)), "read".into()).1),
        Event::Eof(stream) => Some((cx.close(*stream), "end".into()).1),
        _ => None,
    });
    sim.run_for(SECOND).unwrap();
    let server = WebSocketPeer::server(listener.accept().unwrap());
    server.send_binary(b"ab");
    sim.run_for(SECOND).unwrap();
    assert_eq!((server.take_text(), log.borrow().len()), (vec!["abab".into()], 1));
    server.close(1000);
    sim.run_until(SECOND, |_| server.close_code().is_some()).unwrap();
}
