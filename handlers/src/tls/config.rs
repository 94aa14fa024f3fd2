//! Configurations with safe defaults. They name their provider, so they work whichever others the program has.

use super::advice;
use super::pem::{read_certificates, read_key};
use maypole::{Error, ErrorKind, Result};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

pub(super) fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io(io::ErrorKind::InvalidData), message)
}

/// Builds a server configuration from the PEM files of a certificate chain and a private key. This blocks.
///
/// The server's own certificate must come first in the chain, and the key must belong to that certificate. One file may
/// hold both the chain and the key.
///
/// The configuration supports TLS 1.2 and 1.3. Set `alpn_protocols` on the result for ALPN.
pub fn server_config(chain: impl AsRef<Path>, key: impl AsRef<Path>) -> Result<ServerConfig, Error> {
    ServerCertificate::load(chain, key)?.server_config()
}

/// A server's certificate chain and private key, which can be reloaded while the server runs. Clones share them.
#[derive(Debug, Clone)]
pub struct ServerCertificate(Arc<Current>);

#[derive(Debug)]
struct Current {
    chain: PathBuf,
    key: PathBuf,
    pair: RwLock<Option<Arc<CertifiedKey>>>,
}

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.pair.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl ServerCertificate {
    /// Reads the files as [`server_config`] does. This blocks.
    pub fn load(chain: impl AsRef<Path>, key: impl AsRef<Path>) -> Result<Self, Error> {
        let certificate = Self::unloaded(chain, key);
        certificate.reload()?;
        Ok(certificate)
    }

    /// Like `load`, but reads no files, so handshakes fail until a [`reload`](Self::reload). Use it in a replay, which
    /// performs no handshakes and so needs no key.
    pub fn unloaded(chain: impl AsRef<Path>, key: impl AsRef<Path>) -> Self {
        Self(Arc::new(Current { chain: chain.as_ref().into(), key: key.as_ref().into(), pair: RwLock::default() }))
    }

    /// Reads the files again, and uses the new chain and key for later handshakes.
    ///
    /// On error, the old chain and key stay in use.
    ///
    /// This blocks, so call it in a [job](maypole::Scope::spawn_job): on a signal, on a timer, or when a `FileWatcher`
    /// reports that the files have changed.
    pub fn reload(&self) -> Result<(), Error> {
        let pair = read_pair(&self.0.chain, &self.0.key)?;
        *self.0.pair.write().unwrap_or_else(PoisonError::into_inner) = Some(pair);
        Ok(())
    }

    /// Builds a configuration like [`server_config`] does, but always uses the most recently loaded chain and key.
    pub fn server_config(&self) -> Result<ServerConfig, Error> {
        let builder =
            ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
        let builder = builder.map_err(|error| invalid("cannot configure TLS").caused_by(error))?;
        Ok(builder.with_no_client_auth().with_cert_resolver(self.0.clone()))
    }
}

fn read_pair(chain: &Path, key: &Path) -> Result<Arc<CertifiedKey>, Error> {
    let pair = CertifiedKey::from_der(read_certificates(chain)?, read_key(key)?, &default_provider());
    pair.map(Arc::new).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => {
            let problem = format!("the key in {key:?} does not belong to the first certificate in {chain:?}");
            let order = "the server's own must come before any authority's";
            let encoding = "an EC key in it must name its curve and not be compressed";
            invalid(format_args!("{problem}; {order}, and {encoding}"))
        }
        rustls::Error::InvalidCertificate(ref cause) => {
            let cause = advice(&error).map_or_else(|| cause.to_string(), |advice| format!("it {advice}"));
            invalid(format_args!("cannot use the certificate in {chain:?}: {cause}"))
        }
        _ => {
            let kinds = "RSA of 2048 bits or more, ECDSA on P-256, P-384 or P-521, or Ed25519";
            invalid(format_args!("cannot use the key in {key:?}, which must be {kinds}")).caused_by(error)
        }
    })
}

/// Builds a client configuration that trusts the OS's root certificates, or those that `SSL_CERT_FILE` and
/// `SSL_CERT_DIR` name. This blocks.
pub fn client_config() -> Result<ClientConfig, Error> {
    let mut found = rustls_native_certs::load_native_certs();
    // That passes over a certificate after a byte order mark, and reports the file's other faults.
    let named = std::env::var_os("SSL_CERT_FILE").and_then(|path| read_certificates(path).ok());
    found.certs.extend(named.unwrap_or_default());
    found.certs.sort_unstable_by(|one, other| one.cmp(other));
    found.certs.dedup();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(found.certs);
    let mut problems = found.errors.into_iter();
    if roots.is_empty() {
        let cause = problems.next().map_or("it has none".into(), |problem| problem.to_string());
        return Err(invalid("cannot load the system's root certificates").caused_by(cause));
    }
    for problem in problems {
        log::warn!("some of the system's root certificates are left out: {problem}");
    }
    trust(roots)
}

/// Builds a client configuration that trusts only the authorities in the given PEM file. This blocks.
pub fn client_config_trusting(authorities: impl AsRef<Path>) -> Result<ClientConfig, Error> {
    let path = authorities.as_ref();
    let mut roots = RootCertStore::empty();
    for (certificate, number) in read_certificates(path)?.into_iter().zip(1..) {
        let refusal = |error| invalid(format_args!("cannot trust certificate {number} in {path:?}")).caused_by(error);
        roots.add(certificate).map_err(refusal)?;
    }
    trust(roots)
}

fn trust(roots: RootCertStore) -> Result<ClientConfig, Error> {
    let builder = ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| invalid("cannot configure TLS").caused_by(error))?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}
