//! The simulator, and the loop and both servers inside it. `MAYPOLE_SEED=0..100000` makes a long run of the seeded tests.

// `Ok(cx.stop())` keeps a one-line reaction on one line.
#![allow(clippy::unit_arg)]

mod agreement;
mod answering;
mod async_streams;
mod background;
mod broadcast;
mod budget;
mod channels;
mod chat;
mod chat_crowds;
mod chat_history;
mod clusters;
mod configuring;
mod congestion;
mod datagrams;
mod dead_peers;
mod diagnostics;
mod disks;
mod downloads;
mod echo;
mod failed_replies;
mod faults;
mod file_order;
mod handlers;
mod harness;
mod hosts;
mod http2_client;
mod http_client;
mod hyper;
mod hyper_endings;
mod jobs;
mod layer_requests;
mod layered;
mod orders;
mod outbound;
mod owners;
mod pauses;
mod producer_tasks;
mod producers;
mod quic;
mod quic_ends;
mod quic_limits;
mod quic_rig;
mod quitting;
mod races;
mod rates;
mod recorded;
mod requests;
mod response_streams;
mod server;
mod shared_queues;
mod shutdown;
mod tasks;
mod tracing;
mod turns;
mod uploads;
mod upstreams;
mod watched;

mod prelude {
    pub use maypole::sim::*;
    pub use maypole::*;
    pub use maypole_tests::*;
    pub use std::cell::{Cell, RefCell};
    pub use std::collections::{BTreeMap, BTreeSet};
    pub use std::io;
    pub use std::rc::Rc;
    pub use std::time::{Duration, Instant};

    pub const SECOND: Duration = Duration::from_secs(1);

    pub fn boot_echo(event_loop: &mut EventLoop) {
        let echo = event_loop.spawn(maypole_handlers::Echo);
        event_loop.with(&echo, |_, cx| cx.listen("0.0.0.0:7")).unwrap().unwrap();
    }

    /// With a host called `server`, which echoes on port 7.
    pub fn with_echo(faults: Faults) -> Sim {
        let mut sim = Sim::new(1);
        sim.set_faults(faults);
        sim.host("server", boot_echo);
        sim
    }

    /// Adds a host with one probe, which writes what `react` returns into the log.
    pub fn add_probe(
        sim: &mut Sim,
        host: &str,
        react: fn(&mut Cx, &Event) -> Option<String>,
    ) -> Rc<RefCell<Vec<String>>> {
        let log = Rc::new(RefCell::new(Vec::new()));
        let shared = log.clone();
        sim.host(host, move |event_loop| {
            let log = shared.clone();
            event_loop.spawn(Probe::new(move |cx, event| Ok(log.borrow_mut().extend(react(cx, event)))));
        });
        log
    }
}
