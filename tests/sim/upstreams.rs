//! The hard limit of an outbound connection whose peer does not read.

use crate::answering::{Served, reply_from_job};
use crate::prelude::*;

const LEN: usize = 2 * MIB;
const WRITES: usize = 40;

/// `on_line` gets the upstream. Returns its other end too.
fn with_upstream(on_line: fn(&mut Cx, StreamId) -> Result) -> (Served, Peer) {
    let shared = Rc::new(Cell::new(None));
    let upstream = shared.clone();
    let mut served = Served::new(move |cx, _, _| on_line(cx, upstream.get().unwrap()));
    let listener = served.sim.listen(1);
    shared.set(Some(served.order(|cx| {
        let upstream = cx.connect("tester:1");
        cx.set_framing(upstream, framing::Lines::new(KIB));
        upstream
    })));
    served.run_for(SECOND);
    let reader = listener.accept().unwrap();
    reader.pause();
    (served, reader)
}

fn write(cx: &mut Cx, upstream: StreamId) -> Result {
    Ok(cx.write(upstream, vec![0; LEN]))
}

fn write_from_job(cx: &mut Cx, upstream: StreamId) -> Result {
    reply_from_job(cx, upstream, LEN)
}

#[test]
fn neither_many_sources_at_once_nor_the_results_of_one_overflow_it() {
    for (clients, (mut served, reader)) in [(WRITES, with_upstream(write)), (1, with_upstream(write_from_job))] {
        let _clients = Vec::from_iter((0..clients).map(|_| served.client("?\n".repeat(WRITES / clients))));
        served.run_for(10 * SECOND);
        reader.resume();
        served.sim.run_until_quiet().unwrap();
        assert_eq!(reader.take().len(), WRITES * LEN);
    }
}

#[test]
fn its_sources_take_turns_to_fill_it() {
    let shared = Rc::new(Cell::new(None));
    let upstream = shared.clone();
    let mut served = Served::new(move |cx, _, line| Ok(cx.write(upstream.get().unwrap(), line.repeat(KIB))));
    served.sim.set_faults(Faults::none().bandwidth(1_000_000).buffers(16 * KIB..=16 * KIB));
    let listener = served.sim.listen(1);
    shared.set(Some(served.order(|cx| cx.connect("tester:1"))));
    served.run_for(SECOND);
    let reader = listener.accept().unwrap();
    let _clients = ["a\n", "b\n", "c\n", "d\n"].map(|line| served.client(line.repeat(10_000)));
    served.run_for(5 * SECOND);
    let sent = reader.take();
    let shares = b"abcd".map(|name| 100 * sent.iter().filter(|&&byte| byte == name).count() / sent.len());
    assert!(shares.iter().all(|share| (20..=30).contains(share)), "{shares:?}");
}

#[track_caller]
fn assert_overflowed(served: &Served) {
    assert!(served.closes.borrow().iter().any(|close| close.contains("fell too far behind")));
}

#[test]
fn sources_that_keep_coming_do() {
    let (mut served, _reader) = with_upstream(write);
    for _ in 0..WRITES {
        let _client = served.client("?\n");
        served.run_for(SECOND);
    }
    assert_overflowed(&served);
}

#[test]
fn so_do_the_results_of_its_own_input_which_nothing_pauses() {
    let (mut served, reader) = with_upstream(write_from_job);
    reader.write("?\n".repeat(WRITES));
    served.run_for(SECOND);
    assert_overflowed(&served);
}
