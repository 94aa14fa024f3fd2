//! maypole beside libuv, tokio, mio and raw epoll: `cargo bench -p maypole-benches --bench compare [-- WORK...]`.
//!
//! `docs/performance.md` has the method. It needs Linux, and for libuv a C compiler and `libuv1-dev`.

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
    mod quic;
    mod servers;
}

#[cfg(target_os = "linux")]
use linux::cli::main;

#[cfg(not(target_os = "linux"))]
fn main() {
    println!("the comparison needs Linux");
}
