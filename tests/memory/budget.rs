//! The budget is true, even if each of many clients makes the server hold much for a few bytes, all in one turn.

use crate::USAGE;
use hyper::{Response, service::service_fn};
use maypole::{EventLoop, Handler, ListenOptions, MemoryBudget, Status, StreamOptions};
use maypole_handlers::hyper::Server;
use maypole_handlers::websocket::{Compression, Options, WebSocket};
use maypole_tests::*;
use std::convert::Infallible;
use std::io::Write;

const BUDGET: usize = 16 * MIB;
/// macOS allows 256 descriptors.
const CLIENTS: usize = 100;

/// Each client sends `greeting`, and then all send `request` at once. None reads.
fn assert_keeps_to_budget<H: Handler<M>, M: 'static>(
    handler: H,
    options: ListenOptions,
    greeting: &[u8],
    request: &[u8],
) {
    let mut event_loop = EventLoop::builder().memory_budget(MemoryBudget::new(BUDGET)).build().unwrap();
    let server = event_loop.spawn(handler);
    let options = options.stream(StreamOptions::new().send_buffer(16 * KIB));
    let listen =
        |cx: &mut maypole::Context<M>| cx.listen_with(any_port(), &options).and_then(|id| cx.listener_addr(id));
    let address = event_loop.with(&server, |_, cx| listen(cx)).unwrap().unwrap();
    let clients = [(); CLIENTS].map(|()| connect_narrow(address));
    let mut send_all = |data: &[u8], is_done: &dyn Fn(maypole::Stats) -> bool| {
        for mut client in &clients {
            client.write_all(data).unwrap();
        }
        wait_until(|| event_loop.pump(PATIENCE).unwrap() == Status::Idle && is_done(event_loop.stats()));
    };
    send_all(greeting, &|stats| stats.bytes_read == (CLIENTS * greeting.len()) as u64 && stats.streams == CLIENTS);
    let before = USAGE.get().bytes;
    USAGE.set(crate::Usage { peak: before, ..USAGE.get() });
    send_all(request, &|stats| stats.streams < CLIENTS);
    let growth = (USAGE.get().peak - before) as usize;
    assert!((BUDGET / 2..BUDGET * 3 / 2).contains(&growth), "{} MiB", growth / MIB);
}

#[test]
fn compressed_messages_keep_to_it() {
    let upgrade = "GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
        Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\
        Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n";
    let mut packed = Vec::with_capacity(4096);
    let mut packer = flate2::Compress::new(flate2::Compression::best(), false);
    packer.compress_vec(&vec![0; 1_000_000], &mut packed, flate2::FlushCompress::Sync).unwrap();
    let first_fragment = [&[0x42, 0xfe][..], &(packed.len() as u16).to_be_bytes(), &[0; 4], &packed].concat();
    let options = ListenOptions::new().layer(|| WebSocket::server(Options::new().compression(Compression::PerMessage)));
    assert_keeps_to_budget(maypole_handlers::Echo, options, upgrade.as_bytes(), &first_fragment);
}

#[test]
fn http_responses_keep_to_it() {
    let service = service_fn(|_| async { Ok::<_, Infallible>(Response::new("x".repeat(MIB))) });
    assert_keeps_to_budget(Server::new(service), ListenOptions::new(), b"GET / HTTP/1.1\r\n", b"Host: a\r\n\r\n");
}

#[test]
fn open_http_2_requests_keep_to_it() {
    let frame = |kind: u8, flags: u8, stream: u32, payload: &[u8]| {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    };
    let greeting = [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(4, 0, 0, b"")].concat();
    // A `GET /` and a header that goes into the table, from where each further byte repeats it.
    let first = [&b"\x82\x86\x84\x40\x01a\x01b"[..], &[0xbe; 90]].concat();
    let later = [&b"\x82\x86\x84"[..], &[0xbe; 90]].concat();
    let requests = (0..100).flat_map(|number| frame(1, 5, 2 * number + 1, if number == 0 { &first } else { &later }));
    let service = service_fn(|request| async move {
        std::future::pending::<()>().await;
        Ok::<_, Infallible>(Response::new(format!("{request:?}")))
    });
    assert_keeps_to_budget(Server::new(service), ListenOptions::new(), &greeting, &requests.collect::<Vec<_>>());
}
