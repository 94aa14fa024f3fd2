//! Hosts that speak QUIC, and keep all that they are told.

use crate::prelude::*;
use maypole_handlers::Echo;
use maypole_handlers::tls::rustls::{ClientConfig, ServerConfig};
use maypole_handlers::tls::{ServerKey, client_config_pinned};
use std::net::SocketAddr;
use std::sync::Arc;

pub fn server_tls() -> Arc<ServerConfig> {
    let mut config = ServerKey::from_secret([1; 32]).unwrap().server_config().unwrap();
    config.alpn_protocols = vec![b"test".into()];
    config.into()
}

pub fn client_tls() -> Arc<ClientConfig> {
    let mut config = client_config_pinned(ServerKey::from_secret([1; 32]).unwrap().fingerprint()).unwrap();
    config.alpn_protocols = vec![b"test".into()];
    config.into()
}

/// All that a host's handler has been told.
#[derive(Default)]
pub struct Seen {
    /// Callbacks other than those for input, in order.
    pub events: Vec<(&'static str, StreamId)>,
    pub input: BTreeMap<StreamId, Vec<u8>>,
    pub datagrams: Vec<Vec<u8>>,
    pub ends: BTreeMap<StreamId, Closed>,
    pub errors: Vec<Error>,
    pub echoes: bool,
    pub pauses: bool,
    pub pauses_after_input: bool,
}

struct Recorder(Rc<RefCell<Seen>>);

impl Recorder {
    fn note(&self, cx: &mut Context, name: &'static str, stream: StreamId) -> Result {
        self.0.borrow_mut().events.push((name, stream));
        if self.0.borrow().pauses && name == "accept" {
            cx.pause(stream);
        }
        Ok(())
    }
}

impl Handler for Recorder {
    fn on_connect(&mut self, cx: &mut Context, connection: StreamId) -> Result {
        self.note(cx, "connect", connection)
    }

    fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: ListenerId) -> Result {
        self.note(cx, "accept", stream)
    }

    fn on_adopt(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        self.note(cx, "adopt", stream)
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
        self.0.borrow_mut().input.entry(stream).or_default().extend(data);
        if self.0.borrow().pauses_after_input {
            cx.pause(stream);
        }
        if self.0.borrow().echoes { Echo.on_read(cx, stream, data) } else { Ok(()) }
    }

    fn on_datagram(&mut self, _: &mut Context, _: StreamId, _: SocketAddr, data: &[u8]) -> Result {
        Ok(self.0.borrow_mut().datagrams.push(data.into()))
    }

    fn on_eof(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        cx.close(stream);
        self.note(cx, "eof", stream)
    }

    fn on_close(&mut self, cx: &mut Context, stream: StreamId, closed: Closed) -> Result {
        assert!(self.0.borrow_mut().ends.insert(stream, closed).is_none());
        self.note(cx, "close", stream)
    }

    fn on_error(&mut self, _: &mut Context, _: ErrorOrigin, error: Error) -> Result {
        Ok(self.0.borrow_mut().errors.push(error))
    }
}

pub struct Host {
    name: &'static str,
    handle: Handle<Recorder>,
    pub seen: Rc<RefCell<Seen>>,
}

impl Host {
    pub fn new(sim: &mut Sim, name: &'static str, builder: Builder) -> Self {
        let seen = Rc::new(RefCell::new(Seen::default()));
        sim.host_with(name, builder, |_| ());
        let handle = sim.with(name, |event_loop| event_loop.spawn(Recorder(seen.clone()))).unwrap();
        Self { name, handle, seen }
    }

    pub fn server(sim: &mut Sim, options: QuicOptions) -> Self {
        let server = Self::new(sim, "server", EventLoop::builder());
        server.listen(sim, options);
        server
    }

    pub fn client(sim: &mut Sim) -> Self {
        Self::new(sim, "client", EventLoop::builder())
    }

    pub fn run<T>(&self, sim: &mut Sim, code: impl FnOnce(&mut Context) -> T) -> T {
        sim.with(self.name, |event_loop| event_loop.with(&self.handle, |_, cx| code(cx))).unwrap().unwrap()
    }

    pub fn listen(&self, sim: &mut Sim, options: QuicOptions) -> ListenerId {
        self.run(sim, |cx| cx.listen_quic("0.0.0.0:443", server_tls(), &options)).unwrap()
    }

    pub fn connect(&self, sim: &mut Sim, to: &str) -> StreamId {
        self.run(sim, |cx| cx.connect_quic(to, client_tls(), &QuicOptions::new()))
    }

    /// Opens a stream, and writes to it.
    pub fn send(&self, sim: &mut Sim, connection: StreamId, data: impl AsRef<[u8]>) -> StreamId {
        self.run(sim, |cx| cx.open_quic_stream(connection).inspect(|&stream| cx.write(stream, data))).unwrap()
    }

    /// The streams that have had this callback.
    pub fn all(&self, name: &str) -> Vec<StreamId> {
        self.seen.borrow().events.iter().filter(|event| event.0 == name).map(|event| event.1).collect()
    }

    pub fn input(&self, stream: StreamId) -> Vec<u8> {
        self.seen.borrow().input.get(&stream).cloned().unwrap_or_default()
    }

    pub fn has_closed(&self, stream: StreamId) -> bool {
        self.seen.borrow().ends.contains_key(&stream)
    }

    #[track_caller]
    pub fn error(&self, stream: StreamId) -> Option<ErrorKind> {
        error_kind(&self.seen.borrow().ends[&stream])
    }

    pub fn code(&self, stream: StreamId) -> Option<(u64, String)> {
        let seen = self.seen.borrow();
        let close: &QuicClose = seen.ends[&stream].error()?.downcast_ref()?;
        Some((close.code, close.reason.clone()))
    }
}

/// A server, a client, and the client's connection, which is established.
pub fn connected() -> (Sim, Host, Host, StreamId) {
    let mut sim = Sim::new(1);
    let server = Host::server(&mut sim, QuicOptions::new());
    let client = Host::client(&mut sim);
    let connection = client.connect(&mut sim, "server:443");
    sim.run_for(SECOND).unwrap();
    (sim, server, client, connection)
}

pub fn connected_with(server: QuicOptions, client: QuicOptions, latency: Duration) -> (Sim, Host, Host, StreamId) {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none().latency(latency..=latency));
    let server = Host::server(&mut sim, server);
    let host = Host::client(&mut sim);
    let connection = host.run(&mut sim, |cx| cx.connect_quic("server:443", client_tls(), &client));
    sim.run_for(5 * SECOND).unwrap();
    (sim, server, host, connection)
}
