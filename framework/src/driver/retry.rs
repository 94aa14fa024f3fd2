//! Blocking calls of users' readers and writers, which a signal may cut short.

use std::io::{self, ErrorKind};

pub(super) fn until_uninterrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}
