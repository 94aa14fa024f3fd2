//! UDP.

use crate::prelude::*;

fn bind(rig: &Rig) -> (StreamId, SocketAddr) {
    rig.order(|cx| cx.bind_udp(any_port()).and_then(|socket| Ok((socket, cx.local_addr(socket)?)))).unwrap()
}

#[test]
fn every_size_arrives_whole_and_comes_back() {
    let (rig, (client, client_address)) = (Rig::new(echo), udp_socket());
    let (_, address) = bind(&rig);
    for len in [0, 1, 1472, 65_507] {
        client.send_to(&pattern(len), address).unwrap();
        expect!(rig, Event::Datagram(_, from, data) if from == client_address && data == pattern(len));
        assert!(receive(&client) == pattern(len));
    }
    rig.assert_sleeps();
}

#[test]
fn an_adopted_socket_stays_connected() {
    let (rig, (socket, _), (client, to)) = (Rig::new(ignore), udp_socket(), udp_socket());
    socket.connect(to).unwrap();
    rig.order(|cx| cx.adopt_udp(socket, &UdpOptions::new()).map(|socket| cx.write(socket, "hello"))).unwrap();
    assert_eq!(receive(&client), b"hello");
}

#[test]
fn a_datagram_that_cannot_be_sent_is_an_error_that_says_why_and_the_next_goes() {
    let (rig, (client, to)) = (Rig::new(ignore), udp_socket());
    let (socket, _) = bind(&rig);
    rig.order(move |cx| {
        cx.send_to(socket, to, pattern(65_508));
        cx.write(socket, "to nobody");
        cx.send_to(socket, "[::1]:1".parse().unwrap(), "to another family");
        cx.send_to(socket, to, "fine");
    });
    let too_large =
        expect!(rig, Event::Error(_, error) if error.kind() == ErrorKind::FrameTooLong => error.to_string());
    assert_eq!(
        too_large,
        format!("cannot send a datagram of 65508 bytes to {to}: it is too large: the limit is 65507 bytes")
    );
    expect!(rig, Event::Error(ErrorOrigin::Stream(id), error) if id == socket && error.to_string().contains("not connected"));
    expect!(rig, Event::Error(_, error) if error.to_string().contains("17 bytes to [::1]:1"));
    assert_eq!(receive(&client), b"fine");
}

#[test]
fn after_a_sender_leaves_before_its_reply_the_next_is_served() {
    let rig = Rig::new(echo);
    let ((_, address), (client, _)) = (bind(&rig), udp_socket());
    for _ in 0..3 {
        rig.while_blocked(|| udp_socket().0.send_to(b"gone", address).unwrap());
        expect!(rig, Event::Datagram(..));
        client.send_to(b"here", address).unwrap();
        expect!(rig, Event::Datagram(..));
        assert_eq!(receive(&client), b"here");
    }
    rig.assert_quiet();
}

#[test]
fn a_connected_socket_hears_its_peer_alone() {
    let (rig, (peer, peer_address), (stranger, _)) = (Rig::new(ignore), udp_socket(), udp_socket());
    let (socket, address) = bind(&rig);
    rig.order(move |cx| cx.connect_udp(socket, peer_address)).unwrap();
    assert_eq!(rig.order(move |cx| cx.peer_addr(socket)).unwrap(), peer_address);
    stranger.send_to(b"stranger", address).unwrap();
    peer.send_to(b"peer", address).unwrap();
    expect!(rig, Event::Datagram(_, _, data) if data == b"peer");
    rig.order(move |cx| cx.write(socket, "answer"));
    assert_eq!(receive(&peer), b"answer");
}

#[test]
#[cfg_attr(maypole_test_wine, ignore = "Wine 8 does not pass an ICMP error on to `recv`")]
fn a_connected_socket_hears_of_a_closed_port_and_survives_it() {
    let (rig, (peer, peer_address), (stranger, _)) = (Rig::new(ignore), udp_socket(), udp_socket());
    let (socket, address) = bind(&rig);
    rig.order(move |cx| cx.connect_udp(socket, peer_address)).unwrap();
    // Bound still, so that no other test gets the port, and deaf to the loop.
    peer.connect(stranger.local_addr().unwrap()).unwrap();
    rig.order(move |cx| cx.write(socket, "lost"));
    expect!(rig, Event::Error(_, error) if error.kind() == ErrorKind::Io(io::ErrorKind::ConnectionRefused));
    peer.connect(address).unwrap();
    rig.order(move |cx| ["one", "", "two"].map(|data| cx.write(socket, data)));
    assert_eq!([(); 3].map(|()| receive(&peer)), [&b"one"[..], b"", b"two"]);
}

#[test]
fn an_error_from_on_datagram_goes_to_on_error_and_ends_nothing() {
    let rig = Rig::new(|_, event| if let Event::Datagram(..) = event { Err("bad".into()) } else { Ok(()) });
    let (one, other, (client, _)) = (bind(&rig), bind(&rig), udp_socket());
    for (socket, address) in [one, other, one] {
        client.send_to(b"x", address).unwrap();
        expect!(rig, Event::Datagram(..));
        let error = expect!(rig, Event::Error(ErrorOrigin::Stream(id), error) if id == socket => error);
        assert!(error.to_string().ends_with("on_datagram: bad"));
    }
}

#[test]
fn a_socket_pauses_resumes_and_closes_like_any_stream() {
    let (rig, (client, to)) = (Rig::with(EventLoop::builder().callback_share(1), ignore), udp_socket());
    let (socket, address) = bind(&rig);
    rig.order(move |cx| cx.pause(socket));
    (0..3).for_each(|number| _ = client.send_to(&[number], address).unwrap());
    rig.assert_sleeps();
    rig.assert_quiet();
    rig.order(move |cx| cx.resume(socket));
    (0..3).for_each(|number| expect!(rig, Event::Datagram(_, _, data) if data == [number]));
    rig.order(move |cx| (cx.send_to(socket, to, "last"), cx.close(socket)));
    assert!(matches!(rig.closed(socket).reason, CloseReason::Finished));
    assert_eq!(receive(&client), b"last");
}

#[test]
fn a_socket_on_ipv6_takes_an_ipv4_address() {
    let (rig, (client, to)) = (Rig::new(ignore), udp_socket());
    rig.order(move |cx| cx.bind_udp("[::ffff:127.0.0.1]:0").map(|socket| cx.send_to(socket, to, "hello"))).unwrap();
    assert_eq!(receive(&client), b"hello");
}

#[test]
fn what_needs_a_stream_of_bytes_is_refused() {
    let rig = Rig::new(ignore);
    let (socket, address) = bind(&rig);
    let in_use = rig.order(move |cx| cx.bind_udp(address)).unwrap_err();
    assert!(in_use.to_string().starts_with(&format!("cannot bind UDP to {address}: ")), "{in_use}");
    assert!(rig.order(move |cx| cx.release(socket).is_err() && cx.async_stream(socket).is_err()));
    rig.order(move |cx| cx.set_framing(socket, framing::Lines::new(10)));
    assert_eq!(rig.closed(socket).to_string(), "a UDP socket cannot take a framing");
}

#[test]
fn connecting_drops_what_strangers_had_sent_and_keeps_the_peers() {
    let (rig, (peer, peer_address), (stranger, _)) = (Rig::new(ignore), udp_socket(), udp_socket());
    let (socket, address) = bind(&rig);
    rig.order(move |cx| {
        stranger.send_to(b"stranger", address).and(peer.send_to(b"peer", address)).unwrap();
        cx.connect_udp(socket, peer_address).unwrap();
    });
    assert_eq!(expect!(rig, Event::Datagram(_, _, data) => data), b"peer");
}

#[test]
fn a_turns_datagrams_keep_their_order_sizes_and_peers() {
    let rig = Rig::new(ignore);
    let (socket, _) = bind(&rig);
    let peers = [udp_socket(), udp_socket()];
    let addresses = peers.each_ref().map(|(_, address)| *address);
    // Runs of one size, which the OS may be given as one, and all that ends such a run.
    let sizes = [[100; 70].as_slice(), &[40, 40, 100, 0, 0, 100, 101, 3000, 3000]].concat();
    let datagrams: Vec<_> =
        sizes.into_iter().zip(0..).map(|(size, number)| (number / 30 % 2, vec![number as u8; size])).collect();
    let to_send = datagrams.clone();
    rig.order(move |cx| {
        for (peer, bytes) in to_send {
            cx.send_to(socket, addresses[peer], bytes);
        }
    });
    for (peer, bytes) in datagrams {
        assert_eq!(receive(&peers[peer].0), bytes);
    }
}

#[test]
fn datagrams_that_arrive_together_are_delivered_singly_and_none_during_a_pause() {
    let rig = Rig::new(|cx, event| {
        if let Event::Datagram(socket, ..) = *event {
            cx.pause(socket);
        }
        Ok(())
    });
    let (receiver, address) = bind(&rig);
    let (sender, from) = bind(&rig);
    let datagrams: Vec<_> = (0..40).map(|number| vec![number; if number % 10 == 9 { 7 } else { 50 }]).collect();
    let to_send = datagrams.clone();
    rig.order(move |cx| {
        for bytes in to_send {
            cx.send_to(sender, address, bytes);
        }
    });
    for bytes in datagrams {
        expect!(rig, Event::Datagram(_, source, data) if source == from && data == bytes);
        rig.assert_quiet();
        rig.order(move |cx| cx.resume(receiver));
    }
    rig.assert_sleeps();
    assert_eq!(rig.order(|cx| cx.stats().bytes_buffered), 0);
}

#[test]
fn a_datagram_goes_out_even_if_its_socket_is_connected_elsewhere_or_aborted_in_the_same_turn() {
    let rig = Rig::new(ignore);
    let (socket, _) = bind(&rig);
    let (first, first_address) = udp_socket();
    let (second, second_address) = udp_socket();
    rig.order(move |cx| {
        cx.send_to(socket, first_address, "one");
        assert_eq!(cx.queued(socket), 0);
        cx.connect_udp(socket, second_address).unwrap();
        cx.write(socket, "two");
        cx.abort(socket);
    });
    assert_eq!([receive(&first), receive(&second)], [b"one", b"two"]);
    assert_eq!(rig.closed(socket).discarded, 0);
}

#[cfg(target_os = "linux")] // Only there is all of 127.0.0.0/8 local.
#[test]
fn a_wildcard_socket_answers_from_the_address_that_was_asked_now_or_later() {
    for wildcard in ["0.0.0.0:0", "[::]:0"] {
        let rig = Rig::new(echo);
        let socket = rig.order(move |cx| cx.bind_udp(wildcard)).unwrap();
        let port = rig.order(move |cx| cx.local_addr(socket)).unwrap().port();
        let at = move |last: u8| SocketAddr::from(([127, 0, 0, last], port));
        let clients = [2, 3].map(|last| (udp_socket().0, at(last)));
        let source = |client: &std::net::UdpSocket| client.recv_from(&mut [0; 9]).unwrap().1;
        // In one batch, and of one size.
        rig.while_blocked(|| [at(4), at(5), at(5)].map(|to| clients[0].0.send_to(b"x", to).unwrap()));
        assert_eq!([(); 3].map(|()| source(&clients[0].0)), [at(4), at(5), at(5)]);
        for (client, asked) in &clients {
            client.send_to(b"x", asked).unwrap();
            assert_eq!(source(client), *asked);
        }
        for (client, asked) in &clients {
            let peer = client.local_addr().unwrap();
            assert_eq!(rig.order(move |cx| cx.local_addr_for(socket, peer)), Some(*asked));
            rig.order(move |cx| {
                cx.send_to(socket, peer, "later");
                cx.send_from(socket, at(9).ip(), peer, "other");
            });
            assert_eq!([source(client), source(client)], [*asked, at(9)]);
        }
        // No answer can come from a broadcast address.
        clients[0].0.set_broadcast(true).unwrap();
        rig.while_blocked(|| {
            ["127.255.255.255", "127.0.0.6"].map(|ip| clients[0].0.send_to(b"x", (ip, port)).unwrap())
        });
        assert_eq!([(); 2].map(|()| source(&clients[0].0)), [at(1), at(6)]);

        rig.pending();
        let peer = clients[1].0.local_addr().unwrap();
        for foreign in ["192.0.2.1", "::1"] {
            rig.order(move |cx| cx.send_from(socket, foreign.parse().unwrap(), peer, "x"));
            expect!(rig, Event::Error(..));
        }
    }
}

#[test]
fn a_wildcard_socket_learns_where_it_was_asked_in_both_families() {
    let rig = Rig::new(echo);
    for (wildcard, asked) in [("0.0.0.0:0", "127.0.0.1"), ("[::]:0", "::1"), ("[::]:0", "127.0.0.1")] {
        // Wine 8 tells a socket for both families nothing about IPv4.
        let is_told = !cfg!(maypole_test_wine) || (wildcard, asked) != ("[::]:0", "127.0.0.1");
        let socket = rig.order(move |cx| cx.bind_udp(wildcard)).unwrap();
        let asked = SocketAddr::new(asked.parse().unwrap(), rig.order(move |cx| cx.local_addr(socket)).unwrap().port());
        let client = std::net::UdpSocket::bind((asked.ip(), 0)).unwrap();
        client.set_read_timeout(Some(PATIENCE)).and_then(|()| client.send_to(b"x", asked)).unwrap();
        let peer = expect!(rig, Event::Datagram(_, from, _) => from);
        assert!(!is_told || rig.order(move |cx| cx.local_addr_for(socket, peer)) == Some(asked));
        assert_eq!(client.recv_from(&mut [0; 9]).unwrap().1, asked);
    }
}
