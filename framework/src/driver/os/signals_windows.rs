//! Console events through `ctrlc`, which allows one handler per process, for ever. Ours tells every loop that watches.

use super::poll::Poll;
use crate::base::lock::lock;
use crate::driver::{Event, Signal};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use windows_sys::Win32::System::Console::{CTRL_CLOSE_EVENT, CTRL_SHUTDOWN_EVENT, SetConsoleCtrlHandler};

/// How Windows itself ends a process on Ctrl-C.
const STATUS_CONTROL_C_EXIT: i32 = 0xC000_013A_u32.cast_signed();

struct Subscriber {
    poll: Arc<Poll>,
    presses: AtomicUsize,
}

/// `None` until our handler is installed.
static SUBSCRIBERS: Mutex<Option<Vec<Arc<Subscriber>>>> = Mutex::new(None);

/// False if no loop watches.
fn tell_loops() -> bool {
    super::END_SIGNALS.fetch_add(1, SeqCst);
    let subscribers = lock(&SUBSCRIBERS);
    let subscribers = subscribers.as_deref().unwrap_or_default();
    for subscriber in subscribers {
        subscriber.presses.fetch_add(1, SeqCst);
        subscriber.poll.wake();
    }
    !subscribers.is_empty()
}

fn on_console_event() {
    if !tell_loops() {
        std::process::exit(STATUS_CONTROL_C_EXIT);
    }
}

/// The process ends as soon as the handler for its console's close returns, and `ctrlc`'s returns at once. So this one
/// waits for the program to exit, or for Windows to end it after about five seconds.
extern "system" fn on_console_close(event: u32) -> i32 {
    if matches!(event, CTRL_CLOSE_EVENT | CTRL_SHUTDOWN_EVENT) && tell_loops() {
        loop {
            std::thread::park();
        }
    }
    0
}

pub(super) struct Signals(Arc<Subscriber>);

impl Signals {
    pub fn new(poll: Arc<Poll>) -> Self {
        Self(Arc::new(Subscriber { poll, presses: AtomicUsize::new(0) }))
    }

    pub fn watch(&mut self, signal: Signal) -> io::Result<()> {
        if signal != Signal::Interrupt {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "Windows has no signal but Ctrl-C"));
        }
        let mut subscribers = lock(&SUBSCRIBERS);
        if subscribers.is_none() {
            ctrlc::set_handler(on_console_event).map_err(|error| match error {
                ctrlc::Error::MultipleHandlers => {
                    io::Error::new(io::ErrorKind::AlreadyExists, "the program has a `ctrlc` handler of its own")
                }
                other => io::Error::other(other),
            })?;
            // The later handler is asked first. Without it a close is only less graceful.
            // SAFETY: the function has the signature for it, and lives as long as the process.
            #[allow(unsafe_code)]
            unsafe {
                SetConsoleCtrlHandler(Some(on_console_close), 1)
            };
        }
        subscribers.get_or_insert_default().push(self.0.clone());
        Ok(())
    }

    pub fn unwatch(&mut self, _: Signal) {
        if let Some(subscribers) = &mut *lock(&SUBSCRIBERS) {
            subscribers.retain(|subscriber| !Arc::ptr_eq(subscriber, &self.0));
        }
    }

    /// A console event only wakes the poller, so there is no event to go by.
    pub fn collect(&self, _signalled: bool, events: &mut Vec<Event>) {
        events.extend(std::iter::repeat_n(Event::Signal(Signal::Interrupt), self.0.presses.swap(0, SeqCst)));
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        self.unwatch(Signal::Interrupt);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::Wait;
    use crate::driver::os::helper::Poller;

    #[test]
    fn the_close_of_the_console_reaches_the_loop_and_keeps_the_process() {
        let poll = Arc::new(Poll::new().unwrap());
        let mut signals = Signals::new(poll.clone());
        signals.watch(Signal::Interrupt).unwrap();
        let handler = std::thread::spawn(|| on_console_close(CTRL_CLOSE_EVENT));
        let mut events = Vec::new();
        while events.is_empty() {
            poll.wait(&mut poll.spare_batch(), Wait::Forever).unwrap();
            signals.collect(false, &mut events);
        }
        // Time for a handler that is wrong to return.
        std::thread::sleep(std::time::Duration::from_millis(50));
        assert!(!handler.is_finished());
    }
}
