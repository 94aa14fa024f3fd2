//! An echo and a chat on tokio-rustls, with rustls's default settings. They are the tokio peers of `echo.rs` and `chat.rs`
//! with a handshake and a flush.

use super::READ_SIZE;
use crate::linux::protocols::{CERTIFICATE, KEY};
use maypole_handlers::tls::{read_certificates, read_key};
use std::net::TcpListener;
use std::sync::Arc;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::broadcast;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;

type Stream = tokio_rustls::server::TlsStream<TcpStream>;
/// Each line goes with the number of its speaker.
type Room = broadcast::Sender<(u64, Arc<str>)>;

fn acceptor() -> TlsAcceptor {
    let builder = ServerConfig::builder_with_provider(default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = builder.with_single_cert(read_certificates(CERTIFICATE).unwrap(), read_key(KEY).unwrap());
    Arc::new(config.unwrap()).into()
}

/// Runs a task for each client. `session` gets the client's number and its handshake.
fn serve<F>(listener: TcpListener, session: impl Fn(u64, tokio_rustls::Accept<TcpStream>) -> F)
where
    F: Future<Output = Option<()>> + Send + 'static,
{
    let acceptor = acceptor();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        for number in 0.. {
            let (stream, _) = listener.accept().await.unwrap();
            tokio::spawn(session(number, acceptor.accept(stream)));
        }
    });
}

async fn send(stream: &mut (impl AsyncWriteExt + Unpin), bytes: &mut Vec<u8>) -> Option<()> {
    stream.write_all(bytes).await.ok()?;
    bytes.clear();
    stream.flush().await.ok()
}

pub fn echo(listener: TcpListener) {
    serve(listener, |_, handshake| async {
        let mut stream = handshake.await.ok()?;
        let mut buffer = Vec::with_capacity(READ_SIZE);
        while stream.read_buf(&mut buffer).await.ok()? > 0 {
            send(&mut stream, &mut buffer).await?;
        }
        Some(())
    });
}

async fn member(me: u64, stream: Stream, room: Room) -> Option<()> {
    let (reader, mut writer) = tokio::io::split(stream);
    let mut lines = BufReader::new(reader).lines();
    let name = lines.next_line().await.ok()??;
    let mut inbox = room.subscribe();
    let mut out = Vec::new();
    loop {
        tokio::select! {
            line = lines.next_line() => {
                room.send((me, format!("<{name}> {}\n", line.ok()??).into())).ok()?;
            }
            first = inbox.recv() => {
                let queued = std::iter::from_fn(|| inbox.try_recv().ok());
                for (_, text) in first.into_iter().chain(queued).filter(|(from, _)| *from != me) {
                    out.extend_from_slice(text.as_bytes());
                }
                send(&mut writer, &mut out).await?;
            }
        }
    }
}

pub fn chat(listener: TcpListener) {
    let room = Room::new(65536);
    serve(listener, |me, handshake| {
        let room = room.clone();
        async move { member(me, handshake.await.ok()?, room).await }
    });
}
