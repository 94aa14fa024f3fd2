use super::*;

type Outcome = (Vec<Vec<u8>>, Option<ErrorKind>);

/// Feeds `input` in pieces of the sizes that `size` gives, then ends it.
fn split(framing: impl Framing, input: &[u8], mut size: impl FnMut() -> usize) -> Outcome {
    let mut framer = Framer::new(framing);
    let mut frames = Vec::new();
    let mut start = 0;
    let mut end = 0;
    while start < input.len() {
        let is_last = end == input.len();
        end = input.len().min(end + size());
        while start < end {
            match framer.cut(&input[start..end], is_last, &mut 0) {
                Ok(Some(frame)) => {
                    let (payload, len) = frame.into_parts();
                    frames.push(input[start..][payload].to_vec());
                    start += len;
                }
                Ok(None) => break,
                Err(error) => return (frames, Some(error.kind())),
            }
        }
    }
    (frames, None)
}

/// The outcome is the same whole, byte by byte, and in random pieces.
fn check(framing: impl Framing + Clone, input: &[u8], frames: &[&[u8]], error: Option<ErrorKind>) {
    let expected = (frames.iter().map(|frame| frame.to_vec()).collect(), error);
    let mut random = fastrand::Rng::with_seed(4);
    for most in [1, 2, 3, 5, 8, 13] {
        assert_eq!(split(framing.clone(), input, || random.usize(1..=most)), expected);
    }
    assert_eq!(split(framing, input, || input.len()), expected);
}

#[test]
fn lines_end_in_lf_crlf_or_eof() {
    check(Lines::new(9), b"a\nb\r\n\n\r\nc\rd\nlast", &[b"a", b"b", b"", b"", b"c\rd", b"last"], None);
}

#[test]
fn lines_that_require_an_ending_refuse_a_cut_one() {
    check(Lines::new(9).require_ending(), b"a\nb\r\n", &[b"a", b"b"], None);
    for input in [&b"a\nb"[..], b"a\nb\r"] {
        check(Lines::new(9).require_ending(), input, &[b"a"], Some(ErrorKind::Truncated));
    }
}

#[test]
fn a_line_limit_does_not_count_the_ending() {
    check(Lines::new(3), b"abc\nabc\r\nabc", &[b"abc", b"abc", b"abc"], None);
    for input in [&b"ok\nabcd\n"[..], b"ok\nabcd", b"ok\nabc\r\r\n"] {
        check(Lines::new(3), input, &[b"ok"], Some(ErrorKind::FrameTooLong));
    }
}

#[test]
fn length_prefixes_come_in_every_width_and_order() {
    check(LengthPrefix::new(9), b"\0\0\0\x02hi\0\0\0\0", &[b"hi", b""], None);
    check(LengthPrefix::new(9).width(2).little_endian(), b"\x02\0hi\x01\0!", &[b"hi", b"!"], None);
    for width in 1..=8 {
        for framing in [LengthPrefix::new(300).width(width), LengthPrefix::new(300).width(width).little_endian()] {
            let input = framing.encode([7; 200]).unwrap();
            check(framing, &input, &[&[7; 200]], None);
        }
    }
}

#[test]
fn a_length_over_the_limit_is_refused_from_its_prefix_alone() {
    check(LengthPrefix::new(9).width(8), &[0xff; 8], &[], Some(ErrorKind::FrameTooLong));
    check(LengthPrefix::new(usize::MAX).width(8), &[0xff; 9], &[], Some(ErrorKind::Truncated));
    let refusal = |framing: LengthPrefix, len| framing.prefix(len).err().unwrap().to_string();
    assert_eq!(refusal(LengthPrefix::new(9), 10), "frame of 10 bytes too long: the limit is 9 bytes");
    assert_eq!(refusal(LengthPrefix::new(999).width(1), 256), "frame of 256 bytes too long: the limit is 255 bytes");
}

#[test]
fn other_framings_report_truncation() {
    check(LengthPrefix::new(9), b"\0\0\0\x02h", &[], Some(ErrorKind::Truncated));
    check(Exactly::new(2, 2).unwrap(), b"aabbc", &[b"aa", b"bb"], Some(ErrorKind::Truncated));
}

#[test]
fn an_exact_size_is_checked() {
    assert_eq!(Exactly::new(3, 2).unwrap_err().kind(), ErrorKind::FrameTooLong);
    assert_eq!(Exactly::new(0, 2).unwrap_err().to_string(), "a frame cannot be exactly 0 bytes long");
}

#[derive(Clone)]
struct Custom(fn(&[u8], usize) -> Option<Frame>);

impl Framing for Custom {
    fn max_len(&self) -> usize {
        4
    }

    fn find(&mut self, input: &[u8], seen: usize) -> Result<Option<Frame>> {
        Ok(self.0(input, seen))
    }
}

#[test]
fn a_faulty_framing_is_an_error() {
    let invalid = Some(ErrorKind::Io(std::io::ErrorKind::InvalidInput));
    check(Custom(|_, _| None), b"endless", &[], Some(ErrorKind::FrameTooLong));
    check(Custom(|_, _| Some(Frame::new(0..0, 0))), b"x", &[], invalid);
    check(Custom(|_, _| Some(Frame::new(0..2, 1))), b"xx", &[], invalid);
    check(Custom(|_, _| panic!("oops")), b"x", &[], Some(ErrorKind::Panic));
}

#[test]
fn a_framing_is_shown_each_byte_as_new_only_once() {
    let one_new_byte = Custom(|input, seen| {
        assert_eq!(input.len() - seen, 1);
        (input.len() == 4).then(|| Frame::new(0..4, 4))
    });
    assert_eq!(split(one_new_byte, b"aaaabbbb", || 1), (vec![b"aaaa".to_vec(), b"bbbb".to_vec()], None));
}
