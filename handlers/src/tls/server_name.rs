//! The name that a client asks for (SNI). An unbuffered connection tells it only to the resolver of certificates.

use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use std::sync::{Arc, OnceLock};

pub(super) type SharedName = Arc<OnceLock<Box<str>>>;

/// Stands before the configuration's own resolver, for one handshake. Resumed sessions ask it too.
#[derive(Debug)]
pub(super) struct NameKeeper {
    pub resolver: Arc<dyn ResolvesServerCert>,
    pub name: SharedName,
}

impl ResolvesServerCert for NameKeeper {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        if let Some(name) = hello.server_name() {
            self.name.get_or_init(|| name.into());
        }
        self.resolver.resolve(hello)
    }

    fn only_raw_public_keys(&self) -> bool {
        self.resolver.only_raw_public_keys()
    }
}
