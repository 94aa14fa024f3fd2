//! What a loop is doing, for a thread that watches it.

use crate::base::lock::lock;
use crate::base::table::{Index, fit};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::thread::Thread;

macro_rules! sites {
    ($($site:ident => $name:literal,)*) => {
        /// A place where a loop calls its user's code.
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub(crate) enum Site { $($site,)* }

        const SITE_NAMES: &[&str] = &[$($name,)*];
    };
}

sites! {
    Outside => "",
    Start => "on_start",
    Accept => "on_accept",
    Connect => "on_connect",
    Adopt => "on_adopt",
    Handshake => "on_handshake",
    Read => "on_read",
    BadFrame => "on_bad_frame",
    Write => "on_write",
    Eof => "on_eof",
    Close => "on_close",
    Datagram => "on_datagram",
    Exit => "on_exit",
    Ready => "on_ready",
    BeforeSleep => "on_before_sleep",
    Timer => "on_timer",
    Signal => "on_signal",
    Message => "on_message",
    ChildStop => "on_child_stop",
    Error => "on_error",
    Shutdown => "on_shutdown",
    Stop => "on_stop",
    Future => "future",
    With => "with",
}

impl Site {
    #[inline]
    pub fn name(self) -> &'static str {
        SITE_NAMES[self as usize]
    }
}

/// It has its cache lines to itself, since its loop writes to it around every callback.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Pulse {
    /// The number of the turn under way, or 0 between turns.
    turn: AtomicU64,
    /// A handler's index, and a `Site` in the lowest byte.
    callback: AtomicU64,
    /// The watcher sleeps until the next turn.
    is_awaited: AtomicBool,
    watcher: OnceLock<Thread>,
    /// The watcher has acted on a signal to end, which the loop has yet to read.
    has_served_signal: AtomicBool,
    /// The handlers' types, at their indices. Only a loop of a group keeps them.
    names: Option<Mutex<Vec<&'static str>>>,
}

/// The loop's side.
impl Pulse {
    pub fn new(is_in_group: bool) -> Self {
        Self { names: is_in_group.then(Mutex::default), ..Self::default() }
    }

    #[inline(always)]
    pub fn begin_turn(&self, turn: u64) {
        self.turn.store(turn, Relaxed);
        if self.is_awaited.load(Relaxed) {
            self.wake_watcher();
        }
    }

    #[cold]
    fn wake_watcher(&self) {
        self.is_awaited.store(false, Relaxed);
        if let Some(watcher) = self.watcher.get() {
            watcher.unpark();
        }
    }

    #[inline(always)]
    pub fn end_turn(&self) {
        self.turn.store(0, Relaxed);
    }

    #[inline(always)]
    pub fn enter(&self, handler: Index, site: Site) {
        self.callback.store(u64::from(handler) << 8 | site as u64, Relaxed);
    }

    #[inline(always)]
    pub fn leave(&self) {
        self.enter(0, Site::Outside);
    }

    /// True once, for a signal that would otherwise count twice.
    pub fn take_served_signal(&self) -> bool {
        self.has_served_signal.swap(false, Relaxed)
    }

    pub fn name_handler(&self, handler: Index, name: &'static str) {
        if let Some(mut names) = self.names.as_ref().map(lock) {
            let len = names.len().max(handler as usize + 1);
            names.resize(len, "");
            names[handler as usize] = name;
        }
    }

    pub fn fit_names(&self, extent: usize) {
        if let Some(names) = &self.names {
            fit(&mut lock(names), extent);
        }
    }
}

/// The watcher's side.
impl Pulse {
    pub fn turn(&self) -> Option<u64> {
        Some(self.turn.load(Relaxed)).filter(|&turn| turn > 0)
    }

    /// Has the next turn unpark this thread. Returns whether there has been none since the last call.
    ///
    /// So that a turn needs no fence, one that begins at this moment may miss it. Look once more before sleeping.
    pub fn await_turn(&self) -> bool {
        self.watcher.get_or_init(std::thread::current);
        self.is_awaited.swap(true, Relaxed)
    }

    pub fn note_served_signal(&self) {
        self.has_served_signal.store(true, Relaxed);
    }

    pub fn place(&self) -> String {
        let callback = self.callback.load(Relaxed);
        let handler = self.names.as_ref().and_then(|names| lock(names).get((callback >> 8) as usize).copied());
        match (handler, SITE_NAMES[usize::from(callback as u8)]) {
            (None, _) | (_, "") => "code outside its callbacks, such as a layer or a framing".into(),
            (Some(handler), site) => format!("{handler}::{site}"),
        }
    }
}
