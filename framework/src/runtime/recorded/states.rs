//! What a stream holds for its handlers: its states, and its layers.
//!
//! Each is recorded when a handler first looks at it after a checkpoint. So a checkpoint takes no time for a stream.

use super::tape::{Mode, Parts, Recording, Side, Tape};
use crate::base::error::Error;
use crate::base::id::StreamId;
use crate::driver::replay::format::push_value;
use crate::recording::calls::{Call, Method};
use crate::stream::{Extensions, Layer, Streams};
use std::any::{Any, TypeId, type_name};
use std::cell::RefCell;
use std::net::SocketAddr;

/// What follows `layer` in a recording.
const NO_LAYER: u8 = 0;
const SAME_VIEW: u8 = 1;
const NEW_VIEW: u8 = 2;
const NO_VIEW: u8 = 3;

/// What the recording has of a stream.
#[derive(Clone, Copy, Default)]
pub(super) struct Seen {
    stream: u64,
    visitor: (u64, u64),
    /// The checksum of the latest view of a layer.
    view: Option<u32>,
}

/// A stream in a replay.
#[derive(Default)]
pub(super) struct Known {
    states: Option<Extensions>,
    view: RefCell<Vec<u8>>,
    pub peer: Option<SocketAddr>,
    pub is_closed: bool,
}

impl Parts {
    /// Records the stream's states, unless a replay of the running handler will have them already.
    fn visit(&self, recording: &Recording, streams: &Streams, stream: StreamId) {
        if streams.get(stream.0).is_none() {
            return;
        }
        let mut all = recording.seen.borrow_mut();
        let index = stream.0.index() as usize;
        if all.len() <= index {
            all.resize(index + 1, Seen::default());
        }
        let seen = &mut all[index];
        let visitor = recording.visitor.get();
        let is_same_handler = seen.stream == stream.0.serial() && seen.visitor.0 == visitor.0;
        if is_same_handler && seen.visitor == visitor {
            return;
        }
        *seen = Seen { stream: stream.0.serial(), visitor, view: None };
        let mut states = Vec::new();
        for state in streams.extensions(stream.0).into_iter().flat_map(Extensions::values) {
            let Some(encoding) = self.encodings.of_type(state.type_id()) else { continue };
            match encoding.encode_any(state) {
                Ok(bytes) => states.push((encoding.type_name(), bytes)),
                Err(error) => log::debug!("a recording lacks a state of {stream}: {error}"),
            }
        }
        let arguments = [stream.0.serial(), u64::from(!is_same_handler)];
        recording.recorder.add_answer(Method::states, arguments, |bytes| push_value(bytes, &states));
    }

    fn note_access(&self, streams: &Streams, stream: StreamId, method: Method, kind: u64, is_found: bool) {
        let Side::Record(recording) = &self.side else { return };
        if self.mode.get() == Mode::All {
            self.visit(recording, streams, stream);
            recording.recorder.add_call(Call {
                method,
                arguments: [stream.0.serial(), kind],
                bytes: &[is_found.into()],
            });
        } else if !method.is_query()
            && let Some(seen) = recording.seen.borrow_mut().get_mut(stream.0.index() as usize)
        {
            *seen = Seen::default();
        }
    }

    /// Like `note_access`, for a look at the state `T`. A lack of its encoding would otherwise show only after a crash.
    fn note_look<T: 'static>(&self, streams: &Streams, stream: StreamId, method: Method, kind: u64) {
        let is_found = has::<T>(streams.extensions(stream.0));
        self.note_access(streams, stream, method, kind, is_found);
        if let Side::Record(recording) = &self.side
            && is_found
            && self.mode.get() == Mode::All
            && self.encodings.of_type(TypeId::of::<T>()).is_none()
            && recording.unencoded.borrow_mut().insert(type_name::<T>())
        {
            log::warn!("the recording cannot be replayed: a stream's state, a {}, has no encoding", type_name::<T>());
        }
    }

    fn is_replaying(&self) -> bool {
        matches!(self.side, Side::Replay(_)) && self.mode.get() == Mode::All
    }
}

/// Tells most types apart at no cost, so that an extra query does not take the answer for another type.
fn kind_of<T>() -> u64 {
    type_name::<T>().len() as u64
}

fn has<T: 'static>(states: Option<&Extensions>) -> bool {
    states.is_some_and(|states| states.get::<T>().is_some())
}

impl Tape {
    /// Those among which a `T` is looked for.
    #[inline]
    pub fn states<'a, T: 'static>(&'a self, streams: &'a Streams, stream: StreamId) -> Option<&'a Extensions> {
        match &self.0 {
            Some(parts) if parts.is_replaying() => {
                return self.replayed_states::<T>(stream, Method::state, kind_of::<T>());
            }
            Some(parts) => parts.note_look::<T>(streams, stream, Method::state, kind_of::<T>()),
            None => {}
        }
        streams.extensions(stream.0)
    }

    #[inline]
    pub fn states_mut<'a, T: 'static>(
        &'a mut self,
        streams: &'a mut Streams,
        stream: StreamId,
    ) -> Option<&'a mut Extensions> {
        if let Some(parts) = &self.0 {
            if parts.is_replaying() {
                self.replayed_states::<T>(stream, Method::state_mut, 0)?;
                return self.replaying_mut().streams.get_mut(&stream.0.serial())?.states.as_mut();
            }
            parts.note_look::<T>(streams, stream, Method::state_mut, 0);
        }
        streams.extensions_mut(stream.0)
    }

    /// Those to which one is added.
    #[inline]
    pub fn states_to_set<'a>(&'a mut self, streams: &'a mut Streams, stream: StreamId) -> Option<&'a mut Extensions> {
        if let Some(parts) = &self.0 {
            if parts.is_replaying() {
                let replaying = self.replaying_mut();
                let is_gone = replaying.playback.answer(Method::set_state, [stream.0.serial(), 0]) == Some(&[0]);
                let streams = &mut replaying.streams;
                return (!is_gone)
                    .then(|| streams.entry(stream.0.serial()).or_default().states.get_or_insert_default());
            }
            parts.note_access(streams, stream, Method::set_state, 0, streams.get(stream.0).is_some());
        }
        streams.extensions_mut(stream.0)
    }

    #[cold]
    fn replayed_states<T: 'static>(&self, stream: StreamId, method: Method, kind: u64) -> Option<&Extensions> {
        let replaying = self.replaying_ref();
        let playback = &replaying.playback;
        let states = replaying.streams.get(&stream.0.serial()).and_then(|known| known.states.as_ref());
        let was_found = playback.answer(method, [stream.0.serial(), kind]).map(|found| found == [1]);
        if was_found == Some(true) && !has::<T>(states) {
            let name = type_name::<T>();
            playback.differ(format_args!("{stream} had a state of the type {name}, which needs an encoding"));
        }
        states.filter(|_| was_found != Some(false) || !playback.is_checked())
    }

    /// Takes in a `states` note, before the callback that it came in.
    pub(super) fn restore_states(&mut self, note: Call<'_>) -> Result<(), Error> {
        let [stream, was_changed] = note.arguments;
        let Parts { encodings, side: Side::Replay(replaying), .. } = self.parts_mut() else { return Ok(()) };
        let known = replaying.streams.entry(stream).or_default();
        if known.states.is_some() && was_changed == 0 {
            return Ok(());
        }
        let states = known.states.get_or_insert_default().values_mut();
        states.retain(|state| encodings.of_type((**state).type_id()).is_none());
        for (name, bytes) in postcard::from_bytes::<Vec<(&str, &[u8])>>(note.bytes).unwrap_or_default() {
            if let Some(encoding) = encodings.named(name) {
                states.push(encoding.decode_any(bytes)?);
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn layer<'a, L: Layer>(&'a self, streams: &'a Streams, stream: StreamId) -> Option<&'a L> {
        if self.is_present() { self.taped_layer(streams, stream) } else { streams.get(stream.0)?.layer() }
    }

    #[cold]
    fn taped_layer<'a, L: Layer>(&'a self, streams: &'a Streams, stream: StreamId) -> Option<&'a L> {
        let parts = self.parts();
        let layer = streams.get(stream.0).and_then(|stream| stream.layer::<L>());
        match &parts.side {
            _ if parts.mode.get() != Mode::All => layer,
            Side::Replay(_) => self.stand_in(stream),
            Side::Record(recording) => {
                parts.visit(recording, streams, stream);
                let view = layer.map(L::save_view);
                recording.recorder.add_answer(Method::layer, [stream.0.serial(), 0], |bytes| match view {
                    None => bytes.push(NO_LAYER),
                    Some(None) => bytes.push(NO_VIEW),
                    Some(Some(view)) => {
                        let checksum = Some(crc32fast::hash(&view));
                        let seen = &mut recording.seen.borrow_mut()[stream.0.index() as usize];
                        if std::mem::replace(&mut seen.view, checksum) == checksum {
                            bytes.push(SAME_VIEW);
                        } else {
                            bytes.push(NEW_VIEW);
                            bytes.extend(view);
                        }
                    }
                });
                layer
            }
        }
    }

    fn stand_in<L: Layer>(&self, stream: StreamId) -> Option<&L> {
        let replaying = self.replaying_ref();
        let recorded = replaying.playback.answer(Method::layer, [stream.0.serial(), 0]);
        let mut view = replaying.streams.get(&stream.0.serial())?.view.borrow_mut();
        let layer = match recorded {
            Some([NO_LAYER]) => return None,
            Some([NO_VIEW]) => None,
            Some([NEW_VIEW, new @ ..]) => {
                new.clone_into(&mut view);
                L::restore_view(new)
            }
            _ => L::restore_view(&view),
        };
        if layer.is_none() {
            let name = type_name::<L>();
            replaying.playback.differ(format_args!("the handler looks into a {name}, which has no `save_view`"));
        }
        let layer: &dyn Any = &**replaying.stand_ins.alloc(Box::new(layer?));
        layer.downcast_ref()
    }
}
