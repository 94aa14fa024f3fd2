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
pub(super) struct ChannelSettings {
    writable: Arc<Settings>,
    read_only: Arc<Settings>,
}

impl ChannelSettings {
    pub fn new(options: StreamOptions, is_outbound: bool) -> Self {
        let writable = Settings { is_outbound, ..Settings::new(options, Transport::Carried("QUIC stream")) };
        Self { read_only: Arc::new(Settings { is_read_only: true, ..writable.clone() }), writable: Arc::new(writable) }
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
    let settings = if can_write { &settings.writable } else { &settings.read_only };
    streams.open_carried(owner, settings.clone(), Kind::Channel(Box::new(channel)), can_read, can_write)
}
