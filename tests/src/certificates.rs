//! A private authority and its certificates, made afresh so that none expires or leaks.

use maypole_handlers::tls::{self, rustls};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ED25519};
use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::Arc;

pub type TlsClient = rustls::StreamOwned<rustls::ClientConnection, TcpStream>;

/// A folder with `ca.pem`, and `cert.pem` and `key.pem` for `localhost` and 127.0.0.1.
pub struct Certificates(tempfile::TempDir);

impl Default for Certificates {
    fn default() -> Self {
        Self::with(|_| {})
    }
}

impl Certificates {
    pub fn with(change: impl FnOnce(&mut CertificateParams)) -> Self {
        // With this kind of key and a given serial number, every handshake has the same size, so a seed replays.
        let (new_key, mut authority) = (|| KeyPair::generate_for(&PKCS_ED25519).unwrap(), CertificateParams::default());
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "test authority");
        let authority = CertifiedIssuer::self_signed(authority, new_key()).unwrap();
        let mut server = CertificateParams::new(["localhost".into(), "127.0.0.1".into()]).unwrap();
        server.serial_number = Some(2.into());
        change(&mut server);
        let (key, this) = (new_key(), Self(tempfile::tempdir().unwrap()));
        let certificate = server.signed_by(&key, &authority).unwrap();
        for (name, pem) in [("ca", authority.pem()), ("cert", certificate.pem()), ("key", key.serialize_pem())] {
            std::fs::write(this.path(name), pem).unwrap();
        }
        this
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name).with_extension("pem")
    }

    pub fn server(&self) -> Arc<rustls::ServerConfig> {
        tls::server_config(self.path("cert"), self.path("key")).unwrap().into()
    }

    pub fn client(&self) -> Arc<rustls::ClientConfig> {
        tls::client_config_trusting(self.path("ca")).unwrap().into()
    }

    /// A blocking client that has nothing to do with the layer.
    pub fn secure(&self, socket: TcpStream) -> TlsClient {
        TlsClient::new(rustls::ClientConnection::new(self.client(), "localhost".try_into().unwrap()).unwrap(), socket)
    }
}

/// Sends `close_notify`, and no FIN.
pub fn say_goodbye(client: &mut TlsClient) {
    client.conn.send_close_notify();
    std::io::Write::flush(client).unwrap();
}
