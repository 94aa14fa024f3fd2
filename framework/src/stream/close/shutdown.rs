//! A client's stream during a graceful shutdown: it is read no more, and closes once it has been answered.

use super::CloseReason;
use crate::base::error::{Error, ErrorKind};
use crate::base::table::{Index, Key};
use crate::stream::Streams;
use crate::stream::conn::{Conn, Stream};
use crate::stream::schedule::Pending;

fn is_client(stream: &Stream) -> bool {
    stream.is_open() && stream.is_accepted()
}

impl Streams {
    /// The open connections of `owner` that their peers have made.
    pub fn clients_of(&self, owner: Index) -> impl Iterator<Item = Key> {
        self.table.entries_of(Some(owner)).filter(|(_, stream)| is_client(stream)).map(|(key, _)| key)
    }
}

impl Conn<'_> {
    /// Returns whether the shutdown has to follow it. An outbound stream is still read, since it may bring replies.
    pub fn begin_draining(&mut self) -> bool {
        let is_followed = self.is_followed_by_shutdown();
        if is_followed && !self.stream.settings.is_outbound {
            self.stop_taking_requests();
        }
        is_followed
    }

    pub fn is_followed_by_shutdown(&self) -> bool {
        is_client(self.stream) || self.stream.is_open() && self.has_requests()
    }

    /// Whether more of a reply may be on its way: from a task, from the stream's future, or from `on_write`.
    pub fn is_answering(&self) -> bool {
        let stream = &*self.stream;
        let is_sending = stream.output.has_queue() || stream.pending.has(Pending::WRITTEN);
        let has_more = match stream.pipeline.future() {
            Some(future) => is_sending || future.borrow().is_answering(),
            None => is_sending && (stream.output.wants_on_write() || self.has_tasks()),
        };
        has_more && stream.output.takes_writes() || self.has_requests()
    }

    pub fn close_for_shutdown(&mut self) {
        if self.is_answering() {
            self.cut_short(Error::new(ErrorKind::ShutdownTimeout, "the shutdown could not wait for the reply"));
        } else if is_client(self.stream) {
            self.set_reason(CloseReason::OwnerStopped);
            self.close();
        }
    }
}
