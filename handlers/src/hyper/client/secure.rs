//! A pool's TLS.

use super::connections::Dial;

use super::pool::{Event, Pool, PoolMessage};
use crate::hyper::alpn_protocols;
use crate::tls::Tls;
use maypole::{ConnectOptions, Context, Error, Scope, StreamId};
use rustls::ClientConfig;
use std::sync::{Arc, OnceLock};

/// The configuration. Without one from the user, the first connection that needs it loads the OS's authorities.
#[derive(Default, Clone)]
pub(super) struct Secure(Arc<OnceLock<Arc<ClientConfig>>>);

impl Pool {
    /// Sets the configuration for HTTPS. Default: one that trusts the OS's authorities, with the feature `tls-config`.
    pub fn tls(mut self, config: Arc<ClientConfig>) -> Self {
        self.secure = Secure::default();
        self.secure.set(Arc::unwrap_or_clone(config));
        self
    }
}

fn default_config() -> Result<ClientConfig, Error> {
    #[cfg(feature = "tls-config")]
    return crate::tls::client_config();
    #[cfg(not(feature = "tls-config"))]
    Err(super::origin::invalid("HTTPS needs `Pool::tls`, or the feature `tls-config` of maypole-handlers"))
}

impl Secure {
    fn set(&self, mut config: ClientConfig) {
        if config.alpn_protocols.is_empty() {
            config.alpn_protocols = alpn_protocols();
        }
        let _ = self.0.set(Arc::new(config));
    }

    /// `None` if it has taken `dial`, to fail it or to ask again.
    pub fn prepare(&mut self, cx: &mut Context<PoolMessage>, dial: Dial) -> Option<(ConnectOptions, Dial)> {
        if !dial.origin.is_secure {
            return Some((ConnectOptions::new(), dial));
        }
        let Some(mut config) = self.0.get().cloned() else {
            self.load(cx, dial);
            return None;
        };
        if dial.origin.needs_http1 {
            Arc::make_mut(&mut config).alpn_protocols.retain(|protocol| protocol != b"h2");
        }
        let host = dial.origin.authority.host().to_owned();
        Some((ConnectOptions::new().layer(move || Tls::client(config.clone(), &host)), dial))
    }

    fn load(&self, cx: &mut Context<PoolMessage>, dial: Dial) {
        let secure = self.clone();
        let done = move |loaded: Result<Result<(), Error>, Error>| match loaded.flatten() {
            Ok(()) => PoolMessage(Event::Connect(dial)),
            Err(error) => {
                dial.fail(error);
                PoolMessage(Event::Nothing)
            }
        };
        // A burst of requests starts a job for each host.
        let load =
            move || if secure.0.get().is_some() { Ok(()) } else { default_config().map(|config| secure.set(config)) };
        if let Err(error) = cx.spawn_job(load, done) {
            log::warn!("cannot load the authorities for HTTPS: {error}");
        }
    }

    /// `None` without TLS.
    pub fn has_agreed_on_http2(cx: &Scope, stream: StreamId) -> Option<bool> {
        cx.layer(stream).map(|tls: &Tls| tls.alpn_protocol() == Some(b"h2"))
    }
}
