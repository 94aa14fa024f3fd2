//! Certificates and keys from PEM files. Every error names its file.

use maypole::{Error, ErrorKind, Result};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const LARGEST_FILE: usize = 4 * 1024 * 1024;

/// All the certificates in a PEM file of at most 4 MiB, in order. There must be one. This blocks.
pub fn read_certificates(path: impl AsRef<Path>) -> Result<Vec<CertificateDer<'static>>, Error> {
    read(path.as_ref(), "certificate", |text| match CertificateDer::pem_slice_iter(text).collect() {
        Ok(all) if Vec::is_empty(&all) => Err(pem::Error::NoItemsFound),
        result => result,
    })
}

/// The first private key in a PEM file of at most 4 MiB. It cannot be encrypted. This blocks.
pub fn read_key(path: impl AsRef<Path>) -> Result<PrivateKeyDer<'static>, Error> {
    read(path.as_ref(), "private key", PrivateKeyDer::from_pem_slice)
}

fn read<T>(path: &Path, what: &str, parse: impl FnOnce(&[u8]) -> Result<T, pem::Error>) -> Result<T, Error> {
    let failure = |kind| Error::new(ErrorKind::Io(kind), format_args!("cannot read a {what} from {path:?}"));
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| failure(error.kind()).caused_by(error))?;
    if bytes.len() > LARGEST_FILE {
        return Err(failure(io::ErrorKind::FileTooLarge).caused_by(format!("the limit is {LARGEST_FILE} bytes")));
    }
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_start_matches('\u{feff}');
    parse(text.as_bytes()).map_err(|error| failure(io::ErrorKind::InvalidData).caused_by(explain(&error, what, text)))
}

fn explain(error: &pem::Error, what: &str, text: &str) -> String {
    let label = text.lines().find_map(|line| line.strip_prefix("-----BEGIN ")?.trim_end().strip_suffix("-----"));
    match (error, label) {
        _ if what != "certificate" && text.contains("ENCRYPTED") => {
            "it is encrypted; `openssl pkey` decrypts it".into()
        }
        (pem::Error::NoItemsFound, Some(label)) => {
            format!("it has none, but a {:.40}", label.escape_debug().to_string())
        }
        (pem::Error::NoItemsFound, None) => "it is not PEM: no line starts with -----BEGIN".into(),
        (pem::Error::MissingSectionEnd { .. }, _) => "it is cut short: an -----END line is missing".into(),
        (pem::Error::IllegalSectionStart { .. }, _) => "a -----BEGIN line is malformed".into(),
        _ => format!("it is damaged: {error}"),
    }
}
