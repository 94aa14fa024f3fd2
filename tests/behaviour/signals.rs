//! Ctrl-C, on every platform. Each test has a process of its own.

use crate::prelude::*;

pub fn watching(signal: Signal) -> Rig {
    let rig = Rig::new(ignore);
    rig.order(move |cx| cx.watch_signal(signal)).unwrap();
    rig
}

#[test]
fn every_loop_that_watches_gets_a_signal() {
    let status = in_own_process(|| {
        let (one, other) = (watching(Signal::Interrupt), watching(Signal::Interrupt));
        press_ctrl_c();
        expect!(one, Event::Signal(Signal::Interrupt));
        expect!(other, Event::Signal(Signal::Interrupt));
        drop(one);
        press_ctrl_c();
        expect!(other, Event::Signal(Signal::Interrupt));
    });
    assert!(status.success(), "{status}");
}

#[test]
fn with_no_watcher_left_a_signal_ends_the_process_again() {
    let status = in_own_process(|| {
        // A shell starts its background jobs with SIGINT ignored.
        #[cfg(unix)]
        set_signal_action(libc::SIGINT, libc::SIG_DFL);
        drop((watching(Signal::Interrupt), watching(Signal::Interrupt)));
        press_ctrl_c();
        thread::sleep(PATIENCE);
    });
    #[cfg(unix)]
    assert_eq!(std::os::unix::process::ExitStatusExt::signal(&status), Some(libc::SIGINT), "{status}");
    #[cfg(windows)]
    assert_eq!(status.code(), Some(0xC000_013A_u32.cast_signed()), "{status} is not STATUS_CONTROL_C_EXIT");
}

#[cfg(windows)]
#[test]
fn what_windows_cannot_watch_is_an_error_that_says_why() {
    let status = in_own_process(|| {
        let rig = Rig::new(ignore);
        let error = rig.order(|cx| cx.watch_signal(Signal::Terminate)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Io(io::ErrorKind::Unsupported));
        assert_eq!(error.to_string(), "cannot watch SIGTERM: Windows has no signal but Ctrl-C");
        ctrlc::set_handler(|| ()).unwrap();
        let error = rig.order(|cx| cx.watch_signal(Signal::Interrupt)).unwrap_err();
        assert_eq!(error.to_string(), "cannot watch SIGINT: the program has a `ctrlc` handler of its own");
    });
    assert!(status.success(), "{status}");
}
