//! Mailboxes and wake-ups under loom. A lost wake-up shows as a deadlock.

use super::address::{Address, SendError};
use super::queue::{Mail, Mailbox};
use super::shared::{MailboxShared, SystemMessage};
use crate::base::id::HandlerId;
use crate::base::table::{Key, Table};
use crate::base::threading::{Condvar, Mutex, check, lock, thread, wait_while};
use crate::sync::remote::{Inbox, Notice};
use crate::sync::reply::Reply;
use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

/// Like the real one, it keeps a wake-up that comes before the wait.
#[derive(Default)]
struct Poller {
    is_woken: Mutex<bool>,
    changed: Condvar,
}

impl Wake for Poller {
    fn wake(self: Arc<Self>) {
        *lock(&self.is_woken) = true;
        self.changed.notify_one();
    }
}

#[derive(Debug, PartialEq)]
enum Received<M> {
    Message(M),
    SystemMessage,
    Notice,
}

/// A loop with one handler, which looks at its mailbox only when a turn would.
struct Loop<M> {
    poller: Arc<Poller>,
    inbox: Inbox,
    mailbox: Mailbox<M>,
    key: Key,
    has_mail: bool,
}

impl<M: 'static> Loop<M> {
    fn new(limit: usize) -> Self {
        let poller = Arc::new(Poller::default());
        let inbox = Inbox::new(poller.clone().into(), false);
        let key = Table::new().insert(None, ());
        let shared = MailboxShared::new(HandlerId(key), inbox.remote.clone());
        let mailbox = Mailbox::new(shared, limit, None, inbox.local_wakeups.clone(), None);
        Self { poller, inbox, mailbox, key, has_mail: false }
    }

    fn address(&self) -> Address<M> {
        Address(self.mailbox.sender().clone())
    }

    fn receive(&mut self) -> Received<M> {
        loop {
            while self.has_mail {
                match self.mailbox.next() {
                    Mail::Message => return Received::Message(self.mailbox.message.take().unwrap()),
                    Mail::SystemMessage => return Received::SystemMessage,
                    Mail::Later => {}
                    Mail::Nothing => self.has_mail = false,
                }
            }
            if self.inbox.may_sleep() {
                let poller = &self.poller;
                *wait_while(&poller.changed, lock(&poller.is_woken), |is_woken| !is_woken) = false;
            }
            self.inbox.wake_up();
            match self.inbox.next() {
                Some(Notice::Mail(_)) => self.has_mail = true,
                Some(_) => return Received::Notice,
                None => self.has_mail = self.inbox.next_local_wakeup().is_some(),
            }
        }
    }
}

#[test]
fn messages_from_another_thread_wake_the_loop_and_arrive_in_order() {
    check(|| {
        let mut event_loop = Loop::new(100);
        let address = event_loop.address();
        thread::spawn(move || {
            for number in 0..3 {
                address.send(number).unwrap();
            }
        });
        for number in 0..3 {
            assert_eq!(event_loop.receive(), Received::Message(number));
        }
    });
}

#[test]
fn a_message_and_a_notice_from_two_threads_both_wake_the_loop() {
    check(|| {
        let mut event_loop = Loop::new(100);
        let address = event_loop.address();
        let remote = event_loop.inbox.remote.clone();
        thread::spawn(move || address.send(1).unwrap());
        thread::spawn(move || remote.post(Notice::Shutdown));
        let received = [event_loop.receive(), event_loop.receive()];
        assert!(received.contains(&Received::Message(1)) && received.contains(&Received::Notice), "{received:?}");
    });
}

#[test]
fn a_message_on_the_loops_thread_overtakes_none_that_it_knows_of() {
    check(|| {
        let mut event_loop = Loop::new(100);
        let address = event_loop.address();
        let is_sent = Arc::new(Mutex::new(false));
        let flag = is_sent.clone();
        thread::spawn(move || {
            address.send("remote").unwrap();
            *lock(&flag) = true;
        });
        let knows_of_it = *lock(&is_sent);
        event_loop.address().send("local").unwrap();
        let received = [event_loop.receive(), event_loop.receive()];
        let in_order = [Received::Message("remote"), Received::Message("local")];
        assert!(in_order.iter().all(|message| received.contains(message)), "{received:?}");
        assert!(!knows_of_it || received == in_order, "{received:?}");
    });
}

#[test]
fn a_system_message_keeps_its_place_among_its_senders_messages() {
    check(|| {
        let mut event_loop = Loop::new(100);
        let address = event_loop.address();
        let key = event_loop.key;
        thread::spawn(move || {
            address.send(1).unwrap();
            assert!(address.shared().post(SystemMessage::Task(key)).is_ok());
            address.send(2).unwrap();
        });
        let received = [(); 3].map(|()| event_loop.receive());
        assert_eq!(received, [Received::Message(1), Received::SystemMessage, Received::Message(2)]);
    });
}

#[test]
fn a_blocked_sender_goes_on_when_the_mailbox_drains() {
    check(|| {
        let mut event_loop = Loop::new(2);
        let address = event_loop.address();
        thread::spawn(move || {
            for number in 0..3 {
                address.send_blocking(number).unwrap();
            }
        });
        for number in 0..3 {
            assert_eq!(event_loop.receive(), Received::Message(number));
        }
    });
}

#[test]
fn a_blocked_sender_gets_its_message_back_when_the_handler_stops() {
    check(|| {
        let event_loop = Loop::new(2);
        let address = event_loop.address();
        let sender = thread::spawn(move || (0..3).try_for_each(|number| address.send_blocking(number)));
        drop(event_loop);
        assert!(matches!(sender.join().unwrap(), Err(SendError::Gone(_))));
    });
}

#[test]
fn an_asker_is_woken_by_the_reply_or_by_its_drop() {
    for is_answered in [true, false] {
        check(move || {
            let mut event_loop = Loop::<Reply<u8>>::new(100);
            let address = event_loop.address();
            let asker = thread::spawn(move || address.ask(|reply| reply, Duration::MAX).ok());
            let Received::Message(reply) = event_loop.receive() else { panic!("no request came") };
            if is_answered {
                reply.send(7);
            } else {
                drop(reply);
            }
            assert_eq!(asker.join().unwrap(), is_answered.then_some(7));
        });
    }
}
