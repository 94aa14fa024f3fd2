//! The part of a turn that serves notices and mailboxes, and so tasks too.

use super::Turn;
use super::body::Call;
use crate::StreamId;
use crate::actor::desk::Letter;
use crate::actor::mailbox::Mail;
use crate::builder::Shares;
use crate::error::catch;
use crate::remote::Notice;
use crate::table::{Index, Key};

impl Turn<'_> {
    /// Goes round again while the share lasts, so that a conversation between handlers does not poll once a message.
    pub(super) fn serve_mail(&mut self) {
        let Shares { events, messages, .. } = self.runner.shares;
        let mut delivered = 0;
        while delivered < messages && !self.budget.is_spent {
            self.take_notices();
            if self.state.actors.mail_waiting() == 0 {
                break;
            }
            for _ in 0..self.state.actors.mail_waiting().min(events) {
                if !self.budget.is_spent
                    && let Some(handler) = self.state.actors.next_with_mail()
                {
                    delivered += self.serve_mailbox(handler).max(1);
                }
            }
        }
    }

    fn take_notices(&mut self) {
        let state = &mut *self.state;
        for _ in 0..self.runner.shares.events {
            match state.inbox.next() {
                None => break,
                Some(Notice::Mail(handler)) => state.actors.on_mail(handler),
                Some(Notice::Drained(stream)) => state.streams.unhold(stream),
                Some(Notice::Bridge(stream)) => {
                    state.streams.serve_bridge(stream, state.inbox.remote.waker(Notice::Bridge, stream));
                }
                Some(Notice::Room(listener)) => state.listeners.on_room(listener),
                Some(Notice::Resolved(stream, addresses)) => state.streams.on_resolved(stream, addresses),
                Some(Notice::Chunk(stream, chunk)) => state.streams.on_chunk(stream, *chunk),
                Some(Notice::Exited(process)) => state.processes.on_exited(process),
                Some(Notice::Shutdown) => state.shut_down(),
                Some(Notice::ShutdownNow) => state.shut_down_now(),
                Some(Notice::PeerFinished) => state.peers_running = state.peers_running.saturating_sub(1),
            }
        }
        self.settle();
    }

    /// Returns how much it delivered.
    fn serve_mailbox(&mut self, handler: Key) -> usize {
        let (mut delivered, mut is_empty, index) = (0, false, handler.index());
        self.steps(self.runner.shares.messages, |turn| {
            match turn.state.actors.is_running(handler).then(|| turn.body(index).next_mail()).flatten() {
                None => is_empty = true,
                Some(Mail::Message(())) => turn.call(index, Call::Message),
                Some(Mail::Letter(letter)) => turn.open(index, letter),
            }
            delivered += usize::from(!is_empty);
            !is_empty
        });
        if !is_empty {
            self.state.actors.on_mail(handler);
        }
        delivered
    }

    fn open(&mut self, handler: Index, letter: Letter) {
        match letter {
            Letter::ChildStopped(obituary) => self.call(handler, Call::ChildStop(obituary)),
            Letter::Task(task) => match catch(|| self.state.tasks.poll(task)) {
                Ok(None) => {}
                Ok(Some(output)) => self.call(handler, Call::BoxedMessage(output)),
                Err(panic) => self.on_panic(handler, "future", panic),
            },
            Letter::Stream(mut parcel) => {
                if let (Some(stream), Some(listener)) =
                    (self.state.streams.unpack(handler, &mut parcel), parcel.listener)
                {
                    self.tell_about(stream, Call::Accept(StreamId(stream), listener));
                }
            }
        }
    }
}
