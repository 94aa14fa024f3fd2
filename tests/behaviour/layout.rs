//! The rules for the framework's folders, from docs/architecture.md.

use std::path::{Path, PathBuf};

const FOLDERS: [&str; 10] =
    ["base", "buffer", "driver", "sync", "mailbox", "stream", "source", "runtime", "event_loop", "sim"];

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

#[test]
fn each_folder_uses_only_those_before_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../framework/src");
    assert_eq!(root.read_dir().unwrap().count(), FOLDERS.len() + 1, "there is more than these folders and lib.rs");
    for (place, folder) in FOLDERS.into_iter().enumerate() {
        for file in files_in(&root.join(folder)) {
            let text = std::fs::read_to_string(&file).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            // Going by the crate's public names would hide the folder.
            for path in code.flat_map(|line| line.split("crate::").skip(1)) {
                let is_allowed = FOLDERS[..=place].iter().any(|earlier| path.starts_with(earlier));
                assert!(is_allowed, "{} uses crate::{path}", file.display());
            }
        }
    }
}

/// Otherwise `scripts/test-platforms` could test the ordinary build again, or leave its own in the place of that.
#[test]
fn the_build_has_the_cfg_that_was_asked_for() {
    let cfgs = [
        ("polling_test_poll_backend", cfg!(polling_test_poll_backend)),
        ("maypole_test_portable_wait", cfg!(maypole_test_portable_wait)),
        ("maypole_test_wine", cfg!(maypole_test_wine)),
    ];
    let built = cfgs.iter().find(|(_, is_set)| *is_set).map(|(name, _)| *name);
    assert_eq!(built, std::env::var("MAYPOLE_TEST_CFG").ok().as_deref());
}
