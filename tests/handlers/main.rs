//! The ready-made handlers and layers, on real sockets. `sim/` has what needs virtual time.

// `Ok(cx.stop())` keeps a one-line reaction on one line.
#![allow(clippy::unit_arg)]

mod broadcast;
mod file_watching;
mod flight;
mod http;
mod hyper;
mod metrics;
mod nats;
mod pem;
mod proxy;
mod proxy_protocol;
mod stuck;
#[cfg(unix)] // Windows has no systemd.
mod systemd;
mod tls;
mod tokio;
mod typed_messages;
mod websocket;
mod websocket_deflate;
mod websocket_oracle;

mod prelude {
    pub use maypole::*;
    pub use maypole_tests::*;
    pub use std::io::{self, Read, Write};
    pub use std::net::{Shutdown, SocketAddr, TcpStream};
    pub use std::sync::mpsc;
    pub use std::thread;

    /// Writes until the system has taken nothing for a while, or `most` bytes have gone. Returns how many went.
    pub fn fill(mut writer: impl Write, socket: &TcpStream, most: usize) -> usize {
        socket.set_write_timeout(Some(500 * MS)).unwrap();
        let (block, mut sent) = ([0; 16 * KIB], 0);
        while let Some(count) = (sent < most).then(|| writer.write(&block).ok()).flatten().filter(|&count| count > 0) {
            sent += count;
        }
        sent
    }
}
