//! permessage-deflate, against the examples of RFC 7692 and a plain inflater.

use crate::prelude::*;
use crate::websocket::{BINARY, CLOSE, MORE, PING, TEXT, consent, echo_in_kind, knock, masked, next_frame, request};
use flate2::{Compress, Decompress, FlushCompress, FlushDecompress};
use maypole_handlers::websocket::{Compression, Options, WebSocket};

const COMPRESSED: u8 = 0x40;
const HELLO: &[u8] = b"\xf2\x48\xcd\xc9\xc9\x07\x00";
/// The same word once more, as a reference to the earlier message.
const HELLO_AGAIN: &[u8] = b"\xf2\x00\x11\x00\x00";

fn header(value: &str) -> String {
    format!("Sec-WebSocket-Extensions: {value}\r\n")
}

/// Also returns the server's answer to the offer.
fn offer(rig: &Rig, options: Options, offer: &str) -> (TcpStream, StreamId, Option<String>) {
    let (client, stream, head) = knock(rig, options, &request(&header(offer)));
    expect!(rig, Event::Handshake(_));
    (client, stream, head.lines().find_map(|line| line.strip_prefix("sec-websocket-extensions: ")).map(Into::into))
}

fn with(compression: Compression) -> Options {
    Options::new().compression(compression)
}

fn deflate(message: &[u8]) -> Vec<u8> {
    let mut output = Vec::with_capacity(message.len() + 100);
    Compress::new(Default::default(), false).compress_vec(message, &mut output, FlushCompress::Sync).unwrap();
    output.truncate(output.len() - 4);
    output
}

fn inflate(inflater: &mut Decompress, payload: &[u8]) -> Vec<u8> {
    let mut output = Vec::with_capacity(MIB);
    inflater.decompress_vec(&[payload, b"\0\0\xff\xff"].concat(), &mut output, FlushDecompress::Sync).unwrap();
    output
}

#[test]
fn a_server_takes_the_first_offer_that_it_understands() {
    const NAME: &str = "permessage-deflate";
    let with_context = [
        ("permessage-deflate; client_max_window_bits", Some("")),
        ("Permessage-Deflate ;server_max_window_bits = \"10\"", Some("; server_max_window_bits=10")),
        ("other; a=\"x, permessage-deflate, y\"", None),
        (
            "permessage-deflate; odd, permessage-deflate; server_no_context_takeover",
            Some("; server_no_context_takeover"),
        ),
        ("permessage-deflate; server_max_window_bits", None),
        ("permessage-deflate; server_max_window_bits=7", None),
        ("permessage-deflate; server_max_window_bits=010", None),
        ("permessage-deflate; client_max_window_bits=16", None),
        ("permessage-deflate; client_no_context_takeover=9", None),
        ("permessage-deflate; client_no_context_takeover; client_no_context_takeover", None),
    ];
    let rig = Rig::new(ignore);
    let mut clients = Vec::new();
    let mut answer_to = |options, text| {
        let (client, _, answer) = offer(&rig, options, text);
        clients.push(client);
        answer
    };
    for (text, parameters) in with_context {
        let expected = parameters.map(|parameters| format!("{NAME}{parameters}"));
        assert_eq!(answer_to(with(Compression::WithContext), text), expected, "{text}");
    }
    let per_message = format!("{NAME}; server_no_context_takeover; client_no_context_takeover");
    assert_eq!(answer_to(with(Compression::PerMessage), NAME), Some(per_message));
    assert_eq!(answer_to(Options::new(), NAME), None);
}

#[test]
fn a_client_refuses_an_answer_to_what_it_did_not_offer() {
    let cases = [
        (Options::new(), "permessage-deflate"),
        (Options::new(), "other"),
        (with(Compression::PerMessage), "permessage-deflate, other"),
        (with(Compression::PerMessage), "permessage-deflate, permessage-deflate"),
        (with(Compression::PerMessage), "permessage-deflate; client_max_window_bits"),
        (with(Compression::PerMessage), "permessage-deflate; odd"),
    ];
    for (options, answer) in cases {
        let (rig, _server, stream, _) = consent(options, &header(answer));
        let closed = rig.closed(stream);
        assert_eq!(error_kind(&closed), Some(ErrorKind::Protocol));
        assert!(closed.to_string().contains("an extension that was not offered"), "{closed}");
    }
}

#[test]
fn every_form_of_a_compressed_message_is_read_however_it_is_split() {
    let messages = [
        masked(TEXT | COMPRESSED, HELLO),
        masked(TEXT | COMPRESSED, HELLO_AGAIN),
        [masked(TEXT & MORE | COMPRESSED, &HELLO[..3]), masked(PING, ""), masked(0x80, &HELLO[3..])].concat(),
        // A stored block; one that is marked as the last, and a reference across it; two blocks.
        masked(TEXT | COMPRESSED, b"\x00\x05\x00\xfa\xffHello\x00"),
        masked(TEXT | COMPRESSED, b"\xf3\x48\xcd\xc9\xc9\x07\x00\x00"),
        masked(TEXT | COMPRESSED, HELLO_AGAIN),
        masked(TEXT | COMPRESSED, b"\xf2\x48\x05\x00\x00\x00\xff\xff\xca\xc9\xc9\x07\x00"),
        // "He" in a block that is marked as the last, and then "llo".
        masked(TEXT | COMPRESSED, b"\x01\x02\x00\xfd\xffHe\xca\xc9\xc9\x07\x00"),
        masked(TEXT | COMPRESSED, HELLO_AGAIN),
        masked(TEXT, "Hello"),
    ];
    for piece in [1, 7, KIB] {
        let rig = Rig::new(ignore);
        let (mut client, ..) = offer(&rig, with(Compression::WithContext), "permessage-deflate");
        client.set_nodelay(true).unwrap();
        let mut events = Vec::new();
        for piece in [&messages.concat(), &masked(BINARY | COMPRESSED, [0])[..]].concat().chunks(piece) {
            client.write_all(piece).unwrap();
            events.extend(rig.pending());
        }
        events.extend((events.len()..=messages.len()).map(|_| rig.next()));
        assert!(matches!(events.pop(), Some(Event::Read(_, message)) if message.is_empty()));
        assert!(
            events.iter().all(|event| matches!(event, Event::Read(_, message) if message == b"Hello")),
            "{events:?}"
        );
    }
}

#[test]
fn the_limit_is_on_the_inflated_size_and_holds_before_the_message_ends() {
    let options = with(Compression::PerMessage).message_limit(10_000);
    let rig = Rig::new(ignore);
    let (mut client, stream, _) = offer(&rig, options, "permessage-deflate");
    client.write_all(&masked(BINARY | COMPRESSED, deflate(&[0; 10_000]))).unwrap();
    expect!(rig, Event::Read(_, message) if message == [0; 10_000]);
    client.write_all(&masked(BINARY & MORE | COMPRESSED, deflate(&[0; 10_001]))).unwrap();
    assert_eq!(next_frame(&client), (CLOSE, 1009u16.to_be_bytes().into()));
    assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::FrameTooLong));
}

#[test]
fn a_peer_that_breaks_a_rule_of_compression_gets_the_code_for_it() {
    let cases = [
        (masked(BINARY | COMPRESSED, [0xff; 4]), 1007),
        (masked(TEXT | COMPRESSED, deflate(b"\xff")), 1007),
        // A stored block that is cut short, and nothing but last blocks.
        (masked(BINARY | COMPRESSED, b"\x00\x09\x00\xf6\xffHello"), 1007),
        (masked(BINARY | COMPRESSED, [3, 0].repeat(50)), 1007),
        // No context was agreed, so this could only refer to another connection's message.
        (masked(BINARY | COMPRESSED, HELLO_AGAIN), 1007),
        (masked(PING | COMPRESSED, [0]), 1002),
        ([masked(TEXT & MORE | COMPRESSED, ""), masked(0x80 | COMPRESSED, HELLO)].concat(), 1002),
    ];
    for (wire, code) in cases {
        let rig = Rig::new(ignore);
        let (mut client, ..) = offer(&rig, with(Compression::PerMessage), "permessage-deflate");
        client.write_all(&[masked(TEXT | COMPRESSED, HELLO), wire.clone()].concat()).unwrap();
        assert_eq!(rig.read(5), b"Hello");
        assert_eq!(next_frame(&client), (CLOSE, u16::to_be_bytes(code).into()), "{wire:?}");
    }
}

#[test]
fn a_broadcast_is_compressed_as_each_member_agreed() {
    let text = "the same words again, ".repeat(5);
    let rig = Rig::new(ignore);
    let members = [
        offer(&rig, with(Compression::PerMessage), "permessage-deflate"),
        offer(&rig, with(Compression::PerMessage), "permessage-deflate"),
        offer(&rig, with(Compression::PerMessage), "permessage-deflate; server_max_window_bits=8"),
        offer(&rig, with(Compression::PerMessage), "other"),
        offer(&rig, with(Compression::WithContext), "permessage-deflate"),
    ];
    let streams = members.each_ref().map(|(_, stream, _)| *stream);
    let message = text.clone();
    rig.order(move |cx| {
        for stream in [streams, streams].concat() {
            cx.write(stream, &message);
        }
    });
    let frames = members.each_ref().map(|(client, ..)| [next_frame(client), next_frame(client)]);
    for (first, payload) in frames[..2].iter().flatten() {
        assert_eq!((*first, inflate(&mut Decompress::new(false), payload)), (BINARY | COMPRESSED, text.clone().into()));
    }
    assert!(frames[2..4].iter().flatten().all(|frame| *frame == (BINARY, text.clone().into())));
    let mut inflater = Decompress::new(false);
    assert!(frames[4].iter().all(|(_, payload)| inflate(&mut inflater, payload) == text.as_bytes()));
    assert!(frames[4][1].1.len() < frames[4][0].1.len() / 2);
}

#[test]
fn both_ends_work_together_in_every_setting() {
    let mut random = fastrand::Rng::with_seed(1);
    let noise: Vec<_> = std::iter::repeat_with(|| random.u8(..)).take(200 * KIB).collect();
    let messages =
        [vec![], b"short".to_vec(), vec![7; MIB], noise.clone(), vec![], noise[..KIB].to_vec(), vec![7; 100]];
    let settings = [Compression::PerMessage, Compression::WithContext];
    for (at_server, at_client) in settings.into_iter().flat_map(|one| settings.map(|other| (one, other))) {
        let server = Rig::new(echo_in_kind);
        let client = Rig::new(ignore);
        let address = server.listen_with(ListenOptions::new().layer(move || WebSocket::server(with(at_server))));
        let options = ConnectOptions::new().layer(move || WebSocket::client("here", "/", with(at_client)));
        let to_send = messages.clone();
        client.order(move |cx| {
            let stream = cx.connect_with(address, &options);
            for message in to_send {
                cx.write(stream, message);
            }
        });
        expect!(client, Event::Connect(_));
        expect!(client, Event::Handshake(_));
        for message in &messages {
            expect!(client, Event::Read(_, echoed) if echoed == *message);
        }
        let stats = client.order(|cx| cx.stats());
        assert!(stats.bytes_written < 250 * 1024 && stats.bytes_read < 250 * 1024, "{stats:?}");
    }
}

#[test]
fn what_is_inflated_counts_against_a_turns_limit() {
    let (report, turns) = mpsc::channel();
    let rig = Rig::with(EventLoop::builder().read_share(10_000), move |cx, event| {
        if let Event::Read(..) = event {
            report.send(cx.stats().turns)?;
        }
        Ok(())
    });
    let (mut client, ..) = offer(&rig, with(Compression::PerMessage), "permessage-deflate");
    client.write_all(&masked(BINARY | COMPRESSED, deflate(&[0; 20_000])).repeat(5)).unwrap();
    let turns = [(); 5].map(|()| turns.recv_timeout(PATIENCE).unwrap());
    assert!(turns.is_sorted_by(|earlier, later| earlier < later), "{turns:?}");
}
