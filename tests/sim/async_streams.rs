//! Streams that a future reads.

use crate::prelude::*;
use crate::server::Server;
use futures_util::{AsyncBufReadExt, AsyncReadExt};
use maypole_handlers::websocket::WebSocket;

/// A client has sent more than the line that the stream's future has read.
fn with_unread_input_in_a_future(sim: &mut Sim) -> (Server, Peer, StreamId) {
    let server = Server::new(sim, StreamOptions::new(), ignore);
    let (client, stream) = server.accept(sim);
    server.call(sim, |cx| {
        let mut reader = cx.async_stream(stream).unwrap();
        cx.spawn_future(async move {
            reader.read_line(&mut String::new()).await.unwrap();
            std::future::pending().await
        })
    });
    client.write("STARTTLS\nsmuggled");
    sim.run_for(SECOND).unwrap();
    (server, client, stream)
}

#[test]
fn input_that_a_future_holds_never_passes_for_a_new_layers() {
    let mut sim = Sim::new(1);
    let (server, _client, stream) = with_unread_input_in_a_future(&mut sim);
    let layer = WebSocket::server(Default::default());
    server.call(&mut sim, |cx| cx.add_layer(stream, layer));
    sim.run_for(SECOND).unwrap();
    assert!(server.seen().closes[0].2.contains("has unread input"));
}

#[test]
fn a_stream_cannot_move_away_from_its_future() {
    let mut sim = Sim::new(1);
    let (server, _client, stream) = with_unread_input_in_a_future(&mut sim);
    let refusal = server.call(&mut sim, |cx| cx.move_to(stream, &cx.address())).unwrap_err();
    assert!(refusal.to_string().contains("`AsyncStream`"), "{refusal}");
}

#[test]
fn a_new_client_of_a_future_is_served_at_once_though_the_budget_is_full() {
    let mut sim = Sim::new(1);
    let server = Server::new(&mut sim, StreamOptions::new(), |cx: &mut Cx, event: &Event| {
        if let Event::Accept(stream, _) = *event {
            let (reader, mut writer) = cx.async_stream(stream)?.split();
            cx.spawn_future(async move { (futures_util::io::copy(reader, &mut writer).await, order(|_| ())).1 });
        }
        Ok(())
    });
    let _charge = server.call(&mut sim, |cx| cx.charge_memory(1024 * MIB));
    let client = sim.connect("server:7");
    client.write("hello");
    sim.run_for(100 * MS).unwrap();
    assert_eq!(client.take_text(), "hello");
}

#[test]
fn a_close_fails_if_a_layer_cannot_finish() {
    struct Unfinishing;
    impl Layer for Unfinishing {
        fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
            Ok(link.send(data))
        }

        fn finish(&mut self, _: &mut Link, _: Ending) -> Result {
            Err("no trailer".into())
        }
    }
    let mut sim = Sim::new(1);
    let server = Server::with(&mut sim, EventLoop::builder(), ListenOptions::new().layer(|| Unfinishing), ignore);
    let (_client, stream) = server.accept(&mut sim);
    let closed = Rc::new(Cell::new(None));
    let shared = closed.clone();
    server.call(&mut sim, |cx| {
        let mut writer = cx.async_stream(stream).unwrap();
        cx.spawn_future(async move {
            shared.set(Some(futures_util::AsyncWriteExt::close(&mut writer).await));
            order(|_| {})
        })
    });
    sim.run_for(SECOND).unwrap();
    assert!(closed.take().unwrap().unwrap_err().to_string().contains("no trailer"));
}

#[test]
fn dropping_an_async_stream_does_not_cancel_its_move() {
    let mut sim = Sim::new(1);
    let server = Server::new(&mut sim, StreamOptions::new(), echo);
    let (client, stream) = server.accept(&mut sim);
    server.call(&mut sim, |cx| {
        let mut reader = cx.async_stream(stream).unwrap();
        cx.spawn_future(async move { (reader.read_line(&mut String::new()).await, order(|_| ())).1 })
    });
    sim.run_for(SECOND).unwrap();
    // A backlog makes the move take a while.
    client.pause();
    server.call(&mut sim, |cx| (cx.write(stream, pattern(8 * MIB)), cx.move_to(stream, &cx.address()).unwrap()));
    sim.run_for(SECOND).unwrap();
    client.resume();
    sim.run_for(SECOND).unwrap();
    assert_eq!(client.take().len(), 8 * MIB);
    client.write("hello");
    sim.run_for(SECOND).unwrap();
    assert_eq!((client.take_text(), client.has_eof()), ("hello".into(), false));
}
