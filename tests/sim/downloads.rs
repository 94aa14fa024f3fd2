//! A reply that `on_write` continues is finished, or ends in a reset.

use crate::answering::after;
use crate::prelude::*;

const ROWS: usize = 100;
const ROW: usize = 8 * KIB;

/// How the next row gets written.
type Fetch = fn(&mut Cx, StreamId);

fn write_row(stream: StreamId) -> Order {
    order(move |cx| cx.write(stream, [b'x'; ROW]))
}

const FETCHES: [Fetch; 3] = [
    |cx, stream| cx.write(stream, [b'x'; ROW]),
    |cx, stream| _ = cx.spawn_job(|| (), move |_| write_row(stream)).unwrap(),
    |cx, stream| _ = after(cx, 10 * MS, write_row(stream)),
];

/// Each client's first line starts its download.
struct Rows(Fetch);

impl Handler<Order> for Rows {
    fn on_accept(&mut self, cx: &mut Cx, stream: StreamId, _: ListenerId) -> Result {
        cx.set_state(stream, 0..ROWS);
        Ok(cx.set_framing(stream, framing::Lines::new(10)))
    }

    fn on_read(&mut self, cx: &mut Cx, stream: StreamId, _: &[u8]) -> Result {
        self.on_write(cx, stream)
    }

    fn on_write(&mut self, cx: &mut Cx, stream: StreamId) -> Result {
        if cx.state_mut::<std::ops::Range<usize>>(stream).and_then(Iterator::next).is_some() {
            self.0(cx, stream);
        }
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Cx, Order(code): Order) -> Result {
        Ok(code(cx))
    }
}

/// With a client whose download has begun.
fn begin(fetch: Fetch, is_paused: bool) -> (Sim, Peer) {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none().buffers(16 * KIB..=16 * KIB).job_time(10 * MS..=10 * MS).latency(MS..=MS));
    sim.host("server", move |event_loop| {
        let rows = event_loop.spawn(Rows(fetch));
        event_loop.with(&rows, |_, cx| cx.listen("0.0.0.0:7")).unwrap().unwrap();
    });
    let client = sim.connect("server:7");
    client.write("go\n");
    if is_paused {
        client.pause();
    }
    sim.run_for(if is_paused { SECOND } else { 45 * MS }).unwrap();
    (sim, client)
}

fn shut_down(sim: &mut Sim) {
    sim.with("server", |event_loop| event_loop.shutdown_handle().shutdown()).unwrap();
}

#[track_caller]
fn assert_cut_short(client: &Peer) {
    assert!(client.take().len() < ROWS * ROW);
    assert_eq!((client.has_eof(), client.error()), (false, Some(io::ErrorKind::ConnectionReset)));
}

#[test]
fn a_shutdown_waits_for_it_whatever_fetches_the_rows() {
    for fetch in FETCHES {
        let (mut sim, client) = begin(fetch, false);
        shut_down(&mut sim);
        sim.run_for(3 * SECOND).unwrap();
        assert_eq!((client.take().len(), client.has_eof()), (ROWS * ROW, true));
    }
}

#[test]
fn a_shutdown_that_cannot_wait_for_it_resets_it() {
    let (mut sim, client) = begin(|cx, stream| _ = after(cx, 43 * MS, write_row(stream)), false);
    shut_down(&mut sim);
    sim.run_for(6 * SECOND).unwrap();
    assert_cut_short(&client);
}

#[test]
fn a_bad_frame_resets_it_unless_it_has_ended() {
    for fetch in FETCHES {
        for is_paused in [false, true] {
            let (mut sim, client) = begin(fetch, is_paused);
            client.write("a line that is too long\n");
            sim.run_for(10 * MS).unwrap();
            client.resume();
            sim.run_for(SECOND).unwrap();
            assert_cut_short(&client);
        }
        let (mut sim, client) = begin(fetch, false);
        sim.run_for(3 * SECOND).unwrap();
        client.write("a line that is too long\n");
        sim.run_for(SECOND).unwrap();
        assert_eq!((client.take().len(), client.has_eof()), (ROWS * ROW, true));
    }
}
