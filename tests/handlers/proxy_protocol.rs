//! The PROXY protocol, against headers written out by its specification. `interop/` has HAProxy.

use crate::prelude::*;
use maypole_handlers::ProxyProtocol;
use maypole_handlers::tls::Tls;

const V1: &[u8] = b"PROXY TCP4 192.0.2.7 192.0.2.1 4321 80\r\n";

fn v2(command: u8, family: u8, body: &[u8]) -> Vec<u8> {
    [&b"\r\n\r\n\0\r\nQUIT\n"[..], &[0x20 | command, family], &(body.len() as u16).to_be_bytes(), body].concat()
}

fn behind_proxy() -> ListenOptions {
    ListenOptions::new().layer(ProxyProtocol::new)
}

#[test]
fn the_header_sets_the_peer_however_it_is_split_and_the_layer_steps_aside() {
    let ends = [192, 0, 2, 7, 192, 0, 2, 1, 0x10, 0xe1, 0, 80];
    let ends_v6 = [&[0; 15][..], &[7], &[0; 16], &ends[8..]].concat();
    let cases = [
        (V1.to_vec(), Some("192.0.2.7:4321")),
        (b"PROXY TCP6 ::7 ::1 4321 80\r\n".to_vec(), Some("[::7]:4321")),
        (b"PROXY UNKNOWN\r\n".to_vec(), None),
        (b"PROXY UNKNOWN ::7 ::1 4321 80 and more\r\n".to_vec(), None),
        (v2(1, 0x11, &ends), Some("192.0.2.7:4321")),
        (v2(1, 0x11, &[&ends[..], &[4, 0, 2, 0, 0]].concat()), Some("192.0.2.7:4321")),
        (v2(1, 0x21, &ends_v6), Some("[::7]:4321")),
        (v2(0, 0x11, &ends), None),
        (v2(0, 0, &[]), None),
        (v2(0, 0x11, &[]), None),
        (v2(0, 0x31, &ends), None),
        (v2(0, 0xff, &[1]), None),
        (v2(1, 0, &ends), None),
        (v2(1, 0x31, &[0; 216]), None),
        (b"PROXY UNKNOWN \xff\n\r \r\n".to_vec(), None),
        (b"PROXY TCP4 192.0.2.7 192.0.2.1 0 0\r\n".to_vec(), Some("192.0.2.7:0")),
        (b"PROXY TCP6 2001:DB8:0:0:0:0:0:7 ::ffff:192.0.2.1 1 2\r\n".to_vec(), Some("[2001:db8::7]:1")),
    ];
    for (header, peer) in cases {
        for piece in [1, 1000] {
            let rig = Rig::new(|cx, event| match *event {
                Event::Accept(stream, _) => Ok(cx.write(stream, "hi ")),
                _ => echo(cx, event),
            });
            let mut client = connect(rig.listen_with(behind_proxy()));
            client.set_nodelay(true).unwrap();
            let stream = expect!(rig, Event::Accept(stream, _) => stream);
            for piece in [&header[..], b"x"].concat().chunks(piece) {
                client.write_all(piece).unwrap();
                rig.order(|_| ());
            }
            expect!(rig, Event::Handshake(_));
            assert_eq!(read_exactly(&client, 4), b"hi x");
            let expected = peer.map_or(client.local_addr().unwrap(), |peer| peer.parse().unwrap());
            let found =
                rig.order(move |cx| (cx.peer_addr(stream).unwrap(), cx.layer::<ProxyProtocol>(stream).is_some()));
            assert_eq!(found, (expected, false));
        }
    }
}

#[test]
fn tls_follows_the_header() {
    let files = Certificates::default();
    let config = files.server();
    let rig = Rig::new(|cx, event| match *event {
        Event::Accept(stream, _) => Ok(cx.write(stream, "hi ")),
        _ => echo(cx, event),
    });
    let address = rig.listen_with(behind_proxy().layer(move || Tls::server(config.clone())));
    // With the loop held, the header and the first of the handshake come in one read.
    let mut client = rig.while_blocked(|| {
        let mut client = files.secure(connect(address));
        client.sock.write_all(V1).unwrap();
        client.conn.write_tls(&mut client.sock).unwrap();
        client
    });
    client.write_all(&pattern(20 * KIB)).unwrap();
    say_goodbye(&mut client);
    assert!(read_all(client) == [&b"hi "[..], &pattern(20 * KIB)].concat());
}

#[test]
fn a_missing_wrong_or_slow_header_closes_the_stream_with_the_reason() {
    let cases = [
        (b"GET / HTTP/1.1\r\n".to_vec(), "does not begin with a header"),
        (b"PROXY TCP4 192.0.2.7 ::1 1 2\r\n".to_vec(), "malformed"),
        (b"PROXY TCP4 192.0.2.7 192.0.2.1 1 2\n".to_vec(), "malformed"),
        (b"PROXY TCP4 192.0.2.7 192.0.2.1 1 65536\r\n".to_vec(), "malformed"),
        ([&b"PROXY "[..], &[b'x'; 101]].concat(), "over 107 bytes"),
        (v2(2, 0x11, &[0; 12]), "malformed"),
        (v2(1, 0x21, &[0; 12]), "malformed"),
        (V1[..20].to_vec(), "did not finish within"),
    ];
    for (header, reason) in cases {
        let rig = Rig::new(echo);
        let timeout = if header == V1[..20] { 50 * MS } else { PATIENCE };
        let mut client =
            connect(rig.listen_with(behind_proxy().stream(StreamOptions::new().handshake_timeout(timeout))));
        client.write_all(&header).unwrap();
        let stream = expect!(rig, Event::Accept(stream, _) => stream);
        let closed = rig.closed(stream).to_string();
        assert!(closed.starts_with("PROXY protocol: ") && closed.contains(reason), "{closed}");
    }
}

#[test]
fn the_clients_address_counts_under_the_limit_and_the_proxys_does_not() {
    let rig = Rig::new(echo);
    let address = rig.listen_with(behind_proxy().limit_per_proxied_address(AddressLimit::new(1)));
    let [mut first, mut second, mut other, mut later] = [(); 4].map(|()| connect(address));
    first.write_all(V1).unwrap();
    assert_echoes(&first);
    second.write_all(V1).unwrap();
    assert_eq!(read_all(second), b"");
    other.write_all(b"PROXY TCP4 192.0.2.8 192.0.2.1 4321 80\r\n").unwrap();
    assert_echoes(&other);
    first.shutdown(Shutdown::Write).unwrap();
    read_all(first);
    later.write_all(V1).unwrap();
    assert_echoes(&later);
}
