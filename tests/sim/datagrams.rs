//! UDP, where the network can lose, repeat and reorder, and a send buffer can fill.

use crate::prelude::*;
use std::net::SocketAddr;

fn with_udp_echo(faults: Faults) -> Sim {
    let mut sim = Sim::new(1);
    sim.set_faults(faults);
    sim.host("server", |event_loop| {
        let echo = event_loop.spawn(maypole_handlers::Echo);
        event_loop.with(&echo, |_, cx| cx.bind_udp("127.0.0.1:7")).unwrap().unwrap();
    });
    sim
}

fn tester() -> SocketAddr {
    "10.0.0.1:9".parse().unwrap()
}

#[test]
fn each_fault_does_what_it_says_and_no_more() {
    let echoes = |faults| {
        let mut sim = with_udp_echo(faults);
        let client = sim.bind_udp(0);
        (0..200).for_each(|number| client.send_to("server:7", [number]));
        sim.run_until_quiet().unwrap();
        let heard: Vec<_> = client.take().into_iter().map(|(_, data)| data[0]).collect();
        (BTreeSet::from_iter(&heard).len() == 200, heard.windows(2).any(|pair| pair[0] == pair[1]), heard.is_sorted())
    };
    assert_eq!(echoes(Faults::none().latency(MS..=20 * MS)), (true, false, true));
    assert_eq!(echoes(Faults::none().lost_datagrams(0.1)), (false, false, true));
    assert_eq!(echoes(Faults::none().repeated_datagrams(0.1)), (true, true, true));
    assert_eq!(echoes(Faults::none().reordered_datagrams(0.1)), (true, false, false));
}

#[test]
fn under_all_faults_what_comes_back_is_whole() -> Result<(), Failure> {
    explore(0..50, |sim| {
        let builder = crate::watched::choose_builder(sim);
        sim.host_with("server", builder, |event_loop| {
            let (echo, options) = (event_loop.spawn(maypole_handlers::Echo), StreamOptions::new().send_buffer(KIB));
            event_loop
                .with(&echo, |_, cx| cx.bind_udp_with("[::]:7", &UdpOptions::new().stream(options)))
                .unwrap()
                .unwrap();
        });
        crate::watched::choose_faults(sim);
        let (client, bytes, sizes) = (sim.bind_udp(0), pattern(65_507), [0, 1, 1472, 65_507]);
        for _ in 0..100 {
            client.send_to("server:7", &bytes[..sizes[sim.random(0..4) as usize]]);
            let pause = sim.random(0..4) as u32;
            sim.run_for(pause * MS)?;
        }
        crate::watched::calm_down(sim)?;
        assert!(client.take().iter().all(|(_, data)| sizes.contains(&data.len()) && bytes.starts_with(data)));
        client.send_to("server:7", "still there?");
        sim.run_until_quiet()?;
        assert_eq!(client.take().len(), 1);
        crate::watched::shut_down(sim, "server")
    })
}

#[test]
fn a_full_queue_drops_datagrams_and_says_so_and_what_it_took_outlives_a_close() {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none().bandwidth(1_000_000));
    let receiver = sim.bind_udp(9);
    let log = add_probe(&mut sim, "sender", |cx, event| match event {
        Event::Start => {
            let options = UdpOptions::new().stream(StreamOptions::new().send_buffer(1).queue_limit(10_000));
            let socket = cx.bind_udp_with("0.0.0.0:0", &options).unwrap();
            (0..100).for_each(|number| cx.send_to(socket, tester(), [number; 1000]));
            cx.close(socket);
            Some(cx.queued(socket).to_string())
        }
        Event::Error(_, error) => Some(error.to_string()),
        _ => Some(event.name()),
    });
    sim.run_until_quiet().unwrap();
    assert!(receiver.take().into_iter().map(|(_, data)| data[0]).eq(0..11));
    let full = "cannot send a datagram of 1000 bytes to 10.0.0.1:9: the queue's limit is 10000 bytes";
    assert_eq!(*log.borrow(), [&["10640"][..], &[full; 16], &["close"]].concat());
}

#[test]
fn a_stream_that_feeds_a_slow_socket_is_paused_and_loses_nothing() {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none().bandwidth(1_000_000));
    sim.host("relay", |event_loop| {
        let mut socket = None;
        event_loop.spawn(Probe::new(move |cx, event| {
            match (event, socket) {
                (Event::Start, _) => socket = Some(cx.listen("0.0.0.0:1").and(cx.bind_udp("0.0.0.0:0"))?),
                (Event::Accept(stream, _), _) => cx.set_framing(*stream, framing::Exactly::new(1, 1)?),
                (Event::Read(_, byte), Some(socket)) => cx.send_to(socket, tester(), byte.repeat(1000)),
                _ => {}
            }
            Ok(assert!(socket.is_some_and(|socket| cx.queued(socket) < 66 * KIB)))
        }));
    });
    let (receiver, client) = (sim.bind_udp(9), sim.connect("relay:1"));
    client.write(pattern(3000));
    sim.run_until_quiet().unwrap();
    assert!(receiver.take().into_iter().map(|(_, data)| data[0]).eq(pattern(3000)));
}

#[test]
fn a_socket_reaches_no_other_family_and_from_loopback_no_other_host() {
    let routes = [
        ("127.0.0.1:0", "[::1]:9", false),
        ("0.0.0.0:0", "[::1]:9", false),
        ("[::1]:0", "127.0.0.1:9", false),
        ("127.0.0.1:0", "10.0.0.2:9", false),
        ("127.0.0.1:0", "127.0.0.1:9", true),
        ("0.0.0.0:0", "10.0.0.2:9", true),
        ("[::]:0", "10.0.0.2:9", true),
    ];
    for (from, to, is_reached) in routes {
        let (from, to): (SocketAddr, SocketAddr) = (from.parse().unwrap(), to.parse().unwrap());
        let mut sim = Sim::new(1);
        let listen = |cx: &mut Cx, event: &Event| match event {
            Event::Start => (cx.bind_udp("[::]:9").unwrap(), cx.listen("[::]:9").unwrap(), None).2,
            Event::Datagram(..) | Event::Accept(..) => Some(event.name()),
            _ => None,
        };
        let heard = [add_probe(&mut sim, "other", listen), add_probe(&mut sim, "server", listen)];
        crate::disks::on_server(&mut sim, |cx| {
            let socket = cx.bind_udp(from)?;
            cx.send_to(socket, to, "hello");
            Ok(cx.connect_with(to, &ConnectOptions::new().source(from)))
        });
        sim.run_until_quiet().unwrap();
        let heard = heard.map(|log| log.take()).concat();
        assert_eq!(heard.len(), if is_reached { 2 } else { 0 }, "from {from} to {to}: {heard:?}");
    }
}

#[test]
fn a_closed_port_is_reported_to_a_connected_socket_only() {
    let mut sim = Sim::new(1);
    let log = add_probe(&mut sim, "sender", |cx, event| match event {
        Event::Start => {
            let sockets = [(); 2].map(|()| cx.bind_udp("0.0.0.0:0").unwrap());
            cx.connect_udp(sockets[0], tester()).unwrap();
            (sockets.map(|socket| cx.send_to(socket, tester(), "hello")), None).1
        }
        Event::Error(_, error) => Some(error.to_string()),
        _ => None,
    });
    sim.run_until_quiet().unwrap();
    assert_eq!(*log.borrow(), ["a datagram did not reach 10.0.0.1:9: connection refused"]);
}

#[test]
fn a_broadcast_reaches_every_host_and_a_multicast_only_members() {
    let mut sim = Sim::new(1);
    let react: fn(&mut Cx, &Event) -> _ = |cx, event| match event {
        Event::Start => {
            let socket = cx.bind_udp("0.0.0.0:5").unwrap();
            if cx.bind_udp("10.0.0.2:0").is_ok() {
                cx.join_multicast(socket, [239, 0, 0, 1].into(), Interface::Any).unwrap();
            }
            None
        }
        Event::Datagram(_, _, data) => Some(String::from_utf8_lossy(data).into()),
        _ => None,
    };
    let ([member, outsider], sender) =
        (["member", "outsider"].map(|host| add_probe(&mut sim, host, react)), sim.bind_udp(0));
    sender.send_to("255.255.255.255:5", "all");
    sender.send_to("239.0.0.1:5", "group");
    sim.run_until_quiet().unwrap();
    assert_eq!((member.take(), outsider.take()), (vec!["all".into(), "group".into()], vec!["all".to_owned()]));
}

#[test]
fn a_wildcard_socket_learns_and_chooses_its_address() {
    let mut sim = Sim::new(1);
    let log = add_probe(&mut sim, "server", |cx, event| match *event {
        Event::Start => cx.bind_udp("[::]:7").err().map(|error| error.to_string()),
        Event::Datagram(socket, from, _) => {
            cx.send_to(socket, from, "answer");
            cx.send_from(socket, [192, 0, 2, 1].into(), from, "lost");
            cx.local_addr_for(socket, from).map(|asked| asked.to_string())
        }
        Event::Error(..) => Some("error".into()),
        _ => None,
    });
    let client = sim.bind_udp(9);
    sim.run_until_quiet().unwrap();
    client.send_to("server:7", "question");
    sim.run_until_quiet().unwrap();
    let server = std::net::SocketAddr::new(sim.ip("server"), 7);
    assert_eq!(*log.borrow(), [server.to_string(), "error".into()]);
    assert_eq!(client.take(), [(server, b"answer".to_vec())]);
}
