//! Channels that span loops.

use crate::prelude::*;
use maypole_handlers::{Broadcast, Channels};
use std::sync::mpsc;

#[test]
fn members_that_have_missed_the_last_messages_are_closed() {
    let mut sim = Sim::new(1);
    sim.group_host("server", EventLoop::builder(), 1, |group| {
        let channels = Channels::new(group, Broadcast::new());
        group.first().spawn(Probe::new(move |cx, event| {
            match event {
                Event::Start => _ = cx.listen("0.0.0.0:7")?,
                Event::Accept(stream, _) => {
                    channels.join(cx, "all", *stream);
                    (0..70_000).for_each(|_| drop(channels.publish("all", b".")));
                }
                _ => {}
            }
            Ok(())
        }));
    });
    let member = sim.connect("server:7");
    sim.run_for(5 * SECOND).unwrap();
    assert!((1..70_000).contains(&member.take().len()) && member.has_eof());
}

#[test]
fn fast_senders_are_paced_by_slow_members_on_other_loops() -> Result<(), Failure> {
    explore(0..2, |sim| {
        let senders = if sim.seed() == 0 { 1 } else { 8 };
        sim.set_faults(Faults::none().bandwidth(4_000_000));
        sim.group_host("server", EventLoop::builder(), 3, |group| {
            let channels = Channels::new(group, Broadcast::new());
            let relays = group.each(move |_, event_loop| {
                let channels = channels.clone();
                event_loop.spawn(Probe::new(move |cx, event| {
                    match event {
                        Event::Accept(stream, _) => assert!(channels.join(cx, "all", *stream)),
                        Event::Read(stream, data) => {
                            channels.leave(cx, "all", *stream);
                            let published = channels.publish("all", data);
                            cx.spawn_future(async { published.await.map(|()| order(|_| {})).unwrap() });
                        }
                        _ => {}
                    }
                    Ok(())
                }))
            });
            let options = ListenOptions::new().deal_to(relays.iter().map(Handle::address));
            group.first().with(&relays[0], |_, cx| cx.listen_with("0.0.0.0:7", &options)).unwrap().unwrap();
        });
        let peers = Vec::from_iter((0..senders + 3).map(|_| sim.connect("server:7")));
        let (senders, readers) = peers.split_at(senders);
        sim.run_for(SECOND)?;
        let data = pattern(12 * MIB / senders.len());
        senders.iter().for_each(|sender| sender.write(&data));
        sim.run_for(30 * SECOND)?;
        let first = readers[0].take();
        assert!(first.len() == 12 * MIB && (senders.len() > 1 || first == data && senders[0].take().is_empty()));
        Ok(assert!(readers[1..].iter().all(|reader| reader.take() == first)))
    })
}

#[test]
fn a_timers_backlog_keeps_to_the_budget_and_costs_only_the_slow_member() {
    let (mut sim, budget) = (Sim::new(1), MemoryBudget::new(8 * MIB));
    let (report, discarded) = mpsc::channel();
    sim.group_host("server", EventLoop::builder().memory_budget(budget.clone()), 2, move |group| {
        let (channels, report) = (Channels::new(group, Broadcast::new()), report.clone());
        group.each(move |index, event_loop| {
            let (channels, report) = (channels.clone(), report.clone());
            event_loop.spawn(Probe::new(move |cx, event| {
                match event {
                    Event::Start if index == 0 => _ = cx.set_interval(MS),
                    Event::Start => _ = cx.listen("0.0.0.0:7")?,
                    Event::Accept(stream, _) => _ = channels.join(cx, "all", *stream),
                    Event::Close(_, closed) => _ = report.send(closed.discarded),
                    Event::Timer(_) => {
                        let published = channels.publish("all", &[0; 20 * KIB]);
                        cx.spawn_future(async { published.await.map(|()| order(|_| {})).unwrap() });
                    }
                    _ => {}
                }
                Ok(())
            }));
        });
    });
    let [fast, slow] = [(); 2].map(|()| sim.connect("server:7"));
    let (mut received, mut peak) = (0, 0);
    for millis in 0..1000 {
        // It catches up before each stall time is over.
        if millis % 200 == 0 {
            slow.resume()
        } else {
            slow.pause()
        }
        sim.run_for(MS).unwrap();
        received += fast.take().len();
        peak = peak.max(budget.used());
    }
    assert!(peak < 10 * MIB && received > 990 * 20 * KIB, "{peak}, {received}");
    let discarded = Vec::from_iter(discarded.try_iter());
    assert!(matches!(discarded[..], [queued] if queued < 2 * MIB), "the backlog was copied to a member: {discarded:?}");
    assert!(!fast.has_eof() && fast.error().is_none());
}
