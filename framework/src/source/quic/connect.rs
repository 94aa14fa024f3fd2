//! A client's way to its server: looking up the name, and trying each address in turn.

use super::Quic;
use super::connection::{Connection, Role};
use super::endpoint::Endpoint;
use super::info::Loss;
use super::options::QuicOptions;
use super::socket::Socket;
use crate::base::endpoint::{Endpoint as Place, Place as PlaceKind};
use crate::base::error::{BoxError, ErrorKind, Result};
use crate::base::table::{Index, Key};
use crate::driver::{Lookup, Token, UdpSource, Wanted};
use crate::stream::Streams;
use crate::sync::remote::{Notice, Remote};
use quinn_proto::crypto::rustls::QuicClientConfig;
use quinn_proto::{ClientConfig, EndpointConfig};
use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long the first of several addresses may stay silent. Nothing tells of a closed port, so each is tried again and
/// again, for half as long again each time.
const FIRST_ATTEMPT: Duration = Duration::from_millis(300);

pub(super) struct Dialer {
    pub place: Place,
    config: Option<ClientConfig>,
    server_name: String,
    /// Dropping it cancels the look-up.
    _lookup: Arc<Wanted>,
    /// The next to try is the first.
    addresses: VecDeque<SocketAddr>,
    patience: Duration,
    /// `None` once a server has answered, or if there is no other address.
    pub next_attempt: Option<Instant>,
}

fn failure(cause: impl Into<BoxError>) -> Loss {
    let cause = cause.into();
    let kind = cause.downcast_ref().map_or(io::ErrorKind::InvalidInput, io::Error::kind);
    Loss::Failed(ErrorKind::Io(kind), cause.to_string())
}

fn client_config(tls: Arc<rustls::ClientConfig>, options: &QuicOptions) -> Result<ClientConfig> {
    let name = Ipv4Addr::LOCALHOST.into();
    // quinn would panic.
    rustls::quic::ClientConnection::new(
        tls.clone(),
        rustls::quic::Version::V1,
        rustls::pki_types::ServerName::IpAddress(name),
        Vec::new(),
    )
    .map_err(|error| format!("QUIC cannot use this TLS configuration: {error}"))?;
    let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
    config.transport_config(options.transport());
    Ok(config)
}

impl Quic {
    pub fn connect(
        &mut self,
        streams: &mut Streams,
        remote: &Arc<Remote>,
        owner: Index,
        place: Place,
        tls: Arc<rustls::ClientConfig>,
        options: &QuicOptions,
    ) -> Key {
        let key = self.connections.next_key();
        let config = client_config(tls, options);
        let lookup = Wanted::new();
        let wanted = Arc::downgrade(&lookup);
        let dialer = Dialer {
            config: config.as_ref().ok().cloned(),
            server_name: options.server_name.clone().or_else(|| place.host()).unwrap_or_default(),
            place: place.clone(),
            _lookup: lookup,
            addresses: VecDeque::new(),
            patience: FIRST_ATTEMPT,
            next_attempt: None,
        };
        let role = Role::Client(Some(Box::new(dialer)));
        let connection = Connection::new(key, &self.agenda, role, options.for_connections(), self.driver.now());
        self.connections.insert(None, connection.clone());
        let stream = connection.open_as_stream(streams, owner);

        match (config, &place.0) {
            (Err(error), _) => connection.lose(failure(error)),
            (Ok(_), PlaceKind::Name(name)) => {
                let remote = remote.clone();
                let answer = Box::new(move |addresses| remote.post(Notice::QuicResolved(key, addresses)));
                if let Err(error) = self.driver.resolve(Lookup { name: name.clone(), wanted, answer }) {
                    connection.lose(failure(error));
                }
            }
            (Ok(_), _) => self.on_resolved(key, place.resolve_now(&*self.driver)),
        }
        stream
    }

    pub fn on_resolved(&mut self, key: Key, addresses: io::Result<Vec<SocketAddr>>) {
        let Some(connection) = self.connections.get(key).cloned() else { return };
        match addresses {
            Ok(addresses) => {
                connection.with_dialer(|dialer| dialer.addresses = addresses.into());
                self.try_next_address(&connection);
            }
            Err(error) => connection.lose(failure(error)),
        }
    }

    /// An address that this machine cannot reach at all is left out from then on.
    pub(super) fn try_next_address(&mut self, connection: &Rc<Connection>) {
        let mut loss = failure("there is no address to try");
        while let Some(Some(address)) = connection.with_dialer(|dialer| dialer.addresses.pop_front()) {
            self.detach(connection);
            match self.try_address(connection, address) {
                Ok(()) => return,
                Err(error) => loss = failure(error),
            }
        }
        connection.lose(loss);
    }

    fn try_address(&mut self, connection: &Rc<Connection>, mut address: SocketAddr) -> Result {
        let (any, loopback): (IpAddr, IpAddr) = match address.ip().to_canonical() {
            IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()),
        };
        // As with TCP, the unspecified address means this machine.
        address.set_ip(if address.ip().to_canonical() == any { loopback } else { address.ip().to_canonical() });
        let key = self.endpoints.next_key();
        // It stays unconnected, so that the machine's own address can change.
        let source = UdpSource::Bind(SocketAddr::new(any, 0).into());
        let socket = Socket::open(&self.driver, Token::Quic(key.index()), source, true)?;
        let mut endpoint = Endpoint::new(socket, EndpointConfig::default(), None, self.next_seed());
        let now = self.driver.now();
        let attempt = connection.with_dialer(|dialer| -> Result<_> {
            let config = dialer.config.clone().ok_or("there is no TLS configuration")?;
            let started = endpoint.protocol.connect(now, config, address, &dialer.server_name)?;
            dialer.next_attempt = (!dialer.addresses.is_empty()).then(|| now + dialer.patience);
            dialer.patience = (dialer.patience * 3 / 2).min(Duration::from_secs(5));
            dialer.addresses.push_back(address);
            Ok(started)
        });
        let (handle, started) = attempt.ok_or("the connection has ended")??;
        connection.begin(started, key, handle, endpoint.socket.address);
        endpoint.connections.insert(handle, connection.key);
        self.endpoints.insert(None, endpoint);
        Ok(())
    }
}
