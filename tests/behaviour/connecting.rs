//! Outbound streams.

use crate::prelude::*;
use socket2::Socket;

/// A port that answers nobody, because its backlog is full.
fn silent_port() -> (Socket, Vec<TcpStream>, SocketAddr) {
    let (socket, address) = bound_port();
    socket.listen(1).unwrap();
    let fillers = std::iter::from_fn(|| TcpStream::connect_timeout(&address, 300 * MS).ok()).take(20).collect();
    (socket, fillers, address)
}

#[test]
fn a_name_is_looked_up_while_every_job_thread_is_stuck() {
    let (rig, (_release, stuck)) = (Rig::with(EventLoop::builder().job_threads(1), ignore), mpsc::channel::<()>());
    rig.order(|cx| cx.spawn_job(move || stuck.recv(), |_| order(|_| {}))).unwrap();
    let resolve = |name: &'static str| rig.task(move |cx, done| cx.resolve(name, done));
    assert!(resolve("localhost:80").unwrap().contains(&([127, 0, 0, 1], 80).into()));
    assert_eq!(resolve("[::1]:80").unwrap(), ["[::1]:80".parse().unwrap()]);
    assert!(resolve("localhost").unwrap_err().to_string().starts_with("cannot look up localhost: "));
    assert_eq!(resolve("unix:a").unwrap_err().to_string(), "cannot look up unix:a: a Unix socket has no IP address");
}

#[test]
fn a_refused_connect_gives_one_on_close_and_no_on_connect() {
    let (rig, (_socket, address)) = (Rig::new(ignore), refusing_port());
    let stream = rig.order(move |cx| {
        let stream = cx.connect(address);
        cx.write(stream, "hello");
        stream
    });
    let closed = rig.closed(stream);
    assert_eq!((error_kind(&closed), closed.discarded), (Some(ErrorKind::Io(io::ErrorKind::ConnectionRefused)), 5));
    assert!(closed.to_string().starts_with(&format!("cannot connect to {address}: ")), "{closed}");
    rig.assert_quiet();
}

#[cfg(target_os = "linux")] // It needs 127.0.0.2, and a system that lets a socket do that.
#[test]
fn a_socket_that_would_connect_to_itself_is_refused() {
    let (rig, (_held, reserved)) = (Rig::new(ignore), listener());
    let address = SocketAddr::from(([127, 0, 0, 2], reserved.port()));
    let stream = rig.order(move |cx| cx.connect_with(address, &ConnectOptions::new().source(address)));
    assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::Io(io::ErrorKind::ConnectionRefused)));
}

#[test]
fn closing_while_connecting_gives_one_on_close_and_no_on_connect() {
    let (rig, (_server, address)) = (Rig::new(ignore), listener());
    for endpoint in [Endpoint::from(address), ("localhost", address.port()).into()] {
        let stream = rig.order(|cx| {
            let stream = cx.connect(endpoint);
            cx.close(stream);
            stream
        });
        assert!(matches!(rig.closed(stream).reason, CloseReason::Finished));
        rig.assert_quiet();
    }
}

#[test]
fn what_is_written_before_closing_a_connecting_stream_is_delivered() {
    let (rig, (server, address)) = (Rig::new(ignore), listener());
    let stream = rig.order(move |cx| {
        let stream = cx.connect(format!("localhost:{}", address.port()));
        cx.write(stream, pattern(100 * KIB));
        cx.close(stream);
        stream
    });
    assert!(read_all(patient(server.accept().unwrap().0)) == pattern(100 * KIB));
    assert!(rig.closed(stream).error().is_none());
}

#[test]
fn every_address_is_tried() {
    let (rig, (server, address)) = (Rig::new(ignore), listener());
    let v6 = SocketAddr::from((std::net::Ipv6Addr::LOCALHOST, address.port()));
    let stream = rig.order(move |cx| cx.connect(vec![v6, address]));
    expect!(rig, Event::Connect(id) if id == stream);
    let ends = rig.order(move |cx| (cx.local_addr(stream).unwrap(), cx.peer_addr(stream).unwrap()));
    assert_eq!(ends, (server.accept().unwrap().1, address));
}

#[test]
fn a_server_that_speaks_first_is_heard_after_on_connect() {
    let (rig, (server, address)) = (Rig::new(ignore), listener());
    rig.order(move |cx| {
        cx.connect(address);
        server.accept().unwrap().0.write_all(b"busy").unwrap();
    });
    expect!(rig, Event::Connect(_));
    assert_eq!(rig.read(4), b"busy");
    expect!(rig, Event::Eof(_));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux is known to keep input after a reset")]
fn a_server_that_answers_and_resets_before_the_next_turn_is_heard() {
    let rig = Rig::new(ignore);
    let (server, address) = listener();
    let stream = rig.order(move |cx| {
        let stream = cx.connect(address);
        let (mut accepted, _) = server.accept().unwrap();
        accepted.write_all(b"busy").unwrap();
        reset(accepted);
        stream
    });
    expect!(rig, Event::Connect(_));
    assert_eq!(rig.read(4), b"busy");
    assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::Io(io::ErrorKind::ConnectionReset)));
}

#[test]
#[cfg_attr(all(windows, not(maypole_test_wine)), ignore = "a full backlog refuses on Windows")]
fn a_silent_address_times_out_or_gives_way_to_the_next() {
    let (rig, (_socket, _fillers, silent), (_server, live)) = (Rig::new(ignore), silent_port(), listener());
    let stream = rig.order(move |cx| cx.connect_with(silent, &ConnectOptions::new().timeout(50 * MS)));
    assert_eq!(rig.closed(stream).to_string(), format!("cannot connect to {silent}: no answer within 50ms"));
    let stream = rig.order(move |cx| cx.connect_with(vec![silent, live], &ConnectOptions::new().timeout(1000 * MS)));
    expect!(rig, Event::Connect(_));
    assert_eq!(rig.order(move |cx| cx.peer_addr(stream)).unwrap(), live);
}

#[test]
fn a_bad_endpoint_arrives_in_on_close_by_name() {
    let rig = Rig::new(ignore);
    for (endpoint, name) in [(Endpoint::from("no port\n"), "no port\\n"), (Vec::new().into(), "an empty list")] {
        let closed = rig.closed(rig.order(|cx| cx.connect(endpoint)));
        assert!(closed.to_string().starts_with(&format!("cannot connect to {name}: ")), "{closed}");
    }
}

#[cfg(not(target_vendor = "apple"))] // Only 127.0.0.1 is local there.
#[test]
fn a_connect_can_choose_its_source() {
    let (rig, (server, address)) = (Rig::new(ignore), listener());
    let source = SocketAddr::from(([127, 0, 0, 2], 0));
    rig.order(move |cx| cx.connect_with(address, &ConnectOptions::new().source(source)));
    assert_eq!(server.accept().unwrap().1.ip(), source.ip());
}

#[test]
fn a_link_local_address_names_its_interface() {
    let rig = Rig::new(ignore);
    let resolve = |name: Endpoint| rig.task(move |cx, done| cx.resolve(name, done));
    let expected: [SocketAddr; 1] = ["[fe80::1%1]:80".parse().unwrap()];
    // The loopback interface is the first.
    let name = if cfg!(windows) {
        "1"
    } else if cfg!(target_os = "linux") {
        "lo"
    } else {
        "lo0"
    };
    assert_eq!(resolve(format!(" [FE80::1%{name}]:80\r\n").into()).unwrap(), expected);
    assert_eq!(resolve((&*format!("fe80::1%{name}"), 80).into()).unwrap(), expected);
    #[cfg(unix)]
    assert_eq!(resolve(format!("[fe80::1%25{name}]:80").into()).unwrap(), expected);
    let unknown = resolve("[fe80::1%nowhere]:80".into()).unwrap_err();
    assert_eq!(unknown.to_string(), "cannot look up [fe80::1%nowhere]:80: no network interface is called \"nowhere\"");
    let bare = rig.order(|cx| cx.listen("[fe80::1234]:0")).unwrap_err();
    assert!(bare.to_string().ends_with("needs its interface, as in [fe80::1234%eth0]"), "{bare}");
}
