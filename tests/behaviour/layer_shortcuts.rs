//! The methods with which a layer saves work: reading in place, joining writes, and sharing an encoding.

use crate::prelude::*;
use maypole::Decoded;
use maypole::framing::{Frame, Lines};
use std::any::Any;
use std::cell::Cell;

/// Records of a length byte and a payload in the other letter case. A length of 255 is an error.
#[derive(Default)]
struct Records {
    joins: bool,
    key: Option<u64>,
    encoded: Cell<usize>,
}

fn flip_case(bytes: &mut [u8]) {
    for byte in bytes.iter_mut().filter(|byte| byte.is_ascii_alphabetic()) {
        *byte ^= 0x20;
    }
}

impl Layer for Records {
    fn decode(&mut self, _: &mut Link, input: &mut [u8]) -> Result<Decoded> {
        let Some(&len) = input.first() else { return Ok(Decoded::Consumed(0)) };
        let end = 1 + usize::from(len);
        match input.get_mut(1..end) {
            Some(payload) => flip_case(payload),
            None if len == 254 => return Ok(Decoded::Message(Frame::new(0..end, end))),
            None if len == 255 => return Err("a bad length".into()),
            None => return Ok(Decoded::Consumed(0)),
        }
        Ok(Decoded::Message(Frame::new(1..end, end)))
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        if data.ends_with(b"!") {
            return Err("cannot encode that".into());
        }
        self.encoded.set(self.encoded.get() + 1);
        for piece in data.chunks(200) {
            let mut record = [&[piece.len() as u8], piece].concat();
            flip_case(&mut record[1..]);
            link.send(&record);
        }
        Ok(())
    }

    fn joins_writes(&self) -> bool {
        self.joins
    }

    fn encoding_key(&self, tag: Option<&dyn Any>, _: &[u8]) -> Option<u64> {
        self.key.filter(|_| tag.is_none())
    }

    fn finish(&mut self, link: &mut Link, _: Ending) -> Result {
        Ok(link.send(b"."))
    }
}

fn accept(rig: &Rig, layer: Records) -> (TcpStream, StreamId) {
    let (client, stream) = rig.accept();
    rig.order(move |cx| cx.add_layer(stream, layer));
    (client, stream)
}

fn joining() -> Records {
    Records { joins: true, ..Records::default() }
}

#[test]
fn messages_that_are_read_in_place_arrive_one_by_one_however_they_are_split_or_paused() {
    let input = b"\x02hi\0\x05there";
    for split in 0..input.len() {
        let rig = Rig::new(|cx, event| {
            if let Event::Read(stream, _) = *event {
                cx.pause(stream);
            }
            Ok(())
        });
        let (mut client, stream) = accept(&rig, Records::default());
        client.set_nodelay(true).unwrap();
        rig.order(move |cx| cx.pause(stream));
        client.write_all(&input[..split]).unwrap();
        let mut rest = Some(&input[split..]);
        for (end, message) in [(3, "HI"), (4, ""), (10, "THERE")] {
            rig.order(move |cx| cx.resume(stream));
            if let Some(rest) = rest.take_if(|_| split < end) {
                rig.assert_quiet();
                client.write_all(rest).unwrap();
            }
            expect!(rig, Event::Read(_, data) if data == message.as_bytes());
        }
    }
}

#[test]
fn what_is_read_in_place_also_reaches_a_framing_or_a_further_layer() {
    let rig = Rig::new(ignore);
    let (mut client, stream) = accept(&rig, Records::default());
    rig.order(move |cx| cx.set_framing(stream, Lines::new(9)));
    client.write_all(b"\x02on\0\x04e\ntw\x02o\n").unwrap();
    expect!(rig, Event::Read(_, line) if line == b"ONE");
    expect!(rig, Event::Read(_, line) if line == b"TWO");

    let (mut client, stream) = accept(&rig, Records::default());
    rig.order(move |cx| cx.add_layer(stream, Records::default()));
    client.write_all(b"\x02\x03a\x04bc\x01d").unwrap();
    expect!(rig, Event::Read(_, data) if data == b"abc");
    expect!(rig, Event::Read(_, data) if data == b"d");
}

#[test]
fn a_frame_that_is_not_in_the_input_costs_only_its_stream() {
    let rig = Rig::new(ignore);
    let (mut client, stream) = accept(&rig, Records::default());
    client.write_all(&[254, 0]).unwrap();
    assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::Io(io::ErrorKind::InvalidInput)));
}

#[test]
fn a_joining_layer_gets_a_turns_writes_in_one_call_and_in_their_place() {
    let rig = Rig::new(ignore);
    let (client, stream) = rig.accept();
    let queued = rig.order(move |cx| {
        cx.write(stream, "plain");
        cx.add_layer(stream, joining());
        cx.write(stream, "a");
        cx.write(stream, "b");
        cx.write_tagged(stream, (), "c");
        cx.write(stream, "d");
        cx.add_layer(stream, Records::default());
        cx.write(stream, "e");
        cx.write(stream, "f");
        cx.queued(stream)
    });
    assert_eq!(queued, 15);
    assert_eq!(read_exactly(&client, 16), b"plain\x02AB\x01C\x05D\x01e\x01f");
    rig.order(move |cx| {
        cx.write(stream, "g");
        cx.close(stream);
    });
    assert_eq!(read_all(client), b"\x02\x01g\x01..");
}

#[test]
fn joined_writes_never_go_out_bare_and_are_counted_if_they_are_lost() {
    let rig = Rig::new(ignore);
    let (client, stream) = accept(&rig, joining());
    rig.order(move |cx| {
        cx.write(stream, "secret");
        cx.write(stream, "!");
    });
    assert_eq!(read_all(client), b"");
    let closed = rig.closed(stream);
    assert_eq!((error_kind(&closed), closed.discarded), (Some(ErrorKind::Custom), 7));
}

#[test]
fn a_joined_reply_goes_out_before_later_input_can_fail_the_layer() {
    let rig = Rig::new(echo);
    let (mut client, _) = accept(&rig, joining());
    client.write_all(b"\x02hi\xff").unwrap();
    assert_eq!(read_all(client), b"\x02hi");
}

#[test]
fn a_broadcast_is_encoded_once_for_each_key() {
    let rig = Rig::new(ignore);
    let keys = [Some(1), Some(1), Some(1), Some(2), Some(2), None, None];
    let (clients, streams): (Vec<_>, Vec<_>) =
        keys.into_iter().map(|key| accept(&rig, Records { key, ..Records::default() })).unzip();
    let encoded: Vec<_> = rig.order(move |cx| {
        for message in ["one", "two"] {
            for &stream in &streams {
                cx.write(stream, message);
            }
        }
        streams.iter().map(|&stream| cx.layer::<Records>(stream).unwrap().encoded.get()).collect()
    });
    assert_eq!(encoded, [2, 0, 0, 2, 0, 2, 2]);
    for client in clients {
        assert_eq!(read_exactly(&client, 8), b"\x03ONE\x03TWO");
    }
}

/// Doubles each byte in the loop's own buffer. It fails halfway at a `!`, and panics there at a `?`.
struct Doubling;

impl Layer for Doubling {
    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        link.send_with(3 * data.len(), |output| {
            for (pair, &byte) in output.chunks_mut(2).zip(data) {
                assert!(byte != b'?', "a bug in the layer");
                if byte == b'!' {
                    return Err("cannot encode that".into());
                }
                pair.fill(byte);
            }
            Ok(2 * data.len())
        })
    }
}

#[test]
fn output_that_a_layer_leaves_half_written_is_not_sent() {
    for bad in ["cd!", "cd?"] {
        let rig = Rig::new(ignore);
        let (client, stream) = rig.accept();
        let (other_client, other) = rig.accept();
        rig.order(move |cx| {
            cx.add_layer(stream, Doubling);
            cx.write(stream, "ab");
            cx.write(stream, bad);
            cx.write(other, "plain");
            cx.close(other);
        });
        let mut received = Vec::new();
        let end = io::Read::read_to_end(&mut &client, &mut received);
        // On Windows the reset can overtake the last bytes.
        assert!(if cfg!(windows) { b"aabb".starts_with(&received) } else { received == b"aabb" && end.is_err() });
        assert_eq!(read_all(other_client), b"plain");
    }
}

#[test]
fn streams_that_encode_into_one_buffer_each_get_their_own_bytes_in_order() {
    let rig = Rig::new(ignore);
    let (clients, streams): (Vec<_>, Vec<_>) = (0..3).map(|_| rig.accept()).unzip();
    let expected = rig.order(move |cx| {
        let mut random = fastrand::Rng::with_seed(6);
        let mut expected = vec![Vec::new(); 3];
        cx.add_layer(streams[0], Doubling);
        cx.add_layer(streams[1], Doubling);
        // Together they pass the size of that buffer. Some become large only once they are encoded.
        for _ in 0..400 {
            let data = vec![random.u8(b'a'..=b'c'); [0, 1, 1, 7, 5000, 8191, 8192, 20_000][random.usize(..8)]];
            for place in (0..3).filter(|_| random.u8(..4) > 0) {
                cx.write(streams[place], &data);
                expected[place].extend(data.repeat(if place < 2 { 2 } else { 1 }));
            }
        }
        streams.iter().for_each(|&stream| cx.close(stream));
        expected
    });
    for (client, expected) in clients.into_iter().zip(expected) {
        assert!(read_all(client) == expected);
    }
}
