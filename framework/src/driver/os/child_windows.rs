//! What `std` lacks for child processes, on Windows.

#![allow(unsafe_code)]

use crate::driver::{Isolation, Launch, PipeEnd, Signal};
use std::io::{self, ErrorKind};
use std::os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle, RawHandle};
use std::os::windows::process::CommandExt;
use std::process::{Child, Command};
use std::ptr;
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOBOBJECT_BASIC_ACCOUNTING_INFORMATION,
    JobObjectBasicAccountingInformation, QueryInformationJobObject, TerminateJobObject,
};
use windows_sys::Win32::System::Threading::{CREATE_SUSPENDED, INFINITE, WaitForSingleObject};

/// What `Child::kill` ends a process with.
const KILLED: u32 = 1;

fn check(result: i32) -> io::Result<()> {
    if result == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn no_signals() -> io::Error {
    io::Error::new(ErrorKind::Unsupported, "Windows can only kill a process")
}

#[link(name = "ntdll")]
unsafe extern "system" {
    /// `std` keeps the handle of the first thread to itself, and this needs none.
    fn NtResumeProcess(process: RawHandle) -> i32;
}

pub(super) fn spawn(command: &mut Command, launch: Launch) -> io::Result<(Child, Option<Group>, Option<PipeEnd>)> {
    let flags = launch.creation_flags;
    let group = match launch.isolation {
        Isolation::None if flags == 0 => return Ok((command.spawn()?, None, None)),
        Isolation::None => return Ok((command.creation_flags(flags).spawn()?, None, None)),
        Isolation::Descendants | Isolation::Group => Group::new()?,
        Isolation::Session | Isolation::Terminal(_) => {
            return Err(io::Error::new(ErrorKind::Unsupported, "a session or a terminal needs Unix"));
        }
    };
    // It must be in its job before it can start another process.
    let spawned = command.creation_flags(flags | CREATE_SUSPENDED).spawn();
    command.creation_flags(flags);
    let mut child = spawned?;
    // SAFETY: both handles are open.
    let assigned = check(unsafe { AssignProcessToJobObject(group.0.as_raw_handle(), child.as_raw_handle()) });
    let started = assigned.and_then(|()| if flags & CREATE_SUSPENDED == 0 { resume(&child) } else { Ok(()) });
    if let Err(error) = started {
        child.kill()?;
        return Err(error);
    }
    Ok((child, Some(group), None))
}

fn resume(child: &Child) -> io::Result<()> {
    // SAFETY: the handle is open.
    match unsafe { NtResumeProcess(child.as_raw_handle()) } {
        0.. => Ok(()),
        status => Err(io::Error::other(format!("it cannot be resumed: status {status:#x}"))),
    }
}

pub(super) fn id(child: &Child) -> RawHandle {
    child.as_raw_handle()
}

/// An error will meet the loop too, when it asks for the status.
pub(super) fn wait_for_exit(process: RawHandle) {
    // SAFETY: the caller keeps the `Child`, and so the handle.
    unsafe { WaitForSingleObject(process, INFINITE) };
}

pub(super) fn signal(child: &mut Child, group: Option<&Group>, signal: Option<Signal>) -> io::Result<()> {
    match (signal, group) {
        (Some(_), _) => Err(no_signals()),
        (None, Some(group)) => group.signal(None),
        (None, None) => child.kill(),
    }
}

/// A job object, which a process's descendants inherit.
pub(crate) struct Group(OwnedHandle);

impl Group {
    fn new() -> io::Result<Self> {
        // SAFETY: both arguments may be null, and the result is a new handle or null.
        let job = unsafe { HandleOrNull::from_raw_handle(CreateJobObjectW(ptr::null(), ptr::null())) };
        job.try_into().map(Self).map_err(|_| io::Error::last_os_error())
    }

    /// `None` kills its members.
    pub fn signal(&self, signal: Option<Signal>) -> io::Result<()> {
        if signal.is_some() {
            return Err(no_signals());
        }
        // SAFETY: the handle is open.
        check(unsafe { TerminateJobObject(self.0.as_raw_handle(), KILLED) })
    }

    pub fn has_members(&self) -> bool {
        let mut info = JOBOBJECT_BASIC_ACCOUNTING_INFORMATION::default();
        let class = JobObjectBasicAccountingInformation;
        let size = size_of_val(&info) as u32;
        // SAFETY: the handle is open, and the call writes no more than `size` bytes.
        let asked = unsafe {
            QueryInformationJobObject(self.0.as_raw_handle(), class, (&raw mut info).cast(), size, ptr::null_mut())
        };
        check(asked).is_ok() && info.ActiveProcesses > 0
    }
}
