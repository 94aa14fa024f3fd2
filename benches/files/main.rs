//! Appends with group commit, and random reads, beside tokio::fs and libuv: `cargo bench -p maypole-benches --bench files`.
//!
//! Each has 32 clients, which wait for one operation at a time. The cost is the CPU time of all threads.

#[cfg(target_os = "linux")]
mod linux;

fn main() -> maypole::Result {
    #[cfg(target_os = "linux")]
    linux::main()?;
    Ok(())
}
