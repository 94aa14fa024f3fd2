//! Replaying handlers from a flight recorder's checkpoints.

use crate::prelude::*;
use maypole::recording::{Ending, Recording};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use tempfile::TempDir;

pub const LIMIT: usize = 64 * KIB;

/// Numbers each stream's lines in its state, and all lines in itself.
#[derive(Default, Serialize, Deserialize)]
pub struct Counter {
    total: u64,
    first_times: BTreeMap<StreamId, std::time::SystemTime>,
    #[serde(skip)]
    change: Option<Change>,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Change {
    Fixed,
    OtherText,
    OtherTail,
    OtherTag,
    OtherTimer,
    NoPause,
    OtherFile,
    OtherOperation,
    OtherPath,
    Logs,
    CannotSave,
    Closes,
    Fails,
}

#[derive(Serialize, Deserialize)]
struct Lines(u64);

impl Handler<u64> for Counter {
    fn on_accept(&mut self, cx: &mut Context<u64>, stream: StreamId, _: ListenerId) -> Result {
        cx.set_framing(stream, framing::Lines::new(MIB));
        cx.set_state(stream, Lines(0));
        self.first_times.insert(stream, cx.system_time());
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context<u64>, stream: StreamId, line: &[u8]) -> Result {
        let change = self.change;
        let is = |this| change == Some(this);
        match line {
            b"crash" if !is(Change::Fixed) => panic!("after {} lines", self.total),
            b"stop" => cx.shutdown(),
            b"all" => {
                cx.write(stream, [&[b'.'; 1000][..], if is(Change::OtherTail) { b"b" } else { b"a" }].concat());
                cx.write_tagged(stream, u32::from(is(Change::OtherTag)), "");
                let timer = cx.set_timer(Duration::from_secs(if is(Change::OtherTimer) { 9 } else { 99 }));
                cx.cancel_timer(timer);
                if !is(Change::NoPause) {
                    cx.pause(stream);
                    cx.resume(stream);
                }
                cx.write_file("no/such/folder", if is(Change::OtherFile) { "b" } else { "a" }, |_| 0)?;
                if is(Change::OtherOperation) {
                    cx.remove("no/such/folder", |_| 0)?;
                } else {
                    cx.sync_folder("no/such/folder", |_| 0)?;
                }
                cx.rename("no/such/file", if is(Change::OtherPath) { "no/b" } else { "no/a" }, |_| 0)?;
                cx.spawn_job(|| 1000, |sum| sum.unwrap_or(0))?;
            }
            _ => {}
        }
        if is(Change::Logs) {
            std::hint::black_box((cx.queued(stream), cx.now(), cx.local_addr(stream).ok()));
            std::hint::black_box((cx.state::<Lines>(stream).is_some(), cx.state::<u64>(stream).is_some()));
        }
        self.total += 1;
        let lines = cx.state_mut::<Lines>(stream).ok_or("no state")?;
        lines.0 += 1;
        let own = lines.0;
        let age = cx.system_time().duration_since(self.first_times[&stream]).unwrap_or_default();
        if is(Change::Logs) {
            std::hint::black_box(cx.peer_addr(stream)?);
        }
        let facts = (
            cx.queued(stream),
            cx.stats().turns,
            cx.peer_addr(stream)?,
            cx.random(0..1000),
            age,
            cx.stats().bytes_read,
        );
        cx.write(
            stream,
            format!("{own} of {}{} {facts:?}\n", self.total, if is(Change::OtherText) { "!" } else { "" }),
        );
        if is(Change::Closes) {
            cx.close(stream);
        }
        if is(Change::Fails) { Err("on purpose".into()) } else { Ok(()) }
    }

    fn on_message(&mut self, _: &mut Context<u64>, more: u64) -> Result {
        self.total += more;
        Ok(())
    }

    fn save_checkpoint(&self, _: &Context<u64>) -> Result<Option<Vec<u8>>> {
        if self.change == Some(Change::CannotSave) && self.total > 0 {
            return Err("no \x1b[2J".into());
        }
        Ok(Some(postcard::to_stdvec(self)?))
    }

    fn restore_checkpoint(&mut self, _: &mut Context<u64>, saved: &[u8]) -> Result {
        *self = Self { change: self.change, ..postcard::from_bytes(saved)? };
        Ok(())
    }
}

pub fn builder() -> Builder {
    EventLoop::builder().record_serde::<Lines>()
}

pub fn recorder(folder: &Path) -> Builder {
    builder().flight_recorder_with(folder, &RecordOptions::new().size_limit(LIMIT as u64))
}

/// Two clients take turns with `lines`, each after the answer to the one before.
pub fn count(
    builder: Builder,
    loops: usize,
    change: Option<Change>,
    lines: &[(&'static str, usize)],
) -> Result<(), Error> {
    let mut group = builder.build_group(loops)?;
    let counters = group.each(move |_, event_loop| event_loop.spawn(Counter { change, ..Counter::default() }));
    let options = ListenOptions::new().deal_to(counters.iter().map(Handle::address));
    let lines = lines.to_vec();
    group.first().with(&counters[0], |_, cx| {
        let listener = cx.listen_with(any_port(), &options)?;
        let address = cx.listener_addr(listener)?;
        let speak = move || {
            let mut clients = [connect(address), connect(address)].map(io::BufReader::new);
            let lines = lines.into_iter().flat_map(|(line, count)| std::iter::repeat_n(line, count));
            for (line, turn) in lines.zip([0, 1].into_iter().cycle()) {
                clients[turn].get_mut().write_all(format!("{line}\n").as_bytes())?;
                io::BufRead::read_line(&mut clients[turn], &mut String::new())?;
            }
            io::Result::Ok(())
        };
        Ok::<_, Error>(drop((!cx.is_replay()).then(|| thread::spawn(speak))))
    })??;
    group.run()
}

const CRASH: [(&str, usize); 3] = [("hello", 3000), ("all", 2), ("crash", 1)];

#[test]
fn a_run_far_past_the_limit_replays_to_the_same_panic_with_its_open_connections() {
    for loops in [1, 2] {
        let folder = TempDir::new().unwrap();
        let failure = count(recorder(folder.path()), loops, None, &CRASH).unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Panic);
        let events: Vec<_> = Recording::open(&folder).unwrap().map(Result::unwrap).collect();
        assert!(events.iter().all(|event| event.name != "on_accept"), "the start is still there");
        assert!(events.iter().filter(|event| event.name == "on_read").count() > 100);
        assert!(events.is_sorted_by_key(|event| event.time));
        assert!(events.iter().any(|event| event.name == "panic" && event.text.contains("flight.rs")));

        let replayed = count(builder().replay(folder.path()), loops, None, &[]).unwrap_err();
        assert_eq!((replayed.kind(), replayed.to_string()), (failure.kind(), failure.to_string()));
        let error = count(builder().replay(folder.path()), loops + 1, None, &[]).unwrap_err();
        assert!(error.to_string().contains(&format!("its run had {loops} loops")), "{error}");
    }
}

#[test]
fn a_replay_notices_each_difference() {
    let folder = TempDir::new().unwrap();
    count(recorder(folder.path()), 1, None, &CRASH).unwrap_err();
    for (change, text) in [
        (Change::Fixed, "expected nothing, got `state_mut`"),
        (Change::OtherText, "expected a write of"),
        (Change::OtherTail, "got one that goes on differently"),
        (Change::OtherTag, "expected the tag"),
        (Change::OtherTimer, "expected `set_timer` with 99000000000, got `set_timer` with 9000000000"),
        (Change::OtherFile, "expected `write_file`"),
        (Change::OtherOperation, "expected `sync_folder`, got `remove`"),
        (Change::OtherPath, "and the new path of checksum"),
        (Change::NoPause, "expected `pause`"),
        (Change::Closes, "expected nothing, got a close"),
        (Change::Fails, "expected success, got"),
    ] {
        let error = count(builder().replay(folder.path()), 1, Some(change), &[]).unwrap_err();
        assert!(error.kind() == ErrorKind::ReplayDiffers && error.to_string().contains(text), "{change:?}: {error}");
    }
    let error = count(EventLoop::builder().replay(folder.path()), 1, None, &[]).unwrap_err();
    assert!(error.to_string().contains("flight::Lines, which needs an encoding"), "{error}");
}

#[test]
fn queries_for_a_log_line_are_no_difference() {
    for (recorded, replayed) in [(None, Some(Change::Logs)), (Some(Change::Logs), None)] {
        let folder = TempDir::new().unwrap();
        count(recorder(folder.path()), 1, recorded, &[("hello", 4), ("stop", 1)]).unwrap();
        count(builder().replay(folder.path()), 1, replayed, &[]).unwrap();
    }
}

#[test]
fn a_replay_that_skips_a_handler_which_failed_to_save_is_no_pass() {
    let folder = TempDir::new().unwrap();
    count(recorder(folder.path()), 1, Some(Change::CannotSave), &[("hello", 100), ("stop", 1)]).unwrap();
    let error = count(builder().replay(folder.path()), 1, None, &[]).unwrap_err();
    let text = error.to_string();
    assert!(
        error.kind() == ErrorKind::Truncated && text.contains("was not replayed") && text.contains(r"no \u{1b}"),
        "{text}"
    );
}

#[test]
fn a_crash_of_a_handler_which_failed_to_save_comes_with_the_reason_for_that() {
    let folder = TempDir::new().unwrap();
    count(recorder(folder.path()), 1, Some(Change::CannotSave), &CRASH).unwrap_err();
    let text = count(builder().replay(folder.path()), 1, None, &[]).unwrap_err().to_string();
    assert!(text.contains("failed in code that is not replayed") && text.contains(r"no \u{1b}"), "{text}");
}

#[test]
fn a_handler_that_is_dropped_with_a_replay_has_no_side_effect() {
    struct Farewell(Arc<Mutex<Option<bool>>>);
    impl Handler for Farewell {}
    impl Drop for Farewell {
        fn drop(&mut self) {
            *self.0.lock().unwrap() = Some(has_effects());
        }
    }
    fn has_effects() -> bool {
        maypole::side_effect(|| Err(Error::new(ErrorKind::Gone, "it has run"))).is_err()
    }
    let folder = TempDir::new().unwrap();
    count(recorder(folder.path()), 1, None, &[("stop", 1)]).unwrap();
    let had_effects = Arc::default();
    let mut event_loop = builder().replay(folder.path()).build().unwrap();
    event_loop.spawn(Farewell(Arc::clone(&had_effects)));
    drop(event_loop);
    assert_eq!((*had_effects.lock().unwrap(), has_effects()), (Some(false), true));
}

#[test]
fn a_crash_is_the_test_of_its_fix() {
    let folder = TempDir::new().unwrap();
    count(recorder(folder.path()), 1, None, &CRASH).unwrap_err();
    let last = Arc::new(Mutex::new((0, Vec::new())));
    let shared = last.clone();
    let on_write = move |stream, data: &[u8]| *shared.lock().unwrap() = (stream, data.to_vec());
    let options = ReplayOptions::new().check_output(false).on_write(on_write);
    let replay = |change| count(builder().replay_with(folder.path(), &options), 1, change, &[]);
    assert_eq!(replay(None).unwrap_err().kind(), ErrorKind::Panic);
    replay(Some(Change::Fixed)).unwrap();
    let crash = Recording::open(&folder).unwrap().map(Result::unwrap).find(|event| event.data == b"crash").unwrap();
    let (stream, answer) = last.lock().unwrap().clone();
    assert_eq!(Some(stream), crash.stream);
    assert!(answer.starts_with(b"1502 of "), "{}", answer.escape_ascii());
}

#[test]
fn a_group_is_recorded_to_one_file_from_its_start() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("run.rec");
    count(builder().record(&path), 2, None, &[("hello", 10), ("all", 2), ("stop", 1)]).unwrap();
    let mut recording = Recording::open(&path).unwrap();
    let reads = recording.by_ref().map(Result::unwrap).filter(|event| event.name == "on_read");
    assert_eq!(reads.map(|event| event.loop_index).collect::<Vec<_>>(), [0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0]);
    assert_eq!(recording.ending(), Ending::Finished);
    count(builder().replay(&path), 2, None, &[]).unwrap();

    // Wherever it is cut, it replays up to there. Wherever it is damaged, that is an error and no panic.
    let whole = std::fs::read(&path).unwrap();
    for place in (0..whole.len()).step_by(37) {
        std::fs::write(&path, &whole[..place]).unwrap();
        if let Err(error) = count(builder().replay(&path), 2, None, &[]) {
            assert!(place < 200, "{place}: {error}");
        }
        let mut damaged = whole.clone();
        damaged[place] ^= 0x55;
        std::fs::write(&path, damaged).unwrap();
        assert_eq!(count(builder().replay(&path), 2, None, &[]).unwrap_err().kind(), ErrorKind::Protocol);
    }

    std::fs::remove_file(&path).unwrap();
    let small = RecordOptions::new().size_limit(4096);
    count(builder().record_with(&path, &small), 2, None, &[("hello", 200), ("stop", 1)]).unwrap();
    assert!(path.metadata().unwrap().len() <= 4096);
    assert_eq!(count(builder().replay(&path), 2, None, &[]).unwrap_err().kind(), ErrorKind::Truncated);
}

#[test]
fn the_failure_of_a_handler_that_cannot_save_can_be_read_and_is_no_pass() {
    let folder = TempDir::new().unwrap();
    let fail = crate::replay_rig::answering(|cx, stream, data| {
        cx.write(stream, data);
        assert_ne!(data, b"six");
    });
    crate::replay_rig::run(recorder(folder.path()), fail.clone()).0.unwrap_err();
    let events = Recording::open(&folder).unwrap().map(Result::unwrap);
    let seen: Vec<_> =
        events.filter(|event| event.data == b"six" || event.name == "panic").map(|event| event.name).collect();
    assert_eq!(seen, ["on_read", "write", "panic"]);
    let (result, callbacks) = crate::replay_rig::run(builder().replay(folder.path()), fail);
    let error = result.unwrap_err();
    assert!(error.kind() == ErrorKind::Panic && error.to_string().contains("code that is not replayed"), "{error}");
    assert!(callbacks.is_empty());

    crate::replay_rig::run(recorder(folder.path()), crate::replay_rig::answering(crate::replay_rig::return_it))
        .0
        .unwrap();
    let error = crate::replay_rig::run(builder().replay(folder.path()), |_, _, _| Ok(())).0.unwrap_err();
    assert!(error.to_string().contains("nothing was replayed"), "{error}");
}

/// Counts to a limit by messages to itself, and fills a mailbox. A parent spawns one of its kind.
#[derive(Default, Serialize, Deserialize)]
struct Climber {
    is_parent: bool,
    height: u64,
    accepted: u64,
    child: Option<HandlerId>,
    full: Option<Address<()>>,
}

struct Narrow;

impl Handler for Narrow {
    fn mailbox_limit(&self) -> usize {
        3
    }
}

impl Handler for Climber {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        if self.is_parent {
            self.child = Some(cx.spawn(Self::default()).id());
        } else {
            self.full = Some(cx.spawn(Narrow).address());
            cx.defer(());
        }
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context, (): ()) -> Result {
        while self.full.as_ref().is_some_and(|full| full.send(()).is_ok()) {
            self.accepted += 1;
        }
        self.height += 1;
        cx.defer(());
        if self.height == 3000 { Err(format!("{} were accepted", self.accepted).into()) } else { Ok(()) }
    }

    fn on_child_stop(&mut self, _: &mut Context, child: HandlerId, result: Result<(), Error>) -> Result {
        assert_eq!(Some(child), self.child);
        Ok(result?)
    }

    fn save_checkpoint(&self, _: &Context) -> Result<Option<Vec<u8>>> {
        Ok(Some(serde_json::to_vec(self)?))
    }

    fn restore_checkpoint(&mut self, _: &mut Context, saved: &[u8]) -> Result {
        *self = serde_json::from_slice(saved)?;
        Ok(())
    }
}

#[test]
fn children_and_refused_messages_are_replayed() {
    let climb = |builder: Builder| {
        let mut event_loop = builder.build().unwrap();
        event_loop.spawn(Climber { is_parent: true, ..Climber::default() });
        event_loop.run().unwrap_err().to_string()
    };
    for limit in [LIMIT, 100 * MIB] {
        let folder = TempDir::new().unwrap();
        let failure =
            climb(builder().flight_recorder_with(folder.path(), &RecordOptions::new().size_limit(limit as u64)));
        let timeline = folder.path().join("timeline");
        let options = ReplayOptions::new().timeline(std::fs::File::create(&timeline).unwrap());
        // With the whole run, the parent spawns the child again.
        let replay = if limit == LIMIT { builder().replay_handler(Climber::default) } else { builder() };
        assert_eq!(climb(replay.replay_with(folder.path(), &options)), failure);
        let timeline = std::fs::read_to_string(timeline).unwrap();
        assert!(timeline.contains("Climber::on_message()\n") && !timeline.contains("Climber::on_message(), not"));
    }
}

#[test]
fn a_replay_that_skips_a_handler_which_nothing_has_spawned_is_no_pass() {
    let folder = TempDir::new().unwrap();
    let climb = |builder: Builder| {
        let mut event_loop = builder.build().unwrap();
        event_loop.spawn(Climber { is_parent: true, ..Climber::default() });
        event_loop.run()
    };
    climb(recorder(folder.path())).unwrap_err();
    // It ends before the parent's failure, which would hide the child's absence.
    let error = climb(builder().replay_with(folder.path(), &ReplayOptions::new().stop_at(10))).unwrap_err();
    assert!(error.to_string().contains("`Builder::replay_handler` can make one"), "{error}");
}

#[test]
fn what_a_host_changes_between_pumps_is_saved_again() {
    let folder = TempDir::new().unwrap();
    let set_up = |builder: Builder| {
        let mut event_loop = builder.build().unwrap();
        let climber = event_loop.spawn(Climber::default());
        (event_loop, climber)
    };
    let (mut event_loop, climber) = set_up(builder().flight_recorder(folder.path()));
    event_loop.pump(Duration::ZERO).unwrap();
    event_loop.with(&climber, |climber, _| climber.height = 2990).unwrap();
    let failure = std::iter::repeat_with(|| event_loop.pump(MS)).find_map(Result::err).unwrap();
    drop(event_loop);
    let replayed = set_up(builder().replay(folder.path())).0.pump(MS).unwrap_err();
    assert_eq!(replayed.to_string(), failure.to_string());
}

/// Sends until it is refused, and then calls this.
#[cfg(unix)]
struct Flooder(fn());

#[cfg(unix)]
impl Handler for Flooder {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        let narrow = cx.spawn(Narrow).address();
        if (0..10).any(|_| narrow.send(()).is_err()) {
            self.0();
        }
        Ok(())
    }

    fn save_checkpoint(&self, _: &Context) -> Result<Option<Vec<u8>>> {
        Ok(Some(Vec::new()))
    }

    fn restore_checkpoint(&mut self, _: &mut Context, _: &[u8]) -> Result {
        Ok(())
    }
}

#[cfg(unix)] // The test tells an abort by its signal.
#[test]
fn a_refused_message_that_leads_to_an_abort_is_refused_in_the_replay() {
    use std::os::unix::process::ExitStatusExt;
    const FOLDER: &str = "MAYPOLE_TEST_RECORDING";
    extern "C" fn cannot_unwind() {
        panic!("refused");
    }
    let flood = |builder: Builder, on_refusal: fn()| {
        let mut event_loop = builder.build().unwrap();
        event_loop.spawn(Flooder(on_refusal));
        event_loop.run()
    };
    let folder = TempDir::new().unwrap();
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command.env(FOLDER, folder.path()).env("RUST_BACKTRACE", "0").current_dir(&folder);
    let record = || drop(flood(recorder(std::env::var(FOLDER).unwrap().as_ref()), || cannot_unwind()));
    assert_eq!(in_process_of(command, record).signal(), Some(libc::SIGABRT));
    let failure = flood(builder().replay(folder.path()), || panic!("refused")).unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::Panic, "{failure}");
}
