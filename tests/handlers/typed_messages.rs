//! Serde messages on a stream.

use crate::prelude::*;
use maypole_handlers::{JsonLines, Postcard};
use serde::{Deserialize, Serialize};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Sum {
    Number(i32),
    Add(Box<Sum>, Box<Sum>),
}

impl Sum {
    fn value(&self) -> i32 {
        match self {
            Self::Number(number) => *number,
            Self::Add(a, b) => a.value() + b.value(),
        }
    }
}

/// What a calculator answers to `input`, which it gets `piece` bytes at a time, and why it closes.
fn ask_in_json(input: &[u8], piece: usize) -> (String, Option<ErrorKind>) {
    let json = JsonLines::new(10_000);
    let rig = Rig::new(move |cx, event| match event {
        Event::Accept(stream, _) => Ok(cx.set_framing(*stream, json.clone())),
        Event::Read(stream, line) => Ok(cx.write(*stream, json.encode(&json.decode::<Sum>(line)?.value())?)),
        Event::BadFrame(stream, error) => Ok(cx.write(*stream, error)),
        _ => echo(cx, event),
    });
    exchange(&rig, input, piece)
}

fn exchange(rig: &Rig, input: &[u8], piece: usize) -> (String, Option<ErrorKind>) {
    let mut client = connect(rig.listen());
    for piece in input.chunks(piece) {
        client.write_all(piece).unwrap();
        rig.order(|_| ());
    }
    client.shutdown(Shutdown::Write).unwrap();
    let answers = String::from_utf8(read_all(client)).unwrap();
    loop {
        if let Event::Close(_, closed) = rig.next() {
            return (answers, error_kind(&closed));
        }
    }
}

#[test]
fn json_lines_as_people_type_them_give_the_same_messages() {
    let typed = "\u{feff}{\"Number\":1}\r\n\r\n  \n\t{\"Add\": [{\"Number\":2}, {\"Number\":3}]} \n\n\r\n";
    for input in [typed, typed.trim_end()] {
        for piece in [1, 1000] {
            assert_eq!(ask_in_json(input.as_bytes(), piece), ("1\n5\n".into(), None));
        }
    }
    // They count against no limit, since a peer may send them to keep the connection alive.
    let padded = "\n".repeat(100_000) + "{\"Number\":7}";
    assert_eq!(ask_in_json(padded.as_bytes(), 30_000), ("7\n".into(), None));
}

#[test]
fn a_byte_order_mark_before_a_blank_line_or_alone_is_no_message() {
    for (input, answers) in [("\u{feff}\r\n{\"Number\":1}\r\n\u{feff} \n", "1\n"), ("\u{feff}", "")] {
        for piece in [1, 2, 1000] {
            assert_eq!(ask_in_json(input.as_bytes(), piece), (answers.into(), None));
        }
    }
}

#[test]
fn a_float_comes_back_from_json_as_it_was() {
    let codec = JsonLines::new(100);
    let mut random = fastrand::Rng::with_seed(1);
    for number in (0..1000).map(|_| 1000.0 * random.f64()) {
        assert_eq!(codec.decode::<f64>(&codec.encode(&number).unwrap()).unwrap().to_bits(), number.to_bits());
    }
}

#[test]
fn a_bad_json_message_arrives_in_on_bad_frame_after_the_good_ones() {
    let nested = "{\"Add\":[".repeat(1000);
    let long_name = format!("\"{}\"", "x".repeat(5000));
    let cases = [
        ("{\"Number\":\"one\"}", "expected i32"),
        ("{\"Number\":1} 2", "trailing characters"),
        ("\"\\u001b[2J\\nforged\"", "unknown variant `\\u{1b}[2J\\nforged`"),
        (&nested, "recursion limit"),
        (&long_name, "xxx..."),
    ];
    for (line, complaint) in cases {
        let (answers, kind) = ask_in_json(format!("{{\"Number\":1}}\n{line}\n{{\"Number\":2}}\n").as_bytes(), 100_000);
        assert_eq!(kind, Some(ErrorKind::BadMessage));
        let error = answers.strip_prefix("1\nbad JSON message: ").unwrap();
        assert!(error.contains(complaint) && !error.contains('\n') && error.len() < 300, "{error}");
    }
    assert_eq!(ask_in_json(&[b'1'; 10_003], 100_000).1, Some(ErrorKind::FrameTooLong));
}

#[test]
fn large_arrays_are_not_taken_for_deep_nesting() {
    type Chunks = Vec<Option<(i32, [[[u16; 24]; 24]; 24])>>;
    let chunks: Chunks = vec![Some((-1, [[[7; 24]; 24]; 24])); 2];
    let postcard = Postcard::new(MIB);
    assert!(postcard.decode::<Chunks>(&postcard.encode(&chunks).unwrap()[4..]).unwrap() == chunks);
}

#[test]
fn postcard_frames_are_decoded_and_bad_ones_arrive_in_on_bad_frame() {
    let postcard = Postcard::new(MIB);
    let good = postcard.encode(&Sum::Add(Sum::Number(2).into(), Sum::Number(-5).into())).unwrap();
    assert_eq!(good, [0, 0, 0, 5, 1, 0, 4, 0, 9]);
    let nested = [&(500_000u32).to_be_bytes()[..], &[1; 500_000]].concat();
    let cases: [(&[u8], _, _); 6] = [
        (&[], "", None),
        (&[0, 0, 0, 1, 7], "bad postcard message: ", Some(ErrorKind::BadMessage)),
        (&[0, 0, 0, 3, 0, 2, 2], "bad postcard message: 1 of its 3 bytes are left over", Some(ErrorKind::BadMessage)),
        (&nested, "bad postcard message: it nests too deeply", Some(ErrorKind::BadMessage)),
        (&[0, 0, 0, 2, 0], "the input ended 5 bytes into a frame", Some(ErrorKind::Truncated)),
        (&[9, 0, 0, 0], "frame of 150994944 bytes too long", Some(ErrorKind::FrameTooLong)),
    ];
    for (rest, complaint, expected) in cases {
        let postcard = postcard.clone();
        let rig = Rig::new(move |cx, event| match event {
            Event::Accept(stream, _) => Ok(cx.set_framing(*stream, postcard.clone())),
            Event::Read(stream, frame) => Ok(cx.write(*stream, format!("{} ", postcard.decode::<Sum>(frame)?.value()))),
            Event::BadFrame(stream, error) => Ok(cx.write(*stream, error)),
            _ => echo(cx, event),
        });
        let (answers, kind) = exchange(&rig, &[&good[..], rest].concat(), MIB);
        assert!(answers.starts_with(&format!("-3 {complaint}")), "{answers}");
        assert_eq!(kind, expected);
    }
}

#[test]
fn a_message_over_the_limit_is_not_encoded() {
    assert_eq!(JsonLines::new(6).encode("a\nb").unwrap(), b"\"a\\nb\"\n");
    assert_eq!(JsonLines::new(5).encode("a\nb").unwrap_err().kind(), ErrorKind::FrameTooLong);
    assert_eq!(Postcard::new(3).encode("abc").unwrap_err().kind(), ErrorKind::FrameTooLong);
}

#[test]
fn postcard_refuses_more_elements_than_a_message_can_hold_wherever_they_are() {
    #[derive(Debug, Deserialize, PartialEq)]
    struct Empty;
    #[derive(Debug, Deserialize, PartialEq)]
    enum Nested {
        Newtype(Option<Box<Nested>>),
        Tuple(u8, Vec<Empty>),
        Struct { map: std::collections::BTreeMap<(), ()> },
        Many(Vec<Vec<()>>),
    }
    let postcard = Postcard::new(KIB);
    let billions = b"\xff\xff\xff\xff\x7f";
    let thousand_times_200 = [&b"\x03\xc8\x01"[..], &b"\xe8\x07".repeat(200)].concat();
    for message in [[&b"\0\x01\x01\x07"[..], billions].concat(), [&b"\x02"[..], billions].concat(), thousand_times_200]
    {
        let refusal = postcard.decode::<Nested>(&message).unwrap_err();
        assert_eq!(refusal.to_string(), format!("bad postcard message: it has over {} elements", message.len() + 1024));
    }
    assert_eq!(postcard.decode::<Nested>(b"\x01\x07\x02").unwrap(), Nested::Tuple(7, vec![Empty, Empty]));
    let full = vec![(1u8, [(); 32]); 1000];
    assert_eq!(postcard.decode::<Vec<(u8, [(); 32])>>(&postcard.encode(&full).unwrap()[4..]).unwrap(), full);
}
