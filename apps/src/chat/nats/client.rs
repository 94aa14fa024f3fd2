//! The connection to NATS, and requests to JetStream.

use async_nats::connection::State;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::{self, Context};
use async_nats::{ConnectErrorKind, ConnectOptions};
use maypole::{Error, ErrorKind};
use maypole_handlers::nats::{Credentials, Servers};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// For an answer, or for a record that is known to be stored.
pub const PATIENCE: Duration = Duration::from_secs(4);
/// A hung node is left at the third ping, and may be tried once more. That must end before the others take this server
/// for dead.
const PING_INTERVAL: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const RECONNECT_DELAY: Duration = Duration::from_millis(200);
const MOST_MOVES: usize = 10;
/// Of the 56 random letters of a NATS process's id. Every record has them.
const NODE_LEN: usize = 8;
/// JetStream's errors that say "not now": it has no leader, is busy, or is storing a record with the same id.
const PASSING_ERRORS: [u64; 4] = [10008, 10118, 10158, 10167];

/// Anything after which a server must find out anew what is stored.
pub type Fault = Box<dyn std::error::Error + Send + Sync>;

/// JetStream's refusal, with its code.
pub type Refusal = (u64, String);

#[derive(Clone)]
pub struct Client {
    pub core: async_nats::Client,
    pub jetstream: Context,
    disconnects: Arc<AtomicU64>,
}

pub fn refusal_of(error: &jetstream::Error) -> Result<Refusal, Fault> {
    let refusal = (error.error_code().0, error.to_string());
    if PASSING_ERRORS.contains(&refusal.0) { Err(refusal.1.into()) } else { Ok(refusal) }
}

fn options(credentials: Option<Credentials>, disconnects: Arc<AtomicU64>) -> Result<ConnectOptions, Fault> {
    let options = match credentials {
        None => ConnectOptions::new(),
        Some(Credentials::Password { user, password }) => ConnectOptions::with_user_and_password(user, password),
        Some(Credentials::Token(token)) => ConnectOptions::with_token(token),
        Some(Credentials::NKey(seed)) => ConnectOptions::with_nkey(seed),
        Some(Credentials::Creds(text)) => ConnectOptions::with_credentials(&text)?,
    };
    let on_event = move |event| {
        match event {
            async_nats::Event::Disconnected => _ = disconnects.fetch_add(1, Ordering::Relaxed),
            async_nats::Event::ServerError(error) => log::warn!("the NATS server says {:?}", error.to_string()),
            other => log::debug!("NATS: {other}"),
        }
        std::future::ready(())
    };
    Ok(options
        .name("maypole-chat")
        .ping_interval(PING_INTERVAL)
        .connection_timeout(CONNECT_TIMEOUT)
        .reconnect_delay_callback(|attempts| if attempts > 1 { RECONNECT_DELAY } else { Duration::ZERO })
        .event_callback(on_event))
}

impl Client {
    pub async fn connect(servers: &Servers) -> Result<Self, Error> {
        let disconnects = Arc::<AtomicU64>::default();
        let options = || options(servers.credentials.clone(), disconnects.clone());
        let dial = async || -> Result<_, Fault> {
            match options()?.connect(&servers.urls).await {
                // A server that wants TLS first says nothing until then, or until it hangs up.
                Err(error)
                    if error.kind() == ConnectErrorKind::TimedOut || error.to_string().ends_with("got nothing") =>
                {
                    let connected = options()?.tls_first().connect(&servers.urls).await;
                    Ok(connected.map_err(|second| format!("{error}; with TLS first: {second}"))?)
                }
                connected => Ok(connected?),
            }
        };
        let core = dial().await.map_err(|fault| {
            Error::new(
                ErrorKind::Protocol,
                format_args!("cannot connect to NATS at {}: {fault}", servers.urls.join(", ")),
            )
        })?;
        let mut jetstream = jetstream::new(core.clone());
        jetstream.set_timeout(PATIENCE);
        Ok(Self { core, jetstream, disconnects })
    }

    /// `None` without a connection. It changes when the connection does.
    pub fn connection(&self) -> Option<u64> {
        (self.core.connection_state() == State::Connected).then(|| self.disconnects.load(Ordering::Relaxed))
    }

    /// Tells the NATS process at the other end from all others, its own earlier runs too.
    pub fn node(&self) -> Arc<str> {
        self.core.server_info().server_id.chars().rev().take(NODE_LEN).collect::<String>().into()
    }

    pub fn is_cluster(&self) -> bool {
        self.core.server_info().cluster.is_some()
    }

    /// async-nats chooses at random, so it can take a few tries.
    pub async fn move_to_another_node(&self) {
        if !self.is_cluster() || self.connection().is_none() {
            return;
        }
        let node = self.core.server_info().server_id;
        for _ in 0..MOST_MOVES {
            if self.connection().is_some() {
                if self.core.server_info().server_id != node {
                    return;
                }
                let _ = self.core.force_reconnect().await;
            }
            tokio::time::sleep(RECONNECT_DELAY).await;
        }
    }

    /// It works on plain JSON, since async-nats's types drop the settings of newer servers.
    pub async fn request<T: DeserializeOwned>(
        &self,
        subject: String,
        body: &Value,
    ) -> Result<Result<T, Refusal>, Fault> {
        let response = tokio::time::timeout(PATIENCE, self.jetstream.request(subject, body)).await;
        match response.map_err(|_| "it does not answer")?? {
            Response::Ok(answer) => Ok(Ok(answer)),
            Response::Err { error } => Ok(Err(refusal_of(&error)?)),
        }
    }
}
