//! One loop per thread, with one shutdown for all.

use super::EventLoop;
use super::builder::Builder;
use super::dealer::Dealer;
use super::watchdog::{Ward, Watchdog};
use crate::base::error::{Error, Result};
use crate::driver::TimeSource;
use crate::runtime::handle::Handle;
use crate::sync::lull::Board;
use crate::sync::remote::{Notice, Remote, ShutdownHandle};
use crossbeam_channel::{Receiver, Sender};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, iter, mem, panic};

/// The most loops in a group.
const MOST_LOOPS: usize = 1024;

enum Command {
    SetUp(Box<dyn FnOnce(&mut EventLoop) + Send>),
    Run(Sender<Ending>),
}

/// The index of a loop whose thread has ended (`None`), or of a stuck loop that is given up on (with the error).
type Ending = (usize, Option<Error>);

struct Worker {
    commands: Sender<Command>,
    thread: JoinHandle<Result<(), Error>>,
}

/// What [`Group::each`] can return: anything that is `Send + 'static`. The name only gives mistakes a clearer error.
#[diagnostic::on_unimplemented(
    message = "`Group::each` cannot return `{Self}` from a loop's thread",
    label = "the result is not `Send`",
    note = "a `Handle` or an `Address` is `Send` only if its message type is: use `Arc` in messages, in place of `Rc`",
    note = "if no other thread needs the result, end the closure with `;`"
)]
pub trait SetUpResult: Send + 'static {}

#[diagnostic::do_not_recommend]
impl<T: Send + 'static> SetUpResult for T {}

/// A set of loops that run in parallel. The first runs on the current thread, and each of the others on its own thread.
///
/// If one loop shuts down, or a top-level handler fails, all the loops shut down.
///
/// ```no_run
/// # use maypole::{Group, Handler, Result};
/// # struct Echo;
/// # impl Handler for Echo {}
/// # fn main() -> Result {
/// let mut group = Group::new(4)?;
/// let echoes = group.each(|_, event_loop| event_loop.spawn(Echo));
/// group.listen("127.0.0.1:7000", &echoes)?;
/// group.run()?;
/// # Ok(()) }
/// ```
pub struct Group {
    /// The loops of this thread: the first, and in a simulation all.
    pub(crate) local: Vec<EventLoop>,
    pub(super) dealer: Option<Handle<Dealer>>,
    workers: Vec<Worker>,
    wards: Vec<Ward>,
    grace: Duration,
}

impl Group {
    /// A group of 1 to 1,024 loops with the default settings. [`Builder::build_group`] takes others.
    pub fn new(loops: usize) -> Result<Self, Error> {
        EventLoop::builder().build_group(loops)
    }

    /// The settings of each loop of a group.
    fn share(builder: &Builder, loops: usize, clock: &TimeSource) -> Result<Builder, Error> {
        if !(1..=MOST_LOOPS).contains(&loops) {
            return Err(Error::invalid(format_args!("a group has 1 to {MOST_LOOPS} loops, not {loops}")));
        }
        let mut builder = builder.clone();
        // Several loops share one budget. A lone loop makes its own, once it knows whether it is recorded.
        if loops > 1 {
            builder.config.memory = Some(builder.config.memory_budget(clock.is_virtual()));
        }
        builder.config.board = Some(Board::default());
        builder.config.recording.share(loops, clock)?;
        Ok(builder)
    }

    /// One whose loops all stay on this thread.
    #[cfg(feature = "sim")]
    pub(crate) fn simulated(
        builder: &Builder,
        loops: usize,
        clock: &TimeSource,
        build: impl Fn(usize, &Builder) -> Result<EventLoop, Error>,
    ) -> Result<Self, Error> {
        let mut builder = Self::share(builder, loops, clock)?;
        let mut local = Vec::new();
        for index in 0..loops {
            builder.config.index = index;
            local.push(build(index, &builder)?);
        }
        Remote::link_group(&local.iter().map(EventLoop::remote).collect::<Vec<_>>());
        local[0].wait_for_peers(loops - 1);
        Ok(Self { local, dealer: None, workers: Vec::new(), wards: Vec::new(), grace: builder.config.grace })
    }

    /// Does what the end of a loop's thread would.
    #[cfg(feature = "sim")]
    pub(crate) fn note_finished(&mut self, index: usize) {
        self.local[index].state.drain.membership.leave();
        if index > 0 {
            self.local[0].remote().post(Notice::PeerFinished);
        }
    }

    pub(crate) fn start(builder: &Builder, loops: usize) -> Result<Self, Error> {
        let builder = Self::share(builder, loops, &TimeSource::default())?;
        let first = builder.clone().build()?;
        let wards = vec![Ward::of(&first)];
        let mut group =
            Self { local: vec![first], dealer: None, workers: Vec::new(), wards, grace: builder.config.grace };
        for index in 1..loops {
            let (commands, taken) = crossbeam_channel::unbounded();
            let (report, built) = crossbeam_channel::bounded(1);
            let mut builder = builder.clone();
            builder.config.index = index;
            let first = group.first().remote();
            let thread = thread::Builder::new().name(format!("maypole-{index}"));
            let thread = thread.spawn(move || work(builder, &report, &taken, first));
            let thread =
                thread.map_err(|error| Error::io(format_args!("cannot start loop {index} of {loops}"), error))?;
            match built.recv() {
                Ok(ward) => group.wards.push(ward),
                Err(_) => return join(thread).and(Err(Error::invalid("a loop ended before it ran"))),
            }
            group.workers.push(Worker { commands, thread });
        }
        Remote::link_group(&group.wards.iter().map(|ward| ward.remote.clone()).collect::<Vec<_>>());
        Ok(group)
    }

    /// The loop that runs on this thread.
    pub fn first(&mut self) -> &mut EventLoop {
        &mut self.local[0]
    }

    /// Calls `set_up` with each loop and its index, one loop at a time, and returns the results.
    ///
    /// Each call runs on that loop's thread, so the handlers that it spawns need not be `Send`. Its result must be.
    /// A panic in `set_up` propagates to the caller.
    pub fn each<T: SetUpResult>(
        &mut self,
        set_up: impl Fn(usize, &mut EventLoop) -> T + Send + Sync + 'static,
    ) -> Vec<T> {
        let set_up = Arc::new(set_up);
        let mut values = Vec::from_iter(self.local.iter_mut().enumerate().map(|(index, local)| set_up(index, local)));
        for (worker, index) in self.workers.iter().zip(1..) {
            let set_up = set_up.clone();
            let (report, result) = crossbeam_channel::bounded(1);
            let _ = worker.commands.send(Command::SetUp(Box::new(move |event_loop| {
                let _ = report.send(panic::catch_unwind(panic::AssertUnwindSafe(|| set_up(index, event_loop))));
            })));
            let result = result.recv().expect("a loop takes commands until it runs");
            values.push(result.unwrap_or_else(|panic| panic::resume_unwind(panic)));
        }
        values
    }

    /// Returns a handle that can shut all the loops down from any thread.
    pub fn shutdown_handle(&self) -> ShutdownHandle {
        self.local[0].shutdown_handle()
    }

    /// Runs until every loop has finished, and returns the earliest failure of a handler, or else a loss.
    ///
    /// [Background](crate::Scope::run_in_background) handlers of the first loop last until the others have finished.
    ///
    /// A watchdog thread monitors the loops. A loop whose turn has lasted 5 s counts as stuck: a warning names the
    /// callback that it is in, and it is given no new connections until it continues. While a loop is stuck, SIGINT or
    /// SIGTERM shuts the group down, whichever loop watches those signals. If the loop is still stuck when the
    /// [grace period](Builder::grace) ends, this method returns an error and leaves that loop's thread running. If the
    /// stuck loop is the first one, this method cannot return, so the process exits with status 1.
    pub fn run(mut self) -> Result<(), Error> {
        let (report, endings) = crossbeam_channel::unbounded();
        let stuck = report.clone();
        let give_up = move |index, failure| _ = stuck.send((index, Some(failure)));
        let remotes = Vec::from_iter(self.wards.iter().map(|ward| ward.remote.clone()));
        let _watchdog = Watchdog::start(mem::take(&mut self.wards), self.grace, give_up);
        // One that is stuck must not be joined.
        let workers = mem::take(&mut self.workers);
        self.local[0].wait_for_peers(workers.len());
        for worker in &workers {
            _ = worker.commands.send(Command::Run(report.clone()));
        }
        let first = self.local[0].run().inspect_err(|_| self.shutdown_handle().shutdown());
        self.local[0].state.drain.membership.leave();
        let mut ended = BTreeMap::new();
        while ended.len() < workers.len()
            && let Ok((index, failure)) = endings.recv()
        {
            ended.insert(index, failure);
        }
        let others = workers.into_iter().zip(ended.into_values());
        let results =
            iter::once(first).chain(others.map(|(worker, stuck)| stuck.map_or_else(|| join(worker.thread), Err)));
        let failures =
            results.zip(&remotes).filter_map(|(result, remote)| Some((remote.failed_at.get(), result.err()?)));
        let mut failures = Vec::from_iter(failures);
        failures.sort_by_key(|&(failed_at, _)| (failed_at.is_none(), failed_at));
        for (_, later) in failures.iter().skip(1) {
            log::error!("{later}");
        }
        failures.into_iter().next().map_or(Ok(()), |(_, failure)| Err(failure))
    }
}

fn work(
    builder: Builder,
    report: &Sender<Ward>,
    commands: &Receiver<Command>,
    first: Arc<Remote>,
) -> Result<(), Error> {
    /// Tells the first loop, however this one ends.
    struct ExitGuard {
        first: Arc<Remote>,
        index: usize,
        endings: Sender<Ending>,
    }
    impl Drop for ExitGuard {
        fn drop(&mut self) {
            if thread::panicking() {
                self.first.shut_down_all(Notice::Shutdown);
            }
            self.first.post(Notice::PeerFinished);
            let _ = self.endings.send((self.index, None));
        }
    }
    let mut event_loop = builder.build()?;
    let _ = report.send(Ward::of(&event_loop));
    for command in commands {
        match command {
            Command::SetUp(set_up) => set_up(&mut event_loop),
            Command::Run(endings) => {
                let _guard = ExitGuard { first, index: event_loop.state.index, endings };
                return event_loop.run().inspect_err(|_| event_loop.shutdown_handle().shutdown());
            }
        }
    }
    Ok(())
}

fn join(thread: JoinHandle<Result<(), Error>>) -> Result<(), Error> {
    thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
}

impl Drop for Group {
    // A group that never ran has given up its ports and files by the time that its program tries again, or exits.
    fn drop(&mut self) {
        self.local.clear();
        for Worker { commands, thread } in self.workers.drain(..) {
            drop(commands);
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("loops", &(self.workers.len() + self.local.len())).finish_non_exhaustive()
    }
}
