//! Outbound streams: looking up a name, and trying each address in turn.

use crate::base::deadline::Moment;
use crate::base::endpoint::{Endpoint, Place};
use crate::base::error::Error;
use crate::base::table::Key;
use crate::driver::os::is_out_of_descriptors;
use crate::driver::{CloseMode, Lookup, Readable, SharedDriver, SocketOptions, Token, Wanted};
use crate::stream::options::ConnectOptions;
use crate::sync::remote::{Notice, Remote};
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

/// How long an address that stays silent may keep the next one waiting.
const ATTEMPT_LIMIT: Duration = Duration::from_secs(5);
/// How often a Unix socket whose backlog is full is tried. Nothing tells when it has room.
const UNIX_RETRY: Duration = Duration::from_millis(10);
/// How often one that waits for a descriptor is tried.
const DESCRIPTOR_RETRY: Duration = Duration::from_millis(100);

/// What a step of connecting needs from outside.
pub(crate) struct Dialler<'a> {
    pub driver: &'a SharedDriver,
    pub remote: &'a Arc<Remote>,
    pub stream: Key,
    pub options: SocketOptions,
    pub now: &'a dyn Fn() -> Moment,
}

impl Dialler<'_> {
    fn token(&self) -> Token {
        Token::Stream(self.stream.index())
    }
}

/// What a step has led to.
pub(crate) enum Attempt {
    Waiting,
    /// It waits on a socket that the poller does not know yet.
    NewSocket,
    Connected(Option<SocketAddr>, Readable),
    Failed(Error),
}

pub(crate) struct Connecting {
    endpoint: Endpoint,
    source: Option<SocketAddr>,
    timeout: Duration,
    /// Present during a look-up. Dropping it cancels that.
    lookup: Option<Arc<Wanted>>,
    untried: VecDeque<SocketAddr>,
    trying: Option<SocketAddr>,
    /// The first that had no answer in its share of the time. It gets the rest if the others fail sooner.
    silent: Option<SocketAddr>,
    deadline: Moment,
    /// When to give up on the current look-up or address.
    step_deadline: Moment,
    /// A lack of descriptors is likely to pass.
    may_wait: bool,
    /// It has found no descriptor, and goes on at `step_deadline`.
    is_waiting: bool,
}

fn is_from_network(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::TimedOut)
}

impl Connecting {
    pub fn new(endpoint: Endpoint, options: &ConnectOptions, may_wait: bool, now: Moment) -> Box<Self> {
        let deadline = now.after(options.timeout);
        Box::new(Self {
            endpoint,
            source: options.source,
            timeout: options.timeout,
            lookup: None,
            untried: VecDeque::new(),
            trying: None,
            silent: None,
            deadline,
            step_deadline: deadline,
            may_wait,
            is_waiting: false,
        })
    }

    pub(super) fn has_socket(&self) -> bool {
        self.trying.is_some()
    }

    pub fn step_deadline(&self) -> Moment {
        self.step_deadline
    }

    pub(super) fn cancel_lookup(&mut self) {
        self.lookup = None;
    }

    pub fn start(&mut self, dialler: &Dialler<'_>) -> Attempt {
        let name = match self.endpoint.0.clone() {
            Place::Addresses(addresses) => return self.on_resolved(Ok(addresses), dialler),
            Place::Unix(_) => return self.try_unix(dialler),
            Place::Name(name) => name,
        };
        let wanted = Arc::downgrade(self.lookup.insert(Wanted::new()));
        let remote = dialler.remote.clone();
        let stream = dialler.stream;
        let answer = Box::new(move |addresses| remote.post(Notice::Resolved(stream, addresses)));
        match dialler.driver.resolve(Lookup { name, wanted, answer }) {
            Ok(()) => Attempt::Waiting,
            Err(error) => self.on_resolved(Err(error), dialler),
        }
    }

    pub fn on_resolved(&mut self, addresses: io::Result<Vec<SocketAddr>>, dialler: &Dialler<'_>) -> Attempt {
        self.lookup = None;
        let error = match addresses {
            Ok(addresses) => {
                self.untried = addresses.into();
                io::Error::new(io::ErrorKind::InvalidInput, "there is no address to try")
            }
            Err(error) if self.waits_after(&error, dialler) => return Attempt::Waiting,
            Err(error) => error,
        };
        self.try_next_address(error, dialler)
    }

    fn waits_after(&mut self, error: &io::Error, dialler: &Dialler<'_>) -> bool {
        let retry = || (dialler.now)().after(DESCRIPTOR_RETRY);
        self.is_waiting = self.may_wait && is_out_of_descriptors(error) && retry() < self.deadline;
        if self.is_waiting {
            self.trying = None;
            self.step_deadline = retry();
        }
        self.is_waiting
    }

    fn try_unix(&mut self, dialler: &Dialler<'_>) -> Attempt {
        let now = (dialler.now)();
        let Some(path) = self.endpoint.as_unix() else { return Attempt::Waiting };
        match dialler.driver.connect_unix(dialler.token(), path, &dialler.options) {
            Ok(()) => Attempt::Connected(None, Readable::No),
            Err(error) if self.waits_after(&error, dialler) => Attempt::Waiting,
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => self.try_next_address(error, dialler),
            Err(_) if self.deadline <= now => self.time_out("its backlog was full for", dialler),
            Err(_) => {
                self.step_deadline = now.after(UNIX_RETRY);
                Attempt::Waiting
            }
        }
    }

    /// `error` is what to report if there is none.
    fn try_next_address(&mut self, mut error: io::Error, dialler: &Dialler<'_>) -> Attempt {
        dialler.driver.close(dialler.token(), CloseMode::Fin);
        while let Some(address) = self.untried.pop_front().or_else(|| self.silent.take()) {
            if let Err(failure) = dialler.driver.connect(dialler.token(), address, self.source, &dialler.options) {
                if self.waits_after(&failure, dialler) {
                    self.untried.push_front(address);
                    return Attempt::Waiting;
                }
                // An address that this machine cannot use at all, as without IPv6, says least.
                if is_from_network(&failure) || !is_from_network(&error) {
                    error = failure;
                }
                continue;
            }
            let now = (dialler.now)();
            self.trying = Some(address);
            self.step_deadline = match self.untried.len() as u32 {
                0 => self.deadline,
                others => now.after(ATTEMPT_LIMIT.min(self.deadline.since(now) / (others + 1))),
            };
            return Attempt::NewSocket;
        }
        Attempt::Failed(Error::io(format_args!("cannot connect to {}", self.endpoint), error))
    }

    fn time_out(&mut self, problem: &str, dialler: &Dialler<'_>) -> Attempt {
        let error = io::Error::new(io::ErrorKind::TimedOut, format!("{problem} {:?}", self.timeout));
        self.try_next_address(error, dialler)
    }

    /// `readable` came with the event that prompted the check.
    pub fn check(&mut self, readable: Readable, dialler: &Dialler<'_>) -> Attempt {
        match self.trying.map_or(Ok(false), |_| dialler.driver.is_connected(dialler.token())) {
            Ok(false) => Attempt::Waiting,
            Ok(true) => Attempt::Connected(self.trying, readable),
            Err(error) => self.try_next_address(error, dialler),
        }
    }

    pub fn on_deadline(&mut self, dialler: &Dialler<'_>) -> Attempt {
        if self.endpoint.as_unix().is_some() {
            return self.try_unix(dialler);
        }
        if mem::take(&mut self.is_waiting) {
            self.step_deadline = self.deadline;
            // Without addresses, it is the look-up that found no descriptor.
            let addresses = Vec::from(mem::take(&mut self.untried));
            return if addresses.is_empty() { self.start(dialler) } else { self.on_resolved(Ok(addresses), dialler) };
        }
        // The loop may have been stalled, with the answer waiting.
        match self.check(Readable::UntilBlocked, dialler) {
            Attempt::Waiting if self.has_socket() => {
                let has_time_left = self.step_deadline < self.deadline && !dialler.driver.has_old_turns();
                self.silent = self.silent.or(self.trying).filter(|_| has_time_left);
                self.time_out("no answer within", dialler)
            }
            Attempt::Waiting => self.time_out("the look-up had no answer within", dialler),
            attempt => attempt,
        }
    }
}
