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
        ("cert", cert.replace(['\r', '\n'], " ") + "\n" + &cert, "its line breaks are missing"),
        ("key", key.replace('\r', "").replace('\n', "\\n"), "its line breaks are missing"),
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

#[test]
fn files_that_were_joined_or_edited_lose_no_certificate() {
    let files = [(); 2].map(|()| Certificates::default());
    let [one, other] = files.each_ref().map(|files| fs::read_to_string(files.path("cert")).unwrap().replace('\r', ""));
    let expected = files.each_ref().map(|files| tls::read_certificates(files.path("cert")).unwrap()).concat();
    let both = format!("{one}{other}");
    let forms = [
        format!("\u{feff}{one}\u{feff}{other}"),
        format!("{}{other}", one.trim_end()),
        format!("{}\u{feff}{}", one.trim_end(), other.trim_end()),
        both.replace('\n', "\r"),
        both.replace('\n', " \t\r\n  "),
        both.replace(" CERTIFICATE", " X509 CERTIFICATE"),
        format!("Bag Attributes\n    localKeyID: 01\nsubject=CN = é\n{one}Certificate:\n    Data:\n{other}\x1a"),
    ];
    for text in forms {
        let marked = format!("\u{feff}{text}");
        let utf_16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
        for bytes in [text.clone().into_bytes(), utf_16(u16::to_le_bytes), utf_16(u16::to_be_bytes)] {
            fs::write(files[0].path("both"), bytes).unwrap();
            assert!(tls::read_certificates(files[0].path("both")).unwrap() == expected, "{text}");
        }
    }
}

#[test]
fn a_block_that_is_commented_out_is_not_read() {
    let files = [(); 2].map(|()| Certificates::default());
    let [old, new] = files.each_ref().map(|files| fs::read_to_string(files.path("cert")).unwrap());
    let expected = tls::read_certificates(files[1].path("cert")).unwrap();
    for mark in ["#", "# ", "  ## ", "; ", "// ", "# expired: "] {
        let each_line: String = old.lines().flat_map(|line| [mark, line, "\n"]).collect();
        for old in [each_line, format!("{mark}{old}")] {
            for text in
                [[&*old, &new], [&new, &old], [old.trim_end(), &new], [new.trim_end(), &old]].map(|both| both.concat())
            {
                fs::write(files[0].path("both"), &text).unwrap();
                assert!(tls::read_certificates(files[0].path("both")).unwrap() == expected, "{text}");
            }
        }
    }
}

#[test]
fn a_file_in_another_format_is_refused_with_the_way_to_convert_it() {
    let files = Certificates::default();
    let cert = fs::read_to_string(files.path("cert")).unwrap();
    let utf_16: Vec<u8> = format!("\u{feff}{cert}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let labelled = |label| cert.replace("CERTIFICATE", label).into_bytes();
    let cases = [
        ([cert.as_bytes(), &utf_16].concat(), "save it as UTF-8"),
        ([&utf_16, cert.as_bytes()].concat(), "save it as UTF-8"),
        (tls::read_certificates(files.path("cert")).unwrap()[0].to_vec(), "-inform DER"),
        ([cert.as_bytes(), &labelled("TRUSTED CERTIFICATE")].concat(), "openssl x509"),
        (labelled("CERTIFICATE REQUEST"), "have it signed"),
        ([cert.as_bytes(), &labelled("PKCS7")].concat(), "-print_certs"),
        ([cert.as_bytes(), &tls::read_certificates(files.path("cert")).unwrap()[0]].concat(), "-inform DER"),
    ];
    for (bytes, advice) in cases {
        fs::write(files.path("bad"), bytes).unwrap();
        let error = tls::read_certificates(files.path("bad")).unwrap_err().to_string();
        assert!(error.contains(advice), "{error}");
    }
}
