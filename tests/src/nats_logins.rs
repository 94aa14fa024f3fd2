//! The ways in which a nats-server can ask to be approached.

use crate::{Certificates, MS, NatsServer, Rig, any_port, ignore};
use maypole::{ListenOptions, StreamOptions};
use maypole_handlers::Proxy;
use maypole_handlers::tls::Tls;
use nkeys::KeyPair;
use serde_json::json;
use std::net::SocketAddr;

/// `storage` is the limit of an account's JetStream, with -1 for none.
fn jwt(kind: &str, subject: &KeyPair, issuer: &KeyPair, storage: i32) -> String {
    let encode = |bytes: &[u8]| data_encoding::BASE64URL_NOPAD.encode(bytes);
    let limits = json!({
        "conn": -1, "subs": -1, "data": -1, "payload": -1, "imports": -1, "exports": -1, "wildcards": true,
        "disk_storage": storage, "mem_storage": storage, "streams": -1, "consumer": -1,
    });
    let nats = json!({ "type": kind, "version": 2, "limits": limits, "subs": -1, "data": -1, "payload": -1 });
    let claims = json!({ "sub": subject.public_key(), "iss": issuer.public_key(), "nats": nats });
    let signed = [json!({ "typ": "JWT", "alg": "ed25519-nkey" }), claims]
        .map(|part| encode(part.to_string().as_bytes()))
        .join(".");
    format!("{signed}.{}", encode(&issuer.sign(signed.as_bytes()).unwrap()))
}

/// For a `.creds` file and for an NKey: a server's settings, and the file that logs in to it, as Notepad saves it.
pub fn nats_logins() -> [(String, String); 2] {
    let operator = KeyPair::new_operator();
    let [system, account] = [(); 2].map(|()| KeyPair::new_account());
    let user = KeyPair::new_user();
    let seed = user.seed().unwrap();
    let block =
        |label: &str, text: &str| format!("-----BEGIN {label}-----\r\n{text}\r\n------END {label}------\r\n\r\n");
    let creds = block("NATS USER JWT", &jwt("user", &user, &account, 0)) + &block("USER NKEY SEED", &seed);
    let accounts = [(&system, 0), (&account, -1)]
        .map(|(key, storage)| format!("{}: {}", key.public_key(), jwt("account", key, &operator, storage)));
    let with_operator = format!(
        "operator: {}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{\n{}\n}}",
        jwt("operator", &operator, &operator, 0),
        system.public_key(),
        accounts.join("\n")
    );
    let with_key = format!("authorization {{ users: [{{ nkey: {} }}] }}", user.public_key());
    [(with_operator, format!("\u{feff}{creds}")), (with_key, format!("\u{feff}{seed}\r\n"))]
}

/// A proxy for `server` that wants TLS before the greeting, which nats-server itself can do only from 2.10 on.
pub fn tls_first_front(server: &NatsServer, certificates: &Certificates) -> (Rig, String) {
    let config = certificates.server();
    let upstream = SocketAddr::from(([127, 0, 0, 1], server.port));
    let rig = Rig::new(ignore);
    let front = rig.order(move |cx| {
        let proxy = cx.spawn(Proxy::new(upstream));
        let options = ListenOptions::new().layer(move || Tls::server(config.clone()));
        // nats-server too hangs up before the client has given up waiting for its greeting.
        let options = options.stream(StreamOptions::new().handshake_timeout(2000 * MS));
        cx.listen_with(any_port(), &options.deal_to([proxy.address()])).and_then(|listener| cx.listener_addr(listener))
    });
    (rig, format!("tls://{}", front.unwrap()))
}
