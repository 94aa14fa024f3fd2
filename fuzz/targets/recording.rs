//! No file makes the reader or a replay panic, hang or take much memory, whether it checks output or not.

#![no_main]

use maypole::{Context, EventLoop, Handler, Layer, Link, ListenOptions, ReplayOptions, Result, StreamId};
use std::net::SocketAddr;
use std::time::Duration;

const HEADER: &[u8] = b"maypole recording\n\x04\0\0\0";

/// The start of a recording of handlers: the loop, a checkpoint, and a `Server` that has saved.
const OF_HANDLERS: &[u8] = b"\x46\0\0\0\0\x47\0\x03\0\0\x01\0\0\x48\x01\x16\0\0\x11recording::Server\x01\0\x01\0";

struct Secret;

impl Layer for Secret {
    fn read(&mut self, _: &mut Link, _: &[u8]) -> Result<usize> {
        std::process::abort()
    }

    fn write(&mut self, _: &mut Link, _: &[u8]) -> Result {
        std::process::abort()
    }

    fn is_deterministic(&self) -> bool {
        false
    }
}

struct Server;

impl Handler for Server {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        cx.listen("127.0.0.1:0")?;
        let _ = cx.listen_with("127.0.0.1:0", &ListenOptions::new().layer(|| Secret));
        let _ = cx.bind_udp("127.0.0.1:0");
        let _ = cx.spawn_job(|| (), drop);
        cx.connect("127.0.0.1:1");
        cx.set_timer(Duration::from_secs(1));
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
        cx.write(stream, data);
        Ok(())
    }

    fn on_datagram(&mut self, cx: &mut Context, socket: StreamId, from: SocketAddr, data: &[u8]) -> Result {
        cx.send_to(socket, from, data);
        Ok(())
    }

    fn on_eof(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        let seen = (cx.now(), cx.system_time(), cx.layer::<Secret>(stream).is_some(), cx.peer_addr(stream), cx.stats());
        let count = cx.state::<u64>(stream).copied();
        cx.set_state(stream, count.unwrap_or(0));
        cx.write(stream, format!("{seen:?}"));
        cx.spawn(Server);
        Ok(())
    }

    fn save_checkpoint(&self, _: &Context) -> Result<Option<Vec<u8>>> {
        Ok(Some(Vec::new()))
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&mode, rest)) = data.split_first() else { return };
    let rest = &[if mode & 4 == 0 { &[] } else { OF_HANDLERS }, rest].concat();
    let mut file = Vec::new();
    if mode & 1 == 0 {
        // In a block with right checksums, so that the fuzzer gets to the entries.
        let sums = [(rest.len() as u32).to_le_bytes(), crc32fast::hash(rest).to_le_bytes()].concat();
        file = [HEADER, &sums, &crc32fast::hash(&sums).to_le_bytes()].concat();
    }
    file.extend(rest);
    let path = std::env::temp_dir().join(format!("maypole-fuzz-{}.rec", std::process::id()));
    std::fs::write(&path, file).unwrap();
    if let Ok(mut recording) = maypole::recording::Recording::open(&path) {
        let _ = recording.write_trace(std::io::sink());
    }
    let options = ReplayOptions::new().check_output(mode & 2 == 0).timeline(std::io::sink());
    if let Ok(mut event_loop) = EventLoop::builder().replay_with(&path, &options).build() {
        event_loop.spawn(Server);
        let _ = event_loop.run();
    }
    std::fs::remove_file(path).unwrap();
});
