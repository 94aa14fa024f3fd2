//! A test's own access to the hosts' disks, and to files that get the timeline.

use super::Sim;
use crate::driver::disk::Disk;
use crate::driver::sim::{SimDisk, Transcript};
use std::io::Write;
use std::path::Path;

/// # Disks
///
/// Each host has its own, which begins empty. A relative path starts at its root, and a file's folder need not have
/// been made. Only the loop's [file methods](crate::Scope::open_file) reach it, and `std::fs` does not.
impl Sim {
    /// Puts a whole, synced file on the host's disk. The host need not have been added yet.
    pub fn write_file(&mut self, host: &str, path: impl AsRef<Path>, data: impl AsRef<[u8]>) {
        let world = self.world.borrow();
        let disk = match world.host_named(host) {
            Some(index) => &world.hosts[index].disk,
            None => self.pending_disks.entry(host.to_ascii_lowercase()).or_default(),
        };
        let path = disk.absolute(path.as_ref());
        disk.state().put(&path, data.as_ref());
    }

    /// What the host's program would read from the file now. `None` if there is none.
    #[track_caller]
    pub fn read_file(&self, host: &str, path: impl AsRef<Path>) -> Option<Vec<u8>> {
        let path = SimDisk::default().absolute(path.as_ref());
        self.world.borrow().hosts[self.index(host)].disk.state().get(&path).ok()
    }
}

/// # The whole timeline
///
/// These write what happens from now on, until the simulation is dropped. A write that fails is logged.
impl Sim {
    /// Writes each line of the timeline to `output`.
    pub fn write_timeline(&mut self, output: impl Write + 'static) {
        self.world.borrow_mut().transcripts.push(Transcript::text(Box::new(output)));
    }

    /// Writes Trace Event JSON for Perfetto or `chrome://tracing`, with a track for each host and handler, and arrows
    /// for packets and messages.
    pub fn write_trace(&mut self, output: impl Write + 'static) {
        self.world.borrow_mut().transcripts.push(Transcript::trace(Box::new(output)));
    }
}
