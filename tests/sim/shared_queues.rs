//! Many clients whose tasks wait for one slow resource, which the loop cannot see.

use crate::answering::*;
use crate::prelude::*;
use std::future::pending;
use std::time::Instant;

const LIMIT: usize = 64;

/// Three queues, which take 1, 2 and 4 ms for a request.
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
        cx.spawn_future(async move {
            sleep.await;
            self.under_way.update(|count| count - 1);
            order(move |cx| BACKEND.with_borrow(Rc::clone).request(cx, stream, steps[1..].to_vec()))
        });
    }
}

thread_local! {
    /// An `Order` cannot carry it.
    static BACKEND: RefCell<Rc<Backend>> = RefCell::default();
}

/// The line `?` starts a task that never ends, and `go` is answered at once. Any other has the steps of a request.
fn server(builder: Builder) -> (Served, Rc<Backend>) {
    BACKEND.take();
    let served = Served::with(builder, StreamOptions::new(), |cx, stream, line| match line {
        b"?" => Ok(_ = cx.spawn_future(pending())),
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
    for steps in [&["0"][..], &["0", "1", "2"], &["00"], &["01"]] {
        let (mut served, backend) = server(EventLoop::builder());
        let clients = clients(&mut served, 90, steps);
        let peak = peak_in(30, &mut served, &backend);
        assert!(peak <= 90 * LIMIT, "{peak} for {steps:?}");
        assert!(clients.iter().all(|client| client.take().len() >= LIMIT));
    }
}

#[test]
fn a_stall_lets_in_few_more_requests_and_the_limits_come_back_after_it() {
    for (count, most, recovery) in [(1, 16 * LIMIT, 3), (100, 4 * 100 * LIMIT, 40)] {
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
fn a_long_stall_stops_at_the_memory_budget() {
    let (mut served, backend) = server(EventLoop::builder().memory_budget(MemoryBudget::new(4 * MIB)));
    served.order(|cx| backend.stall(cx.now(), 60 * SECOND));
    let clients = clients(&mut served, 10, &["0"]);
    let peak = peak_in(60, &mut served, &backend);
    assert!(peak < 16_384, "{peak}");
    served.run_for(20 * SECOND);
    assert!(clients.iter().all(|client| client.take().len() >= LIMIT && client.error().is_none()));
}

#[test]
fn tasks_that_wait_for_later_input_get_it_beside_a_queue_that_never_empties() {
    for (busy_clients, most_seconds) in [(1, 3), (50, 11)] {
        let (mut served, backend) = server(EventLoop::builder());
        let _busy = clients(&mut served, busy_clients, &["0"]);
        let client = served.client("?\n".repeat(200) + "go\n");
        served.run_for(most_seconds * SECOND);
        assert_eq!(client.take_text(), "x", "beside {busy_clients}");
        assert!(backend.under_way.get() > 0);
    }
}

#[test]
fn a_client_with_many_endless_tasks_keeps_its_room_for_requests() {
    let (mut served, _) = server(EventLoop::builder());
    let client = served.client("?\n".repeat(100) + &"0\n".repeat(8000));
    served.run_for(11 * SECOND);
    assert_eq!(client.take().len(), 8000);
}
