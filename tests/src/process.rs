//! Tests that need a process to themselves.

use std::process::{Command, ExitStatus};

/// Runs `test` in a new process of this test program, and returns how that ended. The closure must be written directly
/// in the test function, whose name is taken from it.
pub fn in_own_process<F: FnOnce()>(test: F) -> ExitStatus {
    in_process_of(Command::new(std::env::current_exe().unwrap()), test)
}

/// Like `in_own_process`, for a command that goes on to run this test program with the arguments that it is given.
pub fn in_process_of<F: FnOnce()>(mut command: Command, test: F) -> ExitStatus {
    const INSIDE: &str = "MAYPOLE_TEST_IN_OWN_PROCESS";
    const FINISHED: i32 = 42;
    if std::env::var_os(INSIDE).is_some() {
        test();
        std::process::exit(FINISHED);
    }
    let (_crate, name) = std::any::type_name::<F>().trim_end_matches("::{{closure}}").split_once("::").unwrap();
    // A console of its own, so that its Ctrl-C reaches nobody else.
    #[cfg(windows)]
    std::os::windows::process::CommandExt::creation_flags(&mut command, /* CREATE_NO_WINDOW */ 0x0800_0000);
    let output = command.args(["--exact", name, "--nocapture", "--include-ignored"]).env(INSIDE, "1").output().unwrap();
    eprintln!("{}", String::from_utf8_lossy(&output.stderr));
    assert!(!output.status.success(), "no test is called {name}");
    if output.status.code() == Some(FINISHED) { ExitStatus::default() } else { output.status }
}

#[cfg(unix)]
#[allow(unsafe_code)]
pub fn send_signal(process: u32, signal: i32) {
    // SAFETY: `kill` touches no memory.
    assert_eq!(unsafe { libc::kill(process as i32, signal) }, 0);
}

/// Sets `SIG_DFL`, `SIG_IGN`, an `extern "C" fn(c_int)` or an action that this returned. Returns the earlier action.
#[cfg(unix)]
#[allow(unsafe_code)]
pub fn set_signal_action(signal: i32, action: libc::sighandler_t) -> libc::sighandler_t {
    // SAFETY: the tests' handlers only count.
    unsafe { libc::signal(signal, action) }
}

/// Root may read anything.
#[cfg(unix)]
#[allow(unsafe_code)]
pub fn become_unprivileged() {
    const NOBODY: libc::uid_t = 65_534;
    // SAFETY: neither call touches memory.
    assert!(unsafe { libc::geteuid() != 0 || libc::setuid(NOBODY) == 0 });
}

/// Returns only after the signal's handler has run.
#[cfg(unix)]
#[allow(unsafe_code)]
pub fn raise(signal: i32) {
    // SAFETY: `raise` touches no memory.
    assert_eq!(unsafe { libc::raise(signal) }, 0);
}

#[cfg(unix)]
pub fn press_ctrl_c() {
    raise(libc::SIGINT);
}

#[cfg(windows)]
#[allow(unsafe_code)]
pub fn press_ctrl_c() {
    unsafe extern "system" {
        safe fn GenerateConsoleCtrlEvent(event: u32, process_group: u32) -> i32;
    }
    assert_ne!(GenerateConsoleCtrlEvent(0, 0), 0, "{}", std::io::Error::last_os_error());
}

/// For a process of its own, with a low limit.
#[cfg(unix)]
pub fn take_all_descriptors() -> Vec<std::fs::File> {
    std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect()
}
