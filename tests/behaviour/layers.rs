//! Stream layers, with a toy protocol that has a handshake, records and a goodbye.

use crate::prelude::*;
use maypole::framing::Lines;

/// Each side sends `H`, then records of a length byte and a payload, then a zero byte.
#[derive(Default)]
struct Records {
    greeted: bool,
}

impl Layer for Records {
    fn start(&mut self, link: &mut Link) -> Result {
        link.send(b"H");
        Ok(())
    }

    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        match (self.greeted, input) {
            (_, []) => return Ok(0),
            (false, [b'H', ..]) => self.greeted = true,
            (false, [b'!', ..]) => panic!("a bug in the layer"),
            (false, _) => {
                link.send(b"ALERT");
                return Err("bad greeting".into());
            }
            (true, [0, ..]) => link.end_input(),
            (true, [len, rest @ ..]) => {
                let Some(payload) = rest.get(..usize::from(*len)) else { return Ok(0) };
                link.deliver(payload);
                return Ok(1 + payload.len());
            }
        }
        Ok(1)
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        data.chunks(255).for_each(|piece| link.send(&[&[piece.len() as u8], piece].concat()));
        Ok(())
    }

    fn write_tagged(&mut self, link: &mut Link, tag: &dyn std::any::Any, data: &[u8]) -> Result {
        self.write(link, &data.repeat(*tag.downcast_ref().unwrap_or(&1)))
    }

    fn is_ready(&self) -> bool {
        self.greeted
    }

    fn finish(&mut self, link: &mut Link, _: Ending) -> Result {
        link.send(&[0]);
        Ok(())
    }
}

fn layered(react: impl React + Send) -> (Rig, TcpStream, StreamId) {
    let rig = Rig::new(react);
    let (client, stream) = rig.accept();
    rig.order(move |cx| cx.add_layer(stream, Records::default()));
    assert_eq!(read_exactly(&client, 1), b"H");
    (rig, client, stream)
}

#[test]
fn an_unchanged_handler_runs_over_a_layer_one_record_at_a_time() {
    let (rig, mut client, stream) = layered(echo);
    client.write_all(b"H\x02hi\x05there\0").unwrap();
    assert_eq!(read_all(&client), b"\x02hi\x05there\0");
    expect!(rig, Event::Handshake(_));
    expect!(rig, Event::Read(_, data) if data == b"hi");
    expect!(rig, Event::Read(_, data) if data == b"there");
    expect!(rig, Event::Eof(_));
    assert!(rig.closed(stream).error().is_none());
}

#[test]
fn a_layer_added_mid_stream_takes_the_bytes_already_read() {
    let rig = Rig::new(|cx, event| {
        match event {
            Event::Accept(stream, _) => cx.set_framing(*stream, Lines::new(9)),
            Event::Read(stream, line) if line == b"upgrade" => {
                cx.write(*stream, "plain ");
                cx.add_layer(*stream, Records::default());
                cx.write(*stream, "wrapped");
            }
            _ => echo(cx, event)?,
        }
        Ok(())
    });
    let (mut client, _) = rig.accept();
    client.write_all(b"upgrade\nH\x02on\x05e\ntwo\0").unwrap();
    assert_eq!(read_all(client), b"plain H\x07wrapped\x03one\x03two\0");
}

#[test]
fn writes_wait_for_the_handshake_even_on_a_paused_or_closing_stream() {
    for closes in [false, true] {
        let (rig, mut client, stream) = layered(ignore);
        let queued = rig.order(move |cx| {
            cx.pause(stream);
            cx.write(stream, "early");
            if closes {
                cx.close(stream)
            } else {
                cx.shutdown_write(stream)
            }
            (cx.queued(stream), cx.layer::<Records>(stream).unwrap().greeted)
        });
        assert_eq!(queued, (5, false));
        rig.assert_sleeps();
        client.write_all(b"H\x01x").unwrap();
        assert_eq!(read_all(client), b"\x05early\0");
        assert!(!rig.pending().iter().any(|event| matches!(event, Event::Read(..))));
    }
}

#[test]
fn stacked_layers_carry_a_large_transfer_between_two_loops() {
    let stack = |cx: &mut Cx, stream| (0..2).for_each(|_| cx.add_layer(stream, Records::default()));
    let server = Rig::new(move |cx, event| match *event {
        Event::Accept(stream, _) => Ok(stack(cx, stream)),
        _ => echo(cx, event),
    });
    let (client, address) = (Rig::new(ignore), server.listen());
    let stream = client.order(move |cx| {
        let stream = cx.connect(address);
        stack(cx, stream);
        cx.write(stream, pattern(4 * MIB));
        cx.shutdown_write(stream);
        stream
    });
    expect!(client, Event::Connect(_));
    expect!(client, Event::Handshake(_));
    assert!(client.read(4 * MIB) == pattern(4 * MIB));
    expect!(client, Event::Eof(_));
    assert!(client.closed(stream).error().is_none());
}

#[test]
fn a_layers_failure_sends_its_alert_and_costs_only_its_stream() {
    let cases: [(&[u8], &[u8], _); 3] =
        [(b"?", b"ALERT", ErrorKind::Custom), (b"!", b"", ErrorKind::Panic), (b"H\x09cut", b"", ErrorKind::Truncated)];
    for (input, answer, kind) in cases {
        let (rig, mut client, stream) = layered(ignore);
        client.write_all(input).and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
        assert_eq!(read_all(client), answer);
        if input[0] == b'H' {
            expect!(rig, Event::Handshake(_));
        }
        assert_eq!(error_kind(&rig.closed(stream)), Some(kind));
        rig.assert_quiet();
    }
}

#[test]
fn a_peer_that_leaves_during_the_handshake_fails_the_writes_that_waited() {
    let (rig, client, stream) = layered(ignore);
    rig.order(move |cx| (cx.write(stream, "early"), cx.close(stream)));
    drop(client);
    let closed = rig.closed(stream);
    assert_eq!((error_kind(&closed), closed.discarded), (Some(ErrorKind::Truncated), 5));
}

#[test]
fn a_half_close_with_nothing_written_waits_for_the_handshake() {
    let (rig, mut client, stream) = layered(ignore);
    rig.order(move |cx| (cx.pause(stream), cx.shutdown_write(stream)));
    rig.assert_quiet();
    client.set_nonblocking(true).unwrap();
    assert_eq!(client.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
    client.set_nonblocking(false).and_then(|()| client.write_all(b"H")).unwrap();
    assert_eq!(read_all(client), b"\0");
    expect!(rig, Event::Handshake(_));
}

#[test]
fn a_tagged_write_keeps_its_place_behind_a_handshake_and_a_reader() {
    let (rig, mut client, stream) = layered(ignore);
    rig.order(move |cx| {
        cx.write_tagged(stream, 2usize, "a");
        cx.write_from(stream, &b"b"[..]);
        cx.write_tagged(stream, 3usize, "c");
        cx.write_tagged(stream, "unknown", "d");
        cx.close(stream);
    });
    client.write_all(b"H").unwrap();
    assert_eq!(read_all(client), b"\x02aa\x01b\x03ccc\x01d\0");
}

#[test]
fn the_layers_under_one_that_fails_say_goodbye() {
    let (rig, mut client, stream) = layered(ignore);
    rig.order(move |cx| cx.add_layer(stream, Records::default()));
    client.write_all(b"H\x01?").unwrap();
    assert_eq!(read_all(client), b"\x01H\x05ALERT\0");
}

#[test]
fn a_listeners_layers_come_with_a_dealt_stream_and_a_panic_in_making_one_sends_nothing() {
    let greet = |cx: &mut Cx, event: &Event| match *event {
        Event::Accept(stream, _) => Ok((cx.write(stream, "hi"), cx.close(stream)).1),
        _ => Ok(()),
    };
    let (dealer, heir) = (Rig::new(greet), Rig::new(greet));
    let mut client =
        connect(dealer.listen_with(ListenOptions::new().layer(Records::default).deal_to([heir.address.clone()])));
    client.write_all(b"H").unwrap();
    assert_eq!(read_all(client), b"H\x02hi\0");

    let client = connect(dealer.listen_with(ListenOptions::new().layer(|| -> Records { panic!("no layer") })));
    assert_eq!(read_all(client), b"");
    let closed = dealer.closed(expect!(dealer, Event::Accept(stream, _) => stream));
    assert_eq!(closed.to_string(), "making a layer panicked: no layer");
}

#[test]
fn a_layer_says_nothing_until_its_stream_has_connected() {
    let (rig, (_socket, address)) = (Rig::new(ignore), refusing_port());
    let stream = rig.order(move |cx| cx.connect_with(address, &ConnectOptions::new().layer(Records::default)));
    assert_eq!(rig.closed(stream).discarded, 0);
}

#[test]
fn what_a_future_has_written_never_goes_out_bare_when_a_layer_fails() {
    use futures_util::{AsyncWriteExt, FutureExt};
    struct Broken;
    impl Layer for Broken {
        fn start(&mut self, _: &mut Link) -> Result {
            Err("broken".into())
        }
        fn read(&mut self, _: &mut Link, _: &[u8]) -> Result<usize> {
            Ok(0)
        }
        fn write(&mut self, _: &mut Link, _: &[u8]) -> Result {
            Ok(())
        }
    }
    // The write waits in the bridge while the connect finishes, and the layer starts.
    let (rig, (server, address)) = (Rig::with(EventLoop::builder().callback_share(1), ignore), listener());
    let (stream, peer) = rig.order(move |cx| {
        let stream = cx.connect_with(address, &ConnectOptions::new().layer(|| Broken));
        let mut bridged = cx.async_stream(stream).unwrap();
        bridged.write_all(b"secret").now_or_never().unwrap().unwrap();
        cx.set_state(stream, bridged);
        (stream, patient(server.accept().unwrap().0))
    });
    assert_eq!(read_all(peer), b"");
    assert_eq!(rig.closed(stream).discarded, 6);
}

#[test]
fn a_paused_stream_hears_of_its_handshake_with_the_smallest_share() {
    let rig = Rig::with(EventLoop::builder().callback_share(1), ignore);
    let (mut client, stream) = rig.accept();
    assert!(
        rig.order(move |cx| (cx.add_layer(stream, Records::default()), cx.pause(stream), cx.is_handshaking(stream)).2)
    );
    client.write_all(b"H").unwrap();
    expect!(rig, Event::Handshake(_));
    assert!(!rig.order(move |cx| cx.is_handshaking(stream)));
}

#[test]
fn what_a_layer_delivers_at_its_start_is_not_its_input() {
    struct Banner;
    impl Layer for Banner {
        fn start(&mut self, link: &mut Link) -> Result {
            Ok(link.deliver(b"hi"))
        }
        fn read(&mut self, _: &mut Link, input: &[u8]) -> Result<usize> {
            Ok(input.len())
        }
        fn write(&mut self, _: &mut Link, _: &[u8]) -> Result {
            Ok(())
        }
    }
    let rig = Rig::new(ignore);
    let (_client, stream) = rig.accept();
    rig.order(move |cx| cx.add_layer(stream, Banner));
    assert_eq!(rig.read(2), b"hi");
}

#[test]
fn a_closing_stream_finishes_its_handshake_for_a_reader_that_has_given_nothing_yet() {
    let (rig, mut client, stream) = layered(ignore);
    let (reader, mut source) = io::pipe().unwrap();
    rig.order(move |cx| {
        cx.write_from(stream, reader);
        cx.close(stream);
    });
    client.write_all(b"H").unwrap();
    wait_until(|| rig.order(move |cx| cx.layer::<Records>(stream).unwrap().greeted));
    source.write_all(b"late").unwrap();
    drop(source);
    assert_eq!(read_all(client), b"\x04late\0");
}
