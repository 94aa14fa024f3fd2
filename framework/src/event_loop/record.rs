//! Recording a loop and replaying it, as its host sees that.

use super::EventLoop;
use super::builder::Builder;
use crate::base::error::{Error, Result};
use crate::base::id::HandlerId;
use crate::driver::SharedDriver;
use crate::driver::replay::{Encoding, Journal, Mode, RecordOptions, ReplayOptions};
use crate::recording::recorder::Recorder;
use crate::recording::sends::{self, Sends};
use crate::runtime::config::Config;
use crate::runtime::handler::Handler;
use crate::runtime::recorded::{Settings, Shared, Tape};
use crate::runtime::turn::Turn;
use crate::runtime::turn::observer::{Observer, Subject};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::any::Any;
use std::cell::Cell;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

thread_local! {
    static IS_REPLAYING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `effect`, unless this thread is in a loop that replays a recording.
///
/// Use it for what bypasses the loop, in code that has no context for [`Scope::is_replay`](crate::Scope::is_replay). A
/// flight recorder keeps the error or panic of an effect that runs in a callback, and its replay repeats that.
pub fn side_effect(effect: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
    match sends::current() {
        Sends::Recorded => sends::record_effect(effect),
        Sends::Replayed => sends::replay_effect(),
        Sends::Unwatched if IS_REPLAYING.get() => Ok(()),
        Sends::Unwatched => effect(),
    }
}

/// # Recording and replaying
///
/// These need the feature `record`. **A recording holds your users' data in the clear,** that of TLS and QUIC too. On
/// Unix only its owner can read it.
///
/// The first recording adds to the process's panic hook, so that the last events reach the disk before an abort.
impl Builder {
    /// Keeps the newest callbacks of all handlers in a folder, for as long as the loop or the group runs.
    ///
    /// The handlers that [save checkpoints](Handler::save_checkpoint) can be [replayed](Self::replay) from the oldest
    /// one. The folder is made if need be. It also keeps the ends of earlier runs, in two fifths of its limit. A loop
    /// that is dropped before it has run leaves nothing there, unless a handler has failed.
    ///
    /// If the disk is slow or full, the recorder drops events, logs a warning, and goes on from a new checkpoint.
    pub fn flight_recorder(self, folder: impl Into<PathBuf>) -> Self {
        self.flight_recorder_with(folder, &RecordOptions::new())
    }

    /// Like [`flight_recorder`](Self::flight_recorder), with options.
    pub fn flight_recorder_with(mut self, folder: impl Into<PathBuf>, options: &RecordOptions) -> Self {
        self.config.recording.mode = Some(Mode::Flight(folder.into(), options.clone()));
        self
    }

    /// Records a run from its start to a new file. The file must not exist yet.
    ///
    /// For a single loop, it records all input, so that every handler can be replayed. For a group of several loops, it
    /// records the same as a [flight recorder](Self::flight_recorder).
    ///
    /// A separate thread writes the file. If the disk is slow or full, or an event cannot be recorded, the recording
    /// ends and a warning is logged. The loop keeps running.
    pub fn record(self, path: impl Into<PathBuf>) -> Self {
        self.record_with(path, &RecordOptions::new())
    }

    /// Like [`record`](Self::record), with options.
    pub fn record_with(mut self, path: impl Into<PathBuf>, options: &RecordOptions) -> Self {
        self.config.recording.mode = Some(Mode::Record(path.into(), options.clone()));
        self
    }

    /// Makes the loop or the group take its input from a recording, or from a flight recorder's folder, instead of the
    /// OS. Set it up exactly as the recorded one was.
    ///
    /// A replaying loop opens no sockets, starts no processes or jobs, and never waits. [`run`](crate::EventLoop::run)
    /// returns at the end of the recording. If the program behaves differently, `run` returns a
    /// [`ReplayDiffers`](crate::ErrorKind::ReplayDiffers) error that describes the first difference. If the recorder
    /// stopped while the run went on, it returns [`Truncated`](crate::ErrorKind::Truncated) there.
    pub fn replay(self, path: impl Into<PathBuf>) -> Self {
        self.replay_with(path, &ReplayOptions::new())
    }

    /// Like [`replay`](Self::replay), with options.
    pub fn replay_with(mut self, path: impl Into<PathBuf>, options: &ReplayOptions) -> Self {
        self.config.recording.mode = Some(Mode::Replay(path.into(), options.clone()));
        self
    }

    /// Registers how to encode and decode values of type `T` in a recording.
    ///
    /// A flight recorder needs it for the messages and the [streams' states](crate::Scope::set_state) of handlers that
    /// save checkpoints. [`record`](Self::record) needs it for messages that come from outside the loop, and for job
    /// results, of up to 16 MiB each. Register it for the replay too.
    ///
    /// These need no registration: `()`, `bool`, `i32`, `i64`, `u32`, `u64`, `usize`, `f64`, `String`, `Vec<u8>` and
    /// `Vec<String>`. Neither does one of them in an `Option`, an `io::Result`, or a [`Result`] with [`Error`] or a boxed
    /// error. Of a boxed error, only the text is kept.
    ///
    /// ```
    /// # use maypole::EventLoop;
    /// let builder = EventLoop::builder()
    ///     .record_encoding(|number: &u32| Ok(number.to_le_bytes().into()), |bytes| Ok(u32::from_le_bytes(bytes.try_into()?)));
    /// ```
    pub fn record_encoding<T: 'static>(
        mut self,
        encode: fn(&T) -> Result<Vec<u8>>,
        decode: fn(&[u8]) -> Result<T>,
    ) -> Self {
        self.config.recording.encodings.set(Encoding { encode, decode });
        self
    }

    /// Like [`record_encoding`](Self::record_encoding), through serde and MessagePack.
    ///
    /// The ids, [`Address`](crate::Address), [`Reply`](crate::Reply) and [`Error`] implement serde's traits. As in JSON,
    /// `Some(())` and `Some(None)` are read back as `None`.
    pub fn record_serde<T: Serialize + DeserializeOwned + 'static>(mut self) -> Self {
        self.config.recording.encodings.set_serde::<T>();
        self
    }

    /// Registers how a replay creates a handler of type `H` that was spawned while the program ran, before the replay's
    /// first checkpoint. Handlers that the program's set-up spawns do not need this.
    ///
    /// The handler then [restores](Handler::restore_checkpoint) its state.
    pub fn replay_handler<H: Handler<M>, M: 'static>(mut self, make: fn() -> H) -> Self {
        self.config.recording.add_factory(make);
        self
    }
}

type Observed = Option<Box<dyn Observer>>;

type Opened = (JournalHandle, SharedDriver, Tape, Observed);

/// It is empty unless the loop is recorded or replayed.
#[derive(Default)]
pub(super) struct JournalHandle {
    /// In a replay of handlers, it is inert.
    journal: Option<Rc<Journal>>,
    recorder: Option<Rc<Recorder>>,
    /// Only for a replay of handlers.
    replay: Option<Rc<Settings>>,
}

impl EventLoop {
    pub(super) fn replay_handlers(&mut self, host: Option<&mut dyn Any>) -> Result<(), Error> {
        let settings = self.journal.replay.clone();
        let Some(settings @ Settings { shared: Some(Shared::Replay(conductor)), .. }) = settings.as_deref() else {
            return Ok(());
        };
        self.in_control(|event_loop| Turn { host, ..event_loop.turn() }.replay(conductor, settings))
    }
}

impl JournalHandle {
    /// Also returns the driver, the tape and the observer for the loop to use.
    pub fn open(driver: SharedDriver, config: &Config, observer: Observed) -> Result<Opened, Error> {
        let mut handle = Self::default();
        let Some(mode) = &config.recording.mode else { return Ok((handle, driver, Tape::default(), observer)) };
        if matches!(mode, Mode::Replay(..)) && driver.is_simulated() {
            return Err(Error::unsupported("a replay has its own input, and cannot be a host of a simulation"));
        }
        let mut settings = config.recording.clone();
        settings.share(1, &driver.time_source())?;
        let encodings = &config.recording.encodings;
        let mut tape = Tape::default();
        let journal = match (mode, &settings.shared) {
            (_, Some(Shared::Record(run))) => {
                let recorder = Recorder::start(run.clone(), config.index, driver.time_source());
                let recorder = recorder.map_err(|error| Error::io("cannot start a recorder", error))?;
                handle.recorder = Some(recorder.clone());
                return Ok((handle, driver, Tape::recording(recorder, encodings), observer));
            }
            (Mode::Replay(path, options), Some(Shared::Replay(conductor))) => {
                let journal = Journal::inert(driver, path, encodings);
                let start = journal.set_clock(Default::default(), conductor.start_date);
                tape = Tape::replaying(options, encodings, start, conductor.start_date);
                handle.replay = Some(Rc::new(settings.clone()));
                journal
            }
            (Mode::Replay(path, options), None) => Journal::replay_file(driver, path, options, encodings)
                .map_err(|error| Error::custom(format_args!("cannot replay {path:?}"), error.into()))?,
            (Mode::Record(path, options) | Mode::Flight(path, options), _) => {
                Journal::record(driver, path, options, encodings)?
            }
        };
        handle.journal = Some(journal.clone());
        let observer = Box::new(JournalObserver(journal.clone(), observer));
        Ok((handle, SharedDriver::Journal(journal), tape, Some(observer)))
    }

    pub fn replay_end(&self) -> ReplayEnd {
        ReplayEnd(self.journal.is_some())
    }

    pub fn replays_handlers(&self) -> bool {
        self.replay.is_some()
    }

    #[cfg(feature = "sim")]
    pub fn is_on(&self) -> bool {
        self.journal.is_some()
    }

    #[inline]
    pub fn enter(&self) {
        if let Some(recorder) = &self.recorder {
            recorder.begin();
        }
        if let Some(journal) = &self.journal {
            journal.enter();
            IS_REPLAYING.set(journal.is_replay());
        }
    }

    #[inline]
    pub fn leave(&self) {
        if let Some(journal) = &self.journal {
            journal.leave();
            IS_REPLAYING.set(false);
        }
    }

    /// Notes that the host has used the loop. Uses before the first turn are ignored: they are set-up, which the
    /// replaying program repeats by itself.
    #[inline]
    pub fn note_host_access(&self, what: &str) {
        if let Some(journal) = self.journal.as_ref().filter(|journal| journal.has_begun()) {
            journal.note_host_access(what);
        }
    }

    /// Returns when the recording or the replay next needs a turn. The loop's own deadlines do not include this.
    pub fn next_deadline(&self) -> Option<Instant> {
        let journal = self.journal.as_ref()?;
        if journal.is_replay() || journal.outside.has_arrivals() {
            Some(journal.inner.now())
        } else {
            journal.quic_deadline.get()
        }
    }

    #[inline]
    pub fn conclude(&self, is_finished: bool) -> Option<Result<(), Error>> {
        if let Some(recorder) = &self.recorder {
            recorder.conclude(is_finished);
        }
        self.journal.as_ref()?.conclude(is_finished)
    }
}

impl Drop for JournalHandle {
    fn drop(&mut self) {
        if let Some(journal) = &self.journal {
            journal.finish();
            // Until `ReplayEnd`, since the destructors of handlers must have no effect outside either.
            IS_REPLAYING.set(journal.is_replay());
        }
        if let Some(recorder) = &self.recorder {
            recorder.finish();
        }
        if let Some(Shared::Replay(conductor)) = self.replay.as_ref().and_then(|settings| settings.shared.as_ref()) {
            conductor.abandon();
        }
    }
}

/// It is dropped after the rest of its loop.
pub(super) struct ReplayEnd(bool);

impl Drop for ReplayEnd {
    fn drop(&mut self) {
        if self.0 {
            IS_REPLAYING.set(false);
        }
    }
}

/// With a simulation's own observer.
struct JournalObserver(Rc<Journal>, Observed);

impl Observer for JournalObserver {
    fn begin(&mut self, id: HandlerId, handler: &'static str, callback: &'static str, subject: Subject<'_>) -> bool {
        self.0.begin_callback(handler, callback, &subject)
            && self.1.as_mut().is_none_or(|inner| inner.begin(id, handler, callback, subject))
    }

    fn fail(&mut self, failure: &Error) {
        self.0.note_failure(failure);
        if let Some(inner) = &mut self.1 {
            inner.fail(failure);
        }
    }
}
