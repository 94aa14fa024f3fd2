//! A WebSocket server in a simulated loop gives the same answer however its input is split, never panics, and closes.

#![no_main]

use maypole::sim::Sim;
use maypole::{Closed, Context, Error, ErrorKind, Handler, ListenOptions, Result, StreamId};
use maypole_handlers::websocket::{Compression, Options, WebSocket};

const REQUEST: &[u8] = b"GET / HTTP/1.1\nHost: a\nConnection: upgrade\nUpgrade: websocket\nSec-WebSocket-Version: 13\n\
    Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\nSec-WebSocket-Extensions: permessage-deflate\n";

struct Echo;

impl Handler for Echo {
    fn on_read(&mut self, cx: &mut Context, stream: StreamId, message: &[u8]) -> Result {
        cx.write(stream, message);
        Ok(())
    }

    fn on_close(&mut self, _: &mut Context, _: StreamId, closed: Closed) -> Result {
        assert_ne!(closed.error().map(Error::kind), Some(ErrorKind::Panic), "{closed}");
        Ok(())
    }
}

fn answer<'a>(is_lines: bool, pieces: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut sim = Sim::new(0);
    sim.host("server", move |event_loop| {
        let options =
            Options::new().message_limit(200).lines(is_lines).protocol("a").compression(Compression::WithContext);
        let (echo, options) =
            (event_loop.spawn(Echo), ListenOptions::new().layer(move || WebSocket::server(options.clone())));
        event_loop.with(&echo, |_, cx| cx.listen_with("0.0.0.0:80", &options)).unwrap().unwrap();
    });
    let client = sim.connect("server:80");
    for piece in [REQUEST].into_iter().chain(pieces) {
        client.write(piece);
        sim.run_until_quiet().unwrap();
    }
    client.shutdown_write();
    sim.run_until_quiet().unwrap();
    assert!(client.has_eof() && sim.descriptors("server") == 1);
    client.take()
}

// The input goes on from the request's headers, so a blank line opens the WebSocket.
libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let &[choice, ref input @ ..] = data else { return };
    let (is_lines, piece) = (choice & 1 == 1, usize::from(choice >> 1).max(input.len() / 16).max(1));
    let (whole, split) = (answer(is_lines, [input].into_iter()), answer(is_lines, input.chunks(piece)));
    // Which of two faults in a bad request is named may depend on the split.
    assert!(whole == split || [whole, split].iter().all(|answer| !answer.starts_with(b"HTTP/1.1 101")));
});
