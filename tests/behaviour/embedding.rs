//! A host that keeps its own loop. Budgets are tested beside the code, on a virtual clock.

use maypole::{ErrorKind, EventLoop, Handle, ListenOptions, Status, StreamOptions};
use maypole_tests::*;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

/// How long a host waits to see that it is not woken.
const QUIET: Duration = Duration::from_millis(200);

/// Sleeps until the loop says that a pump is due. False if that did not happen in time.
type Sleep = Box<dyn FnMut(Duration) -> bool>;

fn by_closure(event_loop: &mut EventLoop) -> Sleep {
    let (wake, woken) = mpsc::channel();
    event_loop.wake_with(move || _ = wake.send(())).unwrap();
    Box::new(move |time| woken.recv_timeout(time).is_ok())
}

#[cfg(unix)]
fn by_descriptor(event_loop: &mut EventLoop) -> Sleep {
    use rustix::event::{PollFd, PollFlags, poll};
    let descriptor = event_loop.descriptor().unwrap();
    Box::new(move |time| poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&time.try_into().unwrap())) == Ok(1))
}

/// What the handler has heard, kept by the host.
type Heard = Vec<String>;

fn echo_and_tell(cx: &mut Cx, event: &Event) -> maypole::Result {
    _ = cx.with_host(|heard: &mut Heard, _| heard.push(event.name()));
    echo(cx, event)
}

/// Pumps only when it is woken.
struct Host {
    event_loop: EventLoop,
    probe: Handle<Probe, Order>,
    sleep: Sleep,
}

impl Host {
    fn new(alert: fn(&mut EventLoop) -> Sleep) -> Self {
        let mut event_loop = EventLoop::new().unwrap();
        let probe = event_loop.spawn(Probe::new(echo_and_tell));
        let mut host = Self { sleep: alert(&mut event_loop), event_loop, probe };
        host.serve_until("start");
        host
    }

    fn order<T>(&mut self, code: impl FnOnce(&mut Cx) -> T) -> T {
        self.event_loop.with(&self.probe, |_, cx| code(cx)).unwrap()
    }

    fn listen(&mut self, options: StreamOptions) -> SocketAddr {
        let options = ListenOptions::new().stream(options);
        self.order(|cx| cx.listen_with(any_port(), &options).and_then(|id| cx.listener_addr(id))).unwrap()
    }

    #[track_caller]
    fn pump_when_woken(&mut self, budget: Duration) -> (Status, Heard) {
        assert!((self.sleep)(PATIENCE), "the host was not woken");
        let mut heard = Heard::new();
        (self.event_loop.pump_with(budget, &mut heard).unwrap(), heard)
    }

    #[track_caller]
    fn serve_until(&mut self, event: &str) {
        while !self.pump_when_woken(2 * MS).1.iter().any(|heard| heard == event) {}
    }

    /// Pumps for the wake-ups that are under way. A loop that keeps waking its host fails here.
    #[track_caller]
    fn fall_asleep(&mut self) {
        for _ in 0..10 {
            if !(self.sleep)(QUIET) {
                return;
            }
            self.event_loop.pump(PATIENCE).unwrap();
        }
        panic!("an idle loop keeps waking its host");
    }
}

fn tell(what: &'static str) -> Order {
    order(move |cx| cx.with_host(|heard: &mut Heard, _| heard.push(what.into())).unwrap())
}

/// Makes each function a test for each way of being woken.
macro_rules! for_each_alert {
    ($(fn $name:ident($host:ident) $body:block)*) => {$(
        mod $name {
            use super::*;
            fn test(mut $host: Host) $body
            #[test]
            fn closure() { test(Host::new(by_closure)) }
            #[cfg(unix)] // Windows has no descriptors.
            #[test]
            fn descriptor() { test(Host::new(by_descriptor)) }
        }
    )*};
}

for_each_alert! {
    fn an_idle_loop_never_wakes_its_host(host) {
        let _client = connect(host.listen(StreamOptions::new().idle_timeout(PATIENCE * 60)));
        host.serve_until("accept");
        host.order(|cx| (cx.set_timer(PATIENCE * 60), cx.set_timer(Duration::MAX)));
        host.fall_asleep();
        for _ in 0..1000 {
            assert_eq!(host.event_loop.pump(MS).unwrap(), Status::Idle);
            host.order(|cx| {
                let timer = cx.set_timer(PATIENCE);
                cx.cancel_timer(timer)
            });
        }
        assert!(!(host.sleep)(2 * QUIET));
    }

    fn whatever_is_added_after_the_last_pump_wakes_the_host(host) {
        host.order(|cx| cx.set_timer(PATIENCE * 60));
        host.fall_asleep();
        let start = Instant::now();
        host.order(|cx| cx.set_timer(20 * MS));
        assert_eq!(host.pump_when_woken(MS).1, ["timer"]);
        assert!(start.elapsed() >= 20 * MS);

        host.fall_asleep();
        let address = host.listen(StreamOptions::new());
        let mut client = connect(address);
        host.serve_until("accept");
        host.fall_asleep();
        client.write_all(b"ping").unwrap();
        host.serve_until("read");
        assert_eq!(read_exactly(&client, 4), b"ping");

        host.fall_asleep();
        let (_server, address) = listener();
        host.order(|cx| cx.connect(format!("localhost:{}", address.port())));
        host.serve_until("connect");

        host.fall_asleep();
        host.probe.address().send(tell("message")).unwrap();
        host.serve_until("message");

        host.fall_asleep();
        host.event_loop.spawn(Probe::new(echo_and_tell));
        host.serve_until("start");

        host.fall_asleep();
        let handle = host.event_loop.shutdown_handle();
        thread::spawn(move || handle.shutdown());
        drop((client, _server));
        while host.pump_when_woken(MS).0 != Status::Finished {}
        host.fall_asleep();
    }

    fn a_pump_that_ran_out_of_budget_gets_the_host_woken_again(host) {
        host.fall_asleep();
        (0..50).for_each(|_| host.probe.address().send(tell("message")).unwrap());
        let mut heard = 0;
        while heard < 50 {
            let (status, messages) = host.pump_when_woken(Duration::ZERO);
            heard += messages.len();
            assert!(messages.len() <= 1 && (status == Status::Busy || heard == 50), "{status:?} after {heard}");
        }
    }

    fn a_large_write_from_the_host_is_delivered(host) {
        let (server, address) = listener();
        let stream = host.order(|cx| cx.connect(address));
        let reader = thread::spawn(move || read_all(patient(server.accept().unwrap().0)));
        host.order(|cx| (cx.write(stream, pattern(16 * MIB)), cx.close(stream)));
        host.serve_until("close");
        assert!(reader.join().unwrap() == pattern(16 * MIB));
    }

    fn no_wake_up_is_lost_while_threads_and_the_host_all_use_the_loop(host) {
        const ROUNDS: usize = 3000;
        let (address, server) = (host.probe.address(), host.listen(StreamOptions::new().nodelay(true)));
        let workers = (0..4).map(|worker| {
            let address = address.clone();
            thread::spawn(move || {
                let ((answer, answered), client) = (mpsc::channel(), connect(server));
                for round in 0..ROUNDS {
                    let answer = answer.clone();
                    let reply = order(move |_| answer.send(()).unwrap());
                    match (worker, round % 50) {
                        (0, _) => drop((reply, assert_echoes(&client))),
                        (_, 0) => address.send(order(|cx| _ = cx.send_after(Duration::from_micros(50), reply))).unwrap(),
                        _ => address.send(reply).unwrap(),
                    }
                    if worker > 0 {
                        answered.recv_timeout(PATIENCE).unwrap();
                    }
                }
                address.send(tell("done")).unwrap();
            })
        });
        let (workers, mut random, mut done) = (workers.collect::<Vec<_>>(), fastrand::Rng::with_seed(4), 0);
        while done < workers.len() {
            (0..random.u8(0..3)).for_each(|_| host.order(|_| ()));
            let budget = Duration::from_micros(random.u64(0..50));
            done += host.pump_when_woken(budget).1.iter().filter(|heard| *heard == "done").count();
        }
        workers.into_iter().for_each(|worker| worker.join().unwrap());
    }

    fn a_host_that_stalls_loses_no_data_and_times_out_no_peer_that_spoke(host) {
        let mut client = connect(host.listen(StreamOptions::new().idle_timeout(500 * MS)));
        host.serve_until("accept");
        host.order(|cx| cx.set_interval(300 * MS));
        let mut writer = client.try_clone().unwrap();
        client.write_all(b"!").unwrap();
        let writer = thread::spawn(move || (writer.write_all(&pattern(8 * MIB)), writer.shutdown(std::net::Shutdown::Write)));
        thread::sleep(1500 * MS);
        let reader = thread::spawn(move || read_all(client));
        let (start, mut heard) = (Instant::now(), Heard::new());
        while !heard.iter().any(|event| event == "close") {
            heard.extend(host.pump_when_woken(2 * MS).1);
        }
        let ticks = heard.iter().filter(|event| *event == "timer").count() as u128;
        assert!(ticks <= 2 + start.elapsed().as_millis() / 300, "{ticks} ticks");
        assert!(matches!(writer.join().unwrap(), (Ok(()), Ok(()))));
        assert!(reader.join().unwrap()[1..] == pattern(8 * MIB));
    }
}

#[test]
fn a_pump_never_waits() {
    let mut event_loop = EventLoop::new().unwrap();
    let probe = event_loop.spawn(Probe::new(echo_and_tell));
    event_loop.with(&probe, |_, cx| (cx.set_timer(Duration::ZERO), cx.set_timer(PATIENCE * 60))).unwrap();
    let mut heard = Heard::new();
    assert_eq!(event_loop.pump_with(Duration::MAX, &mut heard).unwrap(), Status::Idle);
    assert_eq!(event_loop.pump_with(Duration::MAX, &mut heard).unwrap(), Status::Idle);
    assert_eq!(heard, ["timer"]);
}

#[test]
fn a_pump_looks_again_after_a_large_read_since_that_makes_room_for_more() {
    let (listener, address) = listener();
    let peer = connect(address);
    let (socket, _) = listener.accept().unwrap();
    let watcher = socket.try_clone().unwrap();
    let send = move |len| {
        (&peer).write_all(&vec![0; len]).unwrap();
        wait_until(|| watcher.peek(&mut vec![0; len]).is_ok_and(|count| count == len));
    };
    send(20 * KIB);
    let reads = std::rc::Rc::new(std::cell::Cell::new(0));
    let count = reads.clone();
    let mut event_loop = EventLoop::new().unwrap();
    let probe = event_loop.spawn(Probe::new(move |_, event| {
        if matches!(event, Event::Read(..)) && count.replace(count.get() + 1) == 0 {
            send(1);
        }
        Ok(())
    }));
    event_loop.with(&probe, |_, cx| cx.adopt(socket).unwrap()).unwrap();
    wait_until(|| event_loop.pump(PATIENCE).is_ok() && reads.get() > 0);
    assert_eq!(reads.get(), 2);
}

#[test]
fn one_pump_serves_more_streams_than_one_batch_holds() {
    let mut event_loop = EventLoop::builder().event_batch(4).build().unwrap();
    let probe = event_loop.spawn(Probe::new(echo_and_tell));
    let (server, address) = listener();
    let (clients, sockets): (Vec<_>, Vec<_>) = (0..30).map(|_| (connect(address), server.accept().unwrap().0)).unzip();
    for (mut client, socket) in clients.iter().zip(sockets) {
        client.write_all(b"x").unwrap();
        socket.peek(&mut [0]).unwrap();
        event_loop.with(&probe, |_, cx| cx.adopt(socket)).unwrap().unwrap();
    }
    assert_eq!(event_loop.pump(Duration::MAX).unwrap(), Status::Idle);
    clients.iter().for_each(|client| assert_eq!(read_exactly(client, 1), b"x"));
}

#[test]
fn the_helper_calls_once_and_then_waits_for_the_host() {
    let mut host = Host::new(by_closure);
    host.fall_asleep();
    host.order(|cx| cx.set_interval(MS));
    assert!((host.sleep)(PATIENCE));
    host.probe.address().send(tell("message")).unwrap();
    assert!(!(host.sleep)(QUIET));
}

#[test]
fn dropping_the_loop_or_replacing_the_closure_ends_the_helper() {
    let mut host = Host::new(by_closure);
    host.fall_asleep();
    let [first, second] = [(); 2].map(|()| {
        let (wake, woken) = mpsc::channel();
        host.event_loop.wake_with(move || _ = wake.send(())).unwrap();
        woken
    });
    assert_eq!(first.recv_timeout(PATIENCE), Err(RecvTimeoutError::Disconnected));
    assert_eq!(second.recv_timeout(QUIET), Err(RecvTimeoutError::Timeout));
    drop(host);
    assert_eq!(second.recv_timeout(PATIENCE), Err(RecvTimeoutError::Disconnected));
}

#[test]
fn a_closure_that_blocks_or_panics_holds_up_neither_a_pump_nor_the_drop() {
    let mut event_loop = EventLoop::new().unwrap();
    let probe = event_loop.spawn(Probe::new(ignore));
    let ((wake, woken), (release, released)) = (mpsc::channel(), mpsc::channel::<bool>());
    let closure = move || assert!(wake.send(()).is_err() || released.recv() != Ok(true), "told to panic");
    event_loop.wake_with(closure).unwrap();
    woken.recv_timeout(PATIENCE).unwrap();
    assert_eq!(event_loop.pump(PATIENCE).unwrap(), Status::Idle);
    probe.address().send(order(|_| ())).unwrap();
    release.send(true).unwrap();
    woken.recv_timeout(PATIENCE).unwrap();
    drop(event_loop);
}

#[cfg(unix)] // Windows has no descriptors.
#[test]
fn a_closure_and_a_descriptor_together_are_refused() {
    let error = Host::new(by_closure).event_loop.descriptor().unwrap_err();
    assert_eq!(error.to_string(), "a loop wakes its host through a closure or a descriptor, not both");
    let mut host = Host::new(by_descriptor);
    assert!(host.event_loop.wake_with(|| ()).is_err());
    let _second = host.event_loop.descriptor().unwrap();
    host.order(|cx| cx.set_timer(MS));
    host.serve_until("timer");
}

#[test]
fn run_works_between_pumps() {
    let mut host = Host::new(by_closure);
    host.order(|cx| cx.send_after(10 * MS, order(|cx| cx.stop())));
    host.event_loop.run().unwrap();
    host.event_loop.spawn(Probe::new(echo_and_tell));
    host.serve_until("start");
}

#[test]
fn run_until_waits_for_its_deadline_but_not_for_a_loop_that_has_finished() {
    let mut event_loop = EventLoop::new().unwrap();
    let probe = event_loop.spawn(Probe::new(ignore));
    let deadline = Instant::now() + 30 * MS;
    assert_eq!(event_loop.run_until(deadline).unwrap(), Status::Idle);
    assert!(Instant::now() >= deadline);
    thread::spawn(move || probe.address().send(order(|cx| cx.stop())));
    assert_eq!(event_loop.run_until(Instant::now() + PATIENCE * 60).unwrap(), Status::Finished);
}

#[test]
fn the_hosts_state_survives_a_panic_and_the_failure_comes_back_from_the_pump() {
    let (mut event_loop, mut score) = (EventLoop::new().unwrap(), 0u32);
    let cheat = |score: &mut u32, _: &mut Cx| {
        *score += 1;
        panic!("caught cheating")
    };
    event_loop.spawn(Probe::new(move |cx, _| cx.with_host(cheat)?));
    event_loop.spawn(Probe::new(|cx, event| {
        cx.with_host(|score: &mut u32, _| *score += 10 * u32::from(matches!(event, Event::Stop)))?;
        echo(cx, event)
    }));
    let error = event_loop.pump_with(PATIENCE, &mut score).unwrap_err();
    assert_eq!((error.kind(), score), (ErrorKind::Panic, 11));
    assert_eq!(event_loop.pump(MS).unwrap(), Status::Finished);
}

#[test]
fn borrowing_what_the_host_did_not_lend_is_an_error_that_says_why() {
    let mut event_loop = EventLoop::new().unwrap();
    let probe = event_loop.spawn(Probe::new(ignore));
    let borrow = |cx: &mut Cx| cx.with_host(|_: &mut u8, _| ()).unwrap_err().to_string();
    let nothing = "cannot borrow a u8: the host lent nothing to this callback, or it is borrowed already";
    assert_eq!(event_loop.with(&probe, |_, cx| borrow(cx)).unwrap(), nothing);
    let check = move |cx: &mut Cx| {
        let other = borrow(cx);
        cx.with_host(|heard: &mut Heard, cx| heard.extend([other, borrow(cx)])).unwrap();
    };
    probe.address().send(order(check)).unwrap();
    let mut heard = Heard::new();
    event_loop.pump_with(PATIENCE, &mut heard).unwrap();
    assert_eq!(heard, ["cannot borrow a u8: the host lent another type", nothing]);
}

#[test]
fn with_flushes_and_leaves_other_callbacks_to_a_pump_that_can_lend_the_state() {
    let mut host = Host::new(by_closure);
    let (server, address) = listener();
    let stream = host.order(|cx| cx.connect(address));
    host.serve_until("connect");
    let peer = patient(server.accept().unwrap().0);
    host.order(|cx| (cx.write(stream, "bye"), cx.stop()));
    assert_eq!(read_exactly(&peer, 3), b"bye");
    assert_eq!(host.event_loop.with(&host.probe, |_, _| ()).unwrap_err().kind(), ErrorKind::Gone);
    assert_eq!(host.pump_when_woken(PATIENCE).1, ["close", "stop"]);
}

#[cfg(unix)] // Windows has no such descriptor.
#[test]
fn a_finished_loop_lets_its_host_sleep() {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let mut event_loop = EventLoop::new().unwrap();
    let descriptor = event_loop.descriptor().unwrap();
    assert_eq!(event_loop.pump(MS).unwrap(), Status::Finished);
    event_loop.shutdown_handle().shutdown();
    let wait = Timespec::try_from(50 * MS).unwrap();
    let mut wakes = 0;
    while poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&wait)).unwrap() > 0 {
        assert_eq!(event_loop.pump(MS).unwrap(), Status::Finished);
        wakes += 1;
        assert!(wakes < 5);
    }
    assert_eq!(event_loop.next_deadline(), None);
}
