//! hyper's timeouts, shutdown and memory, on virtual time.

use crate::prelude::*;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::service::service_fn;
use hyper::{Request, Response};
use maypole_handlers::hyper::Server;
use std::convert::Infallible;

type Body = StreamBody<stream::LocalBoxStream<'static, Result<Frame<Bytes>, Infallible>>>;

/// `/wait/N` answers after N seconds, `/ticks/N` streams a dot every 100 s, and `/blocks/N` 16 KiB at a time.
/// `/late/` drops its upload and answers later. `/early/` answers, and reads on. `/` never ends.
async fn route(
    request: Request<Incoming>,
    clock: Clock,
    made: Rc<Cell<usize>>,
    worker: Option<Address<Order>>,
) -> Result<Response<Body>> {
    let path = request.uri().path().to_owned();
    let (name, count) = path.rsplit_once('/').ok_or("no path")?;
    let count = count.parse().unwrap_or(usize::MAX);
    let data = match name {
        "/wait" => {
            clock.sleep(count as u32 * SECOND).await;
            stream::iter([Bytes::from("done")]).boxed_local()
        }
        "/ticks" => {
            stream::repeat(()).then(move |()| clock.sleep(100 * SECOND)).map(|()| ".".into()).take(count).boxed_local()
        }
        "/echo" => request.into_body().into_data_stream().map(Result::unwrap_or_default).boxed_local(),
        "/late" => {
            drop(request);
            clock.sleep(SECOND).await;
            stream::iter([Bytes::from("done")]).boxed_local()
        }
        "/early" => {
            let upload = request.into_body().collect();
            let read_on = order(|cx| _ = cx.spawn_future(async { (upload.await, order(|_| {})).1 }));
            assert!(worker.unwrap().send(read_on).is_ok());
            stream::iter([Bytes::from("done")]).boxed_local()
        }
        "/cookie" => stream::iter([Bytes::copy_from_slice(request.headers()["cookie"].as_bytes())]).boxed_local(),
        "/length" => {
            let length = request.into_body().collect().await?.to_bytes().len();
            stream::iter([Bytes::from(format!("<{length}>"))]).boxed_local()
        }
        _ => {
            let block = move || {
                made.set(made.get() + 16 * KIB);
                Bytes::from(vec![b'x'; 16 * KIB])
            };
            stream::repeat_with(block).take(count).boxed_local()
        }
    };
    Ok(Response::new(StreamBody::new(data.map(|data| Ok(Frame::data(data))).boxed_local())))
}

/// Returns a count of the bytes that blocks have made.
fn add_server(sim: &mut Sim, builder: Builder, options: StreamOptions) -> Rc<Cell<usize>> {
    let made = Rc::new(Cell::new(0));
    let shared = made.clone();
    sim.host_with("server", builder, move |event_loop| {
        let made = shared.clone();
        let worker = event_loop.spawn(Probe::new(|cx, _| Ok(cx.run_in_background()))).address();
        let server = event_loop.spawn(Server::per_connection(move |cx, _| {
            let clock = cx.clock();
            let made = made.clone();
            let worker = worker.clone();
            service_fn(move |request| route(request, clock.clone(), made.clone(), Some(worker.clone())))
        }));
        let options = ListenOptions::new().stream(options.clone());
        event_loop.with(&server, |_, cx| cx.listen_with("0.0.0.0:80", &options)).unwrap().unwrap();
    });
    made
}

pub fn calm(builder: Builder) -> (Sim, Rc<Cell<usize>>) {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none());
    let made = add_server(&mut sim, builder, StreamOptions::new());
    (sim, made)
}

pub fn get(sim: &mut Sim, path: &str) -> Peer {
    let client = sim.connect("server:80");
    client.write(format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n"));
    client
}

/// Asks for `/` on 50 streams of HTTP/2, and lets the server send nothing on them.
fn stall_http2(sim: &mut Sim) -> Peer {
    let client = sim.connect("server:80");
    client.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\x06\x04\0\0\0\0\0\0\x04\0\0\0\0");
    for stream in (1..100).step_by(2) {
        client.write([0, 0, 6, 1, 5, 0, 0, 0, stream, 0x82, 0x86, 0x84, 0x01, 0x01, b'a']);
    }
    client
}

const PING: &[u8] = b"\0\0\x08\x06\0\0\0\0\0pingping";

pub fn has_ended(client: &Peer) -> bool {
    client.has_eof() || client.error().is_some()
}

#[test]
fn a_client_that_is_silent_or_slow_with_its_head_or_takes_nothing_is_closed() {
    let (mut sim, made) = calm(EventLoop::builder());
    let silent = sim.connect("server:80");
    let kept_alive = get(&mut sim, "/wait/0");
    let trickling = sim.connect("server:80");
    trickling.write("GET / HTTP/1.1\r\nCookie: ");
    let stuck = get(&mut sim, "/");
    stuck.pause();
    let stalled = stall_http2(&mut sim);
    for _ in 0..59 {
        trickling.write("a");
        stalled.write(PING);
        stalled.take();
        sim.run_for(SECOND).unwrap();
    }
    assert!(![&silent, &kept_alive, &trickling, &stuck, &stalled].into_iter().any(has_ended));
    assert!(made.get() < 4 * MIB, "{}", made.get());
    sim.run_for(17 * SECOND).unwrap();
    assert!([&silent, &kept_alive, &trickling].into_iter().all(Peer::has_eof));
    stuck.resume();
    sim.run_for(SECOND).unwrap();
    assert_eq!([stuck.error(), stalled.error()], [Some(io::ErrorKind::ConnectionReset); 2]);
    let timeline = sim.timeline().to_string();
    assert!(timeline.contains("no request for 60s") && timeline.contains("took none of its response for 60s"));
}

#[test]
fn a_slow_route_or_body_is_not_idle_and_a_route_has_its_own_timeout() {
    let (mut sim, _) = calm(EventLoop::builder());
    let slow = get(&mut sim, "/wait/299");
    let too_slow = get(&mut sim, "/wait/301");
    let ticking = get(&mut sim, "/ticks/4");
    sim.run_for(401 * SECOND).unwrap();
    assert!(slow.take_text().contains("done"));
    assert!(too_slow.take_text().starts_with("HTTP/1.1 503"));
    assert!(ticking.take_text().ends_with(&("1\r\n.\r\n".repeat(4) + "0\r\n\r\n")));
}

#[test]
fn a_shutdown_finishes_requests_under_way_and_first_requests_and_closes_the_idle() {
    let (mut sim, _) = calm(EventLoop::builder());
    let idle = get(&mut sim, "/wait/0");
    let waiting = get(&mut sim, "/wait/4");
    let fresh = sim.connect("server:80");
    let silent = sim.connect("server:80");
    let half_head = sim.connect("server:80");
    half_head.write("GET /");
    let deaf = sim.connect("server:80");
    deaf.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0");
    sim.run_for(SECOND).unwrap();
    sim.with("server", |event_loop| event_loop.shutdown_handle().shutdown());
    sim.run_for(100 * MS).unwrap();
    assert!(idle.has_eof() && !has_ended(&waiting));
    fresh.write("GET /wait/1 HTTP/1.1\r\nHost: test\r\n\r\n");
    sim.run_for(3 * SECOND).unwrap();
    for client in [&waiting, &fresh] {
        let response = client.take_text();
        assert!(response.contains("connection: close") && response.contains("done") && client.has_eof(), "{response}");
    }
    assert!([&silent, &half_head, &deaf].into_iter().all(Peer::has_eof));
    drop([idle, waiting, fresh, silent, half_head, deaf]);
    sim.run_for(100 * MS).unwrap();
    assert!(!sim.is_running("server"));
}

#[test]
fn what_hyper_holds_counts_in_the_budget_and_its_holders_are_closed_for_it() {
    let budget = MemoryBudget::new(4 * MIB);
    let (mut sim, _) = calm(EventLoop::builder().memory_budget(budget.clone()));
    let mut stalled = Vec::new();
    for _ in 0..40 {
        stalled.push(stall_http2(&mut sim));
        sim.run_for(100 * MS).unwrap();
        assert!(budget.used() < 8 * MIB);
    }
    let polite = get(&mut sim, "/blocks/100");
    sim.run_for(5 * SECOND).unwrap();
    assert!(polite.take_text().ends_with("x\r\n0\r\n\r\n"));
    assert!(stalled.iter().filter(|client| has_ended(client)).count() >= 34);
    drop(stalled);
    sim.run_for(SECOND).unwrap();
    assert_eq!(budget.used(), 0);
}

#[test]
fn a_body_that_many_responses_share_counts_twice_at_most() {
    let budget = MemoryBudget::new(8 * MIB);
    let mut sim = Sim::new(1);
    let file = Bytes::from(vec![b'x'; MIB]);
    sim.host_with("server", EventLoop::builder().memory_budget(budget.clone()), move |event_loop| {
        let file = file.clone();
        let route = move |_| std::future::ready(Ok::<_, Error>(Response::new(Full::new(file.clone()))));
        let server = event_loop.spawn(Server::new(service_fn(route)));
        event_loop.with(&server, |_, cx| cx.listen("0.0.0.0:80")).unwrap().unwrap();
    });
    let clients = Vec::from_iter((0..20).map(|_| get(&mut sim, "/")));
    clients.iter().for_each(Peer::pause);
    sim.run_for(SECOND).unwrap();
    assert!((2 * MIB..5 * MIB).contains(&budget.used()), "{}", budget.used());
    clients.iter().for_each(Peer::resume);
    sim.run_for(10 * SECOND).unwrap();
    assert!(clients.iter().all(|client| client.take().ends_with(&[b'x'; MIB])));
    assert_eq!(budget.used(), 0);
}

#[test]
fn uploads_and_downloads_are_whole_however_the_network_splits_them() {
    let outcome = explore(0..30, |sim| {
        sim.set_faults(Faults::none().split_reads(0.5).short_writes(0.5).latency(MS..=20 * MS));
        add_server(sim, EventLoop::builder(), StreamOptions::new());
        let length = sim.random(1..200_000) as usize;
        let client = get(sim, "/blocks/9");
        client.write(format!("POST /length/ HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{}", "y".repeat(length)));
        client.write("GET /wait/1 HTTP/1.1\r\nConnection: close\r\n\r\n");
        sim.run_until(600 * SECOND, |_| client.has_eof())?;
        let responses = client.take_text();
        assert_eq!(responses.matches('x').count(), 9 * 16 * KIB);
        assert!(responses.contains(&format!("<{length}>")) && responses.contains("done"));
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_body_that_waits_for_its_client_or_outlives_it_is_dropped() {
    let (mut sim, made) = calm(EventLoop::builder());
    let withholding = sim.connect("server:80");
    withholding.write("POST /echo/ HTTP/1.1\r\nContent-Length: 10\r\n\r\n");
    let leaving = get(&mut sim, "/ticks/9");
    leaving.write("\r\n");
    let flooding = get(&mut sim, "/");
    flooding.write([b'x'; 200 * KIB]);
    flooding.pause();
    sim.run_for(SECOND).unwrap();
    let before = made.get();
    leaving.shutdown_write();
    flooding.abort();
    sim.run_for(SECOND).unwrap();
    assert!(made.get() < before + MIB);
    assert_eq!(sim.descriptors("server"), 2, "the listener, and the client that withholds its upload");
    sim.run_for(300 * SECOND).unwrap();
    assert_eq!(withholding.error(), Some(io::ErrorKind::ConnectionReset));
}

#[test]
fn a_server_that_is_stopped_resets_half_sent_responses() {
    let mut sim = Sim::new(1);
    sim.host("server", |_| ());
    let start = |event_loop: &mut EventLoop| {
        let server = event_loop.spawn(Server::per_connection(|cx, _| {
            let clock = cx.clock();
            service_fn(move |request| route(request, clock.clone(), Rc::default(), None))
        }));
        event_loop.with(&server, |_, cx| cx.listen("0.0.0.0:80")).unwrap().unwrap();
        server
    };
    let server = sim.with("server", start).unwrap();
    let client = sim.connect("server:80");
    client.write("GET /ticks/9 HTTP/1.0\r\n\r\n");
    sim.run_for(150 * SECOND).unwrap();
    sim.with("server", |event_loop| event_loop.with(&server, |_, cx| cx.stop()).unwrap());
    sim.run_for(SECOND).unwrap();
    assert_eq!(client.error(), Some(io::ErrorKind::ConnectionReset));
}

#[test]
fn a_client_that_half_closes_gets_its_responses_unless_a_route_takes_long() {
    let (mut sim, _) = calm(EventLoop::builder());
    let request = |path: &str| format!("GET {path} HTTP/1.1\r\nHost: server\r\n\r\n");
    let clients = [request("/wait/1").repeat(5), request("/blocks/500"), request("/wait/9")].map(|requests| {
        let client = sim.connect("server:80");
        client.write(requests);
        client.shutdown_write();
        client
    });
    sim.run_for(6 * SECOND).unwrap();
    assert!(clients.iter().all(Peer::has_eof));
    let [quick, large, slow] = clients.map(|client| client.take_text());
    assert_eq!((quick.matches("done").count(), large.matches('x').count(), slow.len()), (5, 500 * 16 * KIB, 0));
}

#[test]
fn a_client_that_half_closes_is_served_for_as_long_as_its_responses_flow() {
    // The idle checks fall at each point between two checks after the EOF.
    for tenths in 0..20 {
        let (mut sim, _) = calm(EventLoop::builder());
        let client = sim.connect("server:80");
        sim.run_for(tenths * 100 * MS).unwrap();
        client.write("GET /wait/1 HTTP/1.1\r\nHost: server\r\n\r\n".repeat(40));
        sim.run_for(900 * MS).unwrap();
        client.shutdown_write();
        sim.run_for(45 * SECOND).unwrap();
        assert_eq!((client.take_text().matches("done").count(), client.has_eof()), (40, true), "{tenths}");
    }
}

#[test]
fn in_http_1_0_the_listeners_idle_timeout_resets_an_unfinished_body_and_no_other() {
    let mut sim = Sim::new(1);
    add_server(&mut sim, EventLoop::builder(), StreamOptions::new().idle_timeout(10 * SECOND));
    let [stalled, whole] = ["/ticks/1", "/blocks/100"].map(|path| {
        let client = sim.connect("server:80");
        client.write(format!("GET {path} HTTP/1.0\r\n\r\n"));
        client
    });
    sim.run_for(30 * SECOND).unwrap();
    assert!(stalled.take_text().contains(" 200 OK") && stalled.error().is_some());
    assert!(whole.take().len() > 100 * 16 * KIB && whole.has_eof());
}

#[test]
fn a_client_is_not_idle_while_the_loop_holds_its_request_back() {
    let mut sim = Sim::new(1);
    add_server(&mut sim, EventLoop::builder(), StreamOptions::new().read_rate(1, 1));
    let client = sim.connect("server:80");
    client.write(format!("GET /wait/0 HTTP/1.1\r\nHost: {}\r\n\r\n", "a".repeat(100)));
    sim.run_for(150 * SECOND).unwrap();
    assert!(client.take_text().starts_with("HTTP/1.1 200 OK"));
}

#[test]
fn the_date_of_a_response_is_the_simulations() {
    let (mut sim, _) = calm(EventLoop::builder());
    let [first, second] = [(); 2].map(|()| {
        let client = maypole_handlers::sim::HttpPeer::new(sim.connect("server:80"));
        client.request("GET", "/blocks/1", &[], "");
        sim.run_for(2 * SECOND).unwrap();
        client.take().unwrap().header("date").unwrap().to_owned()
    });
    assert_ne!(first, second);
}
