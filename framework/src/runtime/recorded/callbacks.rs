//! From a callback to what a recording keeps of it, and back.

use super::answer::Answer;
use super::tape::{Claim, Mode, Tape};
use crate::base::error::{Error, ErrorKind};
use crate::base::id::StreamId;
use crate::base::table::Key;
use crate::driver::os::recording::{status_from_parts, status_to_parts};
use crate::driver::replay::format::SIGNALS;
use crate::mailbox::shared::ChildExit;
use crate::recording::calls::{self, Method};
use crate::recording::loop_reader::Visit;
use crate::recording::playback::Playback;
use crate::recording::values::{Callback, Reason};
use crate::recording::{Event, sends};
use crate::runtime::dyn_handler::{Call, Saving};
use crate::runtime::handler::ErrorOrigin;
use crate::runtime::state::State;
use crate::source::watch::Readiness;
use crate::stream::{CloseReason, Closed, Streams};
use std::mem;

/// With its data.
pub(super) fn callback_of<'a>(call: &Call<'a>, streams: &Streams) -> (Callback, &'a [u8]) {
    let peer = |stream: StreamId| streams.peer(stream.0);
    let callback = match *call {
        Call::Start => Callback::Start,
        Call::Restart => Callback::Restart,
        Call::Accept(stream, listener) => Callback::Accept(stream, listener, peer(stream)),
        Call::Connect(stream) => Callback::Connect(stream, peer(stream)),
        Call::Adopt(stream) => Callback::Adopt(stream, peer(stream)),
        Call::Handshake(stream) => Callback::Handshake(stream),
        Call::BadFrame(stream, error) => Callback::BadFrame(stream, error.clone()),
        Call::Eof(stream) => Callback::Eof(stream),
        Call::Close(stream, ref closed) => Callback::Close(stream, reason_of(&closed.reason), closed.discarded),
        Call::Datagram(socket, from, data) => return (Callback::Datagram(socket, from), data),
        Call::Exit(process, ref status) => Callback::Exit(process, status.clone().map(status_to_parts)),
        Call::Ready(watch, ready) => Callback::Ready(watch, ready.readable, ready.writable),
        Call::BeforeSleep => Callback::BeforeSleep,
        Call::Timer(timer) => Callback::Timer(timer),
        Call::Signal(signal) => Callback::Signal(SIGNALS.iter().take_while(|&&known| known != signal).count()),
        Call::TimedMessage(_) | Call::BoxedMessage(_) => Callback::UnencodedMessage,
        Call::ChildStop(ref exit) => Callback::ChildStop(exit.child, exit.failure.clone()),
        Call::Error(ErrorOrigin::Listener(listener), ref error) => Callback::ListenerError(listener, error.clone()),
        Call::Error(ErrorOrigin::Stream(stream), ref error) => Callback::StreamError(stream, error.clone()),
        Call::Shutdown => Callback::Shutdown,
        Call::Stop => Callback::Stop,
    };
    (callback, &[])
}

fn reason_of(reason: &CloseReason) -> Reason {
    match reason {
        CloseReason::Finished => Reason::Finished,
        CloseReason::Aborted => Reason::Aborted,
        CloseReason::OwnerStopped => Reason::OwnerStopped,
        CloseReason::Released { .. } => Reason::Released,
        CloseReason::Moved => Reason::Moved,
        CloseReason::Failed(error) => Reason::Failed(error.clone()),
    }
}

pub(crate) enum Replayed<'a> {
    Read(StreamId, &'a [u8]),
    Write(StreamId),
    Call(Call<'a>),
}

pub(crate) fn call_of<'a>(visit: &'a Visit, handler: &dyn Saving, state: &State) -> Result<Replayed<'a>, Error> {
    let (kind, type_name) = handler.message_type();
    let no_encoding = || Error::unsupported(format_args!("its message, a {type_name}, has no encoding"));
    Ok(Replayed::Call(match visit.callback {
        Callback::Read(stream) => return Ok(Replayed::Read(stream, &visit.data)),
        Callback::Write(stream) => return Ok(Replayed::Write(stream)),
        Callback::Start | Callback::Restart => Call::Start,
        Callback::Accept(stream, listener, _) => Call::Accept(stream, listener),
        Callback::Connect(stream, _) => Call::Connect(stream),
        Callback::Adopt(stream, _) => Call::Adopt(stream),
        Callback::Handshake(stream) => Call::Handshake(stream),
        Callback::BadFrame(stream, ref error) => Call::BadFrame(stream, error),
        Callback::Eof(stream) => Call::Eof(stream),
        Callback::Close(stream, ref reason, discarded) => {
            let reason = match reason {
                Reason::Finished => CloseReason::Finished,
                Reason::Aborted => CloseReason::Aborted,
                Reason::OwnerStopped => CloseReason::OwnerStopped,
                Reason::Released => return Err(Error::unsupported("a socket was released, and a replay has none")),
                Reason::Moved => CloseReason::Moved,
                Reason::Failed(error) => CloseReason::Failed(error.clone()),
            };
            Call::Close(stream, Closed { reason, discarded })
        }
        Callback::Datagram(socket, from) => Call::Datagram(socket, from, &visit.data),
        Callback::Exit(process, ref status) => Call::Exit(process, status.clone().map(status_from_parts)),
        Callback::Ready(watch, readable, writable) => Call::Ready(watch, Readiness { readable, writable }),
        Callback::BeforeSleep => Call::BeforeSleep,
        Callback::Timer(timer) => Call::Timer(timer),
        Callback::Signal(signal) => {
            Call::Signal(*SIGNALS.get(signal).ok_or_else(|| Error::new(ErrorKind::Protocol, "the signal is unknown"))?)
        }
        Callback::Message => {
            let encoding = state.tape.parts().encodings.of_type(kind).ok_or_else(no_encoding)?;
            Call::BoxedMessage(encoding.decode_any(&visit.data)?)
        }
        Callback::UnencodedMessage => return Err(no_encoding()),
        Callback::ChildStop(child, ref failure) => {
            Call::ChildStop(ChildExit { child, failure: failure.clone(), remote: state.inbox.remote.clone() })
        }
        Callback::ListenerError(listener, ref error) => Call::Error(ErrorOrigin::Listener(listener), error.clone()),
        Callback::StreamError(stream, ref error) => Call::Error(ErrorOrigin::Stream(stream), error.clone()),
        Callback::Shutdown => Call::Shutdown,
        Callback::Stop => Call::Stop,
    }))
}

/// Around a replayed callback.
impl Tape {
    pub fn take_claims(&mut self) -> Vec<(Claim, Key)> {
        mem::take(&mut self.replaying_mut().claims)
    }

    /// For each recorded callback, replayed or not.
    pub fn before_visit(&mut self, visit: &Visit, event: &Event) {
        self.parts_mut().time = event.time;
        let replaying = self.replaying_mut();
        replaying.event = event.clone();
        replaying.handler = Some(visit.description.id);
        if let Some(stream) = visit.callback.stream() {
            let known = replaying.streams.entry(stream.0.serial()).or_default();
            known.peer = visit.callback.peer().or(known.peer);
            known.is_closed = matches!(visit.callback, Callback::Close(..));
        }
    }

    pub fn after_visit(&mut self, visit: &Visit) {
        if let Callback::Close(stream, ..) = visit.callback {
            self.replaying_mut().streams.remove(&stream.0.serial());
        }
    }

    /// Answers the handler's calls from `calls`, until `end_replay`.
    pub fn begin_replay(&mut self, calls: Vec<u8>, is_checked: bool, is_unfinished: bool) -> Result<(), Error> {
        let mut failures = sends::Failures::default();
        for call in calls::all(&calls) {
            match call.method {
                Method::states => self.restore_states(call)?,
                // For a changed handler that asks once more.
                Method::peer_addr => {
                    let known = self.replaying_mut().streams.get_mut(&call.arguments[0]);
                    if let (Some(known), Some(Ok(peer))) = (known, Result::take(call.bytes)) {
                        known.peer = Some(peer);
                    }
                }
                _ => failures.add(call),
            }
        }
        sends::begin_replay(failures);
        self.replaying_mut().playback = Playback::new(calls, is_checked, is_unfinished);
        let parts = self.parts_mut();
        parts.mode.set(Mode::All);
        parts.is_in_callback = true;
        Ok(())
    }

    /// Returns the first difference.
    pub fn end_replay(&mut self) -> Result<Option<String>, Error> {
        sends::end();
        let parts = self.parts_mut();
        parts.mode.set(Mode::Off);
        parts.is_in_callback = false;
        let replaying = self.replaying_mut();
        if replaying.stand_ins.len() > 0 {
            replaying.stand_ins = Default::default();
        }
        let difference = mem::take(&mut replaying.playback).finish();
        replaying.print_failure.take().map_or(Ok(difference), Err)
    }
}
