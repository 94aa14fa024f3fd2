//! The HTTP client, against servers of HTTP/2 that refuse, stall or go silent.

use crate::http_client::Setting;
use crate::prelude::*;
use futures_util::future::{select, try_join_all};
use futures_util::stream;
use http_body_util::StreamBody;
use hyper::body::{Bytes, Frame};
use hyper::service::service_fn;
use hyper::{Request, Response};
use maypole_handlers::hyper::client::{Body, Pool};
use maypole_handlers::hyper::{ResponseStream, Server};
use std::pin::pin;

const SETTINGS: &[u8] = b"\0\0\0\x04\0\0\0\0\0";

fn clock_of(setting: &mut Setting) -> Clock {
    let clock = setting.sim.with("client", |event_loop| {
        let probe = event_loop.spawn(Probe::new(ignore));
        event_loop.with(&probe, |_, cx| cx.clock()).unwrap()
    });
    clock.unwrap()
}

#[test]
fn a_304_in_http2_may_state_a_length_over_the_limit() {
    // The status 304 and a `content-length`, from HPACK's static table, on stream 1, which they end.
    const NOT_MODIFIED: &[u8] = b"\0\0\x0d\x01\x05\0\0\0\x01\x8b\x0f\x0d\x09999999999";
    let mut setting = Setting::new(Pool::new().plain_http2(true));
    let client = setting.client.clone();
    let request = Request::get("http://tester/").body(Body::from("")).unwrap();
    let outcome = setting.start(async move { Ok(client.fetch(request).await?.status().as_str().into()) });
    setting.run();
    let peer = setting.server.accept().unwrap();
    peer.write([SETTINGS, NOT_MODIFIED].concat());
    setting.run();
    assert_eq!(outcome.take(), Some(Ok("304".into())));
}

#[test]
fn a_request_that_http2_refuses_is_sent_again_whatever_its_method() {
    const REFUSE_1: &[u8] = b"\0\0\x04\x03\0\0\0\0\x01\0\0\0\x07";
    const FAIL_3: &[u8] = b"\0\0\x04\x03\0\0\0\0\x03\0\0\0\x02";
    let mut setting = Setting::new(Pool::new().plain_http2(true));
    let outcome = setting.fetch("POST", "http://tester/", "the body");
    let peer = setting.server.accept().unwrap();
    for frame in [[SETTINGS, REFUSE_1].concat(), FAIL_3.into()] {
        assert!(peer.take_text().contains("the body"));
        peer.write(frame);
        setting.run();
    }
    assert!(!peer.take_text().contains("the body"));
    assert_eq!(outcome.take(), Some(Err(ErrorKind::Protocol)));
}

#[test]
fn an_upload_that_is_answered_early_and_not_taken_counts_until_its_timeout_frees_it() {
    // The status 400 on stream 1, which it ends, or does not.
    for flags in [5, 4] {
        let budget = MemoryBudget::new(100 * MIB);
        let mut setting =
            Setting::with(EventLoop::builder().memory_budget(budget.clone()), Pool::new().plain_http2(true));
        let upload = Bytes::from(vec![0; 4 * MIB]);
        let request = Request::post("http://tester/").body(Body::from(upload.clone())).unwrap();
        let client = setting.client.clone();
        let outcome = setting.start(async move { Ok(client.stream(request).await?.status().as_str().into()) });
        let peer = setting.server.accept().unwrap();
        peer.write([SETTINGS, &[0, 0, 1, 1, flags, 0, 0, 0, 1, 0x8c]].concat());
        setting.sim.run_for(20 * SECOND).unwrap();
        assert_eq!(outcome.take(), Some(Ok("400".into())));
        assert!(budget.used() >= upload.len(), "{budget:?}");
        setting.sim.run_for(15 * SECOND).unwrap();
        assert_eq!((upload.is_unique(), setting.sim.descriptors("client")), (true, 0));
    }
}

#[test]
fn one_that_still_moves_is_finished_in_both_versions() {
    let answers: [&[u8]; 2] =
        [b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n", &[SETTINGS, b"\0\0\x01\x01\x05\0\0\0\x01\x88"].concat()];
    for (is_http2, answer) in [false, true].into_iter().zip(answers) {
        let mut setting = Setting::new(Pool::new().plain_http2(is_http2));
        let (lines, mut receiver) = tokio::sync::mpsc::unbounded_channel::<Result<Frame<Bytes>, Error>>();
        let body = StreamBody::new(stream::poll_fn(move |cx| receiver.poll_recv(cx)));
        let outcome = setting.fetch("POST", "http://tester/", Body::stream(body));
        let peer = setting.server.accept().unwrap();
        peer.write(answer);
        for _ in 0..50 {
            lines.send(Ok(Frame::data("<line>".into()))).unwrap();
            setting.sim.run_for(SECOND).unwrap();
        }
        assert_eq!((outcome.take(), peer.take_text().matches("<line>").count()), (Some(Ok(String::new())), 50));
    }
}

#[test]
fn a_silent_connection_is_given_up_though_no_caller_waits_for_the_timeout() {
    let mut setting = Setting::new(Pool::new().plain_http2(true));
    let clock = clock_of(&mut setting);
    let mut peers = Vec::new();
    for round in 0..8 {
        let (client, patience) = (setting.client.clone(), clock.sleep(4 * SECOND));
        setting.start(async move {
            select(pin!(client.get("http://tester/")), patience).await;
            Ok(String::new())
        });
        peers.extend(setting.server.accept().inspect(|peer| peer.write(SETTINGS)));
        setting.sim.run_for(5 * SECOND).unwrap();
        assert_eq!((peers.len(), setting.sim.descriptors("client")), (if round < 6 { 1 } else { 2 }, 1), "{round}");
    }
}

/// `/stream` is a `ResponseStream`. Other requests take 50 ms.
fn with_secure_server() -> Setting {
    let (mut setting, secure) = Setting::secure(Pool::new());
    setting.sim.host("server", move |event_loop| {
        let writer = event_loop.spawn(Probe::new(|cx, event| {
            let &Event::Adopt(stream) = event else { return Ok(()) };
            cx.write(stream, "streamed");
            Ok(cx.close(stream))
        }));
        let clock = event_loop.with(&writer, |_, cx| cx.clock()).unwrap();
        let writer = writer.id();
        let server = event_loop.spawn(Server::new(service_fn(move |request: Request<_>| {
            let work = (request.uri().path() != "/stream").then(|| clock.sleep(50 * MS));
            async move {
                let Some(work) = work else { return Ok(ResponseStream::new(writer).into_response()) };
                work.await;
                Ok::<_, Error>(Response::new(String::new()))
            }
        })));
        event_loop.with(&server, |_, cx| cx.listen_with("0.0.0.0:443", &secure)).unwrap().unwrap();
    });
    setting
}

#[test]
fn one_that_answers_is_kept_past_the_timeout() {
    let mut setting = with_secure_server();
    for _ in 0..20 {
        let outcome = setting.fetch("GET", "https://server/", "");
        setting.sim.run_for(5 * SECOND).unwrap();
        assert_eq!(outcome.take(), Some(Ok(String::new())));
    }
    assert_eq!(setting.sim.with("server", |event_loop| event_loop.stats().accepts), Some(1));
}

#[test]
fn a_response_stream_is_fetched_beside_other_requests() {
    let mut setting = with_secure_server();
    let client = setting.client.clone();
    let clock = clock_of(&mut setting);
    let others = setting.start(async move {
        let ask = async |place| {
            clock.sleep(place * MS).await;
            client.get("https://server/").await
        };
        Ok(try_join_all((0..2000).map(ask)).await?.len().to_string())
    });
    setting.sim.set_faults(Faults::none().latency(2 * MS..=2 * MS));
    let streams = [(); 15].map(|()| setting.fetch("GET", "https://server/stream", ""));
    setting.sim.run_for(SECOND).unwrap();
    assert_eq!(streams.map(|outcome| outcome.take()), [(); 15].map(|()| Some(Ok("streamed".into()))));
    assert_eq!(others.take(), Some(Ok("2000".into())));
}
