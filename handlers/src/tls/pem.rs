//! Certificates and keys from PEM files. Every error names its file.

use maypole::{Error, ErrorKind, Result};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const LARGEST_FILE: usize = 4 * 1024 * 1024;
/// Characters that show a file is not PEM. The first three appear when UTF-16 or DER is read as UTF-8. The last two
/// appear when ASCII dashes or a reversed byte order mark are read as UTF-16.
const NOT_TEXT: [char; 5] = ['\0', '\x02', '\x06', '\u{2d2d}', '\u{fffe}'];
const NOT_TEXT_ADVICE: &str = "it is binary, or mixes encodings, and so is not PEM; if it is text, save it as UTF-8, \
    and otherwise convert it with `openssl x509 -inform DER`, `openssl pkey -inform DER` or `openssl pkcs12 -nodes`";

/// Reads all certificates from a PEM file of at most 4 MiB, in order. Fails if there are none. This blocks.
pub fn read_certificates(path: impl AsRef<Path>) -> Result<Vec<CertificateDer<'static>>, Error> {
    read(path.as_ref(), "certificate", |text| match CertificateDer::pem_slice_iter(text).collect() {
        Ok(all) if Vec::is_empty(&all) => Err(pem::Error::NoItemsFound),
        result => result,
    })
}

/// Reads the first private key from a PEM file of at most 4 MiB. The key must not be encrypted. This blocks.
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
    let invalid = |problem| failure(io::ErrorKind::InvalidData).caused_by(problem);
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    // Part of such a file may be PEM, and reading only that would lose the rest in silence.
    if text.contains(NOT_TEXT) {
        return Err(invalid(NOT_TEXT_ADVICE.to_owned()));
    }
    let text = tidy(&text);
    // The parser would pass over such a block.
    if labels(&text).any(|label| label.contains("-----END ")) {
        return Err(invalid("a block is all on one line: its line breaks are missing".into()));
    }
    if what == "certificate" && labels(&text).any(|label| label == "TRUSTED CERTIFICATE") {
        return Err(invalid("it has a TRUSTED CERTIFICATE; `openssl x509 -in FILE` prints the plain one".into()));
    }
    if what == "certificate" && labels(&text).any(|label| label == "PKCS7") {
        return Err(invalid("it has a PKCS7 block; `openssl pkcs7 -print_certs` unpacks that".into()));
    }
    parse(text.as_bytes()).map_err(|error| invalid(explain(&error, what, &text)))
}

/// Undoes what editors and `cat` do: byte order marks, indentation, other line ends, and a missing last one.
fn tidy(text: &str) -> String {
    let text = text.replace(" X509 CERTIFICATE-", " CERTIFICATE-");
    let lines = text.split(['\r', '\n', '\u{feff}']).flat_map(split_after_end).map(str::trim);
    let text: String = lines.filter(|line| !is_commented_out(line)).flat_map(|line| [line, "\n"]).collect();
    text.replace("-----BEGIN ", "\n-----BEGIN ")
}

fn split_after_end(line: &str) -> [&str; 2] {
    let rest =
        line.split_once("-----END ").and_then(|(_, label)| label.split_once("-----")).map_or("", |(_, rest)| rest);
    line.split_at(line.len() - rest.len()).into()
}

/// Without its first line, the rest of a block is text between blocks.
fn is_commented_out(line: &str) -> bool {
    line.starts_with(['#', ';', '/']) && line.contains("-----BEGIN ")
}

fn labels(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|line| line.strip_prefix("-----BEGIN ")?.strip_suffix("-----"))
}

fn explain(error: &pem::Error, what: &str, text: &str) -> String {
    let label = labels(text).next();
    match (error, label) {
        _ if what != "certificate" && text.contains("ENCRYPTED") => {
            "it is encrypted; `openssl pkey` decrypts it".into()
        }
        (pem::Error::NoItemsFound, Some(label)) => {
            let advice = match label {
                "CERTIFICATE REQUEST" | "NEW CERTIFICATE REQUEST" => {
                    "; have it signed first, as by `openssl x509 -req`"
                }

                "OPENSSH PRIVATE KEY" => "; TLS needs the key that its certificate was made for",
                "PUBLIC KEY" | "RSA PUBLIC KEY" => "; TLS needs a certificate, and the private key",
                "CERTIFICATE" => "; the key is in another file, or the two are swapped",
                _ if label.ends_with("PRIVATE KEY") => "; the certificate is in another file, or the two are swapped",
                _ => "",
            };
            format!("it has none, but a {:.40}{advice}", label.escape_debug().to_string())
        }
        (pem::Error::NoItemsFound, None) => "it is not PEM: no line starts with -----BEGIN".into(),
        (pem::Error::MissingSectionEnd { .. }, _) => "it is cut short: an -----END line is missing".into(),
        (pem::Error::IllegalSectionStart { .. }, _) => "a -----BEGIN line is malformed".into(),
        _ => format!("it is damaged: {error}"),
    }
}
