//! Unix sockets, and their files.

use super::socket;
use crate::driver::{Binding, SocketOptions};
use socket2::{Domain, SockAddr, Socket, Type};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, path, thread};

/// How many milliseconds to wait for a folder's lock. Anybody can take it, and may keep it.
const LOCK_TRIES: usize = 200;

/// Of the servers that find one stale socket, the second would otherwise remove the socket of the first.
struct FolderLock(fs::File);

impl FolderLock {
    /// `None` if it cannot be had, which only leaves that race open.
    fn of(socket: &Path) -> Option<Self> {
        // With the dot, opening fails for a FIFO, where it would block.
        let folder = fs::File::open(socket.parent()?.join(".")).ok()?;
        for _ in 0..LOCK_TRIES {
            match folder.try_lock() {
                Ok(()) => return Some(Self(folder)),
                Err(fs::TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(1)),
                Err(fs::TryLockError::Error(_)) => break,
            }
        }
        None
    }
}

impl Drop for FolderLock {
    // A child that another thread has just forked shares the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// Dropping it removes the file, unless another has taken its place.
pub(super) struct SocketFile {
    /// Absolute, since the program may change its directory.
    path: PathBuf,
    identity: (u64, u64),
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|metadata| (metadata.dev(), metadata.ino()))
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if identity(&self.path).is_ok_and(|found| found == self.identity)
            && let Err(error) = fs::remove_file(&self.path)
        {
            log::warn!("cannot remove the socket {:?}: {error}", self.path);
        }
    }
}

fn address(path: &Path) -> io::Result<SockAddr> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let invalid = |problem| io::Error::new(ErrorKind::InvalidInput, problem);
    // Linux would take either for a socket with no file.
    if bytes.is_empty() || bytes.contains(&0) {
        return Err(invalid("the path is empty, or has a NUL in it".to_owned()));
    }
    let longest = size_of::<libc::sockaddr_un>() - std::mem::offset_of!(libc::sockaddr_un, sun_path) - 1;
    SockAddr::unix(path).map_err(|_| invalid(format!("the path is too long: the limit is {longest} bytes")))
}

pub(super) fn listen(path: &Path, binding: Binding, options: &SocketOptions) -> io::Result<(Socket, SocketFile)> {
    let address = address(path)?;
    let socket = socket::open(&address, options)?;
    let absolute = path::absolute(path)?;
    match socket.bind(&address) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            let _lock = FolderLock::of(&absolute);
            remove_if_stale(path).and_then(|()| socket.bind(&address))
        }
        bound => bound,
    }?;
    let file = SocketFile { path: absolute, identity: identity(path)? };
    socket.listen(binding.backlog.try_into().unwrap_or(i32::MAX))?;
    Ok((socket, file))
}

fn remove_if_stale(path: &Path) -> io::Result<()> {
    if !fs::symlink_metadata(path)?.file_type().is_socket() {
        return Err(io::Error::new(ErrorKind::AddrInUse, "a file that is no socket has that name"));
    }
    match knock_with_wrong_type(path) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(error),
        _ => Err(io::Error::new(ErrorKind::AddrInUse, "another server is listening there")),
    }
}

/// A server that is about to listen refuses a client, and on macOS so does one with a full backlog. Only a dead one
/// refuses this.
fn knock_with_wrong_type(path: &Path) -> io::Result<()> {
    Socket::new(Domain::UNIX, Type::DGRAM, None)?.connect(&address(path)?)
}

/// It connects at once or not at all. On Linux a full backlog is `WouldBlock`.
pub(super) fn connect(path: &Path, options: &SocketOptions) -> io::Result<Socket> {
    let address = address(path)?;
    let socket = socket::open(&address, options)?;
    socket.connect(&address).map(|()| socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A child that another test has just forked may hold the socket for a moment.
    fn await_death(path: &Path) {
        let is_refused =
            || knock_with_wrong_type(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
        assert!((0..10_000_000).any(|_| is_refused()));
    }

    #[test]
    fn of_servers_that_start_together_one_listens() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let start = std::sync::Barrier::new(2);
        let try_to_listen = || {
            start.wait();
            listen(&path, Binding { backlog: 8, v6_only: false }, &SocketOptions::default()).ok()
        };
        for has_stale_socket in [false, true].repeat(500) {
            if has_stale_socket {
                drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
            }
            let servers =
                thread::scope(|scope| [(); 2].map(|()| scope.spawn(try_to_listen)).map(|t| t.join().unwrap()));
            // A child that another test has just forked may keep the stale one alive.
            assert!(servers.iter().flatten().count() <= 1);
            let _ = fs::remove_file(&path);
        }
    }

    #[test]
    fn a_lock_that_somebody_keeps_on_the_folder_stops_no_server() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let _lock = FolderLock::of(&path).unwrap();
        drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
        await_death(&path);
        let _server = listen(&path, Binding { backlog: 8, v6_only: false }, &SocketOptions::default()).unwrap();
        connect(&path, &SocketOptions::default()).unwrap();
    }

    #[test]
    fn the_wrong_type_tells_a_full_backlog_from_a_dead_server() {
        let path = std::env::temp_dir().join(format!("maypole-backlog-{}", std::process::id()));
        let options = SocketOptions::default();
        let (server, _file) = listen(&path, Binding { backlog: 1, v6_only: false }, &options).unwrap();
        let _clients: Vec<_> = std::iter::from_fn(|| connect(&path, &options).ok()).collect();
        assert_eq!(knock_with_wrong_type(&path).unwrap_err().raw_os_error(), Some(libc::EPROTOTYPE));
        drop(server);
        await_death(&path);
    }
}
