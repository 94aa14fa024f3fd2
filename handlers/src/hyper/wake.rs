//! Turns a wake-up of a connection, from any thread, into a message to its server.

use super::server::{Event, ServerMessage};
use maypole::{Address, StreamId};
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::task::{Poll, Wake};

const IDLE: u8 = 0;
const WOKEN: u8 = 1;
const POLLING: u8 = 2;

/// How often a connection that wakes itself is polled again at once, before others get their turn.
const MOST_POLLS: usize = 4;

pub(super) struct Wakeup {
    server: Address<ServerMessage>,
    stream: StreamId,
    state: AtomicU8,
}

impl Wakeup {
    pub fn new(server: Address<ServerMessage>, stream: StreamId) -> Arc<Self> {
        Arc::new(Self { server, stream, state: AtomicU8::new(IDLE) })
    }

    /// Calls `poll`, and again if it is woken meanwhile. That spares most requests a message.
    pub fn poll_while_woken<T>(&self, mut poll: impl FnMut() -> Poll<T>) -> Poll<T> {
        for _ in 0..MOST_POLLS {
            self.state.swap(POLLING, AcqRel);
            let polled = poll();
            if polled.is_ready() || self.state.compare_exchange(POLLING, IDLE, AcqRel, Acquire).is_ok() {
                return polled;
            }
        }
        self.send();
        Poll::Pending
    }

    fn send(&self) {
        // It fails only once the server has stopped.
        let _ = self.server.send(ServerMessage(Event::Woken(self.stream)));
    }
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.fetch_or(WOKEN, AcqRel) == IDLE {
            self.send();
        }
    }
}
