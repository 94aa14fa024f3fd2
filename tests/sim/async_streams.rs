//! Streams that a future reads.

use crate::prelude::*;
use crate::server::Server;
use futures_util::io::BufReader;
use futures_util::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, StreamExt};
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
            shared.set(Some(writer.close().await));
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

/// Reads on while it answers. Each line is a number of seconds, for which its request waits.
struct Concurrent;

impl Handler<Order> for Concurrent {
    fn on_message(&mut self, cx: &mut Cx, Order(code): Order) -> Result {
        Ok(code(cx))
    }

    fn on_accept(&mut self, cx: &mut Cx, stream: StreamId, _: ListenerId) -> Result {
        let (reader, mut writer) = cx.async_stream(stream)?.split();
        let backend = cx.address();
        let ask = move |line: String| {
            let delay = line.parse::<u32>().unwrap() * SECOND;
            backend.request(|reply| order(move |cx| _ = cx.send_after(delay, order(|_| reply.send("x")))))
        };
        let lines = BufReader::new(reader).lines().scan((), |(), line| std::future::ready(line.ok()));
        let mut answers = lines.map(ask).buffered(16);
        cx.spawn_future(async move {
            while let Some(Ok(answer)) = answers.next().await {
                writer.write_all(answer.as_bytes()).await.unwrap();
            }
            order(|_| ())
        });
        Ok(())
    }
}

#[test]
fn a_shutdown_waits_for_the_requests_of_a_future_that_reads_on() {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none());
    sim.host("server", |event_loop| -> Result {
        let server = event_loop.spawn(Concurrent);
        Ok(_ = event_loop.with(&server, |_, cx| cx.listen("0.0.0.0:7"))??)
    });
    sim.run_until_quiet().unwrap();
    let [answered, waiting, overdue] = ["0\n", "1\n2\n", "1\n60\n"].map(|lines| {
        let client = sim.connect("server:7");
        client.write(lines);
        client
    });
    sim.run_for(100 * MS).unwrap();
    sim.with("server", |event_loop| event_loop.shutdown_handle().shutdown()).unwrap();
    sim.run_for(100 * MS).unwrap();
    assert_eq!((answered.take_text(), answered.has_eof(), waiting.has_eof()), ("x".into(), true, false));
    sim.run_for(2 * SECOND).unwrap();
    assert_eq!((waiting.take_text(), waiting.has_eof(), overdue.take_text()), ("xx".into(), true, "x".into()));
    sim.run_for(3 * SECOND).unwrap();
    assert_eq!(overdue.error(), Some(io::ErrorKind::ConnectionReset));
}
