//! maypole beside libuv, tokio, mio and others: `cargo bench -p maypole-benches --bench compare [-- WORK...]`.
//!
//! `docs/performance.md` has the method, and lists what the peers need. It runs only on Linux.

#[cfg(target_os = "linux")]
#[path = "."]
mod linux {
    mod chart;
    pub mod cli;
    mod figures;
    mod flatness;
    mod http;
    mod in_process;
    mod latency;
    mod load;
    mod nats;
    mod nats_chat;
    mod peers;
    mod protocol_load;
    mod protocols;
    mod quic;
    mod servers;
}

#[cfg(target_os = "linux")]
use linux::cli::main;

#[cfg(not(target_os = "linux"))]
fn main() {
    println!("the comparison needs Linux");
}
