//! Framings on a live stream. Each one's own rules are tested beside its code.

use crate::prelude::*;
use maypole::framing::{Exactly, LengthPrefix, Lines};

fn framed(framing: impl framing::Framing + Send, react: impl React + Send) -> (Rig, TcpStream, StreamId) {
    let rig = Rig::new(react);
    let (client, stream) = rig.accept();
    rig.order(move |cx| cx.set_framing(stream, framing));
    (rig, client, stream)
}

fn frame(rig: &Rig) -> Vec<u8> {
    expect!(rig, Event::Read(_, frame) => frame)
}

#[test]
fn frames_of_any_size_arrive_whole_however_the_input_is_cut() {
    let framing = LengthPrefix::new(MIB);
    let (rig, mut client, _) = framed(framing.clone(), ignore);
    let mut random = fastrand::Rng::with_seed(6);
    let frames: Vec<_> = (0..200).map(|n| pattern(random.usize(..[10, 1000, 300_000][n % 3]))).collect();
    let wire: Vec<_> = frames.iter().flat_map(|f| [framing.prefix(f.len()).unwrap().as_ref(), f].concat()).collect();
    let mut rest = &wire[..];
    while !rest.is_empty() {
        client.write_all(rest.split_off(..random.usize(1..=rest.len().min(50_000))).unwrap()).unwrap();
    }
    assert!(frames.iter().all(|expected| frame(&rig) == *expected));
}

#[test]
fn a_framing_changes_from_the_next_undelivered_byte() {
    let (rig, mut client, _) = framed(Lines::new(20), |cx: &mut Cx, event: &Event| {
        if let Event::Read(stream, data) = event {
            match &data[..] {
                b"body 5" => cx.set_framing(*stream, Exactly::new(5, 100)?),
                b"raw" => cx.clear_framing(*stream),
                b"a\nb\nc" => cx.set_framing(*stream, Lines::new(20)),
                _ => {}
            }
        }
        Ok(())
    });
    client.write_all(b"body 5\r\na\nb\ncraw\nx\ny").unwrap();
    assert_eq!([(); 4].map(|()| frame(&rig)), [&b"body 5"[..], b"a\nb\nc", b"raw", b"x\ny"]);
}

#[test]
fn a_framing_set_between_reads_applies_to_what_was_already_buffered() {
    let (rig, mut client, stream) = framed(Lines::new(20), ignore);
    client.write_all(b"line\npartial").unwrap();
    assert_eq!(frame(&rig), b"line");
    rig.order(move |cx| cx.clear_framing(stream));
    assert_eq!(frame(&rig), b"partial");
}

#[test]
fn a_bad_frame_can_be_answered_and_then_closes_the_stream() {
    let (rig, mut client, stream) = framed(Lines::new(4), |cx: &mut Cx, event: &Event| {
        if let Event::BadFrame(stream, error) = event {
            cx.write(*stream, error);
        }
        Ok(())
    });
    client.write_all(b"fine\nlonger\nunseen\n").unwrap();
    assert_eq!(read_all(client), b"line too long: the limit is 4 bytes");
    assert_eq!(frame(&rig), b"fine");
    expect!(rig, Event::BadFrame(..));
    assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::FrameTooLong));
}

#[test]
fn at_eof_a_last_line_is_delivered_and_another_frame_is_truncated() {
    let (rig, mut client, _) = framed(Lines::new(9), ignore);
    client.write_all(b"last").and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(frame(&rig), b"last");
    expect!(rig, Event::Eof(_));

    let (rig, mut client, stream) = framed(Exactly::new(9, 9).unwrap(), ignore);
    client.write_all(b"last").and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
    expect!(rig, Event::BadFrame(_, error) if error == "the input ended 4 bytes into a frame");
    assert_eq!(error_kind(&rig.closed(stream)), Some(ErrorKind::Truncated));
}

#[test]
fn a_line_cut_short_by_a_reset_is_not_delivered() {
    let (rig, mut client, stream) = framed(Lines::new(9), ignore);
    client.write_all(b"whole\nhal").unwrap();
    assert_eq!(frame(&rig), b"whole");
    // The write meets the reset first, which leaves the read to see what looks like EOF.
    rig.order(move |cx| (reset(client), cx.write(stream, pattern(MIB))));
    assert!(rig.closed(stream).error().is_some());
}

#[test]
fn pausing_holds_back_frames_that_were_already_read() {
    let (rig, mut client, stream) = framed(Lines::new(9), |cx: &mut Cx, event: &Event| {
        if let Event::Read(stream, _) = *event {
            cx.pause(stream);
        }
        Ok(())
    });
    client.write_all(b"1\n2\n3").and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
    for expected in [b"1", b"2", b"3"] {
        assert_eq!(frame(&rig), expected);
        rig.assert_quiet();
        rig.order(move |cx| cx.resume(stream));
    }
    expect!(rig, Event::Eof(_));
}

#[test]
fn a_stream_of_tiny_frames_takes_only_its_share_of_a_turn() {
    let rig = Rig::with(EventLoop::builder().callback_share(10), ignore);
    let ((mut flood, flooder), (mut quiet, _)) = (rig.accept(), rig.accept());
    rig.order(move |cx| cx.set_framing(flooder, Lines::new(9)));
    rig.while_blocked(|| (flood.write_all(&[b'\n'; 5000]).unwrap(), quiet.write_all(b"x").unwrap()));
    let order: Vec<_> = (0..5001).map(|_| expect!(rig, Event::Read(stream, _) => stream)).collect();
    assert!(order.iter().position(|&stream| stream != flooder).unwrap() <= 20);
}
