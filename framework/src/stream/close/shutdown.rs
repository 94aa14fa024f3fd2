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
    /// False if it is no client.
    pub fn begin_draining(&mut self) -> bool {
        let is_client = is_client(self.stream);
        if is_client {
            self.stop_taking_requests();
        }
        is_client
    }

    /// Whether more of a reply may be on its way: from a task, from the stream's future, or from `on_write`.
    pub fn is_answering(&self) -> bool {
        let stream = &*self.stream;
        let awaits_on_write = stream.output.has_queue() || stream.pending.has(Pending::WRITTEN);
        let has_more = match stream.pipeline.future() {
            Some(future) => future.borrow().is_answering(),
            None => stream.output.wants_on_write() && awaits_on_write,
        };
        stream.output.takes_writes() && (has_more || self.has_requests())
    }

    pub fn close_for_shutdown(&mut self) {
        if self.is_answering() {
            self.cut_short(Error::new(ErrorKind::ShutdownTimeout, "the shutdown could not wait for the reply"));
        } else if self.stream.is_open() {
            self.set_reason(CloseReason::OwnerStopped);
            self.close();
        }
    }
}
