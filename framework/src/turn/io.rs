//! The part of a turn that serves listeners and streams.

use super::body::Call;
use super::{Callback, Turn};
use crate::actor::crowding;
use crate::listener::Accepted;
use crate::remote::Notice;
use crate::stream::News;
use crate::stream::read::{Heard, Reader};
use crate::table::{Index, Key};
use crate::{ListenerId, StreamId};

impl Turn<'_> {
    pub(super) fn serve_listeners(&mut self) {
        for _ in 0..self.state.listeners.waiting() {
            if let Some((listener, owner)) = self.state.listeners.next_ready() {
                self.serve_listener(listener, owner);
            }
        }
    }

    fn serve_listener(&mut self, listener: Key, owner: Index) {
        for _ in 0..self.runner.shares.accepts {
            match self.state.listeners.accept(listener, owner, &mut self.state.streams) {
                Accepted::Stream(key) => {
                    self.tell_about(key, Call::Accept(StreamId(key), ListenerId(listener)));
                    self.settle();
                }
                Accepted::Missed => {}
                Accepted::Failed(error) => return self.call(owner, Call::Error(error)),
                Accepted::Done => return,
            }
        }
        self.state.listeners.requeue(listener);
    }

    pub(super) fn serve_streams(&mut self, reader: &mut Reader) {
        for _ in 0..self.state.streams.visits_waiting().min(self.runner.shares.events) {
            if let Some(key) = self.state.streams.begin_visit(reader, &self.runner.shares) {
                while let Some(heard) = self.state.streams.next_input(key, reader) {
                    self.deliver(key, heard, reader);
                }
                self.state.streams.end_visit(key, reader);
            }
        }
    }

    #[inline]
    fn deliver(&mut self, key: Key, heard: Heard, reader: &Reader) {
        let stream = StreamId(key);
        match heard {
            Heard::Data(payload) => {
                self.state.streams.set_source(Some(key));
                let data = &reader.bytes()[payload];
                let read = || self.invoke_about(key, "on_read", |body, scope| body.read(scope, stream, data));
                let ((), crowded) = crowding::watch(read);
                self.state.streams.set_source(None);
                for mailbox in crowded {
                    self.state.streams.hold(key);
                    mailbox.wake_when_low(self.state.inbox.remote.waker(Notice::Drained, key));
                }
            }
            Heard::BadFrame(error) => {
                self.tell_about(key, Call::BadFrame(stream, &error));
                self.state.streams.close_with(key, error);
            }
            Heard::Eof => {
                self.tell_about(key, Call::Eof(stream));
                self.state.streams.after_eof(key);
            }
        }
        self.settle();
    }

    pub(super) fn serve_news(&mut self) {
        for _ in 0..self.state.streams.news_waiting() {
            let Some((key, news)) = self.state.streams.next_news() else { continue };
            let stream = StreamId(key);
            match news {
                News::Adopted => self.tell_about(key, Call::Adopt(stream)),
                News::Connected => self.tell_about(key, Call::Connect(stream)),
                News::Written => self.invoke_about(key, "on_write", |body, scope| body.write(scope, stream)),
                News::Closed(closed) => {
                    if let Some(owner) = self.state.streams.owner(key) {
                        self.call_unsettled(owner, Call::Close(stream, closed));
                    }
                    self.state.streams.disown(key);
                }
            }
            self.settle();
        }
    }

    fn tell_about(&mut self, stream: Key, call: Call<'_>) {
        self.invoke_about(stream, call.name(), |body, scope| body.call(scope, call));
    }

    /// Makes a callback whose error costs only the stream.
    #[inline(always)]
    fn invoke_about(&mut self, stream: Key, name: &str, callback: impl Callback) {
        if let Some(owner) = self.state.streams.owner(stream)
            && let Err(error) = self.invoke(owner, name, callback)
        {
            self.state.streams.close_with(stream, error);
        }
    }
}
