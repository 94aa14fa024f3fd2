//! hyper on the loop, against hyper's client on tokio. `sim/hyper.rs` has the timeouts, and `interop/` axum and curl.

use crate::prelude::*;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::client::conn::http2;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use maypole_handlers::hyper::{Server, Upgrade, alpn_protocols};
use maypole_handlers::tls::Tls;
use maypole_handlers::websocket::Options;
use std::sync::Arc;

type Body = UnsyncBoxBody<Bytes, BoxError>;

fn full(data: impl Into<Bytes>) -> Body {
    Full::new(data.into()).map_err(Into::into).boxed_unsync()
}

async fn route(request: Request<Incoming>, probe: Address<Order>, peer: SocketAddr) -> Result<Response<Body>> {
    Ok(Response::new(match request.uri().path() {
        "/peer" => full(peer.to_string()),
        "/large" => full(pattern(5 * MIB)),
        "/echo" => request.into_body().map_err(Into::into).boxed_unsync(),
        "/in-turn" => {
            static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
            let _turn = TURN.lock().await;
            full(request.into_body().collect().await?.to_bytes().len().to_string())
        }
        "/ask" => full(probe.request(|reply| order(|_| reply.send("answered"))).await?),
        "/fail" => return Err("on purpose".into()),
        "/panic" => panic!("on purpose"),
        "/needs-tokio" => tokio::spawn(async { full("hello") }).await?,
        "/broken" => {
            let frames = stream::iter(["half", ""]).map(|data| {
                assert!(!data.is_empty(), "on purpose");
                Ok(Frame::data(Bytes::from(data)))
            });
            StreamBody::new(frames).boxed_unsync()
        }
        "/ws" => {
            let mut response = Upgrade::new(probe.id(), Options::new()).state("ann").into_response::<Body>();
            response.headers_mut().insert("set-cookie", "a=b".parse()?);
            return Ok(response);
        }
        _ => full("hello"),
    }))
}

/// The rig's probe is the handler that routes ask, and that gets the WebSockets.
fn serve(options: ListenOptions) -> (Rig, SocketAddr) {
    let rig = Rig::new(echo);
    let probe = rig.address.clone();
    let (report, address) = mpsc::channel();
    rig.order(move |cx| {
        let server = cx.spawn(Server::per_connection(move |cx, stream| {
            let probe = probe.clone();
            let peer = cx.peer_addr(stream).unwrap();
            service_fn(move |request| route(request, probe.clone(), peer))
        }));
        let listener = cx.listen_with(any_port(), &options.deal_to([server.address()])).unwrap();
        report.send(cx.listener_addr(listener).unwrap()).unwrap();
    });
    (rig, address.recv().unwrap())
}

fn get(path: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n")
}

const LAST: &str = "GET /last HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n";

fn exchange(mut client: impl Read + Write, requests: &str) -> String {
    client.write_all(requests.as_bytes()).unwrap();
    String::from_utf8_lossy(&read_all(client)).into()
}

fn statuses(responses: &str) -> Vec<&str> {
    responses.split("HTTP/1.1 ").skip(1).map(|rest| &rest[..3]).collect()
}

#[test]
fn pipelined_requests_are_answered_in_order_and_a_failing_route_costs_one_response() {
    let (_rig, address) = serve(ListenOptions::new());
    let client = connect(address);
    let peer = client.local_addr().unwrap().to_string();
    let requests = ["/ask", "/large", "/panic", "/fail", "/ws", "/peer"].map(get).concat() + &get("/").repeat(200);
    let responses = exchange(client, &(requests + LAST));
    assert_eq!(statuses(&responses), [&["200", "200", "500", "500", "426"][..], &["200"; 202]].concat());
    assert!(responses.contains("answered") && responses.contains(&peer));
}

#[test]
fn a_route_that_needs_a_tokio_runtime_gets_500() {
    let (_rig, address) = serve(ListenOptions::new());
    assert_eq!(statuses(&exchange(connect(address), &(get("/needs-tokio") + LAST))), ["500", "200"]);
}

#[test]
fn a_bad_request_gets_its_status() {
    let (_rig, address) = serve(ListenOptions::new());
    assert_eq!(statuses(&exchange(connect(address), "PRI junk\r\n\r\n")), ["400"]);
    let long = format!("GET / HTTP/1.1\r\nCookie: {}\r\n\r\n", "a".repeat(17 * KIB));
    assert_eq!(statuses(&exchange(connect(address), &long)), ["431"]);
}

#[test]
fn a_body_that_fails_resets_the_connection_so_that_half_of_it_never_looks_whole() {
    let (_rig, address) = serve(ListenOptions::new());
    let mut client = connect(address);
    client.write_all(b"GET /broken HTTP/1.0\r\n\r\n").unwrap();
    assert_reset(&client);
}

#[test]
fn http2_streams_large_bodies_side_by_side_and_a_failure_costs_one_stream() {
    let (_rig, address) = serve(ListenOptions::new());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let socket = TokioIo::new(tokio::net::TcpStream::connect(address).await.unwrap());
        let (sender, connection) = http2::handshake(TokioExecutor::new(), socket).await.unwrap();
        tokio::spawn(connection);
        let fetch = async |path: &str, body: Vec<u8>| {
            let request = Request::post(format!("http://test{path}")).body(full(body))?;
            let (head, body) = sender.clone().send_request(request).await?.into_parts();
            Ok::<_, BoxError>((head.status.as_u16(), body.collect().await?.to_bytes()))
        };
        assert!(fetch("/broken", vec![]).await.is_err());
        assert_eq!(fetch("/panic", vec![]).await.unwrap().0, 500);
        assert_eq!(fetch("/ws", vec![]).await.unwrap().0, 426);
        assert_eq!(fetch("/ask", vec![]).await.unwrap(), (200, "answered".into()));
        let head = Request::head("http://test/").body(full("")).unwrap();
        let (head, body) = sender.clone().send_request(head).await.unwrap().into_parts();
        assert_eq!(head.headers["content-length"], "5");
        assert!(body.collect().await.unwrap().to_bytes().is_empty());
        let echoes = futures_util::future::join_all((0..4).map(|_| fetch("/echo", pattern(3 * MIB)))).await;
        assert!(echoes.into_iter().all(|echo| echo.unwrap() == (200, pattern(3 * MIB).into())));
        let uploads = futures_util::future::join_all((0..100).map(|_| fetch("/in-turn", vec![0; 600_000]))).await;
        assert!(uploads.into_iter().all(|upload| upload.unwrap() == (200, "600000".into())));
    });
}

#[test]
fn it_serves_over_tls() {
    let files = Certificates::default();
    let mut config = Arc::unwrap_or_clone(files.server());
    config.alpn_protocols = alpn_protocols();
    let config = Arc::new(config);
    let (_rig, address) = serve(ListenOptions::new().layer(move || Tls::server(config.clone())));
    let responses = exchange(files.secure(connect(address)), &(get("/large") + LAST));
    assert_eq!(statuses(&responses), ["200", "200"]);
}

fn upgrade_request(more: &str) -> String {
    let headers = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13";
    format!("GET /ws HTTP/1.1\r\nHost: test\r\n{headers}\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n{more}\r\n")
}

#[test]
fn an_upgrade_follows_earlier_responses_and_keeps_early_frames() {
    let (rig, address) = serve(ListenOptions::new());
    let mut client = connect(address);
    let frames = b"\x82\x82\0\0\0\0hi\x88\x80\0\0\0\0";
    client.write_all(&[(get("/large") + &upgrade_request("")).as_bytes(), frames].concat()).unwrap();
    let received = read_all(client);
    let (large, upgraded) = received.split_at(received.windows(12).position(|text| text == b"HTTP/1.1 101").unwrap());
    assert!(large.ends_with(&pattern(5 * MIB)));
    assert!(String::from_utf8_lossy(upgraded).contains("set-cookie: a=b\r\n"));
    assert!(upgraded.windows(8).any(|bytes| bytes == b"\r\n\r\n\x82\x02hi"));
    expect!(rig, Event::Adopt(_));
    expect!(rig, Event::Read(_, message) if message == b"hi");
}

#[test]
fn the_handler_gets_the_routes_state_and_never_a_refused_client() {
    let (rig, address) = serve(ListenOptions::new());
    let refused = exchange(connect(address), &upgrade_request("Origin: https://elsewhere.example\r\n"));
    assert_eq!(statuses(&refused), ["403"]);
    let (mut client, _) = tungstenite::client(format!("ws://{address}/ws"), connect(address)).unwrap();
    let stream = expect!(rig, Event::Adopt(stream) => stream);
    assert_eq!(rig.order(move |cx| cx.state::<&str>(stream).copied()), Some("ann"));
    client.send(pattern(200 * KIB).into()).unwrap();
    assert!(client.read().unwrap().into_data() == pattern(200 * KIB));
}

#[test]
fn it_serves_in_a_pump() {
    let mut event_loop = EventLoop::new().unwrap();
    let probe = event_loop.spawn(Probe::new(ignore)).address();
    let server = event_loop.spawn(Server::new(service_fn(move |request| route(request, probe.clone(), any_port()))));
    let listen = |_: &mut _, cx: &mut Context<_>| cx.listen(any_port()).and_then(|id| cx.listener_addr(id));
    let address = event_loop.with(&server, listen).unwrap().unwrap();
    let client = thread::spawn(move || exchange(connect(address), &(get("/ask") + &get("/large") + LAST)));
    while !client.is_finished() {
        event_loop.pump(MS).unwrap();
    }
    assert_eq!(statuses(&client.join().unwrap()), ["200"; 3]);
}

#[test]
fn a_recorded_server_takes_its_dates_from_the_loop_and_so_replays_later() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.rec");
    let boot = |event_loop: &mut EventLoop| -> Result {
        let hello = service_fn(|_| async { Ok::<_, BoxError>(Response::new(full("hello"))) });
        let server = event_loop.spawn(Server::new(hello));
        Ok(event_loop.with(&server, |_, cx| cx.listen("0.0.0.0:80").map(drop))??)
    };
    let mut sim = maypole::sim::Sim::new(1);
    sim.host_with("server", EventLoop::builder().record(&path), boot);
    let client = sim.connect("server:80");
    client.write(get("/") + LAST);
    sim.run_until(PATIENCE, |_| client.has_eof()).unwrap();
    assert_eq!(client.take_text().matches("date: Tue, 01 Jan 2030 00:00:00 GMT").count(), 2);
    drop(sim);
    let mut event_loop = EventLoop::builder().replay(&path).build().unwrap();
    boot(&mut event_loop).unwrap();
    event_loop.run().unwrap();
    assert_eq!(event_loop.stats().accepts, 1);
}
