//! Each host's disk, and its faults.

use crate::prelude::*;
use std::path::Path;

/// Runs `code` in a probe of the host `server`.
pub fn on_server<T>(sim: &mut Sim, code: impl FnOnce(&mut Cx) -> Result<T>) -> T {
    let run = |event_loop: &mut EventLoop| {
        let probe = event_loop.spawn(Probe::new(ignore));
        event_loop.with(&probe, |_, cx| code(cx)).unwrap().unwrap()
    };
    sim.with("server", run).unwrap()
}

pub fn with_server(seed: u64) -> Sim {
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
pub fn outcomes(path: &str, end: fn(&mut Sim), code: fn(&mut Cx) -> Result) -> BTreeSet<Option<Vec<u8>>> {
    let outcome = |seed| {
        let mut sim = with_server(seed);
        on_server(&mut sim, code);
        end(&mut sim);
        sim.read_file("server", path)
    };
    (0..200).map(outcome).collect()
}

pub fn cut_power(sim: &mut Sim) {
    sim.run_until_quiet().unwrap();
    sim.crash("server");
}

pub fn texts(texts: &[Option<&str>]) -> BTreeSet<Option<Vec<u8>>> {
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
    let sync_as_file = |sim: &mut Sim| {
        sim.run_until_quiet().unwrap();
        on_server(sim, |cx| {
            let folder = cx.open_file(".", Access::Read)?;
            Ok(cx.sync_file(folder, keep(&Results::default()))?)
        });
        cut_power(sim);
    };
    assert_eq!(outcomes("new", sync_as_file, rename), texts(&[Some("synced")]));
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
fn a_crash_in_mid_save_leaves_the_file_whole_and_may_leave_a_draft() {
    let save = |cx: &mut Cx| Ok(cx.write_file("old", "saved", |_| order(|_| ())).map(drop)?);
    let crash: fn(&mut Sim) = |sim| {
        sim.run_for(MS / 20).unwrap();
        sim.crash("server");
    };
    assert_eq!(outcomes("old", crash, save), texts(&[Some("saved"), Some("synced")]));
    let drafts = outcomes(".1.tmp", crash, save);
    assert!(drafts.is_superset(&texts(&[None, Some(""), Some("saved")])), "{drafts:?}");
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
fn a_stalled_disk_pauses_a_mailbox_whose_messages_save_whole_files() {
    for files in [1, 200] {
        let mut sim = Sim::new(1);
        let budget = MemoryBudget::new(usize::MAX);
        sim.host_with("server", EventLoop::builder().memory_budget(budget.clone()), |_| ());
        sim.inject(Fault::SlowDisk("server"), 10 * SECOND);
        let saver = on_server(&mut sim, |cx| Ok(cx.address()));
        for number in 0..200_u8 {
            let save =
                move |cx: &mut Cx| cx.write_file((number % files).to_string(), vec![number; MIB], |_| order(|_| ()));
            saver.send(order(move |cx| _ = save(cx).unwrap())).unwrap();
        }
        sim.run_for(9 * SECOND).unwrap();
        assert_eq!(budget.used() / MIB, 65);
        sim.run_until_quiet().unwrap();
        assert!(sim.read_file("server", (199 % files).to_string()) == Some(vec![199; MIB]));
    }
}

#[test]
fn a_large_save_does_not_count_against_the_limit_of_an_open_file() {
    let mut sim = with_server(1);
    on_server(&mut sim, |cx| {
        cx.write_file("log", vec![0; 65 * MIB], |_| order(|_| ()))?;
        let file = cx.open_file("log", Access::Write)?;
        Ok(cx.append(file, "!")?)
    });
    sim.run_until_quiet().unwrap();
    assert_eq!(sim.read_file("server", "log").unwrap().len(), 65 * MIB + 1);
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
fn a_power_cut_leaves_a_renamed_folder_whole_and_a_removed_one_gone() {
    let names = |file: &str, change: fn(&mut Cx) -> Result| -> BTreeSet<String> {
        let outcome = |seed| {
            let mut sim = with_server(seed);
            sim.write_file("server", file, "data");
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
    for file in ["draft/file", "draft/a/b/file"] {
        let renamed = names(file, |cx| Ok(cx.rename("draft", "final", keep(&Results::default())).map(drop)?));
        assert_eq!(Vec::from_iter(renamed), [r#"Ok(["draft", "old"])"#, r#"Ok(["final", "old"])"#]);
    }
    let removed = names("draft/file", |cx| {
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
