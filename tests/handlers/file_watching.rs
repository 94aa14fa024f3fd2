//! `FileWatcher`.

use crate::prelude::*;
use maypole_handlers::FileWatcher;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

struct Watched {
    _rig: Rig,
    reports: mpsc::Receiver<Vec<PathBuf>>,
}

impl Watched {
    fn new(path: &Path) -> Self {
        let (rig, path, (sender, reports)) = (Rig::new(ignore), path.to_owned(), mpsc::channel());
        rig.order(|cx| {
            let report = move |paths| (sender.send(paths), order(|_| {})).1;
            let watcher = FileWatcher::new([path], cx.address(), report).unwrap();
            cx.spawn(watcher.debounce(20 * MS).ignore(|path| path.ends_with("ignored")));
        });
        Self { _rig: rig, reports }
    }

    /// The names of all that is reported, up to the report that has `name`.
    fn until(&self, name: &str) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        while !names.contains(name) {
            let paths = self.reports.recv_timeout(PATIENCE).unwrap();
            names.extend(paths.iter().map(|path| path.file_name().unwrap().to_string_lossy().into_owned()));
        }
        names
    }
}

#[test]
fn a_file_is_still_watched_after_each_save_by_rename_and_its_neighbours_are_not() {
    let folder = tempfile::tempdir().unwrap();
    let (file, draft) = (folder.path().join("notes"), folder.path().join("notes.swp"));
    fs::write(&file, "").unwrap();
    let watched = Watched::new(&file);
    for text in ["one", "two", "three"] {
        fs::write(&draft, text).and_then(|()| fs::rename(&draft, &file)).unwrap();
        assert_eq!(watched.until("notes").len(), 1);
    }
}

#[test]
fn a_folder_is_watched_but_for_reads_and_what_is_ignored() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("old"), "").unwrap();
    let watched = Watched::new(folder.path());
    fs::read(folder.path().join("old")).unwrap();
    ["ignored", "new"].into_iter().try_for_each(|name| fs::write(folder.path().join(name), "text")).unwrap();
    let names = watched.until("new");
    assert!(!names.contains("old") && !names.contains("ignored"), "{names:?}");
}

#[test]
#[cfg_attr(maypole_test_wine, ignore = "Wine 8 does not watch the folders that a watched one already holds")]
fn a_folder_is_watched_with_the_folders_in_it() {
    let folder = tempfile::tempdir().unwrap();
    let inner = folder.path().join("inner");
    fs::create_dir(&inner).unwrap();
    let watched = Watched::new(folder.path());
    fs::write(inner.join("new"), "text").unwrap();
    assert!(watched.until("new").iter().all(|name| name == "new" || name == "inner"));
}

#[test]
fn the_files_of_a_folder_that_is_moved_in_are_reported_even_if_its_own_name_is_ignored() {
    let folder = tempfile::tempdir().unwrap();
    let [inside, outside] = ["inside", "outside"].map(|name| folder.path().join(name));
    fs::create_dir(&inside).and_then(|()| fs::create_dir_all(outside.join("deep"))).unwrap();
    fs::write(outside.join("deep/new"), "text").unwrap();
    let watched = Watched::new(&inside);
    fs::rename(outside, inside.join("ignored")).unwrap();
    assert!(!watched.until("new").contains("ignored"));
}

#[test]
fn a_burst_of_changes_is_one_report() {
    let (folder, (sender, reports)) = (tempfile::tempdir().unwrap(), mpsc::channel());
    let (mut event_loop, file) = (EventLoop::new().unwrap(), folder.path().canonicalize().unwrap().join("file"));
    let probe =
        event_loop.spawn(Probe::new(|cx, event| Ok(matches!(event, Event::Shutdown).then(|| cx.stop()).unwrap_or(()))));
    let report = move |paths| (sender.send(paths), order(|cx| cx.shutdown())).1;
    event_loop.spawn(FileWatcher::new([folder.path()], probe.address(), report).unwrap());
    (0..100).try_for_each(|round| fs::write(&file, [round])).unwrap();
    event_loop.run().unwrap();
    assert_eq!(Vec::from_iter(reports.try_iter()), [[file]]);
}

#[test]
fn a_path_that_does_not_exist_is_named() {
    let error =
        Rig::new(ignore).order(|cx| FileWatcher::new(["no-such-file"], cx.address(), |_| order(|_| {})).unwrap_err());
    assert!(error.to_string().starts_with("cannot watch \"no-such-file\": "), "{error}");
}

#[cfg(unix)] // Windows does not let a watched folder's name be used again.
#[test]
fn a_folder_is_reported_and_still_watched_after_it_is_replaced_whatever_the_filter_says() {
    for name in ["root", "ignored"] {
        let parent = tempfile::tempdir().unwrap();
        let (root, draft) = (parent.path().join(name), parent.path().join("draft"));
        fs::create_dir(&root).unwrap();
        let watched = Watched::new(&root);
        fs::create_dir(&draft).and_then(|()| fs::rename(&draft, &root)).unwrap();
        watched.until(name);
        fs::write(root.join("new"), "").unwrap();
        assert!(!watched.until("new").contains("draft"));
    }
}

#[test]
fn a_panic_in_the_filter_fails_the_watcher() {
    let (folder, rig) = (tempfile::tempdir().unwrap(), Rig::new(ignore));
    let path = folder.path().to_owned();
    rig.order(|cx| {
        let watcher = FileWatcher::new([path], cx.address(), |_| order(|_| {})).unwrap();
        cx.spawn(watcher.ignore(|path| if path.ends_with("new") { panic!("on purpose") } else { false }));
    });
    fs::write(folder.path().join("new"), "").unwrap();
    expect!(rig, Event::ChildStop(_, Err(error)) if error.to_string().ends_with("panicked: on purpose"));
}

#[cfg(target_os = "linux")] // Only there does a watch need each folder to be readable.
#[test]
fn an_unreadable_folder_is_an_error_as_a_root_and_no_change_below_one() {
    use std::os::unix::fs::DirBuilderExt;
    let status = in_own_process(|| {
        become_unprivileged();
        let folder = tempfile::tempdir().unwrap();
        let closed = folder.path().join("closed");
        fs::DirBuilder::new().mode(0o000).create(&closed).unwrap();
        let watched = Watched::new(folder.path());
        fs::write(folder.path().join("new"), "").unwrap();
        assert_eq!(Vec::from_iter(watched.until("new")), ["new"]);

        let path = closed.clone();
        let error = Rig::new(ignore).order(|cx| FileWatcher::new([path], cx.address(), |_| order(|_| {})).unwrap_err());
        assert_eq!((error.kind(), error.to_string().matches("closed").count()), (io::ErrorKind::PermissionDenied, 1));
        fs::remove_dir(closed).unwrap();
    });
    assert!(status.success());
}

#[cfg(target_os = "linux")] // As above.
#[test]
fn a_file_in_an_unreadable_folder_is_watched() {
    use std::os::unix::fs::DirBuilderExt;
    let status = in_own_process(|| {
        become_unprivileged();
        let folder = tempfile::tempdir().unwrap();
        let private = folder.path().join("private");
        fs::DirBuilder::new().mode(0o300).create(&private).unwrap();
        let key = private.join("key");
        fs::write(&key, "old").unwrap();
        let watched = Watched::new(&key);
        fs::write(private.join("draft"), "newer").unwrap();
        fs::rename(private.join("draft"), &key).unwrap();
        assert_eq!(Vec::from_iter(watched.until("key")), ["key"]);
        fs::remove_file(key).and_then(|()| fs::remove_dir(private)).unwrap();
    });
    assert!(status.success());
}

#[cfg(unix)] // On Windows a link needs a privilege.
#[test]
fn a_link_anywhere_in_the_path_is_followed_when_it_is_pointed_elsewhere() {
    use std::os::unix::fs::symlink;
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let point =
        |link: &str, target: &str| symlink(target, at("new")).and_then(|()| fs::rename(at("new"), at(link))).unwrap();
    for (version, name) in [("v1", "one"), ("v2", "two")] {
        fs::create_dir(at(version)).unwrap();
        fs::write(at(version).join(name), "").unwrap();
        symlink(name, at(version).join("file")).unwrap();
    }
    // As Kubernetes lays out a secret.
    fs::create_dir(at("mount")).unwrap();
    point("data", "v1");
    point("mount/file", "../data/file");
    let watched = Watched::new(&at("mount/file"));
    let assert_follows = |name| {
        watched.until(name);
        fs::write(at("mount/file"), "text").unwrap();
        watched.until(name);
    };
    point("data", "v2");
    assert_follows("two");
    point("mount/file", "../v1/one");
    assert_follows("one");
    point("mount/file", "../v1/three");
    watched.until("one");
    fs::write(at("v1/three"), "").unwrap();
    assert_follows("three");
}

#[test]
fn a_file_that_is_written_under_another_name_is_reported() {
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [path, other_name] = folders.each_ref().map(|folder| folder.path().join("settings"));
    fs::write(&other_name, "1").unwrap();
    fs::hard_link(&other_name, &path).unwrap();
    let watched = Watched::new(&path);
    for text in ["2", "3"] {
        fs::write(&other_name, text).unwrap();
        watched.until("settings");
    }
}

#[cfg(unix)] // The test maps the file with `mmap`.
#[test]
#[allow(unsafe_code)]
fn a_file_that_is_written_through_memory_is_reported() {
    use std::os::fd::AsRawFd;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("table");
    fs::write(&path, "1").unwrap();
    let file = fs::File::options().read(true).write(true).open(&path).unwrap();
    let watched = Watched::new(&path);
    // SAFETY: the file has the one byte that is mapped, and the map is checked before it is used.
    unsafe {
        let map = libc::mmap(std::ptr::null_mut(), 1, libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd(), 0);
        assert_ne!(map, libc::MAP_FAILED);
        map.cast::<u8>().write_volatile(b'2');
        libc::msync(map, 1, libc::MS_SYNC);
        libc::munmap(map, 1);
    }
    watched.until("table");
}
