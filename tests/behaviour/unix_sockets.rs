//! Unix sockets, and their files.

use crate::prelude::*;

#[cfg(windows)]
#[test]
fn they_are_unsupported() {
    let (rig, unsupported) = (Rig::new(ignore), ErrorKind::Io(io::ErrorKind::Unsupported));
    assert_eq!(rig.order(|cx| cx.listen("unix:socket")).unwrap_err().kind(), unsupported);
    assert_eq!(error_kind(&rig.closed(rig.order(|cx| cx.connect("unix:socket")))), Some(unsupported));
}

#[cfg(unix)]
mod supported {
    use super::*;
    use socket2::{Domain, SockAddr, Socket, Type};
    use std::fs;
    use std::os::unix::net::{UnixListener, UnixStream};
    use std::path::{Path, PathBuf};

    fn place() -> (tempfile::TempDir, PathBuf) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        (folder, path)
    }

    fn listen(rig: &Rig, path: &Path) -> Result<ListenerId, Error> {
        let stream = StreamOptions::new().nodelay(true).keepalive(PATIENCE);
        let (at, options) = (Endpoint::unix(path), ListenOptions::new().stream(stream));
        rig.order(move |cx| cx.listen_with(at, &options))
    }

    #[test]
    fn a_large_echo_comes_back_after_a_half_close_and_the_file_goes_with_the_loop() {
        let (rig, (_folder, path), bytes) = (Rig::new(echo), place(), pattern(4 * MIB));
        listen(&rig, &path).unwrap();
        let client = UnixStream::connect(&path).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| (&client).write_all(&bytes).and_then(|()| client.shutdown(Shutdown::Write)).unwrap());
            assert!(read_all(&client) == bytes);
        });
        drop(rig);
        assert!(!path.exists());
    }

    #[test]
    fn a_stale_socket_is_replaced_but_no_live_one_and_no_other_file() {
        let (rig, (folder, path)) = (Rig::new(ignore), place());
        let live = UnixListener::bind(&path).unwrap();
        assert!(listen(&rig, &path).unwrap_err().to_string().ends_with("another server is listening there"));
        UnixStream::connect(&path).unwrap();
        drop(live);

        let (stale, dead) = (folder.path().join("stale"), Socket::new(Domain::UNIX, Type::STREAM, None).unwrap());
        dead.bind(&SockAddr::unix(&stale).unwrap()).unwrap();
        // It may be about to listen.
        assert!(listen(&rig, &stale).is_err());
        drop(dead);
        let (file, link) = (folder.path().join("file"), folder.path().join("link"));
        fs::write(&file, "precious").and_then(|()| std::os::unix::fs::symlink(&stale, &link)).unwrap();
        for other in [&file, &link] {
            assert!(listen(&rig, other).unwrap_err().to_string().ends_with("a file that is no socket has that name"));
        }
        assert_eq!((fs::read_to_string(&file).unwrap().as_str(), link.is_symlink()), ("precious", true));
        // A child that another test has just forked may hold the socket for a moment.
        wait_until(|| listen(&rig, &stale).is_ok());
        UnixStream::connect(&stale).unwrap();
    }

    #[test]
    fn a_file_that_has_taken_the_sockets_place_is_left() {
        let (rig, (_folder, path)) = (Rig::new(ignore), place());
        let listener = listen(&rig, &path).unwrap();
        fs::remove_file(&path).and_then(|()| fs::write(&path, "new")).unwrap();
        rig.order(move |cx| cx.close_listener(listener));
        assert!(path.exists());
    }

    #[test]
    fn a_bad_path_names_its_fault() {
        let (rig, (_folder, path)) = (Rig::new(ignore), place());
        assert!(
            listen(&rig, &path.join("x".repeat(200))).unwrap_err().to_string().contains("too long: the limit is 10")
        );
        assert!(listen(&rig, Path::new("")).unwrap_err().to_string().contains("empty"));
        let closed = rig.closed(rig.order(|cx| cx.connect(Endpoint::unix(path))));
        assert_eq!(error_kind(&closed), Some(ErrorKind::Io(io::ErrorKind::NotFound)));
    }

    #[cfg(target_os = "linux")] // Others refuse a client that finds the backlog full.
    #[test]
    fn clients_wait_for_room_in_the_backlog_until_their_timeout() {
        let (rig, (_folder, path)) = (Rig::new(ignore), place());
        let server = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
        server.bind(&SockAddr::unix(&path).unwrap()).and_then(|()| server.listen(0)).unwrap();
        let _filler = UnixStream::connect(&path).unwrap();
        let [hasty, patient] = [30 * MS, PATIENCE].map(|timeout| {
            let to = Endpoint::unix(&path);
            rig.order(move |cx| cx.connect_with(to, &ConnectOptions::new().timeout(timeout)))
        });
        assert_eq!(error_kind(&rig.closed(hasty)), Some(ErrorKind::Io(io::ErrorKind::TimedOut)));
        rig.order(move |cx| cx.write(patient, "hello"));
        server.accept().unwrap();
        expect!(rig, Event::Connect(stream) if stream == patient);
        assert_eq!(read_exactly(server.accept().unwrap().0, 5), b"hello");
    }
}
