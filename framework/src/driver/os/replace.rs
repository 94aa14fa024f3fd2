//! Replacing a file whole or not at all: the data goes to a new file, which is synced and then takes the old one's name.

use crate::base::lock::lock;
use crate::driver::retry::until_descriptor_is_free;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process;
use std::sync::Mutex;

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

/// The replacements of this process, by their numbers, which rise with the calls.
struct Numbers {
    next: u64,
    unfinished: BTreeSet<u64>,
}

static NUMBERS: Mutex<Numbers> = Mutex::new(Numbers { next: 0, unfinished: BTreeSet::new() });

/// The number that each file was last replaced under, while an earlier one is unfinished. A loop keeps the writes to
/// one path in order. This does it for a file that has two names, or that two loops write.
static LATEST: Mutex<BTreeMap<PathBuf, Latest>> = Mutex::new(BTreeMap::new());

struct Latest {
    number: u64,
    is_durable: bool,
}

pub(crate) struct Replacement {
    path: PathBuf,
    number: u64,
}

impl Replacement {
    /// Takes its place in the order. It touches no file.
    pub fn new(path: PathBuf) -> Self {
        let numbers = &mut *lock(&NUMBERS);
        numbers.next += 1;
        numbers.unfinished.insert(numbers.next);
        Self { path, number: numbers.next }
    }

    /// This blocks. False if the path is no plain file, and has simply been written to.
    pub fn write(&self, data: &[u8]) -> io::Result<bool> {
        let old = match fs::metadata(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(found?),
        };
        let target = if old.as_ref().is_none_or(Metadata::is_file) { follow_links(&self.path)? } else { None };
        let Some(target) = target else {
            return until_descriptor_is_free(|| File::create(&self.path))?.write_all(data).map(|()| false);
        };
        if lock(&LATEST).get(&target).is_some_and(|latest| latest.number > self.number && latest.is_durable) {
            return Ok(true);
        }
        if old.is_some() {
            // A rename would replace a file that is read-only.
            until_descriptor_is_free(|| OpenOptions::new().write(true).open(&target))?;
        }
        let folder = target.parent().unwrap_or(&target);
        let (draft, file) = self.create_draft(folder, old.is_some())?;
        let replaced = fill(file, data, &target, old.as_ref()).and_then(|()| self.rename_unless_late(&draft, &target));
        if !matches!(replaced, Ok(true)) {
            _ = fs::remove_file(&draft);
        }
        replaced.and_then(|_| sync_folder(folder))?;
        if let Some(latest) = lock(&LATEST).get_mut(&target).filter(|latest| latest.number == self.number) {
            latest.is_durable = true;
        }
        Ok(true)
    }

    fn create_draft(&self, folder: &Path, is_private: bool) -> io::Result<(PathBuf, File)> {
        let mut options = OpenOptions::new();
        options.write(true).create_new(true);
        if is_private {
            make_private(&mut options);
        }
        let mut attempt = 0;
        loop {
            let draft = folder.join(format!(".{}-{}-{attempt}.tmp", process::id(), self.number));
            match until_descriptor_is_free(|| options.open(&draft)) {
                // A process with the same id has crashed.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => attempt += 1,
                Err(error) => {
                    return Err(io::Error::new(error.kind(), format!("no file can be made in {folder:?}: {error}")));
                }
                Ok(file) => return Ok((draft, file)),
            }
        }
    }

    /// False if a later call has replaced the file already.
    fn rename_unless_late(&self, draft: &Path, target: &Path) -> io::Result<bool> {
        let mut latest = lock(&LATEST);
        if latest.get(target).is_some_and(|latest| latest.number > self.number) {
            return Ok(false);
        }
        fs::rename(draft, target).map_err(explain_mount)?;
        latest.insert(target.into(), Latest { number: self.number, is_durable: false });
        if latest.len().is_power_of_two() {
            let oldest = lock(&NUMBERS).unfinished.first().copied();
            latest.retain(|_, latest| Some(latest.number) > oldest);
        }
        Ok(true)
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        lock(&NUMBERS).unfinished.remove(&self.number);
    }
}

fn explain_mount(error: io::Error) -> io::Error {
    if error.kind() != ErrorKind::ResourceBusy {
        return error;
    }
    io::Error::new(
        error.kind(),
        format!("{error}; a file that is mounted by itself cannot be replaced: mount its folder"),
    )
}

/// The real name of the file, which need not exist. `None` for one that the kernel makes up, such as `/dev/stdout`.
fn follow_links(path: &Path) -> io::Result<Option<PathBuf>> {
    let mut path = path.to_owned();
    for _ in 0..=MOST_LINKS {
        let is_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        let Some((folder, name)) = path.parent().zip(path.file_name()).filter(|_| !is_folder) else { return Ok(None) };
        let folder = folder.canonicalize()?;
        if ["/proc", "/sys", "/dev/fd"].iter().any(|made_up| folder.starts_with(made_up)) {
            return Ok(None);
        }
        let real = folder.join(name);
        if !real.is_symlink() {
            return Ok(Some(real));
        }
        path = folder.join(real.read_link()?);
    }
    Err(io::Error::other("it has too many levels of symbolic links"))
}

fn fill(mut file: File, data: &[u8], target: &Path, old: Option<&Metadata>) -> io::Result<()> {
    file.write_all(data)?;
    if let Some(old) = old {
        keep_owner(&file, old);
        keep_attributes(&file, target)?;
        // Some file systems have one mode for all files, and refuse to set it.
        if file.metadata()?.permissions() != old.permissions() {
            file.set_permissions(old.permissions())?;
        }
    }
    file.sync_all()
}

/// The extended ones, which include the ACL and SELinux's label.
#[cfg(target_os = "linux")]
fn keep_attributes(file: &File, old: &Path) -> io::Result<()> {
    use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr};
    const ACL: &[u8] = b"system.posix_acl_access";
    /// These vouch for the old content.
    const STALE: [&[u8]; 3] = [b"security.capability", b"security.evm", b"security.ima"];
    const LONGEST: usize = 64 * 1024;
    // The new file may have inherited one from its folder.
    _ = fremovexattr(file, ACL);
    let (mut names, mut value) = (vec![0; LONGEST], vec![0; LONGEST]);
    let len = listxattr(old, &mut names[..]).unwrap_or(0);
    for name in names[..len].split(|&byte| byte == 0).filter(|name| !name.is_empty() && !STALE.contains(name)) {
        let Ok(len) = getxattr(old, name, &mut value[..]) else { continue };
        let copied = fsetxattr(file, name, &value[..len], XattrFlags::empty());
        // Without its ACL, the file would give its group the most that any entry had.
        if name == ACL {
            copied?;
        }
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn keep_attributes(_: &File, _: &Path) -> io::Result<()> {
    Ok(())
}

#[cfg(unix)]
fn make_private(options: &mut OpenOptions) {
    std::os::unix::fs::OpenOptionsExt::mode(options, 0o600);
}

#[cfg(unix)]
fn keep_owner(file: &File, old: &Metadata) {
    use std::os::unix::fs::{MetadataExt, fchown};
    // Only root may give a file away, but a member of its group may keep that.
    _ = fchown(file, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(file, None, Some(old.gid())));
}

#[cfg(unix)]
pub(super) fn sync_folder(folder: &Path) -> io::Result<()> {
    // The folder may not be readable, and not every file system can sync one.
    let is_impossible =
        |kind| matches!(kind, ErrorKind::PermissionDenied | ErrorKind::InvalidInput | ErrorKind::Unsupported);
    match until_descriptor_is_free(|| File::open(folder)).and_then(|folder| folder.sync_all()) {
        Err(error) if is_impossible(error.kind()) => Ok(()),
        synced => synced,
    }
}

#[cfg(windows)]
fn make_private(_: &mut OpenOptions) {}

#[cfg(windows)]
fn keep_owner(_: &File, _: &Metadata) {}

#[cfg(windows)]
pub(super) fn sync_folder(_: &Path) -> io::Result<()> {
    Ok(())
}
