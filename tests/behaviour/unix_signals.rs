//! What only Unix signals can do. Each test has a process of its own.

use crate::prelude::*;
use crate::signals::watching;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

static COUNTED: AtomicUsize = AtomicUsize::new(0);

/// A handler as a C host would have it, which calls no earlier one.
fn counting() -> libc::sighandler_t {
    extern "C" fn count(_: libc::c_int) {
        COUNTED.fetch_add(1, SeqCst);
    }
    count as extern "C" fn(libc::c_int) as libc::sighandler_t
}

/// Registers the signal the way that tokio does.
fn hooked(number: libc::c_int) -> Arc<AtomicBool> {
    let heard = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(number, heard.clone()).unwrap();
    heard
}

#[test]
fn each_signal_is_told_apart_and_goes_to_every_handler_that_watches_it() {
    let status = in_own_process(|| {
        let all = [
            (Signal::Terminate, libc::SIGTERM),
            (Signal::User1, libc::SIGUSR1),
            (Signal::Hangup, libc::SIGHUP),
            (Signal::Quit, libc::SIGQUIT),
            (Signal::User2, libc::SIGUSR2),
            (Signal::WindowChange, libc::SIGWINCH),
        ];
        let rig = Rig::new(ignore);
        rig.order(move |cx| all.iter().for_each(|&(signal, _)| cx.watch_signal(signal).unwrap()));
        for (signal, number) in all {
            raise(number);
            expect!(rig, Event::Signal(heard) if heard == signal);
        }
        rig.order(|cx| {
            cx.spawn(Probe::new(|cx, event| match event {
                Event::Start => Ok(cx.watch_signal(Signal::Hangup)?),
                _ => Ok(cx.stop()),
            }))
        });
        rig.pending();
        raise(libc::SIGHUP);
        expect!(rig, Event::Signal(Signal::Hangup));
        expect!(rig, Event::ChildStop(_, Ok(())));
    });
    assert!(status.success(), "{status}");
}

#[test]
fn a_signal_that_was_ignored_is_ignored_again_afterwards() {
    let status = in_own_process(|| {
        set_signal_action(libc::SIGHUP, libc::SIG_IGN);
        let rig = watching(Signal::Hangup);
        rig.order(|cx| cx.stop());
        rig.join().0.unwrap();
        raise(libc::SIGHUP);
        // Only a signal that is really ignored stays so in a child, which is what `nohup` needs.
        assert!(Command::new("sh").args(["-c", "kill -HUP $$"]).status().unwrap().success());
    });
    assert!(status.success(), "{status}");
}

#[test]
fn a_hosts_earlier_handler_is_called_during_a_watch_and_is_back_afterwards() {
    let status = in_own_process(|| {
        set_signal_action(libc::SIGUSR1, counting());
        let heard = hooked(libc::SIGUSR2);
        let rigs = (watching(Signal::User1), watching(Signal::User2));
        raise(libc::SIGUSR1);
        raise(libc::SIGUSR2);
        expect!(rigs.0, Event::Signal(Signal::User1));
        expect!(rigs.1, Event::Signal(Signal::User2));
        assert_eq!((COUNTED.load(SeqCst), heard.swap(false, SeqCst)), (1, true));
        drop(rigs);
        raise(libc::SIGUSR2);
        assert!(heard.load(SeqCst));
        assert_eq!(set_signal_action(libc::SIGUSR1, libc::SIG_DFL), counting());
    });
    assert!(status.success(), "{status}");
}

#[test]
fn a_host_can_register_a_signal_during_a_watch_or_after_it() {
    let status = in_own_process(|| {
        let rigs = (watching(Signal::User1), watching(Signal::User2));
        let during = hooked(libc::SIGUSR1);
        raise(libc::SIGUSR1);
        expect!(rigs.0, Event::Signal(Signal::User1));
        assert!(during.swap(false, SeqCst));
        drop(rigs);
        let after = hooked(libc::SIGUSR2);
        for (signal, number, heard) in [(Signal::User1, libc::SIGUSR1, during), (Signal::User2, libc::SIGUSR2, after)] {
            raise(number);
            assert!(heard.swap(false, SeqCst));
            let again = watching(signal);
            raise(number);
            expect!(again, Event::Signal(_));
            again.assert_quiet();
            assert!(heard.load(SeqCst));
        }
    });
    assert!(status.success(), "{status}");
}

#[test]
fn a_host_that_saves_and_restores_the_action_across_the_end_of_a_watch_gets_the_default_back() {
    let status = in_own_process(|| {
        let rig = watching(Signal::User1);
        let saved = set_signal_action(libc::SIGUSR1, counting());
        drop(rig);
        raise(libc::SIGUSR1);
        assert_eq!(COUNTED.load(SeqCst), 1);
        set_signal_action(libc::SIGUSR1, saved);
        raise(libc::SIGUSR1);
    });
    assert_eq!(status.signal(), Some(libc::SIGUSR1), "{status}");
}

#[test]
fn a_watch_works_again_after_the_host_has_ignored_the_signal_and_then_handled_it() {
    let status = in_own_process(|| {
        let rig = watching(Signal::User1);
        set_signal_action(libc::SIGUSR1, libc::SIG_IGN);
        drop(rig);
        set_signal_action(libc::SIGUSR1, counting());
        let rig = watching(Signal::User1);
        raise(libc::SIGUSR1);
        expect!(rig, Event::Signal(Signal::User1));
        assert_eq!(COUNTED.load(SeqCst), 1);
        drop(rig);
        assert_eq!(set_signal_action(libc::SIGUSR1, libc::SIG_DFL), counting());
    });
    assert!(status.success(), "{status}");
}

#[test]
fn handlers_never_call_each_other_in_a_circle() {
    let status = in_own_process(|| {
        let first = watching(Signal::User1);
        // As `system` does.
        let saved = set_signal_action(libc::SIGUSR1, libc::SIG_IGN);
        drop(first);
        set_signal_action(libc::SIGUSR1, saved);
        let (heard, rig) = (hooked(libc::SIGUSR1), watching(Signal::User1));
        raise(libc::SIGUSR1);
        expect!(rig, Event::Signal(Signal::User1));
        rig.assert_quiet();
        assert!(heard.load(SeqCst));
    });
    assert!(status.success(), "{status}");
}

#[cfg(not(target_vendor = "apple"))] // It does not say which handlers are to run once.
#[test]
#[allow(unsafe_code)]
fn a_hosts_handler_that_is_to_run_once_leaves_the_default_behind() {
    let status = in_own_process(|| {
        // SAFETY: all zeroes is a valid `sigaction`, and the handler only counts.
        unsafe {
            let mut once: libc::sigaction = std::mem::zeroed();
            (once.sa_sigaction, once.sa_flags) = (counting(), libc::SA_RESETHAND);
            libc::sigaction(libc::SIGUSR1, &raw const once, std::ptr::null_mut());
        }
        let rig = watching(Signal::User1);
        raise(libc::SIGUSR1);
        expect!(rig, Event::Signal(Signal::User1));
        assert_eq!(COUNTED.load(SeqCst), 1);
        raise(libc::SIGUSR1);
    });
    assert_eq!(status.signal(), Some(libc::SIGUSR1), "{status}");
}

#[test]
fn a_watch_hears_every_signal_while_other_watches_come_and_go() {
    let status = in_own_process(|| {
        let steady = watching(Signal::User1);
        let churn = thread::spawn(|| (0..200).for_each(|_| drop(watching(Signal::User1))));
        while !churn.is_finished() {
            raise(libc::SIGUSR1);
            expect!(steady, Event::Signal(Signal::User1));
        }
        churn.join().unwrap();
        steady.assert_quiet();
    });
    assert!(status.success(), "{status}");
}

#[test]
fn stopping_and_continuing_the_process_ends_nothing_and_moves_no_deadline() {
    let status = in_own_process(|| {
        let rig = Rig::new(echo);
        let (client, _) = rig.accept();
        let (start, timer) = (Instant::now(), rig.order(|cx| cx.set_timer(300 * MS)));
        // A wait that began afresh after each stop would never reach the deadline, and one cut short would be early.
        let script = format!("kill -STOP {0}; sleep 0.02; kill -CONT {0}", std::process::id());
        let is_fired = |event: &Event| matches!(event, Event::Timer(id) if *id == timer);
        let (sender, fired) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(move || {
                while fired.try_recv() == Err(mpsc::TryRecvError::Empty) {
                    assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
                }
            });
            let _stops_the_other_thread: mpsc::Sender<()> = sender;
            assert!(is_fired(&rig.next()) && start.elapsed() >= 300 * MS);
        });
        assert_echoes(&client);
    });
    assert!(status.success(), "{status}");
}

#[test]
fn watches_under_and_over_a_hosts_handler_each_get_a_signal_once() {
    let status = in_own_process(|| {
        let under = watching(Signal::User1);
        let heard = hooked(libc::SIGUSR1);
        let over = watching(Signal::User1);
        raise(libc::SIGUSR1);
        for rig in [under, over] {
            expect!(rig, Event::Signal(Signal::User1));
            rig.assert_quiet();
        }
        assert!(heard.load(SeqCst));
    });
    assert!(status.success(), "{status}");
}

#[cfg(target_os = "linux")] // The test finds by `/proc` that the loop sleeps.
#[test]
fn input_that_has_come_while_the_process_was_stopped_goes_before_its_timers() {
    let status = in_own_process(|| {
        let folder = tempfile::tempdir().unwrap();
        let marker = folder.path().join("written");
        let mut script = std::process::Command::new("sh");
        script
            .args(["-c", r#"read go; kill -STOP $PPID; sleep 0.1; echo x; : > "$0"; sleep 0.5; kill -CONT $PPID"#])
            .arg(&marker);
        script.stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::piped());
        let mut script = script.spawn().unwrap();
        let mut has_read = false;
        let rig = Rig::new(move |_, event| {
            has_read |= matches!(event, Event::Read(..));
            let is_overtaking = matches!(event, Event::Timer(_)) && marker.exists() && !has_read;
            if is_overtaking { Err("the timer came first".into()) } else { Ok(()) }
        });
        let output = io::PipeReader::from(std::os::fd::OwnedFd::from(script.stdout.take().unwrap()));
        let thread = rig.order(|_| std::fs::canonicalize("/proc/thread-self")).unwrap();
        rig.order(move |cx| cx.open_pipe(output).map(|_| cx.set_timer(400 * MS))).unwrap();
        wait_until(|| std::fs::read_to_string(thread.join("stat")).unwrap().contains(") S "));
        drop(script.stdin.take());
        assert!(script.wait().unwrap().success());
        rig.order(|cx| cx.stop());
        rig.join().0.unwrap();
    });
    assert!(status.success());
}
