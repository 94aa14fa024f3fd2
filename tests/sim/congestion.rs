//! Backpressure through handlers that pass plain messages on to an upstream, or to a slow handler.

use crate::answering::{Answering, Served, reply, reply_from_job};
use crate::prelude::*;

/// Five times the hard limit, at a MiB for each line.
const LINES: usize = 320;

/// Gets a client's line as a message, with the two upstreams.
type Route = fn(&mut Cx, [StreamId; 2], &[u8]) -> Result;

struct Rig {
    served: Served,
    readers: [Peer; 2],
}

/// Each line passes `hops` handlers before the one that has the upstreams. Their readers do not read yet.
fn rig(hops: usize, route: Route) -> Rig {
    let chain = Rc::new(RefCell::new(None::<(Vec<Address<Order>>, [StreamId; 2])>));
    let shared = chain.clone();
    let mut served = Served::new(move |_, _, line| {
        let (chain, upstreams) = shared.borrow().clone().unwrap();
        let line = line.to_vec();
        Ok(pass_on(chain, order(move |cx| route(cx, upstreams, &line).unwrap())))
    });
    let listeners = [1, 2].map(|port| served.sim.listen(port));
    *chain.borrow_mut() = Some(served.order(|cx| {
        let upstreams = ["tester:1", "tester:2"].map(|to| cx.connect(to));
        upstreams.iter().for_each(|&upstream| cx.set_framing(upstream, framing::Lines::new(KIB)));
        (Vec::from_iter((0..=hops).map(|_| cx.spawn(Answering::worker()).address())), upstreams)
    }));
    served.run_for(SECOND);
    let readers = listeners.map(|listener| listener.accept().unwrap());
    readers.iter().for_each(Peer::pause);
    Rig { served, readers }
}

fn pass_on(mut chain: Vec<Address<Order>>, last: Order) {
    let next = chain.pop().unwrap();
    next.send(if chain.is_empty() { last } else { order(move |_| pass_on(chain, last)) }).unwrap();
}

/// `0` is a MiB for the first upstream, and anything else goes to the second as it is.
fn write(cx: &mut Cx, [first, second]: [StreamId; 2], line: &[u8]) -> Result {
    Ok(if line.starts_with(b"0") { cx.write(first, vec![0; MIB]) } else { cx.write(second, line) })
}

impl Rig {
    /// A line each millisecond. They are long enough that one read does not bring all of them.
    fn flood(&mut self) -> Peer {
        let client = self.served.client("");
        for _ in 0..LINES {
            client.write(format!("{:4096}\n", "0"));
            self.served.run_for(MS);
        }
        client
    }

    /// How many MiB the first reader gets, if it reads in short bursts.
    fn read_slowly(&mut self) -> usize {
        let mut total = 0;
        for _ in 0..4 * LINES {
            self.readers[0].resume();
            self.served.run_for(MS);
            self.readers[0].pause();
            total += self.readers[0].take().len();
            self.served.run_for(SECOND);
        }
        total / MIB
    }

    fn has_overflowed(&self) -> bool {
        self.served.closes.borrow().iter().any(|close| close.contains("fell too far behind"))
    }
}

#[test]
fn a_slow_upstream_loses_nothing_through_any_number_of_handlers_or_a_job() {
    let from_job: Route = |cx, [first, _], _| reply_from_job(cx, first, MIB);
    for (hops, route) in [(0, write as Route), (1, write), (3, write), (1, from_job)] {
        let mut rig = rig(hops, route);
        let _client = rig.flood();
        rig.served.run_for(20 * SECOND);
        assert_eq!(rig.read_slowly(), LINES, "{hops} hops");
    }
}

#[test]
fn a_client_of_another_upstream_goes_on() {
    for hops in [0, 2] {
        let mut rig = rig(hops, write);
        let _client = rig.flood();
        rig.readers[1].resume();
        let _other = rig.served.client("a\n".repeat(1000));
        rig.served.run_for(100 * MS);
        assert_eq!(rig.readers[1].take_text(), "a".repeat(1000));
        assert!(!rig.has_overflowed());
    }
}

#[test]
fn each_upstreams_own_input_is_read_even_if_it_leads_to_more_output() {
    thread_local!(static LINES_READ: Cell<usize> = const { Cell::new(0) });
    let mut rig = rig(1, |cx, upstreams, line| {
        LINES_READ.set(LINES_READ.get() + 1);
        Ok(cx.write(upstreams[usize::from(line == b"1")], vec![0; 20 * MIB]))
    });
    for _ in 0..5 {
        for (reader, line) in rig.readers.iter().zip(["0\n", "1\n"]) {
            reader.write(line);
        }
        rig.served.run_for(10 * MS);
    }
    assert_eq!((LINES_READ.get(), rig.has_overflowed()), (10, false));
}

#[test]
fn a_stuck_upstream_lets_its_senders_go_after_the_flush_timeout() {
    let mut rig = rig(1, write);
    let client = rig.flood();
    rig.readers[1].resume();
    client.write("a\n");
    rig.served.run_for(29 * SECOND);
    assert_eq!((rig.readers[1].take_text().as_str(), rig.has_overflowed()), ("", false));
    rig.served.run_for(5 * SECOND);
    assert_eq!((rig.readers[1].take_text().as_str(), rig.has_overflowed()), ("a", true));
    rig.served.sim.run_until_quiet().unwrap();
}

#[test]
fn an_upstream_with_a_limit_of_its_own_overflows_and_holds_nobody_up() {
    let mut rig = rig(0, |cx, upstreams, line| {
        if cx.is_open(upstreams[0]) {
            cx.configure(upstreams[0], |options| options.queue_limit(64 * MIB))?;
        }
        write(cx, upstreams, line)
    });
    let _client = rig.flood();
    assert!(rig.has_overflowed());
}

#[test]
fn a_chain_of_jobs_that_no_stream_has_started_waits() {
    fn copy(cx: &mut Cx, upstream: StreamId, left: usize) {
        let done = move |data: Result<Vec<u8>, Error>| {
            order(move |cx| {
                cx.write(upstream, data.unwrap());
                if left > 1 {
                    copy(cx, upstream, left - 1);
                }
            })
        };
        cx.spawn_job(|| vec![0; MIB], done).unwrap();
    }
    let mut rig = rig(0, |cx, [first, _], _| Ok(copy(cx, first, LINES)));
    let _client = rig.served.client("go\n");
    rig.served.run_for(20 * SECOND);
    assert_eq!(rig.read_slowly(), LINES);
}

#[test]
fn a_sender_that_can_wait_does_so_only_for_its_own_upstream() {
    let mut rig = rig(0, |cx, [first, second], _| {
        let writer = cx.spawn(Answering::worker()).address();
        for (upstream, len) in [(first, MIB), (second, 1)] {
            let (writer, clock) = (writer.clone(), cx.clock());
            cx.spawn_future(async move {
                for _ in 0..LINES {
                    writer.send_async(reply(upstream, vec![0; len])).await.unwrap();
                    clock.sleep(MS).await;
                }
                order(|_| ())
            });
        }
        Ok(())
    });
    rig.readers[1].resume();
    let _client = rig.served.client("go\n");
    rig.served.run_for(20 * SECOND);
    assert_eq!(rig.readers[1].take().len(), LINES);
    assert_eq!(rig.read_slowly(), LINES);
}

#[test]
fn a_slow_handler_at_the_end_of_a_chain_never_has_a_full_mailbox() {
    const MESSAGES: usize = 100_000;
    thread_local!(static DONE: Cell<usize> = const { Cell::new(0) });
    // Its jobs pause its mailbox. `pass_on` panics if that is full.
    let mut rig = rig(2, |cx, _, _| Ok(_ = cx.spawn_job(|| (), |_| order(|_| DONE.set(DONE.get() + 1)))?));
    let _client = rig.served.client("?\n".repeat(MESSAGES));
    rig.served.sim.run_until_quiet().unwrap();
    assert_eq!(DONE.get(), MESSAGES);
}

#[test]
fn a_backlog_that_a_handler_feeds_itself_pauses_no_client_for_long() {
    thread_local!(static COMMANDS: Cell<usize> = const { Cell::new(0) });
    // Its jobs pause its mailbox, so that time passes.
    fn work(cx: &mut Cx) {
        cx.spawn_job(|| (), |_| order(|_| ())).unwrap();
        cx.address().send(order(work)).unwrap();
    }
    let mut rig = rig(1, |cx, _, line| {
        COMMANDS.set(COMMANDS.get() + 1);
        let backlog = if line == b"start" { 8000 } else { 0 };
        Ok((0..backlog).for_each(|_| cx.address().send(order(work)).unwrap()))
    });
    let client = rig.served.client("start\n");
    for _ in 0..5 {
        rig.served.run_for(SECOND);
        client.write("?\n");
    }
    rig.served.run_for(25 * SECOND);
    assert_eq!(COMMANDS.get(), 6);
}

#[test]
fn a_backlog_of_large_messages_waits_for_the_upstream_only_at_its_hard_limit() {
    for (count, stall) in [(LINES, 20 * SECOND), (140, 40 * SECOND)] {
        let mut rig = rig(0, |cx, [first, _], line| {
            let writer = cx.spawn(Answering::worker()).address();
            for _ in 0..str::from_utf8(line)?.parse()? {
                writer.send(order(move |cx| cx.write(first, vec![0; MIB]))).unwrap();
            }
            Ok(())
        });
        let _client = rig.served.client(format!("{count}\n"));
        rig.served.run_for(stall);
        assert_eq!(rig.read_slowly(), count);
    }
}
