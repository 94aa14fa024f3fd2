//! A system that lacks socket options, as old kernels, emulators and sandboxes do.

use crate::prelude::*;

/// From now on, `setsockopt` fails on this thread and those that it starts.
#[allow(unsafe_code)]
fn refuse_all_options(error: i32) {
    let step = |code: u32, skip_if_not: u8, value: u32| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_not,
        k: value,
    };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_setsockopt as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | error as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the filter, which is valid for its length.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &raw const filter), 0);
    }
}

#[test]
fn tcp_udp_and_quic_work_without_any_option_but_one_that_changes_what_they_do() {
    for error in [libc::ENOPROTOOPT, libc::EOPNOTSUPP, libc::EINVAL] {
        let rig = Rig::new(|cx, event| match event {
            Event::Datagram(socket, from, data) => Ok(cx.send_to(*socket, *from, data)),
            _ => echo(cx, event),
        });
        rig.order(move |_| refuse_all_options(error));
        assert_echoes(&connect(rig.listen()));

        let bound = rig.order(|cx| cx.bind_udp(any_port()).and_then(|socket| cx.local_addr(socket)));
        let (client, _) = udp_socket();
        client.send_to(b"ping", bound.unwrap()).unwrap();
        assert_eq!(receive(&client), b"ping");

        let tls = Certificates::default().server();
        rig.order(|cx| cx.listen_quic(any_port(), tls, &QuicOptions::new())).unwrap();
        rig.order(|cx| cx.bind_udp_with(any_port(), &UdpOptions::new().broadcast(true))).unwrap_err();
    }
}
