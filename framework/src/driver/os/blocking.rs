//! `Blocking` on the operating system.

use super::disk::OsDisk;
use super::{OsDriver, native};
use crate::base::endpoint::split_zone;
use crate::driver::disk::Disk;
use crate::driver::{Blocking, Job, Lookup};
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

impl Blocking for OsDriver {
    fn submit(&self, job: Job) -> io::Result<()> {
        self.jobs.submit(job)
    }

    fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(OsDisk)
    }

    fn resolve(&self, Lookup { name, wanted, answer }: Lookup) -> io::Result<()> {
        self.lookups.submit(Job { wanted, run: Box::new(move || answer(look_up(&name))) })
    }

    fn resolve_now(&self, name: &str) -> io::Result<Vec<SocketAddr>> {
        look_up(name)
    }
}

fn look_up(name: &str) -> io::Result<Vec<SocketAddr>> {
    let name = name.trim();
    let Some((mut address, zone)) = split_zone(name) else { return name.to_socket_addrs().map(Vec::from_iter) };
    // In a URL the percent sign is itself escaped.
    let index = native::interface_index(zone).or_else(|| native::interface_index(zone.strip_prefix("25")?));
    let unknown = || io::Error::new(io::ErrorKind::NotFound, format!("no network interface is called {zone:?}"));
    address.set_scope_id(index.ok_or_else(unknown)?);
    Ok(vec![address.into()])
}
