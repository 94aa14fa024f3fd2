//! QUIC's connections and streams as streams of the loop.

use crate::base::table::{Index, Key};
use crate::stream::{Channel, Kind, Session, Settings, StreamOptions, Streams, Transport};
use std::rc::Rc;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Directions {
    Both,
    ReadOnly,
    WriteOnly,
}

/// The settings of the channels that one end opens.
#[derive(Clone)]
pub(super) struct ChannelSettings(Arc<Settings>);

impl ChannelSettings {
    pub fn new(options: StreamOptions, is_outbound: bool) -> Self {
        Self(Arc::new(Settings { is_outbound, ..Settings::new(options, Transport::Carried("QUIC stream")) }))
    }
}

pub(super) fn open_session(streams: &mut Streams, owner: Index, session: Rc<dyn Session>) -> Key {
    let settings = Arc::new(Settings::new(StreamOptions::new(), Transport::Carried("QUIC connection")));
    streams.open_carried(owner, settings, Kind::Session(Box::new(session)), true, true)
}

pub(super) fn open_channel(
    streams: &mut Streams,
    owner: Index,
    channel: Rc<dyn Channel>,
    settings: &ChannelSettings,
    directions: Directions,
) -> Key {
    let can_read = directions != Directions::WriteOnly;
    let can_write = directions != Directions::ReadOnly;
    streams.open_carried(owner, settings.0.clone(), Kind::Channel(Box::new(channel)), can_read, can_write)
}
