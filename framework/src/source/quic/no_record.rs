//! `recorded/` without the feature `record`. It compiles to nothing.

pub(crate) use super::Quic as QuicSource;

use super::connection::Connection;
use super::report::Change;
use super::seam::Directions;
use super::stream::Stream;
use crate::base::table::Key;
use crate::stream::{Channel, Session, Streams};
use std::any::Any;
use std::rc::Rc;

pub(super) fn note_change(_: &Streams, _: Key, _: &Change) {}

pub(super) fn wrap_session(_: &Streams, connection: Rc<Connection>) -> Rc<dyn Session> {
    connection
}

pub(super) fn wrap_channel(_: &Streams, stream: Rc<Stream>, _: Directions) -> Rc<dyn Channel> {
    stream
}

pub(super) fn real_session(session: &dyn Any) -> Option<&Connection> {
    session.downcast_ref()
}

pub(super) fn real_channel(channel: &dyn Any) -> Option<&Stream> {
    channel.downcast_ref()
}
