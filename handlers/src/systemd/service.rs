use maypole::{Address, Context, Handler, Result, TimerId};
use rustix::time::{ClockId, clock_gettime};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{env, io};

/// How often each loop reports within the watchdog's time. Two rounds can pass between two messages.
const REPORTS_PER_PERIOD: u32 = 4;
/// The wait after the manager's queue was full.
const RETRY: Duration = Duration::from_millis(50);
const READY: &str = "READY=1";

/// Sends systemd the readiness, reload, watchdog and stopping notifications for a program's loops.
///
/// It reports when all loops are ready, that all are still running, and when they are stopping. Clones refer to the
/// same service.
#[derive(Debug, Clone)]
pub struct Service(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// The notification socket. It is non-blocking because a loop sends on it; the crates for this protocol block.
    socket: Option<(UnixDatagram, SocketAddr)>,
    watchdog: Option<Duration>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    reporters_made: usize,
    /// Those that have not stopped.
    reporters: BTreeSet<usize>,
    /// Those that have not reported since the last message.
    silent: BTreeSet<usize>,
    is_ready: bool,
    is_stopping: bool,
    reloads: usize,
    /// What is said only once, and so must not be lost.
    unsent: VecDeque<String>,
    /// Of the reporters that are running, to have one try those again.
    addresses: BTreeMap<usize, Address<()>>,
}

fn address(name: &OsStr) -> io::Result<SocketAddr> {
    #[cfg(target_os = "linux")]
    if let Some(name) = name.as_encoded_bytes().strip_prefix(b"@") {
        use std::os::linux::net::SocketAddrExt;
        return SocketAddr::from_abstract_name(name);
    }
    SocketAddr::from_pathname(name)
}

fn open(name: &OsStr) -> io::Result<(UnixDatagram, SocketAddr)> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    Ok((socket, address(name)?))
}

fn watchdog() -> Option<Duration> {
    let is_ours = env::var("WATCHDOG_PID").ok().is_none_or(|pid| pid.parse() == Ok(std::process::id()));
    let micros = env::var("WATCHDOG_USEC").ok()?.parse().ok()?;
    (is_ours && micros > 0).then(|| Duration::from_micros(micros))
}

impl Service {
    /// Creates a service from the environment variables `NOTIFY_SOCKET`, `WATCHDOG_USEC` and `WATCHDOG_PID`.
    pub fn from_env() -> io::Result<Self> {
        let name = env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty());
        let socket = name.map(|name| {
            open(&name)
                .map_err(|error| io::Error::new(error.kind(), format!("cannot use NOTIFY_SOCKET {name:?}: {error}")))
        });
        let socket = socket.transpose()?;
        Ok(Self(Arc::new(Shared { watchdog: socket.as_ref().and(watchdog()), socket, state: Mutex::default() })))
    }

    /// Returns a handler that reports the state of one loop.
    ///
    /// Spawn one on each loop as a top-level handler, after all other setup and before any loop runs.
    pub fn reporter(&self) -> Reporter {
        let mut state = self.state();
        let number = state.reporters_made;
        state.reporters_made += 1;
        state.reporters.insert(number);
        state.silent.insert(number);
        Reporter { service: self.clone(), number, retry: None }
    }

    /// Tells systemd that a reload has begun. Dropping the result tells it that the reload is over, however it went.
    ///
    /// With `Type=notify-reload`, call this for every SIGHUP, or `systemctl reload` waits and then fails.
    pub fn reloading(&self) -> Reload {
        let mut state = self.state();
        state.reloads += 1;
        if state.is_ready && !state.is_stopping {
            // The time shows systemd that this follows its signal.
            let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
            // Discard unsent notifications. The one sent at the end of this reload supersedes them.
            state.unsent = [format!("RELOADING=1\nMONOTONIC_USEC={}", now.as_micros())].into();
        }
        drop(state);
        self.send_soon();
        Reload(self.clone())
    }

    fn send_soon(&self) {
        if !self.send_unsent()
            && let Some(reporter) = self.state().addresses.values().next()
        {
            // A full mailbox has such a message already.
            let _ = reporter.send(());
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// False if the manager's queue is full.
    fn send(&self, message: &str) -> bool {
        let Some((socket, address)) = &self.0.socket else { return true };
        match socket.send_to_addr(message.as_bytes(), address) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
            Err(error) => log::warn!("cannot tell systemd {message}: {error}"),
            Ok(_) => {}
        }
        true
    }

    /// False if some are left.
    fn send_unsent(&self) -> bool {
        let mut state = self.state();
        while state.unsent.front().is_some_and(|message| self.send(message)) {
            state.unsent.pop_front();
        }
        state.unsent.is_empty()
    }

    fn report(&self, reporter: usize) {
        let mut state = self.state();
        state.silent.remove(&reporter);
        if state.silent.is_empty() {
            state.silent = state.reporters.clone();
            if !std::mem::replace(&mut state.is_ready, true) {
                state.unsent.push_back(READY.into());
            } else if state.unsent.is_empty() {
                self.send("WATCHDOG=1");
            }
        }
    }
}

/// A reload that is under way. Made by [`Service::reloading`].
#[derive(Debug)]
#[must_use = "dropping it ends the reload"]
pub struct Reload(Service);

impl Drop for Reload {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.reloads -= 1;
        if state.reloads == 0 && state.is_ready && !state.is_stopping {
            state.unsent.push_back(READY.into());
        }
        drop(state);
        self.0.send_soon();
    }
}

/// A handler that reports the state of one loop to a [`Service`]. It does not keep the loop alive.
///
/// Watchdog notifications are sent only while every loop runs its timers. If a loop is stuck, systemd therefore
/// restarts the program.
#[derive(Debug)]
pub struct Reporter {
    service: Service,
    number: usize,
    retry: Option<TimerId>,
}

impl Reporter {
    fn send_unsent(&mut self, cx: &mut Context) {
        if self.retry.is_none() && !self.service.send_unsent() {
            self.retry = Some(cx.set_timer(RETRY));
        }
    }
}

impl Handler for Reporter {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        cx.run_in_background();
        if let Some(period) = self.service.0.watchdog {
            cx.set_interval(period / REPORTS_PER_PERIOD);
        }
        self.service.state().addresses.insert(self.number, cx.address());
        self.service.report(self.number);
        self.send_unsent(cx);
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context, (): ()) -> Result {
        self.send_unsent(cx);
        Ok(())
    }

    fn on_timer(&mut self, cx: &mut Context, timer: TimerId) -> Result {
        if self.retry == Some(timer) {
            self.retry = None;
        } else {
            self.service.report(self.number);
        }
        self.send_unsent(cx);
        Ok(())
    }

    // Stays, since a loop can get stuck during the grace time too.
    fn on_shutdown(&mut self, cx: &mut Context) -> Result {
        let mut state = self.service.state();
        if !std::mem::replace(&mut state.is_stopping, true) {
            state.unsent.push_back("STOPPING=1".into());
        }
        drop(state);
        self.send_unsent(cx);
        Ok(())
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        let mut state = self.service.state();
        state.reporters.remove(&self.number);
        state.silent.remove(&self.number);
        state.addresses.remove(&self.number);
    }
}
