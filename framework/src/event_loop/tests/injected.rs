//! What the loop does about errors that only other systems give, or only under strain.

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::id::StreamId;
use crate::driver::os::inject::{self, Call};
use crate::event_loop::EventLoop;
use crate::runtime::context::Context;
use crate::runtime::handle::Handle;
use crate::runtime::handler::{ErrorOrigin, Handler};
use crate::stream::Closed;
use crate::stream::ListenOptions;
use crate::sync::reply::Reply;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

#[derive(Default)]
struct Echo {
    closes: Vec<String>,
    errors: Vec<String>,
    datagrams: usize,
}

impl Handler for Echo {
    fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
        cx.write(stream, data);
        if data == b"bye" {
            cx.close(stream);
        }
        Ok(())
    }

    fn on_datagram(&mut self, cx: &mut Context, socket: StreamId, from: SocketAddr, data: &[u8]) -> Result {
        self.datagrams += 1;
        cx.send_to(socket, from, data);
        Ok(())
    }

    fn on_close(&mut self, _: &mut Context, _: StreamId, closed: Closed) -> Result {
        self.closes.push(closed.to_string());
        Ok(())
    }

    fn on_error(&mut self, _: &mut Context, _: ErrorOrigin, error: Error) -> Result {
        self.errors.push(error.to_string());
        Ok(())
    }
}

fn run_until(event_loop: &mut EventLoop, echo: &Handle<Echo>, is_done: impl Fn(&Echo, &mut Context) -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !event_loop.with(echo, |echo, cx| is_done(echo, cx)).unwrap() {
        assert!(Instant::now() < deadline);
        event_loop.run_until(Instant::now() + Duration::from_millis(1)).unwrap();
    }
    assert!(inject::is_used_up());
    assert_eq!(event_loop.with(echo, |echo, _| echo.errors.join("\n")).unwrap(), "");
}

/// A client that has sent `request` and finished is served in full, though `call` fails with `code`.
fn assert_served(request: &[u8], call: Call, code: i32) {
    let mut event_loop = EventLoop::new().unwrap();
    let echo = event_loop.spawn(Echo::default());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    // The options of its connections are set one by one, as on macOS.
    event_loop.with(&echo, |_, cx| cx.adopt_listener(listener, &ListenOptions::new())).unwrap().unwrap();
    client.write_all(request).unwrap();
    if call != Call::Shutdown {
        client.shutdown(Shutdown::Write).unwrap();
    }
    inject::fail_next(call, code);
    run_until(&mut event_loop, &echo, |echo, _| !echo.closes.is_empty());
    assert_eq!(event_loop.with(&echo, |echo, _| echo.closes.clone()).unwrap(), ["closed"]);
    let mut answer = vec![0; request.len()];
    client.read_exact(&mut answer).unwrap();
    assert!(answer == request);
}

#[test]
fn a_client_whose_socket_takes_no_options_is_served() {
    assert_served(b"hello", Call::Configure, libc::EINVAL);
}

#[test]
fn a_shutdown_that_finds_the_peer_gone_is_no_error() {
    assert_served(b"bye", Call::Shutdown, libc::ENOTCONN);
}

#[test]
fn a_send_that_finds_no_buffers_is_tried_again() {
    for request in [&b"small"[..], &[7; 20_000]] {
        assert_served(request, Call::Send, libc::ENOBUFS);
    }
    let mut event_loop = EventLoop::new().unwrap();
    let echo = event_loop.spawn(Echo::default());
    let bind = |cx: &mut Context| cx.bind_udp("127.0.0.1:0").and_then(|socket| cx.local_addr(socket));
    let server = event_loop.with(&echo, |_, cx| bind(cx)).unwrap().unwrap();
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    client.send_to(b"ping", server).unwrap();
    inject::fail_next(Call::Send, libc::ENOBUFS);
    run_until(&mut event_loop, &echo, |echo, cx| echo.datagrams == 1 && cx.stats().bytes_written == 4);
    assert_eq!(client.recv(&mut [0; 8]).unwrap(), 4);
}

#[cfg(target_os = "linux")] // Only its `accept` passes these on.
#[test]
fn the_network_errors_of_a_new_connection_do_not_stop_the_listener() {
    use libc::{EHOSTDOWN, EHOSTUNREACH, ENETDOWN, ENETUNREACH, ENONET, ENOPROTOOPT, EOPNOTSUPP, EPROTO};
    for code in [ENETDOWN, EPROTO, ENOPROTOOPT, EHOSTDOWN, ENONET, EHOSTUNREACH, EOPNOTSUPP, ENETUNREACH] {
        assert_served(b"hello", Call::Accept, code);
    }
}

struct Stuck;

impl Handler<Reply<()>> for Stuck {
    fn mailbox_limit(&self) -> usize {
        2
    }
}

#[test]
fn an_ask_that_has_timed_out_leaves_no_waker_behind() {
    let mut event_loop = EventLoop::new().unwrap();
    let address = event_loop.spawn(Stuck).address();
    let asker = address.clone();
    let asks = move || {
        (0..10).map(|_| asker.ask(|reply| reply, Duration::from_millis(1)).unwrap_err().kind()).collect::<Vec<_>>()
    };
    assert_eq!(std::thread::spawn(asks).join().unwrap(), [ErrorKind::ReplyTimeout; 10]);
    assert_eq!(address.shared().waiters(), 0);
}
