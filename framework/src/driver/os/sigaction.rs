//! Borrowing a signal from the process, and giving it back.
//!
//! `signal-hook` keeps a signal for ever. Acting out the default under it would kill a host that has since registered
//! the same signal there, as tokio does.

#![allow(unsafe_code)]

use crate::base::lock::lock;
use libc::{SIG_DFL, SIG_IGN, c_int, c_void, sighandler_t, siginfo_t};
use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::{io, iter, mem, ptr, thread};

type Plain = extern "C" fn(c_int);
type WithInfo = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// A foreign handler that was put over ours may call ours, so going over it with the same function would make a cycle.
/// Each time that happens takes a further level, with a function of its own.
const LEVELS: usize = 4;

/// A static, since a function may have several addresses.
static OURS: [WithInfo; LEVELS] = [on_signal::<0>, on_signal::<1>, on_signal::<2>, on_signal::<3>];

const VACANT: RawFd = -1;

/// A list that only grows, so that a signal handler can walk it. Its places are reused.
struct Subscriber {
    descriptor: AtomicI32,
    next: OnceLock<Box<Subscriber>>,
}

impl Subscriber {
    const fn vacant() -> Self {
        Self { descriptor: AtomicI32::new(VACANT), next: OnceLock::new() }
    }
}

/// The handler that one of ours has replaced. With two fields, neither can be called as the other's type.
struct Earlier {
    plain: AtomicUsize,
    with_info: AtomicUsize,
    /// How many calls of it are under way.
    calls: AtomicUsize,
}

/// What the signal handler reads, since it may take no lock.
struct Route {
    subscribers: Subscriber,
    /// How many threads may be about to write to a subscriber.
    writers: AtomicUsize,

    earlier: [Earlier; LEVELS],
}

impl Route {
    const fn new() -> Self {
        Self {
            subscribers: Subscriber::vacant(),
            writers: AtomicUsize::new(0),

            earlier: [const {
                Earlier {
                    plain: AtomicUsize::new(SIG_DFL),
                    with_info: AtomicUsize::new(SIG_DFL),
                    calls: AtomicUsize::new(0),
                }
            }; LEVELS],
        }
    }

    /// Every `Signal` has a number below 32.
    fn of(number: c_int) -> &'static Self {
        static ROUTES: [Route; 32] = [const { Route::new() }; 32];
        &ROUTES[number as usize]
    }

    fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        iter::successors(Some(&self.subscribers), |subscriber| subscriber.next.get().map(Box::as_ref))
            .map(|subscriber| subscriber.descriptor.load(SeqCst))
            .filter(|&descriptor| descriptor != VACANT)
    }
}

/// For each signal, the action that each level has replaced, as long as anything may still call that level.
/// Its lock also guards changes to the routes.
static SAVED_ACTIONS: Mutex<BTreeMap<c_int, Vec<libc::sigaction>>> = Mutex::new(BTreeMap::new());

/// While it lives, each arrival of the signal writes a byte to a socket. An earlier handler is still called.
pub(super) struct Hook {
    number: c_int,
    subscriber: &'static Subscriber,
    _writer: UnixStream,
}

impl Hook {
    pub fn new(number: c_int, writer: UnixStream) -> io::Result<Self> {
        writer.set_nonblocking(true)?;
        let mut saved_actions = lock(&SAVED_ACTIONS);
        let route = Route::of(number);
        let mut subscriber = &route.subscribers;
        while subscriber.descriptor.load(SeqCst) != VACANT {
            subscriber = subscriber.next.get_or_init(|| Box::new(Subscriber::vacant()));
        }
        subscriber.descriptor.store(writer.as_raw_fd(), SeqCst);

        let saved = saved_actions.entry(number).or_default();
        let earlier = action(number);
        let free_level = if is_function(earlier.sa_sigaction) { saved.len() } else { 0 };
        if level_of(&earlier).is_none() && free_level < LEVELS {
            install(number, free_level, &earlier);
            match saved.get_mut(free_level) {
                Some(place) => *place = earlier,
                None => saved.push(earlier),
            }
        }
        Ok(Self { number, subscriber, _writer: writer })
    }
}

fn install(number: c_int, level: usize, earlier: &libc::sigaction) {
    let route = Route::of(number);
    let takes_info = earlier.sa_flags & libc::SA_SIGINFO != 0;
    route.earlier[level].plain.store(if takes_info { SIG_DFL } else { earlier.sa_sigaction }, SeqCst);
    route.earlier[level].with_info.store(if takes_info { earlier.sa_sigaction } else { SIG_DFL }, SeqCst);
    let mut ours = *earlier;
    ours.sa_sigaction = OURS[level] as sighandler_t;
    // A host with a handler of its own may rely on the signal to interrupt its calls, or on the next to kill it.
    let flags = if is_function(earlier.sa_sigaction) { earlier.sa_flags } else { libc::SA_RESTART };
    ours.sa_flags = libc::SA_SIGINFO | (flags & (libc::SA_RESTART | libc::SA_ONSTACK | libc::SA_RESETHAND));
    set_action(number, &ours);
}

impl Drop for Hook {
    fn drop(&mut self) {
        let mut saved_actions = lock(&SAVED_ACTIONS);
        let route = Route::of(self.number);
        self.subscriber.descriptor.store(VACANT, SeqCst);
        // Under a later action, ours stays and only passes the signal on. Whoever set that may yet put ours back.
        if route.descriptors().next().is_none()
            && let Some(level) = level_of(&action(self.number))
            && let Some(saved) = saved_actions.get_mut(&self.number)
            && let Some(earlier) = saved.get(level)
        {
            set_action(self.number, earlier);
            if level + 1 == saved.len() {
                saved.pop();
            }
        }
        // The descriptor is about to close, and its number to be reused.
        while route.writers.load(SeqCst) > 0 {
            thread::yield_now();
        }
    }
}

extern "C" fn on_signal<const LEVEL: usize>(number: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let errno = errno::errno();
    let route = Route::of(number);
    // If a higher level has passed the signal on, that has written already.
    let writes = route.earlier[LEVEL + 1..].iter().all(|higher| higher.calls.load(SeqCst) == 0);
    let earlier = &route.earlier[LEVEL];
    let mut is_watched = false;
    route.writers.fetch_add(1, SeqCst);
    for descriptor in route.descriptors() {
        is_watched = true;
        if writes {
            // SAFETY: a hook keeps its descriptor open while there are writers. A full socket has a wake-up in it already.
            unsafe { libc::write(descriptor, [0_u8].as_ptr().cast(), 1) };
        }
    }
    route.writers.fetch_sub(1, SeqCst);
    if writes && is_watched && matches!(number, libc::SIGINT | libc::SIGTERM) {
        super::END_SIGNALS.fetch_add(1, SeqCst);
    }

    earlier.calls.fetch_add(1, SeqCst);
    match (earlier.plain.load(SeqCst), earlier.with_info.load(SeqCst)) {
        // SAFETY: the OS gave this address as a handler without `SA_SIGINFO`.
        (plain, _) if is_function(plain) => unsafe { mem::transmute::<sighandler_t, Plain>(plain)(number) },
        // SAFETY: the OS gave this address as a handler with `SA_SIGINFO`.
        (_, with_info) if is_function(with_info) => unsafe {
            mem::transmute::<sighandler_t, WithInfo>(with_info)(number, info, context);
        },
        // A later handler has left, and put ours back.
        // SAFETY: both calls are allowed in a signal handler.
        (SIG_DFL, SIG_DFL) if !is_watched && level_of(&action(number)) == Some(LEVEL) => unsafe {
            libc::signal(number, SIG_DFL);
            libc::raise(number);
        },
        _ => {}
    }
    earlier.calls.fetch_sub(1, SeqCst);
    errno::set_errno(errno);
}

fn is_function(handler: sighandler_t) -> bool {
    handler != SIG_DFL && handler != SIG_IGN
}

/// `None` if the action is not ours.
fn level_of(action: &libc::sigaction) -> Option<usize> {
    OURS.iter().position(|&ours| action.sa_sigaction == ours as sighandler_t)
}

fn action(number: c_int) -> libc::sigaction {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills in the old one.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(number, ptr::null(), &raw mut action);
        action
    }
}

/// It fails only for a signal that cannot be caught, and `Signal` has none.
fn set_action(number: c_int, action: &libc::sigaction) {
    // SAFETY: the action is ours, which does only what a signal handler may, or one that the OS gave us.
    unsafe { libc::sigaction(number, action, ptr::null_mut()) };
}
