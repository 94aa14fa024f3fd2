//! `quic/` without the feature `quic`. It compiles to nothing.

use super::listener::Listeners;
use crate::base::deadline::Deadlines;
use crate::base::id::ListenerId;
use crate::base::table::{Index, Key};
use crate::driver::SharedDriver;
use crate::stream::Streams;
use std::io;
use std::net::SocketAddr;
use std::time::Instant;

pub(crate) struct QuicSource;

#[expect(dead_code)]
pub(crate) enum Arrival {
    Connection(Key),
    Stream(Key, Option<ListenerId>),
}

impl QuicSource {
    pub fn new(_: SharedDriver, _: Deadlines) -> Self {
        Self
    }

    pub fn has_input(&self) -> bool {
        false
    }

    pub fn has_output(&self) -> bool {
        false
    }

    pub fn on_event(&mut self, _: Index, _: bool, _: bool) {}

    pub fn on_deadline(&mut self, _: Index, _: Instant, _: &mut Streams) {}

    pub fn on_resolved(&mut self, _: Key, _: io::Result<Vec<SocketAddr>>) {}

    pub fn begin_receiving(&mut self, _: bool) {}

    pub fn receive_one(&mut self, _: &mut Streams, _: &Listeners) -> bool {
        false
    }

    pub fn next_arrival(&mut self, _: &mut Streams, _: &mut Listeners) -> Option<Arrival> {
        None
    }

    pub fn flush(&mut self, _: &mut Streams) {}
}
