//! What a flight recorder keeps in its folder.

use crate::flight::{LIMIT, builder, count, recorder};
use crate::prelude::*;
use maypole::recording::{Ending, Recording};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tempfile::TempDir;

fn size_of(folder: &Path) -> u64 {
    folder.read_dir().unwrap().filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len())).sum()
}

#[test]
fn the_folder_keeps_to_its_limit_and_to_the_end_of_the_run_before() {
    let parent = TempDir::new().unwrap();
    let folder = parent.path().join("new/flight");
    let failure = count(recorder(&folder), 2, None, &[("hello", 2000), ("crash", 1)]).unwrap_err();
    #[cfg(unix)]
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).chain([folder.clone()]) {
        assert_eq!(std::os::unix::fs::PermissionsExt::mode(&path.metadata().unwrap().permissions()) & 0o77, 0);
    }
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                assert!(size_of(&folder) <= LIMIT as u64);
                thread::sleep(MS);
            }
        });
        let ran = count(recorder(&folder), 2, None, &[("hello", 4000), ("stop", 1)]);
        is_done.store(true, Relaxed);
        ran.unwrap();
    });
    assert!(size_of(&folder) > LIMIT as u64 / 4);
    let replay = |age| count(builder().replay_with(&folder, &ReplayOptions::new().run(age)), 2, None, &[]);
    replay(0).unwrap();
    assert_eq!(replay(1).unwrap_err().to_string(), failure.to_string());
    assert!(replay(2).unwrap_err().to_string().ends_with("it has no run 2, only runs 0 to 1"));
}

#[test]
fn a_folder_has_one_recorder_and_keeps_its_other_files() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("run-1.rec"), vec![0; 2 * LIMIT]).unwrap();
    let first = recorder(folder.path()).build().unwrap();
    let error = recorder(folder.path()).build().unwrap_err();
    assert!(error.to_string().ends_with("another flight recorder is using it"), "{error}");
    drop(first);
    // Another test's child has a copy of the lock between its fork and its exec.
    wait_until(|| recorder(folder.path()).build().is_ok());
    assert!(folder.path().join("run-1.rec").exists());
    let error = recorder(folder.path()).build_group(3).unwrap_err();
    assert!(error.to_string().ends_with("its limit is 65536 bytes, and each loop needs 32768"), "{error}");
}

struct Sink;

impl Handler<Vec<u8>> for Sink {
    fn save_checkpoint(&self, _: &Context<Vec<u8>>) -> Result<Option<Vec<u8>>> {
        Ok(Some(Vec::new()))
    }
}

#[test]
fn a_recorder_that_has_stopped_says_so_and_goes_on() {
    let folder = TempDir::new().unwrap();
    let set_up = |builder: Builder| {
        let mut event_loop = builder.build().unwrap();
        let sink = event_loop.spawn(Sink).address();
        (event_loop, sink)
    };
    let replay = || set_up(builder().replay(folder.path())).0.run();
    let (mut event_loop, sink) = set_up(recorder(folder.path()));
    let mut feed = |message: Option<Vec<u8>>| {
        message.map(|message| sink.send(message)).transpose().unwrap();
        while event_loop.pump(MS).unwrap() == Status::Busy {}
        event_loop.stats().has_recording_stopped
    };
    let ending = || {
        let mut recording = Recording::open(&folder).ok()?;
        recording.by_ref().for_each(drop);
        Some(recording.ending())
    };
    assert!(!feed(Some(b"before".into())));
    wait_until(|| ending().is_some());
    feed(Some(pattern(2 * LIMIT)));
    wait_until(|| matches!(ending(), Some(Ending::Stopped(reason)) if reason.contains("too large")));
    assert_eq!(replay().unwrap_err().kind(), ErrorKind::Truncated);
    assert!(feed(None));
    wait_until(|| !feed(Some(b"after".into())));
    drop(event_loop);

    let events = Recording::open(&folder).unwrap().map(Result::unwrap);
    let seen: Vec<_> = events.map(|event| format!("{} {}", event.name, event.data.escape_ascii())).collect();
    assert_eq!(seen, ["on_start ", "on_message before", "stopped ", "on_message after"]);
    assert_ne!(ending(), Some(Ending::Finished));

    // The replay begins after the gap, and keeps the numbers.
    let timeline = tempfile::NamedTempFile::new().unwrap();
    let options = ReplayOptions::new().timeline(timeline.reopen().unwrap());
    set_up(builder().replay_with(folder.path(), &options)).0.run().unwrap();
    let last = Recording::open(&folder).unwrap().last().unwrap().unwrap();
    assert_eq!(fs::read_to_string(timeline).unwrap(), format!("{last}\n"));
    let mut stopped_early = set_up(builder().replay_with(folder.path(), &ReplayOptions::new().stop_at(1))).0;
    assert_eq!(stopped_early.run().unwrap_err().kind(), ErrorKind::Truncated);
}

/// Its files, in order.
fn recorded_run(folder: &TempDir, loops: usize) -> Vec<PathBuf> {
    count(recorder(folder.path()), loops, None, &[("hello", 2000), ("stop", 1)]).unwrap();
    let paths = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut files = Vec::from_iter(paths.filter(|path| path.extension().is_some()));
    files.sort();
    files
}

fn ending_of(folder: &TempDir) -> Result<Ending, Error> {
    let mut recording = Recording::open(folder)?;
    recording.by_ref().try_for_each(|event| event.map(drop))?;
    Ok(recording.ending())
}

#[test]
fn a_file_that_is_cut_damaged_or_missing_in_the_middle_is_noticed() {
    let folder = TempDir::new().unwrap();
    let files = recorded_run(&folder, 1);
    let [middle, next] = [1, 2].map(|place| files[place].file_name().unwrap().to_str().unwrap());
    let replay = || count(builder().replay(folder.path()), 1, None, &[]);
    let whole = fs::read(&files[1]).unwrap();
    for len in [22, 40, whole.len() / 2, whole.len() - 1] {
        fs::write(&files[1], &whole[..len]).unwrap();
        assert_ne!(ending_of(&folder).unwrap(), Ending::Finished, "{len}");
        let error = replay().unwrap_err();
        assert!(error.kind() == ErrorKind::Truncated && error.to_string().contains(next), "{len}: {error}");
    }
    fs::write(&files[1], [&whole[..100], b"XXXX", &whole[104..]].concat()).unwrap();
    assert!(ending_of(&folder).unwrap_err().to_string().contains(middle));

    fs::remove_file(&files[1]).unwrap();
    assert_ne!(ending_of(&folder).unwrap(), Ending::Finished);
    replay().unwrap();
}

fn is_of_loop(path: &Path, index: usize) -> bool {
    path.to_string_lossy().contains(&format!(".loop-{index}."))
}

#[test]
fn a_run_that_lacks_the_files_of_a_loop_is_no_pass_however_it_ended() {
    for (missing, is_killed) in [(0, false), (0, true), (1, false), (1, true)] {
        let folder = TempDir::new().unwrap();
        let (gone, kept): (Vec<_>, Vec<_>) =
            recorded_run(&folder, 2).into_iter().partition(|path| is_of_loop(path, missing));
        gone.iter().for_each(|path| fs::remove_file(path).unwrap());
        let newest = kept.last().unwrap();
        if is_killed {
            let whole = fs::read(newest).unwrap();
            fs::write(newest, &whole[..whole.len() - 1]).unwrap();
        }
        for path in [folder.path(), newest] {
            let mut recording = Recording::open(path).unwrap();
            recording.by_ref().for_each(drop);
            assert_eq!(recording.ending(), Ending::Stopped(format!("the files of loop {missing} are missing")));
            assert_eq!(count(builder().replay(path), 2, None, &[]).unwrap_err().kind(), ErrorKind::Truncated);
        }
    }
}

#[test]
fn a_loop_without_handlers_is_not_missing_from_a_run_that_goes_on() {
    let folder = TempDir::new().unwrap();
    let mut group = recorder(folder.path()).build_group(2).unwrap();
    group.first().spawn(Sink);
    let shutdown = group.first().shutdown_handle();
    thread::scope(|scope| {
        scope.spawn(|| {
            let has_started = || Recording::open(&folder).is_ok_and(|mut events| events.next().is_some());
            let is_cut = || has_started() && ending_of(&folder).is_ok_and(|ending| ending == Ending::Cut);
            let waited = std::panic::catch_unwind(|| wait_until(is_cut));
            shutdown.shutdown();
            waited.unwrap();
        });
        group.run().unwrap();
    });
}

#[test]
fn a_file_of_another_run_is_named() {
    for loop_index in [0, 1] {
        let [folder, other] = [(); 2].map(|()| TempDir::new().unwrap());
        let own = recorded_run(&folder, 2);
        let foreign = recorded_run(&other, 2).into_iter().find(|path| is_of_loop(path, loop_index)).unwrap();
        // Once as a loop's newest file, and once as its only one.
        let name = format!("run-000001.loop-{loop_index}.999999.rec");
        fs::copy(foreign, folder.path().join(&name)).unwrap();
        own.iter().filter(|path| is_of_loop(path, 1) && loop_index == 1).try_for_each(fs::remove_file).unwrap();
        for result in [ending_of(&folder).map(drop), count(builder().replay(folder.path()), 2, None, &[])] {
            let error = result.unwrap_err().to_string();
            assert!(error.contains(&format!("{name} and the file before it are of different runs")), "{error}");
        }
    }
}

#[test]
fn each_loop_says_where_its_oldest_file_begins() {
    let folder = TempDir::new().unwrap();
    recorded_run(&folder, 2);
    for index in [0, 1] {
        let mut events =
            Recording::open(&folder).unwrap().map(Result::unwrap).filter(|event| event.loop_index == index);
        assert_eq!(events.next().unwrap().name, "begins");
        assert!(events.all(|event| event.name != "begins"));
    }
}

#[test]
fn data_that_repeats_makes_no_more_files() {
    let folder = TempDir::new().unwrap();
    let mut event_loop = recorder(folder.path()).build().unwrap();
    let sink = event_loop.spawn(Sink).address();
    (0..50).for_each(|_| sink.send(pattern(KIB)).unwrap());
    event_loop.pump(Duration::MAX).unwrap();
    drop(event_loop);
    // With the lock. A block that ends early has to hold the data again.
    assert!(folder.path().read_dir().unwrap().count() <= 3);
}

#[cfg(target_os = "linux")] // Only root can make a folder that the test then does not own.
#[test]
fn an_empty_folder_of_another_owner_will_do() {
    let folder = TempDir::new().unwrap();
    let status = in_own_process(|| {
        fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
        become_unprivileged();
        count(recorder(folder.path()), 1, None, &[("stop", 1)]).unwrap();
        folder.path().read_dir().unwrap().for_each(|entry| fs::remove_file(entry.unwrap().path()).unwrap());
    });
    assert!(status.success());
}

/// Saves this many bytes, and stops at once.
struct Brief(usize);

impl Handler for Brief {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        Ok(cx.stop())
    }

    fn save_checkpoint(&self, _: &Context) -> Result<Option<Vec<u8>>> {
        Ok(Some(std::iter::repeat_with(|| fastrand::u8(..)).take(self.0).collect()))
    }
}

#[test]
fn short_lived_handlers_do_not_put_off_checkpoints() {
    let folder = TempDir::new().unwrap();
    let mut event_loop = recorder(folder.path()).build().unwrap();
    event_loop.spawn(Sink);
    for _ in 0..200 {
        event_loop.spawn(Brief(KIB));
        event_loop.pump(MS).unwrap();
    }
    drop(event_loop);
    let mut recording = Recording::open(&folder).unwrap();
    assert!(recording.by_ref().map(Result::unwrap).all(|event| event.name != "stopped"));
    assert_eq!(recording.ending(), Ending::Finished);
}

#[test]
fn one_handler_of_a_large_group_may_save_half_of_the_whole_write_buffer() {
    struct Large;
    impl Handler for Large {
        fn on_start(&mut self, cx: &mut Context) -> Result {
            Ok(cx.stop())
        }

        fn save_checkpoint(&self, _: &Context) -> Result<Option<Vec<u8>>> {
            Ok(Some(vec![0; 3 * MIB]))
        }

        fn restore_checkpoint(&mut self, _: &mut Context, saved: &[u8]) -> Result {
            Ok(assert_eq!(saved.len(), 3 * MIB))
        }
    }
    let folder = TempDir::new().unwrap();
    let options = RecordOptions::new().buffer_limit(8 * MIB);
    for builder in [builder().flight_recorder_with(folder.path(), &options), builder().replay(folder.path())] {
        let mut group = builder.build_group(4).unwrap();
        group.first().spawn(Large);
        group.run().unwrap();
    }
}

/// It panics at an empty message.
struct Room(Vec<u8>);

impl Handler<Vec<u8>> for Room {
    fn on_message(&mut self, _: &mut Context<Vec<u8>>, message: Vec<u8>) -> Result {
        Ok(assert!(!message.is_empty(), "the crash"))
    }

    fn save_checkpoint(&self, _: &Context<Vec<u8>>) -> Result<Option<Vec<u8>>> {
        Ok(Some(self.0.clone()))
    }

    fn restore_checkpoint(&mut self, _: &mut Context<Vec<u8>>, saved: &[u8]) -> Result {
        Ok(assert!(saved == self.0))
    }
}

#[test]
fn states_that_together_exceed_the_write_buffer_or_the_folder_do_not_cost_the_crash() {
    let small_buffer = RecordOptions::new().buffer_limit(MIB);
    let small_folder = RecordOptions::new().size_limit(MIB as u64);
    for (options, state) in [(small_buffer, 400 * KIB), (small_folder, 20 * KIB)] {
        let folder = TempDir::new().unwrap();
        let run = |builder: Builder| {
            let mut event_loop = builder.build().unwrap();
            let rooms = Vec::from_iter((0..100).map(|byte| event_loop.spawn(Room(vec![byte; state]))));
            let crashing = event_loop.spawn(Room(Vec::new())).address();
            let mut crash = || {
                while event_loop.pump(MS)? == Status::Busy {}
                // A handler saves again after the host has had it.
                for room in &rooms {
                    event_loop.with(room, |_, _| ())?;
                    room.address().send(b"hello".into()).unwrap();
                }
                crashing.send(Vec::new()).unwrap();
                event_loop.run()
            };
            crash().unwrap_err().to_string()
        };
        let failure = run(builder().flight_recorder_with(folder.path(), &options));
        assert_eq!(run(builder().replay(folder.path())), failure);
    }
}
