//! A flight recorder, with a WebSocket handler behind hyper and TLS that asks another loop and calls tokio.

use crate::prelude::*;
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::service::service_fn;
use maypole_handlers::hyper::{Server, Upgrade};
use maypole_handlers::nats::{self, MemoryServer, Topic};
use maypole_handlers::tls::{ServerCertificate, Tls};
use maypole_handlers::tokio::Bridge;
use maypole_handlers::websocket::{self, Kind, Options, WebSocket};
use maypole_handlers::{Broadcast, Channels};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;
use tempfile::TempDir;

struct Doubler;

impl Handler<(u64, Reply<u64>)> for Doubler {
    fn on_message(&mut self, _: &mut Context<(u64, Reply<u64>)>, (number, reply): (u64, Reply<u64>)) -> Result {
        Ok(reply.send(2 * number))
    }
}

#[derive(Serialize, Deserialize)]
enum Step {
    Doubled(Result<u64, Error>),
    Added(Result<u64, Error>),
}

struct Room {
    doubler: Address<(u64, Reply<u64>)>,
    topic: Topic<u64>,
    members: Broadcast,
    sum: u64,
}

impl Handler<Step> for Room {
    fn on_adopt(&mut self, cx: &mut Context<Step>, stream: StreamId) -> Result {
        self.members.join(cx, stream);
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context<Step>, stream: StreamId, message: &[u8]) -> Result {
        let socket = cx.layer::<WebSocket>(stream).ok_or("no WebSocket")?;
        let tls = cx.layer::<Tls>(stream).ok_or("no TLS")?;
        let user = cx.state::<String>(stream);
        let about =
            format!("{user:?} {} {:?} {:?} {:?}", socket.path(), socket.kind(), tls.server_name(), tls.alpn_protocol());
        assert!(message != b"crash", "{about} at {}", self.sum);
        websocket::send(cx, stream, Kind::Text, about);
        let number = message.len() as u64;
        cx.ask(&self.doubler, |reply| (number, reply), PATIENCE, Step::Doubled);
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<Step>, step: Step) -> Result {
        match step {
            Step::Doubled(doubled) => {
                let sum = self.sum + doubled?;
                Bridge::new().spawn(cx, async move { sum + fastrand::u64(0..2) }, Step::Added);
            }
            Step::Added(sum) => {
                self.sum = sum?;
                self.topic.publish(&self.sum)?;
                self.members.send(cx, self.sum.to_string());
            }
        }
        Ok(())
    }

    fn save_checkpoint(&self, _: &Context<Step>) -> Result<Option<Vec<u8>>> {
        Ok(Some(postcard::to_stdvec(&(&self.members, self.sum))?))
    }

    fn restore_checkpoint(&mut self, _: &mut Context<Step>, saved: &[u8]) -> Result {
        (self.members, self.sum) = postcard::from_bytes(saved)?;
        Ok(())
    }
}

fn talk(files: &Certificates, address: SocketAddr) {
    let mut config = Arc::unwrap_or_clone(files.client());
    config.alpn_protocols = vec![b"http/1.1".into()];
    let connection =
        maypole_handlers::tls::rustls::ClientConnection::new(config.into(), "localhost".try_into().unwrap());
    let stream = TlsClient::new(connection.unwrap(), connect(address));
    let (mut client, _) = tungstenite::client("wss://localhost/room", stream).unwrap();
    for _ in 0..500 {
        client.send("hello".into()).unwrap();
        client.read().and_then(|_| client.read()).unwrap();
    }
    client.send(b"crash"[..].into()).unwrap();
    client.read().unwrap_err();
}

fn serve(builder: Builder, files: Option<Certificates>, topic: Topic<u64>) -> Error {
    let mut group = builder.record_serde::<Step>().record_serde::<Kind>().build_group(2).unwrap();
    let doubler = group.each(|_, event_loop| event_loop.spawn(Doubler).address()).remove(1);
    let room = group.first().spawn(Room { doubler, topic, members: Broadcast::new(), sum: 0 }).id();
    let upgrade = move |_| async move {
        Ok::<_, BoxError>(Upgrade::new(room, Options::new()).state("ann".to_owned()).into_response::<Full<Bytes>>())
    };
    let server = group.first().spawn(Server::new(service_fn(upgrade)));
    let unloaded = || ServerCertificate::unloaded("none.pem", "none.pem").server_config().unwrap();
    let mut config = files.as_ref().map_or_else(unloaded, |files| Arc::unwrap_or_clone(files.server()));
    config.alpn_protocols = vec![b"http/1.1".into()];
    let config = Arc::new(config);
    let options = ListenOptions::new().layer(move || Tls::server(config.clone()));
    let listen = |cx: &mut Scope| cx.listen_with(any_port(), &options).and_then(|listener| cx.listener_addr(listener));
    let address = group.first().with(&server, |_, cx| listen(cx)).unwrap().unwrap();
    let client = files.map(|files| thread::spawn(move || talk(&files, address)));
    let failure = group.run().unwrap_err();
    if let Some(client) = client {
        client.join().unwrap();
    }
    failure
}

struct Listener(Topic<u64>, Vec<u64>);

impl Handler<u64> for Listener {
    fn on_start(&mut self, cx: &mut Context<u64>) -> Result {
        self.0.subscribe(cx, |number| number, |_| 0);
        Ok(())
    }

    fn on_message(&mut self, _: &mut Context<u64>, number: u64) -> Result {
        Ok(self.1.push(number))
    }
}

#[test]
fn it_replays_to_the_same_panic_without_the_key_and_publishes_nothing() {
    let folder = TempDir::new().unwrap();
    let topic = MemoryServer::new().connect(&nats::Options::new()).topic("sums").unwrap();
    let recorder =
        EventLoop::builder().flight_recorder_with(folder.path(), &RecordOptions::new().size_limit(64 * 1024));
    let failure = serve(recorder, Some(Certificates::default()), topic.clone());
    let about = r#"Some("ann") /room Binary Some("localhost") Some([104, 116, 116, 112, 47, 49, 46, 49])"#;
    assert!(failure.to_string().contains(about), "{failure}");
    let mut events = recording::Recording::open(&folder).unwrap();
    assert!(events.all(|event| event.unwrap().name != "on_adopt"), "the start is still there");

    let mut outside = EventLoop::new().unwrap();
    let listener = outside.spawn(Listener(topic.clone(), Vec::new()));
    outside.pump(Duration::MAX).unwrap();
    assert_eq!(serve(EventLoop::builder().replay(folder.path()), None, topic.clone()).to_string(), failure.to_string());
    topic.publish(&7).unwrap();
    wait_until(|| outside.pump(MS).is_ok() && !outside.with(&listener, |listener, _| listener.1.is_empty()).unwrap());
    assert_eq!(outside.with(&listener, |listener, _| listener.1.clone()).unwrap(), [7]);
}

/// A recording of the whole loop.
#[test]
fn a_look_at_tls_ends_no_recording_and_a_changed_tag_is_noticed() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("run.rec");
    let run = |builder: Builder, kind: Kind| {
        let files = Arc::new(Certificates::default());
        let mut event_loop = builder.build()?;
        event_loop.spawn(Probe::new(move |cx, event| match event {
            Event::Start => {
                let config = files.server();
                let options = ListenOptions::new().layer(move || Tls::server(config.clone()));
                let listener = cx.listen_with(any_port(), &options.layer(|| WebSocket::server(Options::new())))?;
                let (files, address) = (files.clone(), cx.listener_addr(listener)?);
                let visit = move || {
                    tungstenite::client("wss://localhost/", files.secure(connect(address))).unwrap().0.read().is_ok()
                };
                Ok(drop((!cx.is_replay()).then(|| thread::spawn(visit))))
            }
            Event::Handshake(stream) => {
                let tls = cx.layer::<Tls>(*stream).ok_or("no TLS")?;
                let about = format!("{:?} {:?} {:?}", tls.server_name(), tls.alpn_protocol(), tls.peer_certificates());
                Ok(websocket::send(cx, *stream, kind, about))
            }
            Event::Close(..) => Ok(cx.stop()),
            _ => Ok(()),
        }));
        event_loop.run()
    };
    run(EventLoop::builder().record(&path), Kind::Text).unwrap();
    run(EventLoop::builder().replay(&path), Kind::Text).unwrap();
    let error = run(EventLoop::builder().replay(&path), Kind::Binary).unwrap_err();
    assert!(error.kind() == ErrorKind::ReplayDiffers && error.to_string().contains("a tagged write"), "{error}");
}

/// Joins again and again, for so long that the first join is no longer kept, and leaves at the end.
struct Member(Channels, u64);

impl Handler for Member {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        let listener = cx.listen(any_port())?;
        let stream = cx.connect(cx.listener_addr(listener)?);
        Ok(cx.write(stream, "x"))
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, _: &[u8]) -> Result {
        self.1 += 1;
        let has_joined = self.0.join(cx, "all", stream);
        drop(self.0.publish("other", b""));
        if self.1 < 3000 {
            return Ok(cx.write(stream, u8::from(has_joined).to_string()));
        }
        cx.write(stream, self.0.leave(cx, "all", stream).to_string());
        Ok(cx.shutdown())
    }

    fn save_checkpoint(&self, _: &Context) -> Result<Option<Vec<u8>>> {
        Ok(Some(self.1.to_le_bytes().into()))
    }

    fn restore_checkpoint(&mut self, _: &mut Context, saved: &[u8]) -> Result {
        Ok(self.1 = u64::from_le_bytes(saved.try_into()?))
    }
}

#[test]
fn members_of_channels_who_are_older_than_the_checkpoint_are_replayed() {
    let folder = TempDir::new().unwrap();
    let recorder = EventLoop::builder().flight_recorder_with(folder.path(), &RecordOptions::new().size_limit(64 << 10));
    for builder in [recorder, EventLoop::builder().replay(folder.path())] {
        let mut group = builder.build_group(1).unwrap();
        let channels = Channels::new(&mut group, Broadcast::new());
        group.first().spawn(Member(channels, 0));
        group.run().unwrap();
    }
}
