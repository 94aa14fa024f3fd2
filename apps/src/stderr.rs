//! The log's way to stderr, through a thread, so that a terminal or pipe that takes nothing holds up no loop.

use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, thread};

/// How many bytes may wait. Further lines are dropped, and counted.
const LIMIT: usize = 1024 * 1024;
/// How long the end of the program waits for them.
const PATIENCE: Duration = Duration::from_secs(1);

struct Queue {
    text: Vec<u8>,
    dropped: u64,
    has_thread: bool,
    /// There is text here, or in the thread's hands.
    is_busy: bool,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { text: Vec::new(), dropped: 0, has_thread: false, is_busy: false });
static CHANGED: Condvar = Condvar::new();

fn lock() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes a whole line in each write.
pub struct Lossy;

impl Write for Lossy {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = lock();
        if queue.dropped > 0 || queue.text.len() + line.len() > LIMIT {
            queue.dropped += 1;
        } else {
            queue.text.extend(line);
        }
        queue.is_busy = true;
        queue.has_thread = queue.has_thread || thread::Builder::new().name("log".into()).spawn(pass_on).is_ok();
        CHANGED.notify_all();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn pass_on() {
    loop {
        let mut queue = CHANGED.wait_while(lock(), |queue| !queue.is_busy).unwrap_or_else(PoisonError::into_inner);
        let (mut text, dropped) = (mem::take(&mut queue.text), mem::take(&mut queue.dropped));
        drop(queue);
        if dropped > 0 {
            text.extend(format!("{dropped} lines of the log were dropped, since stderr was not taking them\n").bytes());
        }
        // A line at a time, so that other writers to a pipe come only between lines.
        let _ = text.split_inclusive(|&byte| byte == b'\n').try_for_each(|line| io::stderr().write_all(line));
        let mut queue = lock();
        queue.is_busy = !queue.text.is_empty() || queue.dropped > 0;
        CHANGED.notify_all();
    }
}

/// Waits for the log to be written. False if stderr is stuck.
pub fn drain() -> bool {
    let waited = CHANGED.wait_timeout_while(lock(), PATIENCE, |queue| queue.is_busy && queue.has_thread);
    waited.is_ok_and(|(_, wait)| !wait.timed_out())
}
