//! `write_file` replaces a file whole and in order, and `run` reports the output that is lost.

use crate::prelude::*;
use std::fs;
use std::path::{Path, PathBuf};

fn save(rig: &Rig, path: &Path, data: &'static str) -> Result<(), Error> {
    let path = path.to_owned();
    rig.task(move |cx, done| cx.write_file(path, data, done))
}

/// Runs a loop whose one handler does this and stops.
fn run_once(builder: Builder, mut code: impl FnMut(&mut Cx) -> Result + 'static) -> Result<(), Error> {
    let mut event_loop = builder.build()?;
    event_loop.spawn(Probe::new(move |cx, event| match event {
        Event::Start => Ok(cx.stop()),
        Event::Stop => code(cx),
        _ => Ok(()),
    }));
    event_loop.run()
}

fn names_in(folder: &Path) -> Vec<PathBuf> {
    let mut names: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into()).collect();
    names.sort();
    names
}

#[test]
fn writes_and_reads_of_one_path_keep_their_order_and_a_reader_never_sees_a_part() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    fs::write(&path, [0]).unwrap();
    let rig = Rig::new(ignore);
    let (report, results) = mpsc::channel();
    let target = path.clone();
    rig.order(move |cx| {
        for number in 1..=20u8 {
            let len = if number % 2 == 1 { MIB } else { 1 };
            cx.write_file(&target, vec![number; len], |saved| order(|_| saved.unwrap())).unwrap();
            let report = report.clone();
            cx.read_file(&target, MIB, move |data| order(move |_| report.send(data.unwrap()[0]).unwrap())).unwrap();
        }
    });
    for number in 1..=20 {
        // Windows may refuse to open a file at the moment that it is replaced.
        let seen = if cfg!(unix) { fs::read(&path).unwrap() } else { vec![0] };
        assert!([1, MIB].contains(&seen.len()) && seen.iter().all(|&byte| byte == seen[0]));
        assert_eq!(results.recv_timeout(PATIENCE), Ok(number));
    }
    assert_eq!(names_in(folder.path()), [Path::new("state")]);
}

#[test]
fn of_two_writes_under_two_names_the_later_wins_even_from_on_stop() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("below")).unwrap();
    for _ in 0..10 {
        let names = ["state", "below/../state"].map(|name| folder.path().join(name));
        let saved = run_once(EventLoop::builder(), move |cx| {
            cx.write_file(&names[0], vec![1; 4 * MIB], |_| unreachable!())?;
            cx.write_file(&names[1], [2], |_| unreachable!())?;
            Ok(())
        });
        saved.unwrap();
        assert!(fs::read(folder.path().join("state")).unwrap() == [2]);
        assert_eq!(names_in(folder.path()), ["below", "state"].map(PathBuf::from));
    }
}

#[test]
fn a_failed_write_fails_the_run_only_if_no_handler_is_told() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("missing/state");
    let rig = Rig::new(ignore);
    assert_eq!(save(&rig, &path, "data").unwrap_err().kind(), ErrorKind::Io(io::ErrorKind::NotFound));
    rig.order(|cx| cx.stop());
    rig.join().0.unwrap();

    let lost =
        run_once(EventLoop::builder(), move |cx| Ok(cx.write_file(&path, "data", |_| unreachable!()).map(drop)?));
    assert!(lost.unwrap_err().to_string().starts_with("cannot write "));
}

#[test]
fn a_write_that_outlasts_the_grace_time_fails_the_run_and_leaves_the_old_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    fs::write(&path, "old").unwrap();
    let (_release, released) = mpsc::channel::<()>();
    let mut released = Some(released);
    let target = path.clone();
    let lost = run_once(EventLoop::builder().job_threads(1).grace(20 * MS), move |cx| {
        let released = released.take();
        cx.spawn_job(move || released.map(|released| released.recv()), |_| unreachable!())?;
        cx.write_file(&target, "new", |_| unreachable!())?;
        Ok(cx.shutdown())
    });
    assert_eq!(lost.unwrap_err().kind(), ErrorKind::ShutdownTimeout);
    assert_eq!(fs::read(path).unwrap(), b"old");
}

#[cfg(unix)] // Windows has no modes, and its links need a privilege.
#[test]
fn a_file_keeps_its_mode_and_its_links_and_a_device_is_written_to() {
    use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
    let folder = tempfile::tempdir().unwrap();
    let rig = Rig::new(ignore);
    let [file, link, outer] = ["n".repeat(255).as_str(), "link", "outer"].map(|name| folder.path().join(name));
    symlink(file.file_name().unwrap(), &link).unwrap();
    symlink(&link, &outer).unwrap();
    save(&rig, &outer, "through links that lead nowhere").unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o741)).unwrap();
    save(&rig, &outer, "new").unwrap();
    assert_eq!(fs::read(&file).unwrap(), b"new");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o7777, 0o741);
    assert!(link.is_symlink() && outer.is_symlink());

    let device = folder.path().join("null");
    symlink("/dev/null", &device).unwrap();
    save(&rig, &device, "gone").unwrap();
    assert!(device.metadata().unwrap().file_type().is_char_device());
    assert!(save(&rig, folder.path(), "no file").is_err());
}

#[cfg(target_os = "linux")] // Only there does an ACL change what the mode means.
#[test]
fn a_file_keeps_its_access_list_and_gains_none_from_its_folder() {
    use rustix::fs::{XattrFlags, getxattr, setxattr};
    const NAME: &str = "system.posix_acl_access";
    // The kernel's form of `user::rw- user:0:rw- group::--- mask::rw- other::---`.
    let entries = [(1, 6, u32::MAX), (2, 6, 0), (4, 0, u32::MAX), (16, 6, u32::MAX), (32, 0, u32::MAX)];
    let mut list = 2u32.to_le_bytes().to_vec();
    for (tag, rights, user) in entries {
        list.extend([tag, 0, rights, 0].into_iter().chain(user.to_le_bytes()));
    }
    let list_of = |path: &Path| {
        let mut found = [0; 256];
        getxattr(path, NAME, &mut found[..]).ok().map(|len| found[..len].to_vec())
    };
    let folder = tempfile::tempdir().unwrap();
    let [shared, plain] = ["shared", "plain"].map(|name| folder.path().join(name));
    fs::write(&shared, "old").unwrap();
    fs::write(&plain, "old").unwrap();
    if let Err(error) = setxattr(&shared, NAME, &list, XattrFlags::empty()) {
        return eprintln!("NOT TESTED: the temporary folder takes no ACL: {error}");
    }
    let rig = Rig::new(ignore);
    save(&rig, &shared, "new").unwrap();
    assert_eq!(list_of(&shared).as_ref(), Some(&list));

    setxattr(folder.path(), "system.posix_acl_default", &list, XattrFlags::empty()).unwrap();
    save(&rig, &plain, "new").unwrap();
    assert_eq!(list_of(&plain), None);
}

#[cfg(target_os = "linux")] // Only there are they kept.
#[test]
fn a_file_keeps_its_extended_attributes() {
    use rustix::fs::{XattrFlags, getxattr, setxattr};
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    fs::write(&path, "old").unwrap();
    if let Err(error) = setxattr(&path, "user.tag", b"red", XattrFlags::empty()) {
        return eprintln!("NOT TESTED: the temporary folder takes no attributes: {error}");
    }
    save(&Rig::new(ignore), &path, "new").unwrap();
    let mut found = [0; 3];
    getxattr(&path, "user.tag", &mut found[..]).unwrap();
    assert_eq!(&found, b"red");
}

#[cfg(unix)] // Windows cannot give up its privileges so.
#[test]
fn a_read_only_file_is_not_replaced() {
    let status = in_own_process(|| {
        become_unprivileged();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state");
        fs::write(&path, "old").unwrap();
        fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o444)).unwrap();
        let refusal = save(&Rig::new(ignore), &path, "new").unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Io(io::ErrorKind::PermissionDenied));
        assert_eq!(fs::read(path).unwrap(), b"old");
    });
    assert!(status.success());
}

struct Failing(io::ErrorKind);

impl Write for Failing {
    fn write(&mut self, _: &[u8]) -> io::Result<usize> {
        Err(self.0.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn lost_output_fails_the_run_of_a_handler_that_only_logs_the_close() {
    let rig = Rig::new(|cx, event| match event {
        Event::Start => {
            Ok(cx.open_pipe(Pipe::writer(Failing(io::ErrorKind::StorageFull))).map(|id| cx.write(id, "!"))?)
        }
        Event::Close(stream, closed) => {
            cx.log_close(*stream, closed);
            Ok(cx.stop())
        }
        _ => Ok(()),
    });
    assert_eq!(rig.join().0.unwrap_err().kind(), ErrorKind::Io(io::ErrorKind::StorageFull));
}

#[test]
fn lost_output_fails_the_run_unless_a_handler_is_told_or_the_reader_has_left() {
    struct Tool(io::ErrorKind);
    impl Handler for Tool {
        fn on_start(&mut self, cx: &mut Context) -> Result {
            cx.run_in_background();
            let output = cx.open_pipe(Pipe::writer(Failing(self.0)))?;
            Ok(cx.write(output, "the result"))
        }
    }
    for (kind, is_lost) in [(io::ErrorKind::StorageFull, true), (io::ErrorKind::BrokenPipe, false)] {
        for stops_first in [true, false] {
            let mut event_loop = EventLoop::new().unwrap();
            event_loop.spawn(Tool(kind));
            let other = event_loop.spawn(Probe::new(ignore));
            wait_until(|| stops_first || event_loop.pump(MS).is_ok() && event_loop.stats().streams == 0);
            event_loop.with(&other, |_, cx| cx.stop()).unwrap();
            assert_eq!(event_loop.run().err().map(|loss| loss.kind()), is_lost.then_some(ErrorKind::Io(kind)));
        }
    }
    let rig = Rig::new(ignore);
    let output = rig.order(|cx| cx.open_pipe(Pipe::writer(Failing(io::ErrorKind::StorageFull)))).unwrap();
    rig.order(move |cx| cx.write(output, "the result"));
    assert!(rig.closed(output).error().is_some());
    rig.order(|cx| cx.stop());
    rig.join().0.unwrap();
}

#[test]
fn output_that_the_grace_period_cuts_off_in_a_reader_fails_the_run() {
    struct Tool(Option<io::PipeReader>);
    impl Handler for Tool {
        fn on_start(&mut self, cx: &mut Context) -> Result {
            let output = cx.open_pipe(Pipe::writer(io::sink()))?;
            cx.write_from(output, self.0.take().unwrap());
            Ok(cx.shutdown())
        }
    }
    let (reader, _writer) = io::pipe().unwrap();
    let mut event_loop = EventLoop::builder().grace(50 * MS).build().unwrap();
    event_loop.spawn(Tool(Some(reader)));
    assert!(event_loop.run().unwrap_err().to_string().contains("was lost"));
}

#[test]
fn an_idle_output_is_no_loss_in_a_shutdown_without_grace() {
    let rig = Rig::with(EventLoop::builder().grace(Duration::ZERO), ignore);
    rig.order(|cx| cx.open_pipe(Pipe::writer(io::sink())).map(|_| cx.shutdown())).unwrap();
    rig.join().0.unwrap();
}

#[test]
fn of_a_backlog_that_no_handler_waits_for_the_newest_is_written_first() {
    /// Reports when a job reads it.
    struct Data(u8, mpsc::Sender<u8>, thread::ThreadId);
    impl AsRef<[u8]> for Data {
        fn as_ref(&self) -> &[u8] {
            if thread::current().id() != self.2 {
                self.1.send(self.0).unwrap();
            }
            std::slice::from_ref(&self.0)
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    let (log, order) = mpsc::channel();
    let target = path.clone();
    let saved = run_once(EventLoop::builder(), move |cx| {
        for number in 0..100 {
            cx.write_file(&target, Data(number, log.clone(), thread::current().id()), |_| unreachable!())?;
        }
        Ok(())
    });
    saved.unwrap();
    assert_eq!(order.try_iter().take(2).collect::<Vec<_>>(), [0, 99]);
    assert_eq!(fs::read(path).unwrap(), [99]);
}

#[cfg(target_os = "linux")] // It names a pipe by its descriptor.
#[test]
fn a_backlog_for_a_device_keeps_its_order() {
    let (reader, writer) = io::pipe().unwrap();
    let path = format!("/dev/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&writer));
    let write_all = move |cx: &mut Cx| {
        Ok(["a", "b", "c", "d"]
            .into_iter()
            .try_for_each(|data| cx.write_file(&path, data, |_| order(|_| {})).map(drop))?)
    };
    run_once(EventLoop::builder(), write_all).unwrap();
    drop(writer);
    assert_eq!(read_all(reader), b"abcd");
}
