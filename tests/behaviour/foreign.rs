//! Descriptors whose I/O is the handler's own.

use crate::prelude::*;

fn pair() -> (TcpStream, TcpStream) {
    let (listener, address) = listener();
    (connect(address), listener.accept().unwrap().0)
}

fn watch(rig: &Rig, socket: &TcpStream, wanted: Readiness, trigger: Trigger) -> Result<WatchId, Error> {
    let socket = socket.try_clone().unwrap();
    rig.order(move |cx| cx.watch(&socket, wanted, trigger))
}

#[test]
fn level_mode_calls_for_as_long_as_there_is_input() {
    let (ours, mut theirs) = pair();
    let reader = ours.try_clone().unwrap();
    let rig = Rig::new(move |_, event| Ok(_ = matches!(event, Event::Ready(..)).then(|| read_exactly(&reader, 1))));
    let id = watch(&rig, &ours, Readiness::READ, Trigger::Level).unwrap();
    theirs.write_all(b"abc").unwrap();
    (0..3).for_each(|_| expect!(rig, Event::Ready(watch, Readiness::READ) if watch == id));
    rig.assert_sleeps();
    rig.assert_quiet();
}

#[test]
fn oneshot_mode_calls_once_until_it_is_armed_again() {
    let (rig, (ours, mut theirs)) = (Rig::new(ignore), pair());
    let id = watch(&rig, &ours, Readiness::BOTH, Trigger::Oneshot).unwrap();
    expect!(rig, Event::Ready(_, Readiness::WRITE));
    theirs.write_all(b"a").and_then(|()| theirs.shutdown(Shutdown::Write)).unwrap();
    for wanted in [Readiness::READ, Readiness::WRITE, Readiness::READ] {
        rig.assert_quiet();
        rig.order(move |cx| cx.rewatch(id, wanted)).unwrap();
        expect!(rig, Event::Ready(_, ready) if ready == wanted);
    }
    rig.assert_sleeps();
}

#[test]
fn edge_mode_calls_once_for_each_arrival_or_is_unsupported() {
    let (rig, (ours, mut theirs)) = (Rig::new(ignore), pair());
    let watched = watch(&rig, &ours, Readiness::READ, Trigger::Edge);
    if cfg!(any(windows, polling_test_poll_backend)) {
        return assert_eq!(watched.unwrap_err().kind(), ErrorKind::Io(io::ErrorKind::Unsupported));
    }
    for _ in 0..2 {
        theirs.write_all(b"a").unwrap();
        expect!(rig, Event::Ready(_, Readiness::READ));
        rig.assert_quiet();
    }
}

#[test]
fn a_watch_that_is_ended_while_it_is_due_is_not_heard_and_lets_go_of_the_descriptor() {
    let (pairs, mut watches) = ([pair(), pair()], Vec::new());
    let [(first, theirs), (second, _other)] = pairs;
    let mut sockets = vec![first, second];
    let rig = Rig::new(move |cx, event| {
        for socket in sockets.drain(..) {
            watches.push(cx.watch(&socket, Readiness::WRITE, Trigger::Level)?);
        }
        Ok(watches.iter().filter(|_| matches!(event, Event::Ready(..))).for_each(|&watch| cx.unwatch(watch)))
    });
    expect!(rig, Event::Ready(..));
    rig.assert_quiet();
    assert_eq!(read_all(theirs), b"");
}

#[test]
fn a_watch_ends_with_its_owner() {
    let (rig, (ours, theirs)) = (Rig::new(ignore), pair());
    let mut ours = Some(ours);
    rig.order(|cx| {
        cx.spawn(Probe::new(move |cx, _| {
            ours.take().map(|socket| cx.watch(&socket, Readiness::READ, Trigger::Level)).transpose()?;
            Ok(cx.stop())
        }));
    });
    assert_eq!(read_all(theirs), b"");
}
