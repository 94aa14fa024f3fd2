//! The fate of the streams that this end has opened and finished. Their owners may have had `on_close` long before.

use super::memory::Unacknowledged;
use crate::base::error::Error;
use crate::base::quic_close::QuicClose;
use quinn_proto::{StreamId, VarInt};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
pub(super) struct Uploads {
    /// Those that have ended here, until the peer has acknowledged or stopped them.
    under_way: RefCell<BTreeMap<StreamId, Unacknowledged>>,
    /// The code of the first that the peer has stopped before it had all.
    refusal: Cell<Option<VarInt>>,
}

impl Uploads {
    pub fn add(&self, id: StreamId, output: Unacknowledged) {
        self.under_way.borrow_mut().insert(id, output);
    }

    pub fn remove(&self, id: StreamId) -> Option<Unacknowledged> {
        self.under_way.borrow_mut().remove(&id)
    }

    /// A peer that has read all that it expects may stop a stream before its end, which loses nothing.
    pub fn note_stop(&self, code: VarInt, output: &Unacknowledged) {
        if output.load(Relaxed) > 0 && self.refusal.get().is_none() {
            self.refusal.set(Some(code));
        }
    }

    /// What the connection's close is to report.
    pub fn loss(&self) -> Option<Error> {
        let cause = QuicClose::for_stream(ErrorKind::BrokenPipe, self.refusal.get()?);
        Some(Error::io("a QUIC stream was stopped before all of its output had arrived", cause))
    }
}
