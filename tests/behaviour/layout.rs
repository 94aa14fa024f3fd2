//! The rules for the framework's folders, from docs/architecture.md, and for the chat's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

const FOLDERS: [&str; 11] =
    ["base", "buffer", "driver", "sync", "recording", "mailbox", "stream", "source", "runtime", "event_loop", "sim"];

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

fn stream_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../framework/src/stream")
}

#[test]
fn each_module_of_a_stream_uses_only_those_before_it() {
    let root = stream_folder();
    let list = std::fs::read_to_string(root.join("mod.rs")).unwrap();
    let modules: Vec<_> = list.lines().filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';')).collect();
    assert_eq!(root.read_dir().unwrap().count(), modules.len() + 1);
    for file in files_in(&root).into_iter().filter(|file| *file != root.join("mod.rs")) {
        let path = file.strip_prefix(&root).unwrap().with_extension("");
        let place = modules.iter().position(|module| path.starts_with(module)).unwrap();
        let text = std::fs::read_to_string(&file).unwrap();
        for later in &modules[place + 1..] {
            // In a module's top file, `super` is the folder `stream`.
            let is_top = path.with_file_name(modules[place]) == path || path == Path::new(modules[place]).join("mod");
            let is_used =
                text.contains(&format!("stream::{later}")) || is_top && text.contains(&format!("super::{later}"));
            assert!(!is_used, "{} uses {later}", file.display());
        }
    }
}

#[test]
fn the_chats_modules_use_each_other_without_a_cycle() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../apps/src/chat");
    let mut uses = BTreeMap::<String, BTreeSet<String>>::new();
    for file in files_in(&root).into_iter().filter(|file| file.extension().is_some_and(|ending| ending == "rs")) {
        let path = file.strip_prefix(&root).unwrap().with_extension("");
        let module = path.iter().next().unwrap().to_str().unwrap();
        let is_top = path == Path::new(module) || path == Path::new(module).join("mod");
        let text = std::fs::read_to_string(&file).unwrap();
        let text = if is_top { text.replace("super::", "crate::chat::") } else { text };
        let used = text.split("crate::chat::").skip(1).filter_map(|path| Some(path.split_once("::")?.0.to_owned()));
        uses.entry(module.into()).or_default().extend(used.filter(|used| used != module));
    }
    assert!(uses["hub"].contains("nats") && uses["nats"].contains("rules"), "the imports were not found");
    while let Some((leaf, _)) = uses.iter().find(|(_, used)| !used.iter().any(|module| uses.contains_key(module))) {
        uses.remove(&leaf.clone());
    }
    assert!(uses.is_empty(), "{uses:?}");
}

#[test]
fn no_type_of_a_stream_has_methods_in_more_than_five_files() {
    let mut places = BTreeMap::<String, BTreeSet<PathBuf>>::new();
    for file in files_in(&stream_folder()) {
        for line in std::fs::read_to_string(&file).unwrap().lines().filter(|line| line.starts_with("impl")) {
            let header = line.trim_end_matches(" {");
            let without_generics = if header.ends_with('>') { header.rsplit_once('<').unwrap().0 } else { header };
            let name = without_generics.rsplit(' ').next().unwrap();
            places.entry(name.into()).or_default().insert(file.clone());
        }
    }
    assert!(places["Conn"].len() > 1, "the blocks were not found");
    for (name, files) in places {
        assert!(files.len() <= 5, "{name} is in {files:?}");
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
