//! Addresses and mailboxes.

use crate::prelude::*;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};

fn child_with_limit(rig: &Rig, limit: usize) -> Address<Order> {
    rig.order(move |cx| {
        let mut probe = Probe::new(ignore);
        probe.mailbox_limit = limit;
        cx.spawn(probe).address()
    })
}

#[test]
#[ignore = "slow in a debug build; CI runs it"]
fn eight_threads_each_do_100_000_rounds_of_send_and_wait() {
    let rig = Rig::new(ignore);
    thread::scope(|scope| {
        for address in std::iter::repeat_n(&rig.address, 8) {
            scope.spawn(move || {
                let (sender, answers) = mpsc::channel();
                for round in 0..100_000 {
                    let sender = sender.clone();
                    address.send(order(move |_| sender.send(round).unwrap())).unwrap();
                    assert_eq!(answers.recv_timeout(PATIENCE), Ok(round));
                }
            });
        }
    });
}

#[test]
fn a_handler_that_sends_itself_twice_its_limit_is_refused_not_blocked() {
    struct Greedy(Vec<Rc<usize>>, mpsc::Sender<Vec<usize>>);
    impl Handler<Rc<usize>> for Greedy {
        fn mailbox_limit(&self) -> usize {
            100
        }

        fn on_start(&mut self, cx: &mut Context<Rc<usize>>) -> Result {
            let refused = (0..200).filter_map(|number| cx.address().send(Rc::new(number)).err());
            assert!(refused.eq((100..200).map(|number| SendError::Full(Rc::new(number)))));
            assert_eq!(cx.address().send_blocking(Rc::new(0)), Err(SendError::WouldDeadlock(Rc::new(0))));
            Ok(())
        }

        fn on_message(&mut self, cx: &mut Context<Rc<usize>>, number: Rc<usize>) -> Result {
            self.0.push(number);
            if self.0.len() == 100 {
                self.1.send(self.0.iter().map(|number| **number).collect())?;
                cx.stop();
            }
            Ok(())
        }
    }
    let (mut event_loop, (sender, heard)) = (EventLoop::new().unwrap(), mpsc::channel());
    let address = event_loop.spawn(Greedy(Vec::new(), sender)).address();
    event_loop.run().unwrap();
    assert!(heard.recv().unwrap().into_iter().eq(0..100));
    assert_eq!(address.send(Rc::new(7)), Err(SendError::Gone(Rc::new(7))));
}

#[test]
fn blocking_senders_keep_their_order_through_a_tiny_mailbox() {
    let rig = Rig::new(ignore);
    let (address, (sender, heard)) = (child_with_limit(&rig, 1), mpsc::channel());
    thread::scope(|scope| {
        for thread in 0..3 {
            let (address, sender) = (&address, &sender);
            scope.spawn(move || {
                for (number, sender) in (0..1000).zip(std::iter::repeat(sender.clone())) {
                    address.send_blocking(order(move |_| sender.send((thread, number)).unwrap())).unwrap();
                }
            });
        }
    });
    let mut next = [0; 3];
    for (thread, number) in heard.iter().take(3000) {
        assert_eq!(std::mem::replace(&mut next[thread], number + 1), number);
    }
}

#[test]
fn a_blocked_sender_is_released_when_the_loop_is_dropped() {
    let mut event_loop = EventLoop::new().unwrap();
    let address = event_loop.spawn(maypole_handlers::Echo).address();
    while address.send(()).is_ok() {}
    let sender = thread::spawn(move || address.send_blocking(()));
    drop(event_loop);
    assert_eq!(sender.join().unwrap(), Err(SendError::Gone(())));
}

fn assert_sockets_and_timers_are_served(rig: &Rig, address: SocketAddr) {
    rig.order(|cx| cx.set_timer(MS));
    expect!(rig, Event::Timer(_));
    assert_echoes(&connect(address));
}

#[test]
fn a_flooded_mailbox_starves_no_socket_or_timer() {
    let (rig, is_done) = (Rig::new(echo), AtomicBool::new(false));
    let (address, flooded) = (rig.listen(), child_with_limit(&rig, 65_536));
    // Each message also puts itself back, so the mailbox is never empty however the threads are scheduled.
    fn again(cx: &mut Cx) {
        let _ = cx.address().send(order(again));
    }
    flooded.send(order(again)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                flooded.send_blocking(order(|_| ())).unwrap()
            }
        });
        assert_sockets_and_timers_are_served(&rig, address);
        is_done.store(true, Ordering::Relaxed);
    });
}

#[test]
fn two_handlers_that_message_each_other_for_ever_starve_no_socket_or_timer() {
    fn bounce(other: Address<Order>) -> Order {
        order(move |cx| _ = other.send(bounce(cx.address())))
    }
    let rig = Rig::new(echo);
    let (address, one, other) = (rig.listen(), child_with_limit(&rig, 9), child_with_limit(&rig, 9));
    one.send(bounce(other)).unwrap();
    assert_sockets_and_timers_are_served(&rig, address);
}

#[test]
#[ignore = "slow in a debug build; CI runs it"]
fn a_shutdown_asked_for_before_or_while_run_begins_is_never_lost() {
    let (handles, asker) = mpsc::channel::<ShutdownHandle>();
    thread::spawn(move || asker.iter().for_each(|handle| handle.shutdown()));
    for round in 0..10_000 {
        let mut event_loop = EventLoop::new().unwrap();
        let address = event_loop.spawn(maypole_handlers::Echo).address();
        let handle = event_loop.shutdown_handle();
        if round % 2 == 0 {
            handle.shutdown()
        } else {
            handles.send(handle).unwrap()
        }
        event_loop.run().unwrap();
        assert_eq!(address.send(()), Err(SendError::Gone(())));
    }
}

#[test]
fn messages_from_this_thread_and_others_share_one_order_and_one_limit() {
    struct Counter(u32);
    impl Handler<u32> for Counter {
        fn on_message(&mut self, _: &mut Context<u32>, number: u32) -> Result {
            Ok(assert_eq!(number, std::mem::replace(&mut self.0, number + 1)))
        }
        fn mailbox_limit(&self) -> usize {
            8
        }
    }
    let (mut event_loop, mut random, mut sent) = (EventLoop::new().unwrap(), fastrand::Rng::with_seed(6), 0);
    let counter = event_loop.spawn(Counter(0));
    for _ in 0..1000 {
        let (address, heard) = (counter.address(), event_loop.with(&counter, |counter, _| counter.0).unwrap());
        let result = match random.u8(0..8) {
            0..3 => address.send(sent),
            3 => thread::spawn(move || address.send(sent)).join().unwrap(),
            // With no budget it delivers one.
            _ => {
                event_loop.pump(Duration::ZERO).unwrap();
                continue;
            }
        };
        assert_eq!(result.is_ok(), sent - heard < 8);
        sent += u32::from(result.is_ok());
    }
    while event_loop.pump(Duration::MAX).unwrap() == Status::Busy {}
    assert_eq!(event_loop.with(&counter, |counter, _| counter.0).unwrap(), sent);
}
