//! Every framing finds the same frames however its input is split, and they lie within the input.

#![no_main]

#[path = "../../examples/key_value/resp.rs"]
mod resp;

use maypole::framing::{Exactly, Frame, Framing, LengthPrefix, Lines};
use maypole_handlers::http::{MOST_HEADERS, RequestHead, httparse};

/// Calls it as the loop does. Returns the payloads, and whether the input was refused after them.
fn cut(mut framing: Box<dyn Framing>, mut input: &[u8], piece: usize) -> (Vec<&[u8]>, bool) {
    let (mut payloads, mut seen, mut arrived) = (Vec::new(), 0, 0usize);
    while !input.is_empty() {
        if seen == arrived {
            arrived = input.len().min(arrived.saturating_add(piece));
        }
        let found = match seen == input.len() {
            true => framing.find_last(input).map(Some),
            false => framing.find(&input[..arrived], seen),
        };
        match found.map(|frame| frame.map(Frame::into_parts)) {
            Ok(None) if arrived <= framing.max_len() => seen = arrived,
            Ok(Some((payload, len))) if len <= framing.max_len() => {
                assert!((1..=arrived).contains(&len));
                payloads.push(&input[..len][payload]);
                (input, seen, arrived) = (&input[len..], 0, arrived - len);
            }
            _ => return (payloads, true),
        }
    }
    (payloads, false)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let &[kind, limit, width, piece, ref input @ ..] = data else { return };
    let limit = if limit == u8::MAX { usize::MAX } else { limit.into() };
    let prefix = || LengthPrefix::new(limit).width(usize::from(width % 8) + 1);
    let framing = || -> Box<dyn Framing> {
        match kind % 6 {
            0 => Box::new(Lines::new(limit)),
            1 => Box::new(prefix()),
            2 => Box::new(prefix().little_endian()),
            3 => Box::new(Exactly::new(limit.max(1), usize::MAX).unwrap()),
            4 => Box::new(RequestHead::new()),
            _ => Box::new(resp::Commands::default()),
        }
    };
    let whole = cut(framing(), input, usize::MAX);
    assert_eq!(cut(framing(), input, usize::from(piece % 32) + 1), whole);
    for payload in whole.0 {
        match kind % 6 {
            0 => assert!(payload.len() <= limit && !payload.contains(&b'\n')),
            1 | 2 => assert!(prefix().prefix(payload.len()).is_ok()),
            3 => assert_eq!(payload.len(), limit.max(1)),
            4 => assert!(
                httparse::Request::new(&mut [httparse::EMPTY_HEADER; MOST_HEADERS])
                    .parse(payload)
                    .unwrap()
                    .is_complete()
            ),
            // A typed line may have an open quote.
            _ => assert!(resp::words(payload).is_ok() || !payload.starts_with(b"*")),
        }
    }
});
