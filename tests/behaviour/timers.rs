//! Timers on the real clock. Their arithmetic is tested on a virtual one, beside their code.

use crate::prelude::*;

#[test]
fn a_timer_set_after_blocking_is_not_early() {
    let rig = Rig::new(ignore);
    let set_at = rig.order(|cx| {
        thread::sleep(500 * MS);
        (Instant::now(), cx.set_timer(200 * MS)).0
    });
    expect!(rig, Event::Timer(_));
    assert!(set_at.elapsed() >= 200 * MS);
}

#[test]
fn no_timer_is_early_by_even_a_fraction_of_a_millisecond() {
    let mut due = None;
    let rig = Rig::new(move |cx, event| {
        if let Event::Start | Event::Timer(_) = event {
            assert!(due.is_none_or(|due| Instant::now() >= due));
            let delay = Duration::from_micros(700);
            due = Some(cx.now() + delay);
            cx.set_timer(delay);
        }
        Ok(())
    });
    (0..50).for_each(|_| expect!(rig, Event::Timer(_)));
}

#[test]
fn timers_that_are_always_due_starve_no_io() {
    let rig = Rig::new(echo);
    let address = rig.listen();
    rig.order(|cx| {
        cx.spawn(Probe::new(|cx, event| {
            match event {
                Event::Start => _ = (cx.set_interval(Duration::ZERO), cx.send_after(Duration::ZERO, order(again))),
                _ => echo(cx, event)?,
            }
            Ok(())
        }));
    });
    fn again(cx: &mut Cx) {
        cx.send_after(Duration::ZERO, order(again));
    }
    assert_echoes(&connect(address));
}

#[test]
fn a_handlers_timers_end_with_it() {
    let rig = Rig::new(ignore);
    let (sender, timers) = mpsc::channel();
    rig.order(|cx| {
        cx.spawn(Probe::new(move |cx, event| {
            if let Event::Start = event {
                sender.send(cx.set_interval(MS))?;
                cx.stop();
            }
            Ok(())
        }));
    });
    expect!(rig, Event::ChildStop(_, Ok(())));
    assert!(!rig.order(move |cx| cx.cancel_timer(timers.recv().unwrap())));
}
