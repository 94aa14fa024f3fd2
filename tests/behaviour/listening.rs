//! Listeners.

use crate::prelude::*;
use std::net::{Ipv4Addr, Ipv6Addr};

fn listen(rig: &Rig, at: SocketAddr, options: ListenOptions) -> (ListenerId, SocketAddr) {
    rig.order(move |cx| cx.listen_with(at, &options).and_then(|id| Ok((id, cx.listener_addr(id)?)))).unwrap()
}

#[test]
fn a_port_in_use_is_an_error_that_names_it() {
    let rig = Rig::new(ignore);
    let address = rig.listen();
    let error = rig.order(move |cx| cx.listen(address)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io(io::ErrorKind::AddrInUse));
    assert!(format!("{error:?}").starts_with(&format!("cannot listen on {address}: ")), "{error:?}");
}

#[test]
fn a_port_can_be_bound_again_while_its_old_connections_remain() {
    let rig = Rig::new(ignore);
    let (listener, address) = listen(&rig, any_port(), ListenOptions::new());
    let client = connect(address);
    let stream = expect!(rig, Event::Accept(stream, _) => stream);
    rig.order(move |cx| (cx.close_listener(listener), cx.close(stream)));
    read_all(client);
    listen(&rig, address, ListenOptions::new());
}

#[test]
#[cfg_attr(target_vendor = "apple", ignore = "only 127.0.0.1 is local on macOS")]
fn ipv6_listeners_take_ipv4_clients_unless_told_not_to() {
    let rig = Rig::new(echo);
    for v6_only in [false, true] {
        let (_, address) = listen(&rig, (Ipv6Addr::UNSPECIFIED, 0).into(), ListenOptions::new().v6_only(v6_only));
        let client = connect((Ipv6Addr::LOCALHOST, address.port()).into());
        let stream = expect!(rig, Event::Accept(stream, _) => stream);
        assert_eq!(rig.order(move |cx| cx.peer_addr(stream)).unwrap(), client.local_addr().unwrap());
        // Another test may have the same IPv4 port, so what counts is whether this loop gets the client.
        let v4 = TcpStream::connect((Ipv4Addr::new(127, 0, 0, 3), address.port()));
        assert_eq!(v4.is_err(), v6_only);
        if v4.is_ok() {
            expect!(rig, Event::Accept(..));
        }
        drop((client, v4));
        (0..if v6_only { 2 } else { 4 }).for_each(|_| expect!(rig, Event::Eof(_) | Event::Close(..)));
    }
}

#[test]
fn a_peer_that_resets_before_it_is_accepted_harms_nothing() {
    let rig = Rig::new(|cx, event| {
        if let Event::Accept(stream, _) = *event {
            let _ =
                (cx.peer_addr(stream), cx.local_addr(stream), cx.configure(stream, |options| options.nodelay(true)));
        }
        echo(cx, event)
    });
    let address = rig.listen();
    rig.while_blocked(|| (0..20).for_each(|_| reset(connect(address))));
    assert_echoes(&connect(address));
    assert!(!rig.pending().iter().any(|event| matches!(event, Event::Error(..))));
}

#[test]
fn a_listener_at_its_limit_keeps_clients_waiting_without_spinning() {
    // Several turns' worth of clients, within the 128 that a backlog holds on macOS.
    let rig = Rig::with(EventLoop::builder().callback_share(32), ignore);
    let (listener, address) = listen(&rig, any_port(), ListenOptions::new().limit(ConnectionLimit::new(70)));
    let _clients: Vec<_> = (0..100).map(|_| connect(address)).collect();
    let accept = |_| expect!(rig, Event::Accept(stream, id) if id == listener => stream);
    let streams: Vec<_> = (0..70).map(accept).collect();
    rig.assert_quiet();
    rig.assert_sleeps();
    for (number, &stream) in streams[..30].iter().enumerate() {
        rig.order(move |cx| cx.abort(stream));
        expect!(rig, Event::Close(..));
        accept(number);
    }
}

#[test]
fn listeners_share_a_connection_limit_even_across_loops() {
    let (one, other) = (Rig::new(echo), Rig::new(echo));
    let options = ListenOptions::new().limit(ConnectionLimit::new(2));
    let [first, second, third] = [&one, &one, &other].map(|rig| listen(rig, any_port(), options.clone()));
    let mut served = Vec::new();
    for (listener, address) in [first, second] {
        served.push(connect(address));
        expect!(one, Event::Accept(_, id) if id == listener);
    }
    let waiting = connect(third.1);
    other.assert_quiet();
    other.assert_sleeps();
    served.pop();
    assert_echoes(&waiting);
}

#[test]
fn a_listener_from_std_is_adopted_with_its_backlog() {
    let (rig, (socket, address)) = (Rig::new(echo), listener());
    let early = connect(address);
    rig.order(|cx| cx.adopt_listener(socket, &ListenOptions::new())).unwrap();
    assert_echoes(&early);
}

#[test]
fn accepted_streams_have_their_listeners_socket_options() {
    let rig = Rig::new(ignore);
    let (_client, stream) =
        rig.accept_with(StreamOptions::new().nodelay(true).keepalive(5000 * MS).receive_buffer(50_000));
    rig.order(move |cx| cx.release(stream)).unwrap();
    let CloseReason::Released { socket, .. } = rig.closed(stream).reason else { panic!("not released") };
    let socket = socket2::SockRef::from(&socket);
    assert!(socket.tcp_nodelay().unwrap() && socket.keepalive().unwrap());
    assert!([50_000, 100_000].contains(&socket.recv_buffer_size().unwrap()));
}

#[cfg(unix)] // Windows has no limit on descriptors to run into.
#[test]
fn out_of_descriptors_it_serves_whom_it_has_and_accepts_again_later() {
    let status = in_own_process(|| {
        let rig = Rig::new(echo);
        let address = rig.listen();
        let early = connect(address);
        let listener = expect!(rig, Event::Accept(_, listener) => listener);
        rlimit::setrlimit(rlimit::Resource::NOFILE, 64, 64).unwrap();
        let (late, hoard) = rig.while_blocked(|| (connect(address), take_all_descriptors()));
        let error = expect!(rig, Event::Error(ErrorOrigin::Listener(id), error) if id == listener => error);
        assert_eq!(error.downcast_ref::<io::Error>().unwrap().raw_os_error(), Some(libc::EMFILE));
        rig.assert_sleeps();
        assert_echoes(&early);
        assert_eq!(rig.read(4), b"ping", "the error is not repeated at each retry");
        drop(hoard);
        assert_echoes(&late);
    });
    assert!(status.success(), "{status}");
}

#[cfg(unix)]
#[test]
fn clients_leave_descriptors_for_the_program() {
    let status = in_own_process(|| {
        let rig = Rig::new(echo);
        let address = rig.listen();
        rlimit::setrlimit(rlimit::Resource::NOFILE, 64, 64).unwrap();
        let mut own = Vec::from_iter(take_all_descriptors().drain(..4));
        let free = take_all_descriptors().len();
        let mut clients = rig.while_blocked(|| Vec::from_iter((16..free).map(|_| connect(address))));
        (0..8).for_each(|_| expect!(rig, Event::Accept(..) => ()));
        let error = expect!(rig, Event::Error(ErrorOrigin::Listener(_), error) => error);
        assert_eq!(error.downcast_ref::<io::Error>().unwrap().raw_os_error(), Some(libc::EMFILE));
        assert_eq!(rig.while_blocked(|| take_all_descriptors().len()), 8);

        // The program's own descriptors move into the reserve, as those of upstreams that reconnect do.
        rig.while_blocked(|| own = Vec::from_iter((0..own.len()).map(|_| own[0].try_clone().unwrap())));
        rig.assert_sleeps();
        assert_eq!(rig.while_blocked(|| take_all_descriptors().len()), 8);

        let last = clients.pop();
        clients.clear();
        assert_echoes(&last.unwrap());
    });
    assert!(status.success(), "{status}");
}

#[test]
fn nodelay_and_keepalive_are_on_by_default() {
    let rig = Rig::new(ignore);
    let (_client, accepted) = rig.accept();
    let (_server, address) = listener();
    let connected = rig.order(move |cx| cx.connect(address));
    expect!(rig, Event::Connect(_));
    for stream in [accepted, connected] {
        rig.order(move |cx| cx.release(stream)).unwrap();
        let CloseReason::Released { socket, .. } = rig.closed(stream).reason else { panic!("not released") };
        let socket = socket2::Socket::from(socket);
        assert!(socket.tcp_nodelay().unwrap() && socket.keepalive().unwrap());
        #[cfg(target_os = "linux")]
        {
            let probing = socket.tcp_keepalive_interval().unwrap() * socket.tcp_keepalive_retries().unwrap();
            assert_eq!(socket.tcp_keepalive_time().unwrap() + probing, Duration::from_secs(120));
            assert_eq!(socket.tcp_user_timeout().unwrap(), None);
        }
    }
}
