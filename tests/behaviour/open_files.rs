//! Open files and folders, on the real disk. `sim/disks.rs` has their faults.

use crate::prelude::*;
use std::fs;
use tempfile::TempDir;

#[test]
fn operations_keep_their_order_and_a_replay_touches_no_file() {
    let folder = TempDir::new().unwrap();
    let run = |builder: Builder| {
        let results = Results::default();
        let mut event_loop = builder.build().unwrap();
        let probe = event_loop.spawn(Probe::new(ignore));
        let expected = event_loop.with(&probe, |_, cx| use_files(cx, folder.path(), &results).unwrap()).unwrap();
        while results.lock().unwrap().len() < expected.len() {
            event_loop.pump(Duration::MAX).unwrap();
            thread::sleep(MS);
        }
        results.lock().unwrap().sort();
        assert_eq!(*results.lock().unwrap(), expected);
        fs::remove_dir_all(folder.path().join("data"))
    };
    let recording = folder.path().join("run.rec");
    run(EventLoop::builder()).unwrap();
    run(EventLoop::builder().record(&recording)).unwrap();
    assert_eq!(run(EventLoop::builder().replay(&recording)).unwrap_err().kind(), io::ErrorKind::NotFound);
}

#[test]
fn appends_outlast_their_handler_and_come_before_those_of_its_restart() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("log");
    let mut event_loop = EventLoop::builder().job_threads(4).build().unwrap();
    let mut lives = 0;
    let shared = path.clone();
    event_loop.supervise(&Restart::new().limit(50).backoff(Duration::ZERO, Duration::ZERO), move || {
        lives += 1;
        let path = shared.clone();
        Probe::new(move |cx, event| {
            let Event::Start = event else { return Ok(()) };
            let file = cx.open_file(&path, Access::Write)?;
            for _ in 0..3 {
                cx.append(file, vec![lives; 500 * KIB])?;
            }
            if lives < 10 { Err("it fails at once".into()) } else { Ok(cx.stop()) }
        })
    });
    event_loop.run().unwrap();
    let content = fs::read(path).unwrap();
    assert!(content.len() == 15_000 * KIB && content.is_sorted());
}

#[test]
fn a_failed_write_fails_every_later_sync_or_else_the_run() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("log");
    fs::write(&path, "old").unwrap();
    let rig = Rig::new(ignore);
    let shared = path.clone();
    let file = rig.order(move |cx| cx.open_file(shared, Access::Read).unwrap());
    rig.order(move |cx| cx.append(file, "new").unwrap());
    let results = Results::default();
    for _ in 0..2 {
        let done = keep(&results);
        rig.order(move |cx| cx.sync_file(file, done).unwrap());
    }
    wait_until(|| results.lock().unwrap().len() == 2);
    assert!(results.lock().unwrap().iter().all(|result| result.starts_with("Err")));
    rig.order(|cx| cx.stop());
    rig.join().0.unwrap();

    let mut event_loop = EventLoop::new().unwrap();
    event_loop.spawn(Probe::new(move |cx, event| {
        let Event::Start = event else { return Ok(()) };
        let file = cx.open_file(path.join("below"), Access::Write)?;
        cx.stop();
        Ok(cx.append(file, "lost")?)
    }));
    assert!(event_loop.run().unwrap_err().to_string().starts_with("cannot open"));
}

#[test]
fn a_write_waits_for_its_folder_whatever_comes_between() {
    for _ in 0..20 {
        let folder = TempDir::new().unwrap();
        let root = folder.path().to_owned();
        let mut event_loop = EventLoop::builder().job_threads(4).build().unwrap();
        event_loop.spawn(Probe::new(move |cx, event| {
            let Event::Start = event else { return Ok(()) };
            let ignored = Results::default();
            cx.read_file(root.join("a/b/c/d/read"), 1, keep(&ignored))?;
            cx.create_folder(root.join("a/b/c/d"), keep(&ignored))?;
            let cancelled = cx.list_folder(root.join("a/b/c/d"), keep(&ignored))?;
            for name in ["a/b/c/d/read", "a/b/c/d/new", "a/b/above"] {
                cx.write_file(root.join(name), "data", keep(&ignored))?;
            }
            cx.cancel_task(cancelled);
            cx.rename(root.join("a"), root.join("z"), keep(&ignored))?;
            for data in ["1", "2"] {
                cx.write_file(root.join("z/b/above"), data, keep(&ignored))?;
                cx.sync_folder(root.join("z/b"), keep(&ignored))?;
            }
            Ok(cx.stop())
        }));
        event_loop.run().unwrap();
        let content = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!(["z/b/c/d/read", "z/b/c/d/new", "z/b/above"].map(content), ["data", "data", "2"]);
    }
}

#[cfg(unix)] // Windows has no limit on descriptors to run into.
#[test]
fn files_that_are_written_one_after_another_are_not_all_open_at_once() {
    let status = in_own_process(|| {
        rlimit::setrlimit(rlimit::Resource::NOFILE, 256, 256).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let (rig, place) = (Rig::new(ignore), folder.path().to_owned());
        rig.order(move |cx| {
            for number in 0..1500 {
                let file = cx.open_file(place.join(number.to_string()), Access::Write).unwrap();
                cx.append(file, "line").unwrap();
                cx.close_file(file);
            }
            cx.stop();
        });
        rig.join().0.unwrap();
        assert!((0..1500).all(|number| std::fs::read(folder.path().join(number.to_string())).unwrap() == b"line"));
    });
    assert!(status.success());
}

#[cfg(unix)]
#[test]
fn file_operations_wait_out_a_short_lack_of_descriptors() {
    let status = in_own_process(|| {
        rlimit::setrlimit(rlimit::Resource::NOFILE, 64, 64).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let [whole, log] = ["whole", "log"].map(|name| folder.path().join(name));
        let (rig, paths) = (Rig::new(ignore), [whole.clone(), log.clone()]);
        let hoard = rig.order(move |cx| {
            let hoard = take_all_descriptors();
            cx.write_file(&paths[0], "line", keep(&Results::default())).unwrap();
            let file = cx.open_file(&paths[1], Access::Write).unwrap();
            cx.append(file, "line").unwrap();
            hoard
        });
        rig.order_after(Some(50 * MS), move |cx| {
            drop(hoard);
            cx.stop();
        });
        rig.join().0.unwrap();
        assert_eq!([whole, log].map(|path| std::fs::read(path).unwrap()), [b"line"; 2].map(Vec::from));
    });
    assert!(status.success());
}

#[cfg(unix)]
#[test]
fn a_sync_that_has_found_no_descriptor_can_be_repeated() {
    let status = in_own_process(|| {
        rlimit::setrlimit(rlimit::Resource::NOFILE, 64, 64).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let (rig, path) = (Rig::new(ignore), folder.path().join("log"));
        let (report, outcomes) = std::sync::mpsc::channel();
        let opened = report.clone();
        let file = rig.order(move |cx| {
            let file = cx.open_file(path, Access::Write).unwrap();
            cx.read_at(file, 0, 0, move |read| order(move |_| opened.send(read.is_ok()).unwrap())).unwrap();
            file
        });
        assert!(outcomes.recv().unwrap());
        let sync = || {
            let report = report.clone();
            let done = move |synced: Result<(), Error>| order(move |_| report.send(synced.is_ok()).unwrap());
            rig.order(move |cx| cx.sync_file(file, done)).unwrap();
            outcomes.recv().unwrap()
        };
        let hoard = take_all_descriptors();
        assert!(!sync());
        drop(hoard);
        assert!(sync());
    });
    assert!(status.success());
}

#[test]
fn a_file_that_has_lost_a_write_says_so_while_it_is_open_and_refuses_more() {
    let status = in_own_process(|| {
        let (warnings, folder) = (Warnings::record(), tempfile::tempdir().unwrap());
        let mut event_loop = EventLoop::new().unwrap();
        let probe = event_loop.spawn(Probe::new(ignore));
        let open = |cx: &mut Cx| cx.open_file(folder.path().join("no/folder"), Access::Write).unwrap();
        let file = event_loop.with(&probe, |_, cx| open(cx)).unwrap();
        event_loop.with(&probe, |_, cx| cx.append(file, "lost").unwrap()).unwrap();
        wait_until(|| event_loop.pump(MS).is_ok() && warnings.text().contains("takes no more writes"));
        let write = |cx: &mut Cx| [cx.append(file, "x"), cx.write_at(file, 0, "x"), cx.truncate(file, 0)];
        for refusal in event_loop.with(&probe, |_, cx| write(cx)).unwrap() {
            assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Io(io::ErrorKind::NotFound));
        }
        event_loop.with(&probe, |_, cx| cx.stop()).unwrap();
        assert!(event_loop.run().unwrap_err().to_string().starts_with("cannot open"));
    });
    assert!(status.success());
}

#[test]
fn a_loss_is_logged_while_the_loop_runs_and_so_are_the_writes_of_a_dropped_loop() {
    let status = in_own_process(|| {
        let (warnings, folder) = (Warnings::record(), tempfile::tempdir().unwrap());
        let mut event_loop = EventLoop::new().unwrap();
        let probe = event_loop.spawn(Probe::new(ignore));
        let append = |cx: &mut Cx, name: &str| {
            let file = cx.open_file(folder.path().join(name), Access::Write).unwrap();
            cx.append(file, "line").map(|()| cx.close_file(file)).unwrap()
        };
        event_loop.with(&probe, |_, cx| append(cx, "no/folder")).unwrap();
        wait_until(|| event_loop.pump(MS).is_ok() && warnings.text().contains("folder"));
        event_loop.with(&probe, |_, cx| append(cx, "late")).unwrap();
        drop(event_loop);
        assert!(warnings.text().contains("late"));
    });
    assert!(status.success());
}

#[cfg(unix)] // Windows has no FIFOs.
#[test]
fn appends_to_a_fifo_need_its_reader_and_a_device_can_be_synced() {
    let folder = TempDir::new().unwrap();
    let fifo = folder.path().join("fifo");
    assert!(std::process::Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    let rig = Rig::new(ignore);
    let log = |path: std::path::PathBuf, len| {
        let (sender, result) = mpsc::channel();
        rig.order(move |cx| {
            let file = cx.open_file(path, Access::Write).unwrap();
            cx.append(file, vec![b'x'; len]).unwrap();
            cx.sync_file(file, move |synced| order(move |_| sender.send(synced).unwrap())).unwrap();
            cx.close_file(file);
        });
        move || result.recv_timeout(PATIENCE).unwrap().map_err(|error| error.kind())
    };
    assert_eq!(log("/dev/null".into(), 5)(), Ok(()));

    let synced = log(fifo.clone(), 5);
    rig.assert_quiet();
    assert_eq!(fs::read(&fifo).unwrap(), b"xxxxx");
    assert_eq!(synced(), Ok(()));

    let synced = log(fifo.clone(), 10 * MIB);
    fs::File::open(&fifo).unwrap().read_exact(&mut [0]).unwrap();
    assert_eq!(synced(), Err(ErrorKind::Io(io::ErrorKind::BrokenPipe)));
}
