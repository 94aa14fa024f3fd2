//! What only Unix signals can do. Each test has a process of its own.

use crate::prelude::*;
use crate::signals::watching;
use std::process::Command;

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
        rig.order(|cx| cx.unwatch_signal(Signal::Hangup));
        raise(libc::SIGHUP);
        rig.assert_quiet();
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
