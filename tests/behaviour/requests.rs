//! Questions and their replies.

use crate::prelude::*;

type Outcome = Result<u32, Error>;

/// Has `asker` ask, and waits for what comes to its `on_message`.
fn ask(asker: &Rig, responder: &Address<Order>, timeout: Duration, respond: fn(&mut Cx, Reply<u32>)) -> Outcome {
    let ((report, outcome), responder) = (mpsc::channel(), responder.clone());
    let answer = move |result| order(move |_| report.send(result).unwrap());
    asker.order(move |cx| cx.ask(&responder, |reply| order(move |cx| respond(cx, reply)), timeout, answer));
    outcome.recv_timeout(PATIENCE).unwrap()
}

fn child_of(rig: &Rig, mailbox_limit: usize) -> Address<Order> {
    rig.order(move |cx| {
        let mut probe = Probe::new(ignore);
        probe.mailbox_limit = mailbox_limit;
        cx.spawn(probe).address()
    })
}

fn keep(cx: &mut Cx, reply: Reply<u32>) {
    cx.send_after(Duration::MAX, order(|_| reply.send(0)));
}

#[test]
fn every_way_of_asking_hears_every_way_of_ending() {
    let (here, there) = (Rig::new(ignore), Rig::new(ignore));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    type Respond = fn(&mut Cx, Reply<u32>);
    let cases: [(Respond, Result<u32, ErrorKind>); 5] = [
        (|_, reply| reply.send(7), Ok(7)),
        (|_, reply| _ = thread::spawn(|| reply.send(8)), Ok(8)),
        (|_, reply| drop(reply), Err(ErrorKind::ReplyDropped)),
        (|_, _reply| panic!("on purpose"), Err(ErrorKind::ReplyDropped)),
        (|cx, reply| (keep(cx, reply), cx.stop()).0, Err(ErrorKind::ReplyDropped)),
    ];
    for (respond, expected) in cases {
        let question = |reply| order(move |cx| respond(cx, reply));
        let from_tokio = async { tokio::spawn(child_of(&there, 9).request(question)).await.unwrap() };
        let outcomes = [
            ask(&here, &child_of(&here, 9), PATIENCE, respond),
            ask(&here, &child_of(&there, 9), Duration::MAX, respond),
            child_of(&there, 9).ask(question, Duration::MAX),
            runtime.block_on(from_tokio),
        ];
        assert_eq!(outcomes.map(|outcome| outcome.map_err(|error| error.kind())), [expected; 4]);
    }
}

#[test]
fn a_request_times_out_never_early_and_its_reply_is_then_not_wanted() {
    let (rig, start) = (Rig::new(ignore), Instant::now());
    let error = ask(&rig, &rig.address, 20 * MS, keep).unwrap_err();
    assert_eq!(error.to_string(), format!("{} did not reply within 20ms", rig.address.id()));
    let (pass, passed) = mpsc::channel::<Reply<u32>>();
    let error = rig.address.ask(|reply| order(move |_| pass.send(reply).unwrap()), 20 * MS).unwrap_err();
    assert!(error.kind() == ErrorKind::ReplyTimeout && start.elapsed() >= 40 * MS);
    assert!(!passed.recv().unwrap().is_wanted());
}

#[test]
fn a_refused_request_says_why() {
    let (here, there) = (Rig::new(ignore), Rig::new(ignore));
    let responder = child_of(&there, 1);
    there.while_blocked(|| {
        responder.send(order(|cx| cx.stop())).unwrap();
        assert_eq!(ask(&here, &responder, PATIENCE, keep).unwrap_err().kind(), ErrorKind::Overflow);
        let waited = responder.ask(|reply| order(|cx| keep(cx, reply)), 10 * MS);
        assert_eq!(waited.unwrap_err().kind(), ErrorKind::ReplyTimeout);
    });
    expect!(there, Event::ChildStop(..));
    assert_eq!(ask(&here, &responder, PATIENCE, keep).unwrap_err().kind(), ErrorKind::Gone);
    assert_eq!(responder.ask(|reply| order(|cx| keep(cx, reply)), PATIENCE).unwrap_err().kind(), ErrorKind::Gone);
}

#[test]
fn blocking_on_a_loops_thread_is_an_error_not_a_deadlock() {
    let blocking_ask =
        |to: &Address<Order>| to.ask(|reply| order(|_| reply.send(1)), Duration::MAX).unwrap_err().kind();
    let (here, there, mut idle) = (Rig::new(ignore), Rig::new(ignore), EventLoop::new().unwrap());
    let other = there.address.clone();
    let kinds = [
        here.order(move |cx| blocking_ask(&cx.address())),
        here.order(move |_| blocking_ask(&other)),
        blocking_ask(&idle.spawn(Probe::new(ignore)).address()),
    ];
    assert_eq!(kinds, [ErrorKind::Io(io::ErrorKind::Deadlock); 3]);
}

#[test]
fn a_reply_keeps_its_place_among_the_responders_messages_and_passes_a_full_mailbox() {
    let (here, there) = (Rig::new(ignore), Rig::new(ignore));
    for responder in [child_of(&here, 9), child_of(&there, 9)] {
        for _ in 0..200 {
            let ((log, heard), asker, responder) = (mpsc::channel(), child_of(&here, 2), responder.clone());
            let [before, answer, after] =
                [1, 2, 3].map(|number| (log.clone(), number)).map(|(log, n)| order(move |_| log.send(n).unwrap()));
            let back = asker.clone();
            let question =
                |reply: Reply<Order>| order(move |_| _ = (back.send(before), reply.send(answer), back.send(after)));
            asker.send(order(move |cx| _ = cx.ask(&responder, question, PATIENCE, Result::unwrap))).unwrap();
            assert_eq!([(); 3].map(|()| heard.recv_timeout(PATIENCE).unwrap()), [1, 2, 3]);
        }
    }
}

#[test]
fn a_cancelled_request_is_never_heard_of_again() {
    let (rig, (pass, passed)) = (Rig::new(ignore), mpsc::channel::<Reply<u32>>());
    let question = |reply| order(move |_| pass.send(reply).unwrap());
    let task = rig.order(|cx| cx.ask(&cx.address(), question, PATIENCE, |_| unreachable!()));
    let reply = passed.recv().unwrap();
    assert!(reply.is_wanted());
    assert_eq!(rig.order(move |cx| (reply.send(1), cx.cancel_task(task), cx.cancel_task(task))), ((), true, false));
    rig.assert_quiet();
}
