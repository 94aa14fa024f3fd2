//! The order of operations on files and folders, and which of them run together.

use crate::disks::{cut_power, on_server, outcomes, texts, with_server};
use crate::prelude::*;

#[test]
fn syncs_that_wait_together_are_made_once() {
    let mut sim = with_server(1);
    let results = Results::default();
    on_server(&mut sim, |cx| {
        let file = cx.open_file("log", Access::Write)?;
        (0..100).try_for_each(|_| {
            Ok(cx.append(file, "entry").and_then(|()| cx.sync_file(file, keep(&results))).map(drop)?)
        })
    });
    sim.run_until_quiet().unwrap();
    sim.crash("server");
    assert_eq!((results.lock().unwrap().len(), sim.read_file("server", "log").unwrap().len()), (100, 500));
    assert_eq!(sim.timeline().to_string().matches("disk: sync /log").count(), 1);
}

#[test]
fn whole_files_keep_their_order_with_their_paths_and_their_folders_operations() {
    for seed in 0..100 {
        let mut sim = with_server(seed);
        let results = Results::default();
        on_server(&mut sim, |cx| {
            let ignored = Results::default();
            cx.read_file("old", 100, keep(&results))?;
            cx.write_file("old", "new", keep(&ignored))?;
            cx.write_file("folder/file", "moved", keep(&ignored))?;
            cx.list_folder("folder", keep(&results))?;
            Ok(cx.rename("folder", "other", keep(&ignored))?)
        });
        on_server(&mut sim, |cx| {
            for data in ["1", "2", "3", "4"] {
                cx.write_file("unawaited", data, |_| unreachable!())?;
            }
            Ok(cx.stop())
        });
        sim.run_until_quiet().unwrap();
        results.lock().unwrap().sort();
        assert_eq!(*results.lock().unwrap(), [r#"Ok(["file"])"#.into(), format!("Ok({:?})", b"synced")]);
        assert_eq!(sim.read_file("server", "other/file").unwrap(), b"moved");
        assert_eq!(sim.read_file("server", "unawaited").unwrap(), b"4");
    }
}

#[test]
fn reads_of_one_file_run_together_after_a_write_too() {
    let mut sim = with_server(1);
    sim.set_faults(Faults::none().job_time(SECOND..=SECOND));
    let results = Results::default();
    on_server(&mut sim, |cx| {
        cx.write_file("old", [7], keep(&Results::default()))?;
        (0..8).try_for_each(|_| Ok(cx.read_file("old", 100, keep(&results)).map(drop)?))
    });
    sim.run_for(2 * SECOND + 100 * MS).unwrap();
    assert_eq!(*results.lock().unwrap(), ["Ok([7])"; 8]);
}

fn sorted(results: &Results) -> Vec<String> {
    let mut results = results.lock().unwrap().clone();
    results.sort();
    results
}

#[test]
fn an_open_file_follows_its_folder_and_stays_when_a_rename_fails() {
    let whole = format!("Ok({:?})", b"one two");
    for seed in 0..100 {
        let mut sim = with_server(seed);
        let results = Results::default();
        let ignored = Results::default();
        let file = on_server(&mut sim, |cx| {
            cx.create_folder("draft/part", keep(&ignored))?;
            let file = cx.open_file("draft/part/log", Access::Write)?;
            cx.append(file, "one")?;
            cx.rename("draft", "done", keep(&results))?;
            cx.rename("done/part/log", "old/below", keep(&results))?;
            cx.append(file, " two")?;
            cx.sync_file(file, keep(&results))?;
            cx.read_file("done/part/log", 100, keep(&results))?;
            cx.write_file("done/part/other", "beside", keep(&results))?;
            Ok(file)
        });
        sim.run_until_quiet().unwrap();
        assert_eq!(sorted(&results), ["Err(Io(NotADirectory))", "Ok(())", "Ok(())", "Ok(())", &whole], "seed {seed}");
        let results = Results::default();
        on_server(&mut sim, |cx| {
            cx.truncate(file, 1)?;
            cx.append(file, "ne two")?;
            Ok(cx.read_file("done/part/log", 100, keep(&results))?)
        });
        sim.run_until_quiet().unwrap();
        assert_eq!(sorted(&results), [whole.as_str()], "seed {seed}");
    }
}

#[test]
fn a_file_that_has_been_removed_with_its_folder_still_syncs() {
    let mut sim = with_server(1);
    let results = Results::default();
    on_server(&mut sim, |cx| {
        cx.create_folder("scratch", keep(&results))?;
        let file = cx.open_file("scratch/spill", Access::Write)?;
        cx.remove("scratch/spill", keep(&results))?;
        cx.remove("scratch", keep(&results))?;
        Ok(cx.sync_file(file, keep(&results))?)
    });
    sim.run_until_quiet().unwrap();
    assert_eq!(sorted(&results), ["Ok(())"; 4]);
}

#[test]
fn the_changes_of_a_handler_that_has_stopped_are_made_or_fail_the_run() {
    fn rename_durably(cx: &mut Cx) -> Result {
        cx.rename("old", "new", |_| unreachable!())?;
        cx.sync_folder("/", |_| unreachable!())?;
        Ok(cx.stop())
    }
    assert_eq!(outcomes("new", cut_power, rename_durably), texts(&[Some("synced")]));

    let failure = |change: fn(&mut Cx) -> Result<TaskId, Error>| {
        let mut sim = with_server(1);
        on_server(&mut sim, |cx| Ok(change(cx).map(|_| cx.stop())?));
        sim.run_until_quiet().err().map(|error| error.to_string()).unwrap_or_default()
    };
    assert!(failure(|cx| cx.rename("missing", "new", |_| unreachable!())).contains(r#"rename "missing" to "/new""#));
    assert!(failure(|cx| cx.create_folder("old/below", |_| unreachable!())).contains("cannot create the folder"));
    assert!(failure(|cx| cx.sync_folder("missing", |_| unreachable!())).contains("cannot sync the folder"));
    assert!(failure(|cx| cx.remove("/", |_| unreachable!())).contains("cannot remove"));
    assert_eq!(failure(|cx| cx.remove("missing", |_| unreachable!())), "");
}

#[test]
fn files_in_a_folder_that_is_being_made_are_written_side_by_side() {
    let orders = (0..20).map(|seed| {
        let mut sim = with_server(seed);
        let order = Results::default();
        on_server(&mut sim, |cx| {
            cx.create_folder("new", keep(&Results::default()))?;
            ["new/a", "new/b"].into_iter().try_for_each(|path| {
                let keep = keep(&order);
                Ok(cx.write_file(path, "data", move |written| keep(written.map(|()| path))).map(drop)?)
            })
        });
        sim.run_until_quiet().unwrap();
        order.lock().unwrap().concat()
    });
    assert_eq!(Vec::from_iter(BTreeSet::from_iter(orders)), [r#"Ok("new/a")Ok("new/b")"#, r#"Ok("new/b")Ok("new/a")"#]);
}

/// The results of up to 30 random operations on a few paths, and what the files then hold.
fn random_operations(seed: u64, waits_for_each: bool) -> (Vec<String>, Vec<Option<Vec<u8>>>) {
    const FOLDERS: [&str; 5] = ["a", "b", "a/x", "b/x", "a/y"];
    const FILES: [&str; 5] = ["a/f", "a/g", "b/f", "a/x/f", "b/x/f"];
    let mut random = fastrand::Rng::with_seed(seed);
    let mut sim = with_server(seed);
    let probe = sim.with("server", |event_loop| event_loop.spawn(Probe::new(ignore))).unwrap();
    let results: [Results; 30] = std::array::from_fn(|_| Results::default());
    let mut open = None;
    for (step, results) in results.iter().enumerate() {
        let [file, folder] = [FILES, FOLDERS].map(|paths| paths[random.usize(..5)]);
        let (path, other) = if random.bool() { (file, FILES) } else { (folder, FOLDERS) };
        let other = other[random.usize(..5)];
        let operate = |_: &mut _, cx: &mut Cx| match (random.u8(..9), open) {
            (0, _) => cx.write_file(file, step.to_string(), keep(results)).map(drop),
            (1, _) => cx.read_file(file, 1000, keep(results)).map(drop),
            (2 | 3, _) => cx.rename(path, other, keep(results)).map(drop),
            (4, _) => cx.remove(path, keep(results)).map(drop),
            (5, _) => cx.create_folder(folder, keep(results)).map(drop),
            (6, _) => cx.list_folder(folder, keep(results)).map(drop),
            (_, None) => cx.open_file(file, Access::Write).map(|file| open = Some(file)),
            (_, Some(file)) => {
                cx.append(file, step.to_string()).and_then(|()| cx.sync_file(file, keep(results))).map(drop)
            }
        };
        sim.with("server", |event_loop| event_loop.with(&probe, operate)).unwrap().unwrap().unwrap();
        if waits_for_each {
            sim.run_until_quiet().unwrap();
        }
    }
    sim.run_until_quiet().unwrap();
    let results = results.iter().map(|results| results.lock().unwrap().concat());
    (results.collect(), FILES.iter().map(|path| sim.read_file("server", path)).collect())
}

#[test]
fn operations_that_are_started_together_end_as_they_do_one_by_one() {
    for seed in 0..300 {
        assert_eq!(random_operations(seed, false), random_operations(seed, true), "seed {seed}");
    }
}

#[test]
fn a_write_that_is_cancelled_too_late_is_not_overtaken() {
    let left = outcomes(
        "upload",
        |sim| sim.run_for(SECOND).unwrap(),
        |cx| {
            let ignored = Results::default();
            let write = cx.write_file("upload", "half", keep(&ignored))?;
            let keep_ignored = keep(&ignored);
            cx.send_after(
                MS,
                order(move |cx| {
                    cx.cancel_task(write);
                    cx.remove("upload", keep_ignored).unwrap();
                }),
            );
            Ok(())
        },
    );
    assert_eq!(left, texts(&[None]));
}
