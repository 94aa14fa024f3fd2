//! Pausing whatever the present callback is for, when it opens many connections.

use super::state::State;
use crate::base::table::Key;
use crate::source::Source;

impl State {
    /// A paused mailbox would stop the futures that use its connections.
    fn source_of_connections(&mut self, owner: Key) -> Option<Source> {
        self.source_of_work(owner).filter(|source| !matches!(source, Source::Mailbox(_)))
    }

    pub fn may_wait_for_descriptor(&mut self, owner: Key) -> bool {
        self.source_of_connections(owner).is_some_and(|source| self.outbound.may_wait(source))
    }

    /// Pauses the source of a new connection, or of a child's pipe, if that has opened many.
    pub fn add_outbound(&mut self, owner: Key, stream: Key) {
        let has_descriptor = self.streams.get(stream).is_some_and(|stream| stream.kind().channel().is_none());
        let source = self.source_of_connections(owner);
        if let Some(source) = source.filter(|&source| self.outbound.add(stream, source, has_descriptor)) {
            self.pause_source(source);
        }
    }

    /// A connection counts beyond its `on_close`, for as long as it lingers.
    pub fn remove_outbound(&mut self) {
        for stream in self.streams.take_removed() {
            if let Some(source) = self.outbound.remove(stream) {
                self.resume_source(source);
            }
        }
    }

    pub fn on_outbound_deadline(&mut self) {
        for source in self.outbound.on_deadline() {
            self.resume_source(source);
        }
    }
}
