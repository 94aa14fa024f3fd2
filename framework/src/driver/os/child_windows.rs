//! What `std` lacks for child processes, on Windows.

use crate::driver::Signal;
use std::io::{self, ErrorKind};
use std::os::windows::io::{AsRawHandle, RawHandle};
use std::process::{Child, Command};

#[allow(unsafe_code)]
// SAFETY: this is the function's signature in `kernel32`, and it checks the handle that it is given.
unsafe extern "system" {
    safe fn WaitForSingleObject(handle: RawHandle, milliseconds: u32) -> u32;
}

pub(super) fn prepare(_: &mut Command, leads_group: bool) -> io::Result<()> {
    if leads_group {
        Err(io::Error::new(ErrorKind::Unsupported, "Windows cannot kill a process group"))
    } else {
        Ok(())
    }
}

pub(super) fn id(child: &Child) -> RawHandle {
    child.as_raw_handle()
}

/// An error will meet the loop too, when it asks for the status.
pub(super) fn wait_for_exit(process: RawHandle) {
    const INFINITE: u32 = u32::MAX;
    WaitForSingleObject(process, INFINITE);
}

pub(super) fn signal(child: &mut Child, _: bool, signal: Option<Signal>) -> io::Result<()> {
    match signal {
        None => child.kill(),
        Some(_) => Err(io::Error::new(ErrorKind::Unsupported, "Windows can only kill a process")),
    }
}
