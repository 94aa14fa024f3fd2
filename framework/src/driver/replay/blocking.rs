//! `Blocking` for a journal. What another thread finishes is a `Result` entry. A replay runs none of it.

use super::format::Entry;
use super::{Encoding, Failure, Journal, Op, Outside, Source};
use crate::base::error::{Error, ErrorKind, catch, drop_guarded, run_guarded};
use crate::base::text::Preview;
use crate::driver::disk::Disk;
use crate::driver::{Blocking, Chunk, ChunkSource, Job, Lookup, Progress, Wanted};
use std::any::type_name;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

/// The value and the data of a `Result` entry.
type Encoded = (Option<Failure>, Vec<u8>);

/// In a replay, whoever waits for a result.
pub struct Awaited {
    /// `None` if it cannot be cancelled.
    wanted: Option<Weak<Wanted>>,
    deliver: Box<dyn FnOnce(Encoded) -> Result<(), Error>>,
}

/// Has the loop's thread record the result, and then call `deliver`.
pub(super) fn relay(
    outside: &Outside,
    source: Source,
    encoded: Result<Encoded, Error>,
    deliver: impl FnOnce() + Send + 'static,
) {
    outside.post(move |journal| {
        match encoded {
            Ok((failure, data)) => journal.put(Op::Result, source, &failure, &data),
            Err(error) => journal.stop(error),
        }
        run_guarded(deliver);
    });
}

type Deliver<T> = Box<dyn FnOnce(Result<T, Error>) + Send>;

fn encode_result<T>(encoding: Encoding<T>, result: &Result<T, Error>) -> Result<Encoded, Error> {
    match result {
        Ok(value) => Ok((None, encoding.to_bytes(value)?)),
        Err(error) => Ok((Some(Failure::of(error)), Vec::new())),
    }
}

fn decode_result<T>(encoding: Encoding<T>, (failure, data): Encoded) -> Result<Result<T, Error>, Error> {
    match failure {
        None => encoding.to_value(&data).map(Ok),
        Some(failure) => Ok(Err(failure.into_error())),
    }
}

impl Journal {
    pub(super) fn await_result(
        &self,
        source: Source,
        wanted: Option<Weak<Wanted>>,
        deliver: impl FnOnce(Encoded) -> Result<(), Error> + 'static,
    ) {
        if self.has_replay_ended() {
            return drop_guarded(deliver);
        }
        let mut awaited = self.awaited.take();
        if awaited.len() >= self.next_awaited_sweep.get() {
            let is_cancelled =
                |_: &_, awaited: &mut Awaited| awaited.wanted.as_ref().is_some_and(|wanted| wanted.strong_count() == 0);
            awaited.extract_if(.., is_cancelled).for_each(drop_guarded);
            self.next_awaited_sweep.set(2 * awaited.len() + 16);
        }
        drop_guarded(awaited.insert(source, Awaited { wanted, deliver: Box::new(deliver) }));
        self.awaited.replace(awaited);
    }

    pub(super) fn play_result(&self, entry: Entry) {
        let awaited = self.awaited.borrow_mut().remove(&entry.source);
        let Some(mut player) = self.player() else { return };
        let Some(Awaited { deliver, .. }) = awaited else {
            // It has been cancelled, or changed handlers have not asked for it yet.
            return if player.options.checks_output {
            } else {
                player.keep(entry)
            };
        };
        let Some(failure) = player.decode(&entry.value) else { return };
        drop(player);
        if let Ok(Err(error)) = catch(|| deliver((failure, entry.data)))
            && let Some(mut player) = self.player()
        {
            player.end(Err(error));
        }
    }

    fn start_job<T: Send + 'static>(
        &self,
        wanted: Weak<Wanted>,
        work: impl FnOnce() -> T + Send + 'static,
        encode: impl FnOnce(&T) -> Result<Encoded, Error> + Send + 'static,
        decode: impl FnOnce(Encoded) -> Result<T, Error> + 'static,
        deliver: impl FnOnce(T) + Send + 'static,
    ) -> io::Result<()> {
        if self.is_replay() {
            let source = match self.open(Op::Job, 0, "", |_| Ok(())) {
                // A fixed handler goes on where the recorded one failed. Its new jobs never end.
                Err(error) if error.kind() == io::ErrorKind::NotFound && self.is_regression_test() => {
                    Source::MAX - self.new_source()
                }
                opened => opened?.0,
            };
            self.await_result(source, Some(wanted), move |encoded| {
                // What the job holds is dropped when it would have been.
                drop(work);
                decode(encoded).map(deliver)
            });
            return Ok(());
        }
        let outside = Arc::clone(&self.outside);
        let job = |source| Job {
            wanted,
            run: Box::new(move || {
                let result = work();
                relay(&outside, source, encode(&result), || deliver(result));
            }),
        };
        self.open(Op::Job, 0, "", |source| self.inner.submit(job(source))).map(drop)
    }

    /// A handler's job.
    pub fn submit_job<T: Send + 'static>(
        &self,
        wanted: Weak<Wanted>,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
        deliver: impl FnOnce(Result<T, Error>) + Send + 'static,
    ) -> io::Result<()> {
        let Some(encoding): Option<Encoding<T>> = self.encodings.get() else {
            self.stop(format_args!("the result of a job, a {}, has no encoding", type_name::<T>()));
            return self.submit(Job { wanted, run: Box::new(|| deliver(work())) });
        };
        let encode = move |result: &_| encode_result(encoding, result);
        let decode = move |encoded| decode_result(encoding, encoded);
        self.start_job(wanted, work, encode, decode, deliver)
    }

    /// For work that other code runs. Returns what any thread is to call with its result.
    pub fn expect_result<T: Send + 'static>(&self, deliver: Deliver<T>) -> Deliver<T> {
        let Some(encoding): Option<Encoding<T>> = self.encodings.get() else {
            self.stop(format_args!("a result from another thread, a {}, has no encoding", type_name::<T>()));
            return deliver;
        };
        let source = match self.open(Op::Job, 0, "", |_| Ok(())) {
            Ok((source, ())) => source,
            Err(error) => {
                deliver(Err(Error::io("cannot wait for a result", error)));
                return Box::new(drop);
            }
        };
        if self.is_replay() {
            self.await_result(source, None, move |encoded| decode_result(encoding, encoded).map(deliver));
            return Box::new(drop);
        }
        let outside = Arc::clone(&self.outside);
        Box::new(move |result| relay(&outside, source, encode_result(encoding, &result), || deliver(result)))
    }

    /// A job that reads what a stream is to send.
    pub fn submit_chunk(
        &self,
        wanted: Weak<Wanted>,
        source: ChunkSource,
        read: impl FnOnce(ChunkSource) -> Chunk + Send + 'static,
        deliver: impl FnOnce(Chunk) + Send + 'static,
    ) -> io::Result<()> {
        let encode = |chunk: &Chunk| match &chunk.progress {
            Progress::Read(bytes) => Ok((None, bytes.clone())),
            Progress::Failed(error) => Ok((Some(Failure::of(error)), Vec::new())),
            Progress::Paused | Progress::SocketIsFull => unreachable!("a journal gives no job a socket"),
        };
        let is_checked = !self.has_old_turns() && self.player().is_some_and(|player| player.options.checks_output);
        let empty = || ChunkSource::Reader(Box::new(io::empty()));
        let (for_job, mut for_replay) = if self.is_replay() { (empty(), source) } else { (source, empty()) };
        let decode = move |(failure, data): Encoded| {
            if is_checked && failure.is_none() {
                check_source(&mut for_replay, &data)?;
            }
            let progress = failure.map_or(Progress::Read(data), |failure| Progress::Failed(failure.into_error()));
            Ok(Chunk { source: for_replay.into_reader(), sent: 0, progress })
        };
        self.start_job(wanted, || read(for_job), encode, decode, deliver)
    }
}

/// Whether `source` goes on as it did. With no `recorded` bytes, it had ended.
fn check_source(source: &mut ChunkSource, recorded: &[u8]) -> Result<(), Error> {
    let mut got = Vec::new();
    let read = source.reader().take(recorded.len().max(1) as u64).read_to_end(&mut got);
    read.map_err(|error| Error::io("cannot read what is to be sent", error))?;
    if got == recorded {
        return Ok(());
    }
    let (expected, got) = (Preview(recorded), Preview(&got));
    let problem = format_args!("it differs in a file or reader that is sent: expected {expected}, got {got}");
    Err(Error::new(ErrorKind::ReplayDiffers, problem))
}

/// Jobs come here only once the recording has ended.
impl Blocking for Journal {
    fn submit(&self, job: Job) -> io::Result<()> {
        if self.is_replay() { Ok(()) } else { self.inner.submit(job) }
    }

    /// Only jobs use it, and their results are recorded.
    fn disk(&self) -> Arc<dyn Disk> {
        self.inner.disk()
    }

    fn resolve(&self, Lookup { name, wanted, answer }: Lookup) -> io::Result<()> {
        let invalid = |error| Error::invalid("the answer to a name look-up makes no sense").caused_by(error);
        if self.is_replay() {
            let (source, ()) = self.open(Op::Lookup, 0, &name, |_| Ok(()))?;
            self.await_result(source, Some(wanted), move |(failure, data)| {
                answer(match failure {
                    None => Ok(postcard::from_bytes(&data).map_err(invalid)?),
                    Some(failure) => Err(failure.into_io()),
                });
                Ok(())
            });
            return Ok(());
        }
        let outside = Arc::clone(&self.outside);
        let look_up = |source| {
            let answer = Box::new(move |found: io::Result<Vec<SocketAddr>>| {
                let encoded = match &found {
                    Ok(addresses) => postcard::to_stdvec(addresses).map(|data| (None, data)).map_err(invalid),
                    Err(error) => Ok((Some(Failure::of_io(error)), Vec::new())),
                };
                relay(&outside, source, encoded, || answer(found));
            });
            self.inner.resolve(Lookup { name: name.clone(), wanted, answer })
        };
        self.open(Op::Lookup, 0, &name, look_up).map(drop)
    }

    /// It is only for binding, where a replay can be given another address.
    fn resolve_now(&self, name: &str) -> io::Result<Vec<SocketAddr>> {
        let found = self.call_io(Op::Resolve, 0, "", || self.inner.resolve_now(name));
        found.unwrap_or_else(|| self.absent().map(|()| vec![([0, 0, 0, 0], 0).into()]))
    }
}
