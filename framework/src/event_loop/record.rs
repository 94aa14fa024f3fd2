//! Recording a loop and replaying it, as its host sees that.

use super::builder::Builder;
use crate::base::error::{Error, Result};
use crate::driver::SharedDriver;
use crate::driver::replay::{Encoding, Journal, Mode, RecordOptions, ReplayOptions};
use crate::runtime::config::Config;
use crate::runtime::turn::observer::{Observer, Subject};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

/// # Recording and replaying
///
/// These need the feature `record`. A [`Group`](crate::Group) of more than one loop refuses both.
impl Builder {
    /// Records all of the loop's input to a new file. The file must not exist yet.
    ///
    /// **The file holds your users' data in the clear,** that of TLS and QUIC too. On Unix its mode is 0600.
    ///
    /// A separate thread writes the file. If the disk is slow or full, or an event cannot be recorded, the recording
    /// ends and a warning is logged. The loop keeps running.
    ///
    /// The first recording adds to the process's panic hook, so that the last events reach the file before an abort.
    pub fn record(self, path: impl Into<PathBuf>) -> Self {
        self.record_with(path, &RecordOptions::new())
    }

    /// Like [`record`](Self::record), with options.
    pub fn record_with(mut self, path: impl Into<PathBuf>, options: &RecordOptions) -> Self {
        self.config.journal = Some(Mode::Record(path.into(), options.clone()));
        self
    }

    /// Makes the loop take its input from a recording instead of the OS. Set the loop up exactly as the recorded loop
    /// was.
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
        self.config.journal = Some(Mode::Replay(path.into(), options.clone()));
        self
    }

    /// Registers how to encode and decode values of type `T` in a recording.
    ///
    /// This is needed for messages that come from outside the loop, and for job results. Register it for the replay
    /// too. Each encoded value may be up to 16 MiB.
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
        self.config.encodings.set(Encoding { encode, decode });
        self
    }
}

type Observed = Option<Box<dyn Observer>>;

/// It is empty unless the loop is recorded or replayed.
pub(super) struct JournalHandle(Option<Rc<Journal>>);

impl JournalHandle {
    /// Also returns the driver and the observer for the loop to use.
    pub fn open(
        driver: SharedDriver,
        config: &Config,
        observer: Observed,
    ) -> Result<(Self, SharedDriver, Observed), Error> {
        let journal = match &config.journal {
            None => return Ok((Self(None), driver, observer)),
            Some(Mode::Replay(..)) if driver.is_simulated() => {
                return Err(Error::unsupported("a replay has its own input, and cannot be a host of a simulation"));
            }
            Some(mode) => Journal::new(driver, mode, &config.encodings)?,
        };
        let observer = Box::new(JournalObserver(journal.clone(), observer));
        Ok((Self(Some(journal.clone())), SharedDriver::Journal(journal), Some(observer)))
    }

    #[cfg(feature = "sim")]
    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub fn enter(&self) {
        if let Some(journal) = &self.0 {
            journal.enter();
        }
    }

    #[inline]
    pub fn leave(&self) {
        if let Some(journal) = &self.0 {
            journal.leave();
        }
    }

    /// Set-up, which comes before the first turn, is the program's to repeat anyway.
    #[inline]
    pub fn note_host_access(&self, what: &str) {
        if let Some(journal) = self.0.as_ref().filter(|journal| journal.has_begun()) {
            journal.note_host_access(what);
        }
    }

    /// That of work which the loop itself does not know of.
    pub fn next_deadline(&self) -> Option<Instant> {
        let journal = self.0.as_ref()?;
        if journal.is_replay() || journal.outside.has_arrivals() {
            Some(journal.inner.now())
        } else {
            journal.quic_deadline.get()
        }
    }

    #[inline]
    pub fn conclude(&self, is_finished: bool) -> Option<Result<(), Error>> {
        self.0.as_ref()?.conclude(is_finished)
    }
}

impl Drop for JournalHandle {
    fn drop(&mut self) {
        if let Some(journal) = &self.0 {
            journal.finish();
        }
    }
}

/// With a simulation's own observer.
struct JournalObserver(Rc<Journal>, Observed);

impl Observer for JournalObserver {
    fn begin(&mut self, handler: &'static str, callback: &'static str, subject: Subject<'_>) -> bool {
        self.0.begin_callback(handler, callback, &subject)
            && self.1.as_mut().is_none_or(|inner| inner.begin(handler, callback, subject))
    }

    fn fail(&mut self, failure: &Error) {
        self.0.note_failure(failure);
        if let Some(inner) = &mut self.1 {
            inner.fail(failure);
        }
    }
}
