//! Many clients whose tasks wait for one slow resource, which the loop cannot see.

use crate::answering::*;
use crate::prelude::*;
use std::collections::BTreeMap;
use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Instant;

const LIMIT: usize = 64;

/// Three queues, which take 1, 2 and 4 ms for a request. Those of the last are plain futures.
#[derive(Default)]
struct Backend {
    free_at: [Cell<Option<Instant>>; 3],
    under_way: Cell<usize>,
}

impl Backend {
    /// It takes no request for that long.
    fn stall(&self, now: Instant, time: Duration) {
        self.free_at[0].set(Some(self.free_at[0].get().unwrap_or(now).max(now) + time));
    }

    /// Each of `steps` names a queue.
    fn request(self: Rc<Self>, cx: &mut Cx, stream: StreamId, steps: Vec<u8>) {
        let Some(queue) = steps.first().map(|digit| usize::from(digit - b'0')) else { return cx.write(stream, "x") };
        let end = self.free_at[queue].get().unwrap_or(cx.now()).max(cx.now()) + MS * (1 << queue);
        self.free_at[queue].set(Some(end));
        self.under_way.update(|count| count + 1);
        let sleep = cx.clock().sleep(end - cx.now());
        let answer = async move {
            sleep.await;
            self.under_way.update(|count| count - 1);
            order(move |cx| BACKEND.with_borrow(Rc::clone).request(cx, stream, steps[1..].to_vec()))
        };
        _ = if queue == 2 { cx.spawn_future(answer) } else { cx.spawn_request(answer) };
    }
}

thread_local! {
    /// An `Order` cannot carry it.
    static BACKEND: RefCell<Rc<Backend>> = RefCell::default();
}

fn beat(cx: &mut Cx) {
    after(cx, 700 * MS, order(beat));
}

/// The line `?` starts a task that never ends, `beat` a chain, and `go` is answered at once. Any other has the steps of
/// a request.
fn server(builder: Builder) -> (Served, Rc<Backend>) {
    BACKEND.take();
    let served = Served::with(builder, StreamOptions::new(), |cx, stream, line| match line {
        b"?" => Ok(_ = cx.spawn_future(pending())),
        b"beat" => Ok(beat(cx)),
        b"go" => Ok(cx.write(stream, "x")),
        steps => Ok(BACKEND.with_borrow(Rc::clone).request(cx, stream, steps.to_vec())),
    });
    (served, BACKEND.with_borrow(Rc::clone))
}

fn clients(served: &mut Served, count: usize, steps: &[&str]) -> Vec<Peer> {
    Vec::from_iter(steps.iter().cycle().take(count).map(|steps| served.client(format!("{steps}\n").repeat(30_000))))
}

fn peak_in(seconds: usize, served: &mut Served, backend: &Backend) -> usize {
    let counts = (0..10 * seconds).map(|_| {
        served.run_for(100 * MS);
        backend.under_way.get()
    });
    counts.max().unwrap()
}

#[test]
fn clients_that_wait_their_turn_keep_their_limits() {
    for steps in [&["0"][..], &["2"], &["0", "1", "2"], &["00"], &["01"]] {
        let (mut served, backend) = server(EventLoop::builder());
        let clients = clients(&mut served, 90, steps);
        let peak = peak_in(30, &mut served, &backend);
        assert!(peak <= 90 * LIMIT, "{peak} for {steps:?}");
        assert!(clients.iter().all(|client| client.take().len() >= LIMIT));
    }
}

#[test]
fn a_stall_lets_in_few_more_requests_and_the_limits_come_back_after_it() {
    for (count, most, recovery) in [(1, 16 * LIMIT, 13), (100, 4 * 100 * LIMIT, 60)] {
        let (mut served, backend) = server(EventLoop::builder());
        served.order(|cx| backend.stall(cx.now(), 4500 * MS));
        let _clients = clients(&mut served, count, &["0"]);
        let peak = peak_in(5 + recovery, &mut served, &backend);
        assert!((2 * count * LIMIT..=most).contains(&peak), "{peak} for {count}");
        let peak = peak_in(3, &mut served, &backend);
        assert!((1..=count * LIMIT).contains(&peak), "{peak} for {count}");
    }
}

#[test]
fn a_long_stall_ends_at_the_memory_budget_with_an_error() {
    let (mut served, backend) = server(EventLoop::builder().memory_budget(MemoryBudget::new(4 * MIB)));
    served.order(|cx| backend.stall(cx.now(), 3600 * SECOND));
    let clients = clients(&mut served, 10, &["0"]);
    let peak = peak_in(90, &mut served, &backend);
    assert!(peak < 16_384, "{peak}");
    assert!(clients.iter().all(|client| client.error().is_some()));
    assert!(served.closes.borrow().iter().all(|close| close.ends_with("and none has ended for 30s")));
}

#[test]
fn a_stream_whose_tasks_do_not_end_is_read_beside_a_queue_that_never_empties() {
    for lines in ["?\n".repeat(200), "beat\n".to_owned() + &"?\n".repeat(200), "beat\n".repeat(200)] {
        for busy_clients in [1, 50] {
            let (mut served, backend) = server(EventLoop::builder());
            let _busy = clients(&mut served, busy_clients, &["0"]);
            let client = served.client(lines.clone() + "go\n");
            served.run_for(5 * SECOND);
            assert_eq!(client.take_text(), "x", "{:?} beside {busy_clients}", &lines[..10]);
            assert!(backend.under_way.get() > 0);
        }
    }
}

#[test]
fn a_crowd_of_new_subscribers_is_not_held_up() {
    let (mut served, _) = server(EventLoop::builder());
    let clients = [(); 200].map(|()| served.client("?\n".repeat(200) + "go\n"));
    served.run_for(2500 * MS);
    assert!(clients.iter().all(|client| client.take_text() == "x"));
}

#[test]
fn a_client_with_many_endless_tasks_keeps_room_for_its_requests() {
    for line in ["?\n", "beat\n"] {
        let (mut served, _) = server(EventLoop::builder());
        let client = served.client(line.repeat(100) + &"0\n".repeat(20_000));
        served.run_for(27 * SECOND);
        assert_eq!(client.take().len(), 20_000);
    }
}

/// Each `put` is an ask that the same client's `commit` answers, with `x`. One that times out gives `!`.
fn committing() -> Served {
    let waiting = Arc::<Mutex<BTreeMap<StreamId, Vec<Reply<()>>>>>::default();
    Served::new(move |cx, stream, line| {
        let waiting = waiting.clone();
        if line == b"commit" {
            let replies = move || waiting.lock().unwrap().remove(&stream).into_iter().flatten();
            return Ok(cx.address().send(order(move |_| replies().for_each(|put| put.send(())))).unwrap());
        }
        let put = |put| order(move |_| waiting.lock().unwrap().entry(stream).or_default().push(put));
        cx.ask(&cx.address(), put, 5 * SECOND, move |answer| reply(stream, answer.map_or("!", |()| "x")));
        Ok(())
    })
}

#[test]
fn asks_that_wait_for_later_input_get_it_in_a_crowd_and_beside_asks_that_time_out() {
    let mut served = committing();
    let batch = "put\n".repeat(200) + "commit\n";
    let mut clients = Vec::from([(); 200].map(|()| served.client(&batch)));
    served.run_for(5 * SECOND);
    let mut uncommitted = Vec::new();
    for _ in 0..30 {
        uncommitted.push(served.client("put\n".repeat(256)));
        clients.push(served.client(&batch));
        served.run_for(500 * MS);
    }
    served.run_for(5 * SECOND);
    assert!(clients.iter().all(|client| client.take_text() == "x".repeat(200)));
}

#[test]
fn one_large_slow_request_is_not_given_up_under_a_full_budget() {
    let builder = EventLoop::builder().memory_budget(MemoryBudget::new(16 * MIB));
    let options = StreamOptions::new().flush_timeout(10 * SECOND);
    let mut served = Served::with(builder, options, |cx, stream, line| {
        if line == b"large" {
            return Ok(cx.set_framing(stream, framing::Lines::new(4 * MIB)));
        }
        Ok(_ = after(cx, 60 * SECOND, reply(stream, "x")))
    });
    let client = served.client("large\n".to_owned() + &"?".repeat(3 * MIB) + "\n");
    served.run_for(100 * MS);
    let _rest = served.order(|cx| cx.charge_memory(14 * MIB));
    served.run_for(61 * SECOND);
    assert_eq!(client.take_text(), "x");
}
