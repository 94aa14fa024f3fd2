//! What a recording needs of the platform.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::Path;
use std::process::ExitStatus;

/// The exit code, the signal that ended it, and whether it dumped core.
pub type StatusParts = (Option<i32>, Option<i32>, bool);

/// On Unix only its owner can read it. On Windows it has the permissions of its folder.
pub fn create_private(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create_new(true).open(path)
}

/// Makes the folder if need be. On Unix only its owner can then enter it, unless that is another user, as of a mount.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    std::fs::create_dir_all(path)?;
    #[cfg(unix)]
    if let Err(error) = std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o700))
        && error.kind() != io::ErrorKind::PermissionDenied
    {
        return Err(error);
    }
    Ok(())
}

#[cfg(unix)]
pub fn status_to_parts(status: ExitStatus) -> StatusParts {
    use std::os::unix::process::ExitStatusExt;
    (status.code(), status.signal(), status.core_dumped())
}

#[cfg(unix)]
pub fn status_from_parts((code, signal, has_core): StatusParts) -> ExitStatus {
    let raw = signal.map_or((code.unwrap_or(0) & 0xff) << 8, |signal| signal & 0x7f | i32::from(has_core) << 7);
    std::os::unix::process::ExitStatusExt::from_raw(raw)
}

#[cfg(windows)]
pub fn status_to_parts(status: ExitStatus) -> StatusParts {
    (status.code(), None, false)
}

#[cfg(windows)]
pub fn status_from_parts((code, ..): StatusParts) -> ExitStatus {
    std::os::windows::process::ExitStatusExt::from_raw(code.unwrap_or(1) as u32)
}
