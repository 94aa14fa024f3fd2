//! A handler whose callbacks are recorded.

use super::callbacks::callback_of;
use super::tape::{Mode, Side};
use crate::base::error::{Error, Panic, Result, catch_as};
use crate::base::id::{HandlerId, StreamId};
use crate::driver::replay::AnyEncoding;
use crate::mailbox::queue::Mail;
use crate::mailbox::shared::{MailboxShared, SystemMessage};
use crate::recording::recorder::Recorder;
use crate::recording::sends;
use crate::recording::values::{Callback, Description, Outcome};
use crate::runtime::context::Scope;
use crate::runtime::dyn_handler::{Call, DynHandler, Saving};
use std::any::Any;
use std::cell::OnceCell;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::Arc;

pub(super) struct Recorded {
    handler: Box<dyn DynHandler>,
    recorder: Rc<Recorder>,
    id: HandlerId,
    name: &'static str,
    ordinal: Option<u64>,
    encoding: OnceCell<Option<Arc<dyn AnyEncoding>>>,
    /// The checkpoint after which it last saved, or failed to.
    segment: u64,
    /// The checkpoint after which its state had to wait for the disk. Its callbacks can only be read meanwhile.
    put_off_in: Option<u64>,
    has_saved: bool,
    was_changed: bool,
    has_warned: bool,
}

/// The error is `None` if the type has no encoding.
fn encode(
    encoding: &OnceCell<Option<Arc<dyn AnyEncoding>>>,
    scope: &Scope<'_, ()>,
    message: &dyn Any,
) -> Result<Vec<u8>, Option<Error>> {
    let find = || scope.state.tape.parts().encodings.of_type(message.type_id()).cloned();
    encoding.get_or_init(find).as_ref().ok_or(None)?.encode_any(message).map_err(Some)
}

impl Recorded {
    pub fn new(
        handler: Box<dyn DynHandler>,
        id: HandlerId,
        name: &'static str,
        ordinal: Option<u64>,
        recorder: Rc<Recorder>,
    ) -> Self {
        Self {
            handler,
            recorder,
            id,
            name,
            ordinal,
            encoding: OnceCell::new(),
            segment: 0,
            put_off_in: None,
            has_saved: false,
            was_changed: false,
            has_warned: false,
        }
    }

    fn warn(&mut self, problem: Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            log::warn!("the recording of {} cannot be replayed: {problem}", self.name);
        }
    }

    #[cold]
    fn describe(&mut self, scope: &mut Scope<'_, ()>, segment: u64) {
        scope.state.tape.parts().mode.set(Mode::Frozen);
        let saved = catch_as("its `save_checkpoint`", || self.handler.saving().save(scope.reborrow()));
        let is_repeat = (1..segment).contains(&self.segment);
        let limits = &self.recorder.state_limits;
        let len = saved.as_ref().ok().and_then(Option::as_ref).map_or(0, Vec::len);
        let saved = saved.and_then(|saved| limits.check(len, is_repeat).map(|()| saved));
        let must_wait = saved.is_ok() && limits.must_wait(len);
        let (has_saved, data) = match saved {
            Ok(_) if must_wait => (false, "the disk was too slow for the states of all handlers".into()),
            Ok(saved) => (saved.is_some(), saved.unwrap_or_default()),
            Err(error) => {
                let reason = error.to_string();
                self.warn(error);
                (false, reason.into())
            }
        };
        self.put_off_in = must_wait.then_some(segment);
        if !must_wait {
            self.segment = segment;
        }
        self.has_saved = has_saved;
        let was_changed = std::mem::take(&mut self.was_changed);
        let description = Description {
            id: self.id,
            name: self.name.into(),
            ordinal: self.ordinal,
            has_saved: self.has_saved,
            was_changed,
        };
        self.recorder.describe(self.id.0.serial(), &description, &data, is_repeat);
    }

    fn record_message(
        &mut self,
        scope: Scope<'_, ()>,
        encoded: Result<Vec<u8>, Option<Error>>,
        call: impl FnOnce(&mut dyn DynHandler, Scope<'_, ()>) -> Result,
    ) -> Result {
        let problem = match encoded {
            Ok(data) => return self.record(scope, &Callback::Message, &data, call),
            Err(problem) => problem,
        };
        if self.has_saved && !self.has_warned {
            let (_, name) = self.handler.saving().message_type();
            self.warn(
                problem.unwrap_or_else(|| Error::invalid(format_args!("its message, a {name}, has no encoding"))),
            );
        }
        self.record(scope, &Callback::UnencodedMessage, &[], call)
    }

    #[inline]
    fn record(
        &mut self,
        mut scope: Scope<'_, ()>,
        callback: &Callback,
        data: &[u8],
        call: impl FnOnce(&mut dyn DynHandler, Scope<'_, ()>) -> Result,
    ) -> Result {
        let is_recorded = self.begin(&mut scope, callback, data);
        let result = panic::catch_unwind(AssertUnwindSafe(|| call(&mut *self.handler, scope.reborrow())));
        let parts = scope.state.tape.parts_mut();
        parts.mode.set(Mode::Off);
        parts.is_in_callback = false;
        if is_recorded {
            self.end(&result);
        }
        result.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    /// False if the recording has stopped.
    fn begin(&mut self, scope: &mut Scope<'_, ()>, callback: &Callback, data: &[u8]) -> bool {
        let time = self.recorder.elapsed();
        let parts = scope.state.tape.parts_mut();
        parts.is_in_callback = true;
        parts.time = time;
        let Some(segment) = self.recorder.prepare(time) else { return false };
        let is_due = match self.put_off_in {
            Some(put_off_in) => put_off_in != segment || self.recorder.state_limits.has_caught_up(),
            None => self.segment != segment || self.was_changed,
        };
        if is_due {
            self.describe(scope, segment);
        }
        self.recorder.begin_callback(self.id.0.serial(), time, callback, data);
        let parts = scope.state.tape.parts();
        parts.mode.set(if self.has_saved { Mode::All } else { Mode::Outputs });
        let Side::Record(recording) = &parts.side else { return true };
        recording.readers.note_sums(&self.recorder);
        if self.has_saved {
            recording.visitor.set((self.id.0.serial(), segment));
            sends::begin_recording();
        }
        true
    }

    fn end(&self, result: &std::thread::Result<Result>) {
        if let Some(failures) = sends::end() {
            failures.notes().for_each(|note| self.recorder.add_call(note));
        }
        self.recorder.end_callback(&match result {
            Ok(Ok(())) => Outcome::Succeeded,
            Ok(Err(error)) => Outcome::Failed(error.to_string()),
            Err(payload) => Outcome::Panicked(Panic::of(&**payload).0),
        });
    }
}

impl DynHandler for Recorded {
    fn call(&mut self, scope: Scope<'_, ()>, call: Call<'_>) -> Result {
        let message = match call {
            Call::BoxedMessage(message) => message,
            Call::TimedMessage(payload) => match payload.into_message() {
                Some(message) => message,
                None => return Ok(()),
            },
            call => {
                if matches!(call, Call::Restart) {
                    // The new instance is saved before its `on_start`.
                    self.handler.saving().renew();
                    self.was_changed = true;
                }
                let (callback, data) = callback_of(&call, &scope.state.streams);
                return self.record(scope, &callback, data, |handler, scope| handler.call(scope, call));
            }
        };
        let encoded = encode(&self.encoding, &scope, &*message);
        self.record_message(scope, encoded, |handler, scope| handler.call(scope, Call::BoxedMessage(message)))
    }

    fn read(&mut self, scope: Scope<'_, ()>, stream: StreamId, data: &[u8]) -> Result {
        self.record(scope, &Callback::Read(stream), data, |handler, scope| handler.read(scope, stream, data))
    }

    fn write(&mut self, scope: Scope<'_, ()>, stream: StreamId) -> Result {
        self.record(scope, &Callback::Write(stream), &[], |handler, scope| handler.write(scope, stream))
    }

    fn message(&mut self, scope: Scope<'_, ()>) -> Result {
        let Some(message) = self.handler.saving().peek_message() else { return Ok(()) };
        let encoded = encode(&self.encoding, &scope, message);
        self.record_message(scope, encoded, |handler, scope| handler.message(scope))
    }

    fn cell(&mut self) -> &mut dyn Any {
        // The host's code is not recorded, so the handler saves again.
        self.was_changed = true;
        self.handler.cell()
    }

    fn saving(&mut self) -> &mut dyn Saving {
        self.handler.saving()
    }

    fn next_mail(&mut self) -> Mail {
        self.handler.next_mail()
    }

    fn system_message(&mut self) -> Option<SystemMessage> {
        self.handler.system_message()
    }

    fn shared(&self) -> &MailboxShared {
        self.handler.shared()
    }

    fn drop_handler(&mut self) {
        self.handler.drop_handler();
    }

    fn seal_mailbox(&self) -> u64 {
        self.handler.seal_mailbox()
    }

    fn discard_mail(&mut self, most: usize) -> bool {
        self.handler.discard_mail(most)
    }
}
