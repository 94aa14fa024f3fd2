//! One loop per thread, with one shutdown for all.

use super::EventLoop;
use super::builder::Builder;
use crate::base::error::{Error, Result};
use crate::driver::TimeSource;
use crate::sync::lull::Board;
use crate::sync::remote::{Notice, Remote, ShutdownHandle};
use crossbeam_channel::{Receiver, Sender};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{fmt, panic};

/// The most loops in a group.
const MOST_LOOPS: usize = 1024;

enum Command {
    SetUp(Box<dyn FnOnce(&mut EventLoop) + Send>),
    Run,
}

struct Worker {
    commands: Sender<Command>,
    thread: JoinHandle<Result<(), Error>>,
}

/// A set of loops that run in parallel. The first runs on the current thread, and each of the others on its own thread.
///
/// If one loop shuts down, or a top-level handler fails, all the loops shut down.
///
/// ```no_run
/// # use maypole::{Group, Handler, ListenOptions, Result};
/// # struct Echo;
/// # impl Handler for Echo {}
/// # fn main() -> Result {
/// let mut group = Group::new(4)?;
/// let echoes = group.each(|_, event_loop| event_loop.spawn(Echo));
/// let options = ListenOptions::new().deal_to(echoes.iter().map(|echo| echo.address()));
/// group.first().with(&echoes[0], |_, cx| cx.listen_with("127.0.0.1:7000", &options))??;
/// group.run()?;
/// # Ok(()) }
/// ```
pub struct Group {
    first: EventLoop,
    workers: Vec<Worker>,
}

impl Group {
    /// A group of 1 to 1,024 loops with the default settings. [`Builder::build_group`] takes others.
    pub fn new(loops: usize) -> Result<Self, Error> {
        EventLoop::builder().build_group(loops)
    }

    pub(crate) fn start(builder: &Builder, loops: usize) -> Result<Self, Error> {
        if !(1..=MOST_LOOPS).contains(&loops) {
            return Err(Error::invalid(format_args!("a group has 1 to {MOST_LOOPS} loops, not {loops}")));
        }
        let mut builder = builder.clone();
        builder.config.memory = Some(builder.config.memory_budget());
        builder.config.board = Some(Board::default());
        builder.config.recording.share(loops, &TimeSource::default())?;
        let mut group = Self { first: builder.clone().build()?, workers: Vec::new() };
        let mut remotes = vec![group.first.remote()];
        for index in 1..loops {
            let (commands, taken) = crossbeam_channel::unbounded();
            let (report, built) = crossbeam_channel::bounded(1);
            let mut builder = builder.clone();
            builder.config.recording.set_loop(index);
            let first = remotes[0].clone();
            let thread = thread::Builder::new().name(format!("maypole-{index}"));
            let thread = thread.spawn(move || work(builder, &report, &taken, first));
            let thread =
                thread.map_err(|error| Error::io(format_args!("cannot start loop {index} of {loops}"), error))?;
            match built.recv() {
                Ok(remote) => remotes.push(remote),
                Err(_) => return join(thread).and(Err(Error::invalid("a loop ended before it ran"))),
            }
            group.workers.push(Worker { commands, thread });
        }
        Remote::link_group(&remotes);
        Ok(group)
    }

    /// The loop that runs on this thread.
    pub fn first(&mut self) -> &mut EventLoop {
        &mut self.first
    }

    /// Calls `set_up` with each loop and its index, one loop at a time, and returns the results.
    ///
    /// Each call runs on that loop's thread, so the handlers that it spawns need not be `Send`. A panic in `set_up`
    /// propagates to the caller.
    pub fn each<T: Send + 'static>(
        &mut self,
        set_up: impl Fn(usize, &mut EventLoop) -> T + Send + Sync + 'static,
    ) -> Vec<T> {
        let set_up = Arc::new(set_up);
        let mut values = vec![set_up(0, &mut self.first)];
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
        self.first.shutdown_handle()
    }

    /// Runs until every loop has finished, and returns the failure of the first that had one.
    ///
    /// [Background](crate::Scope::run_in_background) handlers of the first loop last until the others have finished.
    pub fn run(mut self) -> Result<(), Error> {
        self.first.wait_for_peers(self.workers.len());
        for worker in &self.workers {
            _ = worker.commands.send(Command::Run);
        }
        let mut outcome = self.first.run().inspect_err(|_| self.shutdown_handle().shutdown());
        self.first.state.drain.membership.leave();
        for result in self.workers.into_iter().map(|worker| join(worker.thread)) {
            match (&outcome, result) {
                (Err(_), Err(failure)) => log::error!("{failure}"),
                (Ok(()), result) => outcome = result,
                (Err(_), Ok(())) => {}
            }
        }
        outcome
    }
}

fn work(
    builder: Builder,
    report: &Sender<Arc<Remote>>,
    commands: &Receiver<Command>,
    first: Arc<Remote>,
) -> Result<(), Error> {
    /// Tells the first loop, however this one ends.
    struct ExitGuard(Arc<Remote>);
    impl Drop for ExitGuard {
        fn drop(&mut self) {
            if thread::panicking() {
                self.0.shut_down_all(Notice::Shutdown);
            }
            self.0.post(Notice::PeerFinished);
        }
    }
    let mut event_loop = builder.build()?;
    let _ = report.send(event_loop.remote());
    for command in commands {
        match command {
            Command::SetUp(set_up) => set_up(&mut event_loop),
            Command::Run => {
                let _guard = ExitGuard(first);
                return event_loop.run().inspect_err(|_| event_loop.shutdown_handle().shutdown());
            }
        }
    }
    Ok(())
}

fn join(thread: JoinHandle<Result<(), Error>>) -> Result<(), Error> {
    thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("loops", &(self.workers.len() + 1)).finish_non_exhaustive()
    }
}
