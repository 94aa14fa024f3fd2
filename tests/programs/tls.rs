//! The programs' flags for TLS.

use crate::program::{Program, chat, echo, join};
use maypole_tests::*;
use std::io::Write;
use std::process::Command;

pub fn with_tls(mut command: Command, files: &Certificates) -> Command {
    command.arg("--tls-cert").arg(files.path("cert")).arg("--tls-key").arg(files.path("key"));
    command
}

#[test]
fn echo_speaks_tls_on_every_thread() {
    let files = Certificates::default();
    let (_server, address) = Program::serve(with_tls(echo(&["--threads", "2"]), &files));
    for mut client in [(); 2].map(|()| files.secure(connect(address))) {
        client.write_all(&pattern(20 * KIB)).unwrap();
        say_goodbye(&mut client);
        assert!(read_all(client) == pattern(20 * KIB));
    }
}

#[test]
fn half_a_pair_exits_2_and_a_mismatched_pair_exits_1_naming_both_files() {
    let (files, other) = (Certificates::default(), Certificates::default());
    std::fs::copy(other.path("key"), files.path("key")).unwrap();
    for program in [echo, chat] {
        assert!(Program::start(program(&["--tls-cert", "a.pem"])).finish(2).1.contains("--tls-key"));
        let (stdout, stderr) = Program::start(with_tls(program(&["--listen", "0"]), &files)).finish(1);
        assert_eq!((stdout.as_str(), stderr.lines().count()), ("", 1), "{stderr}");
        assert!(stderr.contains("key.pem\" does not belong") && stderr.contains("cert.pem"), "{stderr}");
    }
}

#[test]
fn join_checks_the_certificate_and_says_when_only_one_side_speaks_tls() {
    let (files, stranger) = (Certificates::default(), Certificates::default());
    let [(_secure, secure), (_plain, plain)] = [with_tls(chat(&[]), &files), chat(&[])].map(Program::serve);
    let run = |address: String, flags: &[&str], roots: &Certificates, code| {
        let mut command = join(address, "ann");
        command.args(flags).env("SSL_CERT_FILE", roots.path("ca")).env_remove("SSL_CERT_DIR");
        let (stdout, stderr) = Program::start(command).finish(code);
        stdout + &stderr
    };
    let (ca, by_name) = (files.path("ca").display().to_string(), format!("localhost:{}", secure.port()));
    assert!(run(by_name, &["--tls", "--ca", &ca], &stranger, 0).starts_with("* welcome, ann"));
    assert!(run(secure.to_string(), &["--tls"], &files, 0).starts_with("* welcome, ann"));
    let roots = Certificates::default();
    std::fs::write(roots.path("ca"), format!("\u{feff}{}", std::fs::read_to_string(&ca).unwrap())).unwrap();
    assert!(run(secure.to_string(), &["--tls"], &roots, 0).starts_with("* welcome, ann"));
    assert!(run(secure.to_string(), &["--tls"], &stranger, 1).starts_with("error: TLS: invalid peer certificate"));
    assert!(run(secure.to_string(), &["--tls", "--ca", "none.pem"], &files, 1).contains("\"none.pem\""));
    assert!(run(secure.to_string(), &["--ca", &ca], &files, 2).contains("--tls"));
    assert!(run(secure.to_string(), &[], &files, 1).ends_with("speaks TLS: add --tls\n"));
    assert!(run(plain.to_string(), &["--tls"], &files, 1).ends_with("does not speak TLS: leave out --tls\n"));
}
