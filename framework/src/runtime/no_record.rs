//! `recorded/` without the feature `record`. It compiles to nothing.

use super::dyn_handler::DynHandler;
use super::handle::Handle;
use crate::base::error::Error;
use crate::base::id::{HandlerId, StreamId};
use crate::base::table::Key;
use crate::driver::{Output, SharedDriver, TimeSource};
use crate::mailbox::address::Address;
use crate::stream::{Extensions, Layer, Streams};
use std::io::Read;
use std::time::{Instant, SystemTime};

macro_rules! taped {
    ($cx:ident.$method:ident($($argument:expr),*) => $real:expr $(, in_replay => $instead:expr)?) => {
        $real
    };
}

pub(crate) use taped;

#[derive(Debug, Clone, Default)]
pub(crate) struct Settings {}

impl Settings {
    pub fn share(&mut self, _: usize, _: &TimeSource) -> Result<(), Error> {
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Tape {}

impl Tape {
    pub fn is_present(&self) -> bool {
        false
    }

    pub fn has_stopped(&self) -> bool {
        false
    }

    #[expect(clippy::extra_unused_type_parameters)]
    pub fn wrap<H: ?Sized>(&mut self, _: Key, handler: Box<dyn DynHandler>) -> Box<dyn DynHandler> {
        handler
    }

    pub fn note_child<H: ?Sized, M>(&mut self, child: Handle<H, M>) -> Handle<H, M> {
        child
    }

    pub fn replayed_id(&self) -> Option<HandlerId> {
        None
    }

    pub fn replayed_address<M>(&self) -> Option<Address<M>> {
        None
    }

    pub fn note_failure(&self, _: Option<Key>, _: &Error) {}

    pub fn now(&self, driver: &SharedDriver) -> Instant {
        driver.now()
    }

    pub fn system_time(&self, driver: &SharedDriver) -> SystemTime {
        driver.time_source().system_time()
    }

    pub fn lets_out(&self, _: StreamId, _: Output, _: &[u8]) -> bool {
        true
    }

    pub fn lets_out_again(&self, _: StreamId, _: &[u8]) -> bool {
        true
    }

    pub fn lets_out_reader(&mut self, _: StreamId, reader: Box<dyn Read + Send>) -> Option<Box<dyn Read + Send>> {
        Some(reader)
    }

    pub fn note_tag<T>(&self, _: StreamId, _: &T) {}

    #[expect(clippy::extra_unused_type_parameters)]
    pub fn states<'a, T>(&self, streams: &'a Streams, stream: StreamId) -> Option<&'a Extensions> {
        streams.extensions(stream.0)
    }

    #[expect(clippy::extra_unused_type_parameters)]
    pub fn states_mut<'a, T>(&self, streams: &'a mut Streams, stream: StreamId) -> Option<&'a mut Extensions> {
        streams.extensions_mut(stream.0)
    }

    pub fn states_to_set<'a>(&self, streams: &'a mut Streams, stream: StreamId) -> Option<&'a mut Extensions> {
        streams.extensions_mut(stream.0)
    }

    #[inline]
    pub fn layer<'a, L: Layer>(&self, streams: &'a Streams, stream: StreamId) -> Option<&'a L> {
        streams.get(stream.0)?.layer()
    }
}
