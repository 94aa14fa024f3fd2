//! Blocking calls that may fail for a passing reason.

use super::os::is_out_of_descriptors;
use std::io::{self, ErrorKind};
use std::thread;
use std::time::Duration;

const DESCRIPTOR_RETRY: Duration = Duration::from_millis(10);
const DESCRIPTOR_RETRIES: u32 = 200;

/// For a job that opens a file. Other jobs may have the last descriptors, and soon give them back.
pub(super) fn until_descriptor_is_free<T>(mut open: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..DESCRIPTOR_RETRIES {
        match open() {
            Err(error) if is_out_of_descriptors(&error) => thread::sleep(DESCRIPTOR_RETRY),
            result => return result,
        }
    }
    open()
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
