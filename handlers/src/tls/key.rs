//! A server with no authority behind it, and clients that trust its one key.

use super::config::invalid;
use aws_lc_rs::digest::{SHA256, digest};
use maypole::{BoxError, Error, Result};
use rcgen::{CertificateParams, KeyPair, PKCS_ED25519};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

/// What comes before the 32 bytes of an Ed25519 key in PKCS #8, by RFC 8410.
const PKCS8_START: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// An Ed25519 key with a self-signed certificate, for a server that has no certificate files. It needs the feature
/// `tls-keys`.
///
/// Browsers do not accept the certificate. Your own clients accept it if they pin the key's fingerprint:
///
/// ```
/// use maypole_handlers::tls::{ServerKey, client_config_pinned};
///
/// # fn main() -> maypole::Result {
/// let key = ServerKey::generate()?;
/// let for_server = key.server_config()?;
/// let text = key.fingerprint().to_string();
/// let for_client = client_config_pinned(text.parse()?)?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct ServerKey {
    secret: [u8; 32],
    certificate: CertificateDer<'static>,
    fingerprint: Fingerprint,
}

fn pkcs8(secret: &[u8; 32]) -> PrivatePkcs8KeyDer<'static> {
    [PKCS8_START, secret].concat().into()
}

impl ServerKey {
    /// Generates a new key from the OS's random number generator.
    pub fn generate() -> Result<Self, Error> {
        let mut secret = [0; 32];
        aws_lc_rs::rand::fill(&mut secret).map_err(|_| invalid("cannot make a key: there is no randomness"))?;
        Self::from_secret(secret)
    }

    /// Restores a key from its [secret](Self::secret).
    pub fn from_secret(secret: [u8; 32]) -> Result<Self, Error> {
        let make = || -> Result<Self, BoxError> {
            let key = KeyPair::from_pkcs8_der_and_sign_algo(&pkcs8(&secret), &PKCS_ED25519)?;
            let mut details = CertificateParams::new(["localhost".to_owned()])?;
            // So that every key's certificate has the same size, and a simulation's seed replays.
            details.serial_number = Some(1.into());
            let certificate = CertificateDer::from(details.self_signed(&key)?);
            Ok(Self { secret, fingerprint: Fingerprint::of(&certificate)?, certificate })
        };
        make().map_err(|error| invalid("cannot make a key").caused_by(error))
    }

    /// Returns the private key. Store it so that the server can use the same key after a restart.
    ///
    /// Anyone who has it can impersonate the server.
    pub fn secret(&self) -> [u8; 32] {
        self.secret
    }

    /// Returns the fingerprint for clients to pin. It is not secret, but must reach the clients unchanged.
    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    /// Builds a configuration for this key, like [`server_config`](super::server_config) does. It works for TLS and
    /// QUIC.
    pub fn server_config(&self) -> Result<ServerConfig, Error> {
        let builder =
            ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
        let config = builder.and_then(|builder| {
            builder.with_no_client_auth().with_single_cert(vec![self.certificate.clone()], pkcs8(&self.secret).into())
        });
        config.map_err(|error| invalid("cannot configure TLS").caused_by(error))
    }
}

impl fmt::Debug for ServerKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ServerKey").field(&self.fingerprint).finish()
    }
}

/// The SHA-256 hash of a public key, as encoded in a certificate (SubjectPublicKeyInfo).
///
/// It is displayed as 64 hexadecimal digits. Parsing ignores case, colons and white space.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint([u8; 32]);

impl Fingerprint {
    /// Returns the fingerprint of the public key in `certificate`.
    pub fn of(certificate: &CertificateDer<'_>) -> Result<Self, Error> {
        let parsed = ParsedCertificate::try_from(certificate);
        let key =
            parsed.map_err(|error| invalid("cannot read a certificate").caused_by(error))?.subject_public_key_info();
        let mut hash = [0; 32];
        hash.copy_from_slice(digest(&SHA256, &key).as_ref());
        Ok(Self(hash))
    }
}

impl FromStr for Fingerprint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let digits = text.replace(|character: char| character == ':' || character.is_whitespace(), "");
        let mut hash = [0; 32];
        match hex::decode_to_slice(digits, &mut hash) {
            Ok(()) => Ok(Self(hash)),
            Err(_) => Err(invalid(format_args!("{text:?} is no key's fingerprint, which is 64 hexadecimal digits"))),
        }
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Builds a client configuration that trusts only the server with this key. It needs the feature `tls-keys`.
///
/// The names, dates and issuer in the server's certificate are not checked.
pub fn client_config_pinned(key: Fingerprint) -> Result<ClientConfig, Error> {
    let provider = default_provider();
    let verifier = Arc::new(Pinned { key, algorithms: provider.signature_verification_algorithms });
    let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| invalid("cannot configure TLS").caused_by(error))?;
    Ok(builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth())
}

#[derive(Debug)]
struct Pinned {
    key: Fingerprint,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let problem = match Fingerprint::of(certificate) {
            Ok(key) if key == self.key => return Ok(ServerCertVerified::assertion()),
            Ok(key) => invalid(format_args!("the server's key is {key}, and not the trusted {}", self.key)),
            Err(error) => error,
        };
        // rustls would show a `CertificateError::Other` in its `Debug` form.
        Err(rustls::Error::Other(rustls::OtherError(Arc::new(problem))))
    }

    // These two prove that the server holds the key.
    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
