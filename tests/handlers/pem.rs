//! What people give as a certificate or a key.

use crate::prelude::*;
use maypole_handlers::tls;
use std::fs;

#[test]
fn a_wrong_or_mismatched_file_is_named_with_its_fault() {
    let (files, other) = (Certificates::default(), Certificates::default());
    let (cert, key) = (fs::read_to_string(files.path("cert")).unwrap(), fs::read_to_string(files.path("key")).unwrap());
    let junk = |label| format!("-----BEGIN {label}-----\nAAAA\n-----END {label}-----\n");
    let cases = [
        ("cert", key.clone(), "it has none, but a PRIVATE KEY"),
        ("cert", String::new(), "it is not PEM"),
        ("cert", cert.split("-----END").next().unwrap().into(), "cut short"),
        ("cert", cert.replacen("MI", "!!", 1), "damaged"),
        ("cert", junk("CERTIFICATE"), "cannot use the certificate"),
        ("cert", "x".repeat(4 * MIB + 1), "the limit is 4194304 bytes"),
        ("key", cert.clone(), "it has none, but a CERTIFICATE"),
        ("key", junk("ENCRYPTED PRIVATE KEY"), "it is encrypted"),
        ("key", junk("PRIVATE KEY"), "cannot use the key"),
        ("key", fs::read_to_string(other.path("key")).unwrap(), "does not belong to the first certificate"),
    ];
    for (replaced, text, fault) in cases {
        fs::write(files.path("bad"), text).unwrap();
        let [cert, key] = ["cert", "key"].map(|name| files.path(if name == replaced { "bad" } else { name }));
        let error = tls::server_config(cert, key).unwrap_err().to_string();
        assert!(error.contains("bad.pem") && error.contains(fault), "{error}");
    }
    let error = tls::client_config_trusting(files.path("missing")).unwrap_err();
    assert!(error.to_string().contains("missing.pem") && error.kind() == ErrorKind::Io(io::ErrorKind::NotFound));
}

#[test]
fn one_file_with_both_and_with_windows_habits_will_do() {
    let files = Certificates::default();
    let both = ["key", "cert"].map(|name| fs::read_to_string(files.path(name)).unwrap()).join("\na comment\n\n");
    fs::write(files.path("both"), format!("\u{feff}{}", both.lines().collect::<Vec<_>>().join("\r\n"))).unwrap();
    tls::server_config(files.path("both"), files.path("both")).unwrap();
    assert_eq!(
        tls::read_certificates(files.path("both")).unwrap(),
        tls::read_certificates(files.path("cert")).unwrap()
    );
}
