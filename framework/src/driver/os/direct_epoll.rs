//! Waits with one system call, where `Poller::wait` makes three to five, and learns which events carry a FIN.
//!
//! Sockets are still registered through `polling`. Three things about that are private to it, so each loop checks them
//! first and otherwise takes the portable path: that a key is stored as it is, that an event's extra flags are
//! requested again when the event is used as an interest, and that it keeps no list of sources, so that one can be
//! closed without `Poller::delete`.

use super::poll::LONGEST_WAIT;
use crate::driver::{Readable, Wait};
use polling::{Event, Events, PollMode, Poller};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{DupFlags, Errno};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use rustix::time::{timerfd_create, timerfd_settime};
use std::io;
use std::net::Shutdown;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

// None of these is a `Source`.
const WAKE_KEY: u64 = 0b0011;
const TIMER_KEY: u64 = 0b0111;
const PROBE_KEY: u64 = 0b1011;

const ZERO: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

pub(super) struct DirectEpoll {
    /// Both descriptors are edge-triggered, so neither is ever read.
    wake: OwnedFd,
    timer: OwnedFd,
    asks_for_fin: Event,
}

pub(super) struct Batch {
    events: Vec<epoll::Event>,
    /// When the timer is set to fire.
    deadline: Option<Instant>,
}

// SAFETY: an event has room for a pointer, but here it only ever holds a number.
#[allow(unsafe_code)]
unsafe impl Send for Batch {}

impl Batch {
    pub fn with_capacity(capacity: usize) -> Self {
        Self { events: Vec::with_capacity(capacity), deadline: None }
    }

    #[inline(always)]
    pub fn drain(&mut self, mut report: impl FnMut(usize, Readable, bool)) {
        const BROKEN: EventFlags = EventFlags::HUP.union(EventFlags::ERR);
        // A read also stops short at the mark of urgent data.
        const MORE_THAN_DATA: EventFlags = BROKEN.union(EventFlags::RDHUP).union(EventFlags::PRI);
        for &epoll::Event { flags, data, .. } in &self.events {
            if data.u64() == TIMER_KEY {
                self.deadline = None;
            }
            let readable = if flags.intersects(MORE_THAN_DATA) {
                Readable::UntilBlocked
            } else if flags.contains(EventFlags::IN) {
                Readable::UntilShort
            } else {
                Readable::No
            };
            report(data.u64() as usize, readable, flags.intersects(BROKEN | EventFlags::OUT));
        }
        self.events.clear();
    }
}

impl DirectEpoll {
    pub fn new(poller: &Poller) -> io::Result<Option<Self>> {
        let Some(asks_for_fin) = probe(poller)? else { return Ok(None) };
        if !forgets_closed_sources(poller)? {
            return Ok(None);
        }
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        for (descriptor, key) in [(&wake, WAKE_KEY), (&timer, TIMER_KEY)] {
            epoll::add(poller, descriptor, EventData::new_u64(key), EventFlags::IN | EventFlags::ET)?;
        }
        Ok(Some(Self { wake, timer, asks_for_fin }))
    }

    pub fn blank_event(&self) -> Event {
        self.asks_for_fin
    }

    pub fn wake(&self) -> io::Result<()> {
        Ok(rustix::io::write(&self.wake, &1u64.to_ne_bytes()).map(drop)?)
    }

    pub fn descriptor(&self, poller: &Poller) -> io::Result<OwnedFd> {
        poller.as_fd().try_clone_to_owned()
    }

    /// Sets the timer for the end of `wait`.
    #[inline]
    pub fn arm(&self, batch: &mut Batch, wait: Wait) -> io::Result<()> {
        match wait {
            Wait::No => Ok(()),
            Wait::Until(deadline) => self.set_timer(batch, Some(deadline)),
            Wait::Forever => self.set_timer(batch, None),
        }
    }

    #[inline(always)]
    pub fn wait(&self, poller: &Poller, batch: &mut Batch, wait: Wait) -> io::Result<()> {
        self.arm(batch, wait)?;
        let found = match wait {
            Wait::No => wait_now(poller, &mut batch.events),
            _ => match epoll::wait(poller, spare_capacity(&mut batch.events), None) {
                // After a `SIGSTOP`, the input that has come meanwhile must go before the timeouts.
                Err(Errno::INTR) => wait_now(poller, &mut batch.events),
                found => found.map(drop),
            },
        };
        match found {
            Ok(()) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn set_timer(&self, batch: &mut Batch, deadline: Option<Instant>) -> io::Result<()> {
        if batch.deadline != deadline {
            // A delay of zero would turn the timer off.
            let delay = deadline.map_or(Duration::ZERO, |deadline| {
                deadline.saturating_duration_since(Instant::now()).clamp(Duration::from_nanos(1), LONGEST_WAIT)
            });
            let it_value = delay.try_into().map_err(io::Error::other)?;
            timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &Itimerspec { it_interval: ZERO, it_value })?;
            batch.deadline = deadline;
        }
        Ok(())
    }
}

/// `rustix` would call `epoll_pwait`, whose signal mask makes an empty pump measurably dearer.
#[inline]
#[allow(unsafe_code)]
fn wait_now(poller: &Poller, events: &mut Vec<epoll::Event>) -> Result<(), Errno> {
    const { assert!(size_of::<epoll::Event>() == size_of::<libc::epoll_event>()) };
    let room = events.spare_capacity_mut();
    // SAFETY: both types of event are the kernel's, and it writes no more of them than there is room for.
    let count = unsafe { libc::epoll_wait(poller.as_raw_fd(), room.as_mut_ptr().cast(), room.len() as i32, 0) };
    let failure = |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
    let len = events.len() + usize::try_from(count).map_err(failure)?;
    // SAFETY: it has written that many.
    unsafe { events.set_len(len) };
    Ok(())
}

/// An event that makes `polling` request `EPOLLRDHUP`, for which it has no setter, if the module's first two premises hold.
fn probe(poller: &Poller) -> io::Result<Option<Event>> {
    let (socket, peer) = UnixStream::pair()?;
    peer.shutdown(Shutdown::Write)?;
    epoll::add(poller, &socket, EventData::new_u64(0), EventFlags::RDHUP)?;
    let mut events = Events::with_capacity(NonZeroUsize::MIN);
    poller.wait(&mut events, Some(Duration::ZERO))?;
    let mut found = events.iter().next();
    let mut reported = Vec::with_capacity(1);
    if let Some(event) = &mut found {
        event.key = PROBE_KEY as usize;
        poller.modify_with_mode(&socket, *event, PollMode::Edge)?;
        epoll::wait(poller, spare_capacity(&mut reported), Some(&ZERO))?;
    }
    epoll::delete(poller, &socket)?;
    let reported = reported.first().map(|&epoll::Event { flags, data, .. }| (flags, data.u64()));
    Ok(found.filter(|_| reported == Some((EventFlags::RDHUP, PROBE_KEY))))
}

/// Whether a descriptor's number can be added again after it was closed with no `delete`.
#[allow(unsafe_code)]
fn forgets_closed_sources(poller: &Poller) -> io::Result<bool> {
    let mut source = eventfd(0, EventfdFlags::CLOEXEC)?;
    let successor = eventfd(0, EventfdFlags::CLOEXEC)?;
    // SAFETY: the number stays open until it is deleted below.
    let add =
        |source: &OwnedFd| unsafe { poller.add_with_mode(source, Event::none(PROBE_KEY as usize), PollMode::Edge) };
    add(&source)?;
    // This closes the first, and no other thread can get its number meanwhile.
    let replaced = rustix::io::dup3(&successor, &mut source, DupFlags::CLOEXEC);
    let is_forgotten = replaced.is_ok() && add(&source).is_ok();
    let deleted = poller.delete(&source);
    Ok(is_forgotten && deleted.is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_version_of_polling_allows_direct_waits() {
        assert!(DirectEpoll::new(&Poller::new().unwrap()).unwrap().is_some());
    }
}
