//! Broadcast and multicast, in a network namespace that nothing can leave.

use crate::prelude::*;
use std::net::{IpAddr, Ipv4Addr};
use std::process::Command;

const LOOPBACK_INDEX: u32 = 1;

fn own_network() -> Command {
    let set_up = "ip link set lo up multicast on && ip -6 route add local ff00::/8 dev lo table local";
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "sh", "-c", &format!("{set_up} && exec \"$0\" \"$@\"")]);
    command.arg(std::env::current_exe().unwrap());
    command
}

#[test]
#[ignore = "needs unshare and ip; scripts/test-platforms runs it"]
fn a_broadcast_needs_its_option_and_reaches_every_socket_on_the_port() {
    let status = in_process_of(own_network(), || {
        let (rig, everyone) = (Rig::new(ignore), "127.255.255.255:9000".parse().unwrap());
        let bind = |at: &'static str, options: UdpOptions| rig.order(move |cx| cx.bind_udp_with(at, &options)).unwrap();
        let hearers = [(); 2].map(|()| bind("0.0.0.0:9000", UdpOptions::new().share_port(true)));
        let [mute, loud] = [false, true].map(|may| bind("127.0.0.1:0", UdpOptions::new().broadcast(may)));
        rig.order(move |cx| cx.send_to(mute, everyone, "refused"));
        expect!(rig, Event::Error(_, error) if error.kind() == ErrorKind::Io(io::ErrorKind::PermissionDenied));
        rig.order(move |cx| cx.send_to(loud, everyone, "hello"));
        let mut heard = [(); 2].map(|()| expect!(rig, Event::Datagram(socket, _, data) if data == b"hello" => socket));
        heard.sort();
        assert_eq!(heard, hearers);
    });
    assert!(status.success());
}

#[test]
#[ignore = "needs unshare and ip; scripts/test-platforms runs it"]
fn a_multicast_reaches_only_those_in_its_group() {
    let status = in_process_of(own_network(), || {
        let v4 = ("0.0.0.0:9000", "239.1.2.3", Interface::Address(Ipv4Addr::LOCALHOST));
        for (at, group, interface) in [v4, ("[::]:9000", "ff05::123", Interface::Index(LOOPBACK_INDEX))] {
            let (rig, group) = (Rig::new(ignore), group.parse::<IpAddr>().unwrap());
            let options = UdpOptions::new().share_port(true).multicast_interface(interface);
            let [first, second] = rig.order(move |cx| [(); 2].map(|()| cx.bind_udp_with(at, &options).unwrap()));
            for (member, outsider) in [(first, second), (second, first)] {
                rig.order(move |cx| cx.join_multicast(member, group, interface)).unwrap();
                rig.order(move |cx| cx.send_to(outsider, (group, 9000).into(), "hello"));
                expect!(rig, Event::Datagram(socket, _, data) if socket == member && data == b"hello");
                rig.assert_quiet();
                rig.order(move |cx| cx.leave_multicast(member, group, interface)).unwrap();
            }
            let error = rig.order(move |cx| cx.leave_multicast(first, group, interface)).unwrap_err();
            assert!(error.to_string().starts_with(&format!("cannot leave {group}: ")), "{error}");
        }
    });
    assert!(status.success());
}
