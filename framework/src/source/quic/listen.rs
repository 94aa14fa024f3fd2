//! Listening, and deciding which clients get a handshake.

use super::connection::{Connection, Role};
use super::endpoint::Endpoint;
use super::info::Loss;
use super::options::{ConnectionSettings, QuicOptions};
use super::socket::Socket;
use super::{Agenda, Quic, resets};
use crate::base::error::{Error, Result, catch};
use crate::base::id::ListenerId;
use crate::base::table::{Index, Key};
use crate::buffer::{MemoryBudget, MemoryCharge};
use crate::driver::{Token, UdpSource};
use crate::source::listener::{Listeners, QuicListener};
use crate::stream::{AddressLimit, ConnectionLimit};
use quinn_proto::crypto::rustls::QuicServerConfig;
use quinn_proto::{Incoming, ServerConfig};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

const DEFAULT_CONNECTIONS: usize = 10_000;
/// About what rustls and quinn hold during a handshake.
const HANDSHAKE_MEMORY: usize = 48 * 1024;

pub(super) struct Acceptor {
    listener: Key,
    settings: ConnectionSettings,
    limit: ConnectionLimit,
    address_limit: Option<AddressLimit>,
    most_handshakes: usize,
    /// Each handshake holds a clone.
    handshakes: Rc<()>,
    budget: MemoryBudget,
    charges_handshakes: bool,
}

/// A connection's places under its listener's limits.
pub(super) struct Admission {
    limit: ConnectionLimit,
    address_limit: Option<(AddressLimit, IpAddr)>,
    /// Until its owner is told of it.
    pub handshake: Option<(Rc<()>, Option<MemoryCharge>)>,
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.limit.0.release();
        if let Some((limit, address)) = &self.address_limit {
            limit.0.release(*address);
        }
    }
}

enum Verdict {
    Admit(Admission),
    ProveAddress,
    /// The client sends its packet again.
    Later,
    Refuse,
}

impl Acceptor {
    fn judge(&self, client: &Incoming, listeners: &Listeners) -> Verdict {
        if listeners.owner(self.listener).is_none() {
            return Verdict::Refuse;
        }
        let handshakes = Rc::strong_count(&self.handshakes) - 1;
        let is_short_of_memory = self.budget.used() >= self.budget.limit();
        if handshakes >= self.most_handshakes || is_short_of_memory && handshakes >= 4 {
            return Verdict::Later;
        }
        let needs_proof = handshakes >= self.most_handshakes / 4 || self.address_limit.is_some() || is_short_of_memory;
        if needs_proof && !client.remote_address_validated() {
            return Verdict::ProveAddress;
        }
        if !self.limit.0.try_acquire() {
            return Verdict::Refuse;
        }
        let charge = self.charges_handshakes.then(|| self.budget.charge(HANDSHAKE_MEMORY));
        let handshake = Some((self.handshakes.clone(), charge));
        let mut admission = Admission { limit: self.limit.clone(), address_limit: None, handshake };
        if let Some(limit) = &self.address_limit {
            let address = client.remote_address().ip();
            if !limit.0.acquire(address) {
                return Verdict::Refuse;
            }
            admission.address_limit = Some((limit.clone(), address));
        }
        Verdict::Admit(admission)
    }
}

/// Tells an endpoint that its listener has closed.
struct Open {
    agenda: Rc<Agenda>,
    endpoint: Key,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.agenda.add_closed_listener(self.endpoint);
    }
}

fn server_config(tls: &rustls::ServerConfig, options: &QuicOptions) -> Result<ServerConfig> {
    let mut tls = tls.clone();
    // Early data can be replayed, and a handler could not tell it from the rest.
    tls.max_early_data_size = 0;
    let tls = Arc::new(tls);
    // quinn would panic at the first client.
    rustls::quic::ServerConnection::new(tls.clone(), rustls::quic::Version::V1, Vec::new())?;
    let mut config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    config.transport_config(options.transport());
    Ok(config)
}

impl Quic {
    pub fn listen(
        &mut self,
        listeners: &mut Listeners,
        owner: Index,
        source: UdpSource,
        tls: &rustls::ServerConfig,
        options: &QuicOptions,
        budget: MemoryBudget,
    ) -> Result<Key, Error> {
        let config = server_config(tls, options)
            .map_err(|cause| Error::invalid("QUIC cannot use this TLS configuration").caused_by(cause))?;
        // A listener that has just been closed may still have the port.
        self.close_listeners();
        let key = match self.closed_listener_at(&source) {
            Some(key) => key,
            None => self.open_endpoint(source, &config, options)?,
        };
        let endpoint = self.endpoints.get_mut(key).expect("it has just been found or made");
        endpoint.protocol.set_server_config(Some(Arc::new(config)));
        let open = Box::new(Open { agenda: self.agenda.clone(), endpoint: key });
        let listener = listeners.add_quic(owner, QuicListener { address: endpoint.socket.address, _open: open });
        endpoint.acceptor = Some(Acceptor {
            listener,
            settings: options.for_connections(),
            limit: options.limit.clone().unwrap_or_else(|| ConnectionLimit::new(DEFAULT_CONNECTIONS)),
            address_limit: options.address_limit.clone(),
            most_handshakes: options.handshakes,
            handshakes: Rc::new(()),
            budget,
            charges_handshakes: self.charges_handshakes,
        });
        Ok(listener)
    }

    /// Its connections keep the port for a while, which a handler that is restarted cannot wait for.
    fn closed_listener_at(&self, source: &UdpSource) -> Option<Key> {
        let UdpSource::Bind(place) = source else { return None };
        let closed = self.endpoints.keys_where(|endpoint| endpoint.is_servers && endpoint.acceptor.is_none());
        let addresses = (!closed.is_empty()).then(|| place.resolve_now(&*self.driver).ok())??;
        closed.into_iter().find(|&key| self.endpoints.get(key).is_some_and(|it| addresses.contains(&it.socket.address)))
    }

    fn open_endpoint(&mut self, source: UdpSource, config: &ServerConfig, options: &QuicOptions) -> Result<Key, Error> {
        let token = Token::Quic(self.endpoints.next_key().index());
        let place = source.to_string();
        let socket = Socket::open(&self.driver, token, source, options.v6_only);
        let socket = socket.map_err(|error| Error::io(format_args!("cannot listen for QUIC on {place}"), error))?;
        let keys = resets::endpoint_config(options.reset_secret.as_ref(), &self.driver, socket.address);
        let endpoint = Endpoint::new(socket, keys, Some(config.clone()), self.next_seed());
        Ok(self.endpoints.insert(None, endpoint))
    }

    /// Their sockets stay for as long as their connections do.
    pub(super) fn close_listeners(&mut self) {
        for key in self.agenda.take_closed_listeners() {
            let Some(endpoint) = self.endpoints.get_mut(key) else { continue };
            endpoint.acceptor = None;
            for connection in endpoint.connections.values().filter_map(|&key| self.connections.get(key)) {
                connection.on_listener_closed();
            }
            self.remove_endpoint_if_unused(key);
        }
    }

    /// Nothing is kept of a client that is not admitted.
    pub(super) fn on_client(
        &mut self,
        key: Key,
        client: Incoming,
        now: Instant,
        listeners: &Listeners,
    ) -> Option<Rc<Connection>> {
        let endpoint = self.endpoints.get_mut(key)?;
        let peer = client.remote_address();
        let mut buffer = endpoint.socket.take_buffer();
        let Endpoint { protocol, acceptor, .. } = endpoint;
        let answer = match acceptor.as_ref().map_or(Verdict::Refuse, |acceptor| acceptor.judge(&client, listeners)) {
            Verdict::Later => {
                protocol.ignore(client);
                None
            }
            Verdict::ProveAddress => {
                protocol.retry(client, &mut buffer).map_err(|error| protocol.ignore(error.into_incoming())).ok()
            }
            Verdict::Refuse => {
                log::info!("QUIC with {peer}: turned away, at a limit or by a closed listener");
                Some(protocol.refuse(client, &mut buffer))
            }
            // The user's choice of a certificate runs here.
            Verdict::Admit(admission) => {
                match catch(|| protocol.accept(client, now, &mut buffer, None).map_err(Box::new)) {
                    Ok(Ok((handle, accepted))) => {
                        let Acceptor { listener, settings, .. } = acceptor.as_ref()?;
                        let role = Role::Server { listener: ListenerId(*listener), admission: Some(admission) };
                        let connection =
                            Connection::new(self.connections.next_key(), &self.agenda, role, settings.clone(), now);
                        connection.begin(accepted, key, handle, endpoint.socket.address);
                        endpoint.connections.insert(handle, self.connections.insert(None, connection.clone()));
                        endpoint.socket.recycle(buffer);
                        return Some(connection);
                    }
                    Ok(Err(refusal)) => {
                        log::debug!("{}", Loss::of(refusal.cause).to_error(format_args!("QUIC with {peer}")));
                        refusal.response
                    }
                    Err(panic) => {
                        log::error!("{}", Error::panic(format_args!("a QUIC handshake with {peer}"), panic));
                        None
                    }
                }
            }
        };
        endpoint.answer(answer, buffer);
        None
    }
}
