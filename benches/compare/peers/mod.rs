//! Single-threaded servers to compare with. All set `TCP_NODELAY`, and read 64 KiB at a time.

mod chat;
mod echo;
mod file;
mod http;
pub mod nats;
pub mod quic;
mod tls;
mod udp;

use maypole::Result;
use socket2::{Domain, Socket, Type};
use std::net::SocketAddr;

const READ_SIZE: usize = 64 * 1024;

pub fn serve(name: &str, port: u16) -> Result {
    match name {
        "maypole-nats" => return nats::maypole(port),
        "bare-nats" => return nats::bare(port),
        _ => {}
    }
    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    // Accepted sockets inherit it.
    socket.set_tcp_nodelay(true)?;
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], port)).into())?;
    socket.listen(4096)?;
    let serve = match name {
        "tokio-echo" => echo::tokio,
        "mio-echo" => echo::mio,
        "epoll-echo" => echo::epoll,
        "tokio-chat" => chat::tokio,
        "mio-chat" => chat::mio,
        "maypole-http" => http::maypole,
        "tokio-http" => http::tokio,
        "maypole-quic" => quic::maypole,
        "quinn-quic" => quic::quinn,
        "tokio-tls-echo" => tls::echo,
        "tokio-tls-chat" => tls::chat,
        "mmsg-udp" => udp::batched,
        "gso-udp" => udp::segmented,
        "sendfile" => file::sendfile,
        _ => return Err(format!("no peer is called {name}").into()),
    };
    serve(socket.into());
    Ok(())
}
