//! Blocking calls that may fail for a passing reason.

use super::os::is_out_of_descriptors;
use crate::base::lock::lock;
use std::io::{self, ErrorKind};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

const DESCRIPTOR_RETRY: Duration = Duration::from_millis(10);
const DESCRIPTOR_WAIT: Duration = Duration::from_secs(2);
/// After a wait in vain, nobody waits for this long. Otherwise a lasting shortage would hold up the whole pool.
const TIME_WITHOUT_WAITS: Duration = Duration::from_secs(30);

static GAVE_UP_AT: Mutex<Option<Instant>> = Mutex::new(None);

/// For a job that opens a file. Other jobs may have the last descriptors, and soon give them back.
pub(super) fn until_descriptor_is_free<T>(mut open: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut waits_since = None;
    loop {
        match open() {
            Err(error) if is_out_of_descriptors(&error) && may_wait(*waits_since.get_or_insert_with(Instant::now)) => {
                thread::sleep(DESCRIPTOR_RETRY)
            }
            result => return result,
        }
    }
}

fn may_wait(since: Instant) -> bool {
    let mut gave_up_at = lock(&GAVE_UP_AT);
    if since.elapsed() >= DESCRIPTOR_WAIT {
        *gave_up_at = Some(Instant::now());
    }
    gave_up_at.is_none_or(|then| then.elapsed() >= TIME_WITHOUT_WAITS)
}

/// For users' readers and writers, which a signal may cut short.
pub(super) fn until_uninterrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn an_open_waits_for_a_descriptor_unless_one_has_just_waited_in_vain() {
        let tries_until = |free_at| {
            let mut tries = 0;
            let opened = until_descriptor_is_free(|| {
                tries += 1;
                if tries == free_at { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EMFILE)) }
            });
            (opened.is_ok(), tries)
        };
        assert_eq!(tries_until(2), (true, 2));
        assert!(!tries_until(usize::MAX).0);
        assert_eq!(tries_until(2), (false, 1));
    }
}
