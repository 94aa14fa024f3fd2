//! Each host's disk, and its faults.

use crate::prelude::*;
use std::path::Path;

/// Runs `code` in a probe of the host `server`.
fn on_server<T>(sim: &mut Sim, code: impl FnOnce(&mut Cx) -> Result<T>) -> T {
    let run = |event_loop: &mut EventLoop| {
        let probe = event_loop.spawn(Probe::new(ignore));
        event_loop.with(&probe, |_, cx| code(cx)).unwrap().unwrap()
    };
    sim.with("server", run).unwrap()
}

fn with_server(seed: u64) -> Sim {
    let mut sim = Sim::new(seed);
    sim.write_file("server", "old", "synced");
    sim.host("server", |_| ());
    sim
}

#[test]
fn files_behave_as_on_the_real_disk_and_each_host_has_its_own() {
    for seed in 0..50 {
        let mut sim = with_server(seed);
        sim.host("other", |_| ());
        let results = Results::default();
        let expected = on_server(&mut sim, |cx| use_files(cx, Path::new("no/such/folder"), &results));
        sim.run_until_quiet().unwrap();
        results.lock().unwrap().sort();
        assert_eq!(*results.lock().unwrap(), expected);
        assert_eq!(sim.read_file("server", "/no/such/../such/folder/data/log").unwrap(), b"ONE two three");
        assert!(sim.read_file("other", "old").is_none() && !Path::new("no").exists());
    }
}

#[test]
fn a_report_shows_failed_operations_and_handlers_however_early_they_were() {
    let test = |sim: &mut Sim, fault| -> Result {
        sim.set_strict(false);
        sim.host("server", |_| ());
        add_probe(sim, "ticker", |cx, _| {
            cx.set_timer(10 * MS);
            None
        });
        sim.inject(fault, 10 * SECOND);
        sim.run_for(SECOND)?;
        on_server(sim, |cx| Ok(cx.open_file("log", Access::Write)?));
        sim.run_for(SECOND)?;
        on_server(sim, |cx| Ok(cx.spawn(Probe::new(|_, _| Err("the first sign".into())))));
        sim.run_for(SECOND)?;
        Err("much later".into())
    };
    for (fault, sign) in [(Fault::DiskErrors("server"), " fails\n"), (Fault::FullDisk("server"), " finds no room\n")] {
        let Err(failure) = explore(0..2, |sim| test(sim, fault)) else { panic!("it has passed") };
        let report = failure.to_string();
        assert!(report.contains(sign) && report.contains("the first sign"), "{report}");
    }
}

/// What the file is left with, over many seeds.
fn outcomes(path: &str, end: fn(&mut Sim), code: fn(&mut Cx) -> Result) -> BTreeSet<Option<Vec<u8>>> {
    let outcome = |seed| {
        let mut sim = with_server(seed);
        on_server(&mut sim, code);
        end(&mut sim);
        sim.read_file("server", path)
    };
    (0..200).map(outcome).collect()
}

fn cut_power(sim: &mut Sim) {
    sim.run_until_quiet().unwrap();
    sim.crash("server");
}

fn texts(texts: &[Option<&str>]) -> BTreeSet<Option<Vec<u8>>> {
    texts.iter().map(|text| text.map(Into::into)).collect()
}

#[test]
fn a_power_cut_loses_or_tears_what_was_not_synced_and_a_kill_does_not() {
    fn append(cx: &mut Cx) -> Result {
        let file = cx.open_file("old", Access::Write)?;
        cx.append(file, " 1")?;
        cx.sync_file(file, keep(&Results::default()))?;
        cx.read_at(file, 0, 0, keep(&Results::default()))?;
        Ok(cx.append(file, " 2")?)
    }
    assert_eq!(outcomes("old", cut_power, append), texts(&[Some("synced 1"), Some("synced 1 "), Some("synced 1 2")]));
    let kill = |sim: &mut Sim| sim.run_until_quiet().map(|()| sim.inject(Fault::Kill("server"), SECOND)).unwrap();
    assert_eq!(outcomes("old", kill, append), texts(&[Some("synced 1 2")]));
    let cut_early = |sim: &mut Sim| sim.run_for(8 * MS).map(|()| sim.crash("server")).unwrap();
    assert!(outcomes("old", cut_early, append).is_superset(&texts(&[Some("synced"), Some("synced ")])));

    let sectors = outcomes("old", cut_power, |cx| {
        let file = cx.open_file("old", Access::Write)?;
        Ok(cx.write_at(file, 512, [1; 1024])?)
    });
    assert!(
        sectors.into_iter().flatten().any(|content| content.len() == 1536 && content[512] == 0 && content[1024] == 1)
    );
}

#[test]
fn a_name_survives_a_power_cut_only_once_it_is_synced() {
    fn rename(cx: &mut Cx) -> Result {
        Ok(cx.rename("old", "new", keep(&Results::default())).map(drop)?)
    }
    assert_eq!(outcomes("new", cut_power, rename), texts(&[None, Some("synced")]));
    let synced =
        |cx: &mut Cx| rename(cx).and_then(|()| Ok(cx.sync_folder(".", keep(&Results::default())).map(drop)?));
    assert_eq!(outcomes("new", cut_power, synced), texts(&[Some("synced")]));
    assert_eq!(outcomes("old", cut_power, synced), texts(&[None]));
    let made = |cx: &mut Cx| Ok(cx.open_file("new", Access::Write).map(drop)?);
    assert_eq!(outcomes("new", cut_power, made), texts(&[None, Some("")]));
    let made_and_synced = |cx: &mut Cx| {
        let file = cx.open_file("new", Access::Write)?;
        Ok(cx.sync_file(file, keep(&Results::default())).map(drop)?)
    };
    assert_eq!(outcomes("new", cut_power, made_and_synced), texts(&[Some("")]));
}

#[test]
fn a_disk_stalls_fails_and_fills() {
    for (fault, result, least) in [
        (Fault::SlowDisk("server"), "Ok(())", SECOND),
        (Fault::DiskErrors("server"), "Err(Io(Other))", Duration::ZERO),
        (Fault::FullDisk("server"), "Err(Io(StorageFull))", Duration::ZERO),
    ] {
        let mut sim = with_server(1);
        let results = Results::default();
        sim.inject(fault, SECOND);
        on_server(&mut sim, |cx| {
            let file = cx.open_file("old", Access::Write)?;
            cx.append(file, "more")?;
            Ok(cx.sync_file(file, keep(&results))?)
        });
        sim.run_until(2 * SECOND, |_| !results.lock().unwrap().is_empty()).unwrap();
        assert_eq!(*results.lock().unwrap(), [result]);
        assert!((least..least + 100 * MS).contains(&sim.elapsed()));
    }
}

#[test]
fn a_stalled_disk_pauses_the_client_and_refuses_a_timer_at_the_limit() {
    let mut sim = Sim::new(1);
    let budget = MemoryBudget::new(usize::MAX);
    sim.host_with("server", EventLoop::builder().memory_budget(budget.clone()), |event_loop| {
        let mut log = None;
        event_loop.spawn(Probe::new(move |cx, event| match event {
            Event::Start => {
                log = Some(cx.open_file("log", Access::Write)?);
                Ok(cx.listen("0.0.0.0:7").map(drop)?)
            }
            Event::Read(_, data) => Ok(cx.append(log.unwrap(), data.clone())?),
            _ => Ok(()),
        }));
    });
    sim.inject(Fault::SlowDisk("server"), 10 * SECOND);
    let client = sim.connect("server:7");
    client.write(pattern(8 * MIB));
    sim.run_for(9 * SECOND).unwrap();
    assert!(client.in_transit() > 6 * MIB && (MIB..2 * MIB).contains(&budget.used()), "{}", budget.used());
    let error = on_server(&mut sim, |cx| {
        let file = cx.open_file("other", Access::Write)?;
        Ok((0..).find_map(|count| Some((count, cx.append(file, vec![0; MIB]).err()?.kind()))))
    });
    assert_eq!(error, Some((63, ErrorKind::Overflow)));
    sim.run_until_quiet().unwrap();
    assert!(sim.read_file("server", "log") == Some(pattern(8 * MIB)));
}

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
fn a_job_that_has_started_has_its_effect_and_one_that_has_not_has_none() {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none().job_time(SECOND..=SECOND));
    sim.host_with("server", EventLoop::builder().job_threads(1), |_| ());
    let ran = Results::default();
    let probe = on_server(&mut sim, |cx| {
        for name in ["first", "second"] {
            let ran = ran.clone();
            cx.spawn_job(move || ran.lock().unwrap().push(name.into()), keep(&Results::default()))?;
        }
        Ok(cx.address())
    });
    sim.run_for(MS).unwrap();
    probe.send(order(|cx| cx.stop())).ok().unwrap();
    sim.run_until_quiet().unwrap();
    assert_eq!(*ran.lock().unwrap(), ["first"]);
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
fn a_power_cut_leaves_a_renamed_folder_whole_and_a_removed_one_gone() {
    let names = |change: fn(&mut Cx) -> Result| -> BTreeSet<String> {
        let outcome = |seed| {
            let mut sim = with_server(seed);
            sim.write_file("server", "draft/file", "data");
            on_server(&mut sim, change);
            cut_power(&mut sim);
            sim.restart("server");
            let results = Results::default();
            on_server(&mut sim, |cx| Ok(cx.list_folder("/", keep(&results))?));
            sim.run_until_quiet().unwrap();
            results.lock().unwrap().concat()
        };
        (0..50).map(outcome).collect()
    };
    let renamed = names(|cx| Ok(cx.rename("draft", "final", keep(&Results::default())).map(drop)?));
    assert_eq!(Vec::from_iter(renamed), [r#"Ok(["draft", "old"])"#, r#"Ok(["final", "old"])"#]);
    let removed = names(|cx| {
        let ignored = Results::default();
        cx.remove("draft/file", keep(&ignored))?;
        cx.remove("draft", keep(&ignored))?;
        Ok(cx.sync_folder("/", keep(&ignored)).map(drop)?)
    });
    assert_eq!(Vec::from_iter(removed), [r#"Ok(["old"])"#]);
}

#[test]
fn the_failed_writes_of_a_handler_that_is_restarted_do_not_fail_the_run() {
    for seed in 0..20 {
        let mut sim = Sim::new(seed);
        sim.host("server", move |event_loop| {
            let node = move || {
                Probe::new(move |cx, event| {
                    if !matches!(event, Event::Start) {
                        return Ok(());
                    }
                    for name in ["log", "votes"] {
                        let file = cx.open_file(name, Access::Write)?;
                        cx.append(file, "entry")?;
                        cx.sync_file(file, |synced| order(|_| synced.unwrap()))?;
                        if seed % 2 == 0 {
                            cx.close_file(file);
                        }
                        cx.write_file(format!("{name}.state"), "state", |saved| order(|_| saved.unwrap()))?;
                    }
                    Ok(())
                })
            };
            event_loop.supervise(&Restart::new(), node);
        });
        sim.inject(Fault::DiskErrors("server"), 50 * MS);
        sim.run_for(10 * SECOND).unwrap();
        assert_eq!(sim.read_file("server", "votes.state").unwrap(), b"state");
    }
}

#[test]
fn a_failure_whose_result_the_handler_does_not_live_to_get_is_a_loss() {
    let mut sim = with_server(1);
    sim.inject(Fault::FullDisk("server"), 10 * SECOND);
    on_server(&mut sim, |cx| {
        let file = cx.open_file("old", Access::Write)?;
        cx.write_at(file, 0, "SYN")?;
        cx.sync_file(file, |synced| order(|cx| synced.map(|()| cx.stop()).unwrap()))?;
        cx.write_at(file, 6, "more")?;
        Ok(cx.sync_file(file, |_| order(|_| unreachable!()))?)
    });
    assert!(sim.run_for(SECOND).unwrap_err().to_string().contains("cannot write \"old\""));
}

#[test]
fn a_power_cut_can_come_between_two_syncs_that_were_asked_for_together() {
    let is_torn_after_first = |seed| {
        let mut sim = with_server(seed);
        sim.write_file("server", "header", [0; 1024]);
        let file = on_server(&mut sim, |cx| Ok(cx.open_file("header", Access::Write)?));
        sim.run_until_quiet().unwrap();
        on_server(&mut sim, |cx| {
            for (offset, data) in [(1024, vec![2]), (0, vec![1; 1024])] {
                cx.write_at(file, offset, data)?;
                cx.sync_file(file, |_| order(|_| ()))?;
            }
            Ok(())
        });
        sim.run_for(MS / 20).unwrap();
        sim.crash("server");
        let left = sim.read_file("server", "header").unwrap();
        assert!(left[..1024] == [0; 1024] || left[1024..] == [2], "the header has overtaken its page");
        left[0] != left[1023]
    };
    assert!((0..2000).any(is_torn_after_first));
}

#[test]
fn a_read_that_has_failed_hides_no_lost_write() {
    let mut sim = with_server(1);
    let results = Results::default();
    let file = on_server(&mut sim, |cx| Ok(cx.open_file("old", Access::Write)?));
    sim.run_until_quiet().unwrap();
    sim.inject(Fault::DiskErrors("server"), 10 * SECOND);
    on_server(&mut sim, |cx| Ok(cx.read_at(file, 0, 1, keep(&results))?));
    sim.run_for(SECOND).unwrap();
    assert_eq!(*results.lock().unwrap(), ["Err(Io(Other))"]);
    on_server(&mut sim, |cx| Ok(cx.append(file, "lost").map(|()| cx.close_file(file))?));
    let error = sim.run_for(SECOND).unwrap_err().to_string();
    assert!(error.contains("cannot write"), "{error}");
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
    assert!(failure(|cx| cx.rename("missing", "new", |_| unreachable!())).contains("cannot rename"));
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
fn a_power_cut_tears_no_sector_and_may_lose_a_truncate_before_a_write() {
    let overwritten = outcomes("old", cut_power, |cx| {
        let file = cx.open_file("old", Access::Write)?;
        cx.write_at(file, 0, "SYN")?;
        Ok(cx.write_at(file, 3, "CED")?)
    });
    assert_eq!(overwritten, texts(&[Some("synced"), Some("SYNced"), Some("SYNCED")]));
    let truncated = outcomes("old", cut_power, |cx| {
        let file = cx.open_file("old", Access::Write)?;
        cx.truncate(file, 1)?;
        Ok(cx.append(file, "Y")?)
    });
    assert_eq!(truncated, texts(&[Some("synced"), Some("s"), Some("sY"), Some("sYnced")]));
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
