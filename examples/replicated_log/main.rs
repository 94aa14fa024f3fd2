//! A log on three nodes, with Raft, and three textbook bugs for the simulator to find.
//!
//! cargo run --release --example replicated_log -- none|ack-before-sync|stale-leader|wall-clock-lease

mod client;
mod node;
mod protocol;
mod storage;

use client::{Client, History};
use maypole::sim::{self, Faults, Sim};
use maypole::{Restart, Result};
use node::{Bug, Node};
use std::cell::RefCell;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

const NODES: [&str; 3] = ["a", "b", "c"];

fn test(sim: &mut Sim, bug: Option<Bug>) -> Result {
    sim.set_faults(Faults::harsh());
    // Hosts get their addresses in order.
    let addresses = [2, 3, 4].map(|last| SocketAddr::from(([10, 0, 0, last], 7000)));
    for (me, name) in NODES.into_iter().enumerate() {
        // A node fails when its disk does, and then starts again from what is there.
        let policy = Restart::new().limit(u32::MAX).backoff(Duration::from_millis(100), Duration::from_millis(500));
        sim.host(name, move |event_loop| _ = event_loop.supervise(&policy, move || Node::new(me, addresses, bug)));
    }
    let history = Rc::new(RefCell::new(History::default()));
    for name in ["ann", "bob"] {
        let history = history.clone();
        sim.host(name, move |event_loop| _ = event_loop.spawn(Client::new(addresses, history.clone())));
    }
    sim.run_for(Duration::from_secs(30))?;

    // Once the faults have ended, the log must take entries again.
    sim.set_faults(Faults::none());
    let len = history.borrow().len();
    Ok(sim.run_until(Duration::from_secs(60), |_| history.borrow().len() > len)?)
}

fn main() -> ExitCode {
    let bug = match std::env::args().nth(1).as_deref() {
        Some("none") => None,
        Some("ack-before-sync") => Some(Bug::AckBeforeSync),
        Some("stale-leader") => Some(Bug::StaleLeader),
        Some("wall-clock-lease") => Some(Bug::WallClockLease),
        other => {
            eprintln!(
                "the bug must be none, ack-before-sync, stale-leader or wall-clock-lease, not {:?}",
                other.unwrap_or("")
            );
            return ExitCode::from(2);
        }
    };
    match sim::explore(0..200, |sim| test(sim, bug)) {
        Ok(()) => {
            println!("all seeds pass");
            ExitCode::SUCCESS
        }
        Err(failure) => {
            println!("{failure}");
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_is_found(bug: Bug) {
        let fails = |seed, bug| test(&mut Sim::new(seed), bug).is_err();
        let seed = (0..200).find(|&seed| fails(seed, Some(bug))).expect("a seed finds it");
        assert!(!fails(seed, None), "seed {seed} fails without the bug");
    }

    #[test]
    fn harsh_faults_find_an_ack_before_the_sync() {
        assert_is_found(Bug::AckBeforeSync);
    }

    #[test]
    fn harsh_faults_find_a_stale_leader() {
        assert_is_found(Bug::StaleLeader);
    }

    #[test]
    fn harsh_faults_find_a_lease_on_the_wall_clock() {
        assert_is_found(Bug::WallClockLease);
    }
}
