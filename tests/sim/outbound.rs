//! Input that opens a connection for each line or item.

use crate::answering::Served;
use crate::prelude::*;
use crate::quic_rig::{Host, client_tls};
use std::task::Poll;

const DESCRIPTORS: usize = 256;
const LINES: usize = 2000;

/// The host `upstream` keeps each connection for `time`.
fn served(time: Duration, on_line: impl Fn(&mut Cx, StreamId, &[u8]) -> Result + 'static) -> Served {
    let mut served = Served::new(on_line);
    served.sim.limit_descriptors("server", DESCRIPTORS);
    served.sim.host("upstream", move |event_loop| {
        event_loop.spawn(Probe::new(move |cx, event| match *event {
            Event::Start => Ok(cx.listen("0.0.0.0:1").map(drop)?),
            Event::Accept(stream, _) => Ok(_ = cx.send_after(time, order(move |cx| cx.close(stream)))),
            _ => Ok(()),
        }));
    });
    served
}

fn connect(cx: &mut Cx, _: StreamId, _: &[u8]) -> Result {
    Ok(_ = cx.connect("upstream:1"))
}

fn assert_all_served(served: &mut Served, count: usize) {
    served.run_for(200 * SECOND);
    let closes = served.closes.borrow();
    assert_eq!(closes.iter().find(|close| *close != "closed"), None);
    assert_eq!(closes.len(), count);
}

#[test]
fn a_connection_for_each_line_stays_within_the_descriptors() {
    for time in [MS, 4 * SECOND] {
        for clients in [1, 4] {
            let mut served = served(time, connect);
            let _clients = Vec::from_iter((0..clients).map(|_| served.client("?\n".repeat(LINES / clients))));
            assert_all_served(&mut served, LINES);
        }
    }
}

#[test]
fn so_does_one_for_each_item_of_a_producer() {
    let mut served = served(SECOND, connect);
    let mut items = (0..LINES).map(|_| order(|cx| _ = cx.connect("upstream:1")));
    served.order(|cx| cx.spawn_producer(move |_| Poll::Ready(items.next())));
    assert_all_served(&mut served, LINES);
}

#[test]
fn connections_that_find_no_descriptor_wait_for_one() {
    for (time, clients) in [(20 * MS, 100), (12 * SECOND, 1)] {
        let mut served = served(time, connect);
        let _clients = Vec::from_iter((0..clients).map(|_| served.client("?\n".repeat(LINES / clients))));
        assert_all_served(&mut served, LINES);
    }
}

#[test]
fn sources_that_wait_their_turn_for_descriptors_stay_paused() {
    let started = Rc::new(Cell::new(0));
    let count = started.clone();
    let mut served = served(3 * SECOND, move |cx, stream, line| {
        count.update(|count| count + 1);
        connect(cx, stream, line)
    });
    let _clients = [(); 50].map(|()| served.client("?\n".repeat(LINES)));
    served.run_for(25 * SECOND);
    let under_way = started.get() - served.closes.borrow().len();
    // Each may have 16, and one more after each pause.
    assert!(under_way <= DESCRIPTORS + 50 * (16 + 5), "{under_way}");
}

#[test]
fn those_of_sources_with_few_do_not() {
    let mut served = served(SECOND, connect);
    served.sim.limit_descriptors("server", 5);
    let _client = served.client("?\n".repeat(4));
    served.run_for(SECOND / 2);
    assert!(served.closes.borrow()[0].contains("Too many open files"));
}

#[test]
fn clients_leave_descriptors_for_an_upstream() {
    let mut served = served(SECOND, connect);
    let clients = Vec::from_iter((0..DESCRIPTORS + 10).map(|_| served.client("")));
    served.run_for(SECOND);
    assert_eq!(served.sim.descriptors("server"), DESCRIPTORS - 8);
    clients[0].write("?\n".repeat(8));
    served.run_for(SECOND / 2);
    assert_eq!((served.sim.descriptors("server"), served.closes.take()), (DESCRIPTORS, vec![]));
}

#[test]
fn a_connection_counts_while_it_lingers() {
    let mut served = served(SECOND, |cx, _, line| {
        let stream = cx.connect("late:1");
        cx.write(stream, line);
        Ok(cx.close(stream))
    });
    served.sim.host("late", |event_loop| {
        event_loop.spawn(Probe::new(|cx, event| match *event {
            Event::Start => Ok(cx.listen("0.0.0.0:1").map(drop)?),
            Event::Accept(stream, _) => Ok(cx.pause(stream)),
            _ => Ok(()),
        }));
    });
    let _client = served.client("?\n".repeat(LINES));
    served.run_for(SECOND);
    assert_eq!(served.closes.borrow().len(), DESCRIPTORS / 2);
    assert_all_served(&mut served, LINES);
}

#[test]
fn look_ups_do_not_pile_up_where_descriptors_are_plenty() {
    let most = Rc::new(Cell::new(0));
    let shared = most.clone();
    let mut served = served(MS, move |cx, _, _| {
        cx.connect("upstream:2");
        Ok(shared.update(|most| cx.stats().streams.max(most)))
    });
    served.sim.limit_descriptors("server", usize::MAX);
    let _client = served.client("?\n".repeat(10_000));
    served.sim.run_until_quiet().unwrap();
    assert_eq!((most.get(), served.closes.borrow().len()), (8192 + 1, 10_000));
}

#[test]
fn a_tunnel_whose_connections_stay_open_is_held_up_once() {
    let mut served = served(1000 * SECOND, |cx, stream, line| {
        cx.write(stream, line);
        connect(cx, stream, line)
    });
    let tunnel = served.client("?\n".repeat(200));
    served.run_for(SECOND);
    assert_eq!(tunnel.take().len(), DESCRIPTORS / 2);

    // Others, with few connections, are not.
    let other = served.client("?\n".repeat(10));
    served.run_for(SECOND);
    assert_eq!(other.take().len(), 10);

    served.run_for(4 * SECOND);
    assert_eq!(tunnel.take().len(), 200 - DESCRIPTORS / 2);
}

#[test]
fn quic_connections_and_streams_pause_their_source_too() {
    let mut served = served(MS, |cx, _, _| Ok(_ = cx.connect_quic("quic:443", client_tls(), &QuicOptions::new())));
    let quic = Host::new(&mut served.sim, "quic", EventLoop::builder());
    quic.listen(&mut served.sim, QuicOptions::new());
    let _client = served.client("?\n".repeat(DESCRIPTORS));
    served.run_for(SECOND);
    assert_eq!((quic.all("connect").len(), served.closes.borrow().len()), (DESCRIPTORS / 2, 0));

    let connection = Rc::new(Cell::new(None));
    let shared = connection.clone();
    let mut served = self::served(MS, move |cx, _, _| Ok(_ = cx.open_quic_stream(shared.get().unwrap())?));
    connection.set(Some(served.order(|cx| cx.connect_quic("upstream:443", client_tls(), &QuicOptions::new()))));
    let _client = served.client("?\n".repeat(10_000));
    served.run_for(SECOND);
    assert_eq!(served.order(|cx| cx.stats().streams), 8192 + 2);
}
