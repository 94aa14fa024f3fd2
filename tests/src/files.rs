//! One script of file operations, which must go alike on the real disk and on a simulated one.

use crate::{Cx, Order, order};
use maypole::{Access, Error, Result};
use std::fmt::Debug;
use std::path::Path;
use std::sync::{Arc, Mutex};

pub type Results = Arc<Mutex<Vec<String>>>;

/// Adds the result to `results`, with an error's kind alone.
pub fn keep<T: Debug>(results: &Results) -> impl FnOnce(Result<T, Error>) -> Order + use<T> {
    let results = results.clone();
    move |result| {
        let text = format!("{:?}", result.map_err(|error| error.kind()));
        order(move |_| results.lock().unwrap().push(text))
    }
}

/// It waits for none of its operations. Returns the results that they must have, sorted.
pub fn use_files(cx: &mut Cx, root: &Path, results: &Results) -> Result<Vec<String>> {
    let folder = root.join("data");
    let [draft, log, other] = ["draft", "log", "other"].map(|name| folder.join(name));
    let text = |label: &'static str| {
        let keep = keep(results);
        move |bytes: Result<Vec<u8>, Error>| keep(bytes.map(|bytes| (label, bytes.escape_ascii().to_string())))
    };
    cx.create_folder(&folder, keep(results))?;
    let file = cx.open_file(&draft, Access::CreateNew)?;
    cx.append(file, "one ")?;
    cx.append(file, "two")?;
    cx.write_at(file, 9, "!")?;
    cx.read_at(file, 2, 100, text("gap"))?;
    cx.write_at(file, 0, "ONE")?;
    cx.truncate(file, 7)?;
    cx.sync_file(file, keep(results))?;
    cx.rename(&draft, &log, keep(results))?;
    cx.append(file, " three")?;
    cx.read_file(&log, 100, text("renamed"))?;
    cx.read_at(file, 1000, 10, text("past the end"))?;
    cx.close_file(file);
    assert!(cx.append(file, "late").is_err());

    cx.write_file(&other, "whole", keep(results))?;
    let file = cx.open_file(&other, Access::Read)?;
    cx.read_at(file, 1, 3, text("replaced"))?;
    cx.close_file(file);
    let len = keep(results);
    cx.metadata(&log, move |found| len(found.map(|found| (found.len, found.is_folder))))?;
    for (path, access) in [(&log, Access::CreateNew), (&draft, Access::Read)] {
        let file = cx.open_file(path, access)?;
        cx.read_at(file, 0, 1, keep(results))?;
    }
    cx.remove(&other, keep(results))?;
    cx.sync_folder(&folder, keep(results))?;
    cx.list_folder(&folder, keep(results))?;

    let mut expected = vec!["Ok(())"; 6];
    expected.extend([r#"Ok(("gap", "e two\\x00\\x00!"))"#, r#"Ok(("renamed", "ONE two three"))"#]);
    expected.extend([r#"Ok(("past the end", ""))"#, r#"Ok(("replaced", "hol"))"#, "Ok((13, false))", r#"Ok(["log"])"#]);
    expected.extend(["Err(Io(AlreadyExists))", "Err(Io(NotFound))"]);
    expected.sort();
    Ok(expected.into_iter().map(Into::into).collect())
}
