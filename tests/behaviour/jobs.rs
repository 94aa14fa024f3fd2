//! Blocking work, off the loop.

use crate::prelude::*;

/// Starts a job, and returns where its result will come.
fn start<T: Send + 'static>(
    rig: &Rig,
    job: impl FnOnce() -> T + Send + 'static,
) -> Result<(TaskId, mpsc::Receiver<Result<T, Error>>), Error> {
    let (report, outcome) = mpsc::channel();
    let task = rig.order(|cx| cx.spawn_job(job, |result| order(move |_| report.send(result).unwrap())))?;
    Ok((task, outcome))
}

/// Occupies a thread until the sender is dropped.
fn stick(rig: &Rig) -> mpsc::Sender<()> {
    let ((release, released), (entered, has_entered)) = (mpsc::channel(), mpsc::channel());
    rig.order(|cx| cx.spawn_job(move || (entered.send(()), released.recv()), |_| order(|_| ()))).unwrap();
    has_entered.recv_timeout(PATIENCE).unwrap();
    release
}

#[test]
fn a_result_or_a_panic_comes_back_as_a_message() {
    let rig = Rig::with(EventLoop::builder().job_threads(1), ignore);
    let failure = start(&rig, || panic!("on purpose")).unwrap().1.recv().unwrap().unwrap_err();
    assert_eq!((failure.kind(), failure.to_string()), (ErrorKind::Panic, "a job panicked: on purpose".into()));
    let name = start(&rig, || thread::current().name().map(String::from)).unwrap().1.recv().unwrap();
    assert_eq!(name.unwrap().unwrap(), "maypole-job");
}

#[test]
fn the_pool_and_its_queue_are_bounded_and_a_cancelled_job_frees_its_place_and_never_runs() {
    let rig = Rig::with(EventLoop::builder().job_threads(2).job_limit(2), ignore);
    let (stuck, (log, ran)) = ([stick(&rig), stick(&rig)], mpsc::channel());
    let job = |number| (log.clone(), number);
    let mut queue =
        [1, 2, 3, 4].map(job).into_iter().map(|(log, number)| start(&rig, move || log.send(number).unwrap()));
    let ((first, _), (_, second)) = (queue.next().unwrap().unwrap(), queue.next().unwrap().unwrap());
    let refusal = queue.next().unwrap().unwrap_err();
    assert_eq!(
        (refusal.kind(), refusal.to_string()),
        (ErrorKind::Overflow, "cannot start a job: the limit of 2 waiting jobs is reached".into())
    );
    assert!(rig.order(move |cx| cx.cancel_task(first)));
    let (_, fourth) = queue.next().unwrap().unwrap();
    assert!(ran.try_recv().is_err());
    let [one, _other] = stuck;
    drop(one);
    assert!(second.recv().unwrap().is_ok() && fourth.recv().unwrap().is_ok());
    assert_eq!(ran.try_iter().collect::<Vec<_>>(), [2, 4]);
}

#[test]
fn a_job_whose_handler_has_stopped_never_starts() {
    let rig = Rig::with(EventLoop::builder().job_threads(1), ignore);
    let (stuck, (log, ran)) = (stick(&rig), mpsc::channel());
    let orphan = order(move |cx| _ = (cx.spawn_job(move || log.send(()), |_| unreachable!()), cx.stop()));
    rig.order(|cx| cx.spawn(Probe::new(ignore)).address().send(orphan).unwrap());
    expect!(rig, Event::ChildStop(_, Ok(())));
    drop(stuck);
    assert_eq!(ran.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn a_stuck_job_delays_neither_echo_nor_a_look_up_and_the_end_of_the_program_only_by_the_grace_time() {
    let status = in_own_process(|| {
        let rig = Rig::with(EventLoop::builder().job_threads(1).grace(Duration::from_millis(50)), echo);
        std::mem::forget(stick(&rig));
        let (_server, address) = listener();
        let stream = rig.order(move |cx| cx.connect(("localhost", address.port())));
        expect!(rig, Event::Connect(_));
        rig.order(move |cx| cx.abort(stream));
        rig.closed(stream);
        assert_echoes(&rig.accept().0);
        rig.order(|cx| cx.shutdown());
        rig.join().0.unwrap();
    });
    assert!(status.success());
}

#[cfg(target_os = "linux")] // Only there can a test count its threads.
#[test]
fn the_pool_starts_on_first_use() {
    let status = in_own_process(|| {
        let (rig, threads) = (Rig::new(ignore), || std::fs::read_dir("/proc/self/task").unwrap().count());
        let before = threads();
        let _stuck = stick(&rig);
        assert_eq!(threads(), before + 1);
    });
    assert!(status.success());
}

#[test]
fn jobs_that_wait_for_room_in_their_handlers_mailbox_get_through_its_backlog() {
    let rig = Rig::with(EventLoop::builder().job_limit(16), ignore);
    let (report, results) = mpsc::channel();
    rig.order(move |cx| {
        for _ in 0..3000 {
            let (address, report) = (cx.address(), report.clone());
            let job = move || address.send_blocking(order(|_| ())).is_ok();
            let done = move |has_sent| order(move |_| report.send(has_sent).unwrap());
            cx.address().send(order(|cx| _ = cx.spawn_job(job, done).unwrap())).unwrap();
        }
    });
    assert!((0..3000).all(|_| results.recv_timeout(PATIENCE).unwrap().unwrap()));
}

#[test]
fn a_job_that_streams_messages_waits_for_the_jobs_that_those_start() {
    let rig = Rig::with(EventLoop::builder().job_limit(16), ignore);
    let (report, started) = mpsc::channel();
    let address = rig.order(|cx| cx.address());
    let read = move || {
        let mut most_waiting = 0;
        let mut taken = 0;
        for sent in 0..5000 {
            let report = report.clone();
            let line = move |cx: &mut Cx| {
                let _ = report.send(());
                cx.spawn_job(|| thread::sleep(MS), |_| order(|_| ())).unwrap();
            };
            address.send_blocking(order(line)).unwrap();
            taken += started.try_iter().count();
            most_waiting = most_waiting.max(sent + 1 - taken);
        }
        most_waiting
    };
    let most_waiting = start(&rig, read).unwrap().1.recv().unwrap().unwrap();
    assert!(most_waiting < 1200, "{most_waiting}");
}
