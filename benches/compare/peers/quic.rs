//! An echo of QUIC streams on each, with the same windows and the same buffer in the OS. Each has its port for TCP too,
//! which only tells that it has started.

use maypole::{EventLoop, QuicOptions};
use maypole_handlers::Echo;
use maypole_handlers::tls::ServerKey;
use quinn::crypto::rustls::QuicServerConfig;
use quinn::{Endpoint, EndpointConfig, RecvStream, SendStream, TokioRuntime, TransportConfig};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;

const WINDOW: u32 = 4 * 1024 * 1024;

pub fn key() -> ServerKey {
    ServerKey::from_secret([1; 32]).unwrap()
}

pub fn transport() -> Arc<TransportConfig> {
    let mut config = TransportConfig::default();
    config.receive_window(WINDOW.into()).stream_receive_window((WINDOW / 4).into()).send_window(WINDOW.into());
    Arc::new(config)
}

pub fn endpoint(at: SocketAddr, server: Option<quinn::ServerConfig>) -> Endpoint {
    let socket = UdpSocket::bind(at).unwrap();
    socket2::SockRef::from(&socket).set_recv_buffer_size(2 * 1024 * 1024).unwrap();
    Endpoint::new(EndpointConfig::default(), server, socket, Arc::new(TokioRuntime)).unwrap()
}

pub fn maypole(listener: TcpListener) {
    let address = listener.local_addr().unwrap();
    let tls = key().server_config().unwrap().into();
    let mut event_loop = EventLoop::new().unwrap();
    let echo = event_loop.spawn(Echo);
    event_loop.with(&echo, |_, cx| cx.listen_quic(address, tls, &QuicOptions::new())).unwrap().unwrap();
    event_loop.run().unwrap();
}

/// It passes quinn's own buffers back, with no copy.
async fn echo((mut sender, mut receiver): (SendStream, RecvStream)) {
    let mut chunks: [_; 64] = std::array::from_fn(|_| Default::default());
    while let Ok(Some(count)) = receiver.read_chunks(&mut chunks).await {
        if sender.write_all_chunks(&mut chunks[..count]).await.is_err() {
            break;
        }
    }
}

pub fn quinn(listener: TcpListener) {
    let tls = QuicServerConfig::try_from(key().server_config().unwrap()).unwrap();
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(tls));
    config.transport_config(transport());
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let endpoint = endpoint(listener.local_addr().unwrap(), Some(config));
        while let Some(client) = endpoint.accept().await {
            tokio::spawn(async {
                let Ok(connection) = client.await else { return };
                while let Ok(stream) = connection.accept_bi().await {
                    tokio::spawn(echo(stream));
                }
            });
        }
    });
}
