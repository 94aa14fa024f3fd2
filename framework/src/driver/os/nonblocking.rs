//! Making a descriptor non-blocking for a while. Its clones share that flag, so only the last stream on them clears it.

use crate::lock::lock;
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;

/// The device, inode and access mode, in which clones agree.
type Identity = (u64, u64, u32);

/// Whether each has to clear the flag. The later of two clones finds it set, and so takes that duty over.
static OPEN: Mutex<BTreeMap<(Identity, RawFd), bool>> = Mutex::new(BTreeMap::new());

pub(super) struct NonBlocking {
    pub file: File,
    pub access: OFlags,
    identity: Identity,
}

impl NonBlocking {
    pub fn new(file: File) -> io::Result<Self> {
        let (metadata, mut open) = (file.metadata()?, lock(&OPEN));
        let flags = fcntl_getfl(&file)?;
        fcntl_setfl(&file, flags | OFlags::NONBLOCK)?;
        let access = flags & OFlags::RWMODE;
        let identity = (metadata.dev(), metadata.ino(), access.bits());
        open.insert((identity, file.as_raw_fd()), !flags.contains(OFlags::NONBLOCK));
        Ok(Self { file, access, identity })
    }
}

impl Drop for NonBlocking {
    fn drop(&mut self) {
        let mut open = lock(&OPEN);
        if open.remove(&(self.identity, self.file.as_raw_fd())) == Some(true) {
            let mut alike = open.range_mut((self.identity, 0)..=(self.identity, RawFd::MAX));
            match alike.find(|(_, has_to_clear)| !**has_to_clear) {
                Some((_, has_to_clear)) => *has_to_clear = true,
                None => _ = fcntl_getfl(&self.file).and_then(|flags| fcntl_setfl(&self.file, flags - OFlags::NONBLOCK)),
            }
        }
    }
}
