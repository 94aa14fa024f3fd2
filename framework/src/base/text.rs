//! Text for timelines.

use std::fmt;

const BYTES_SHOWN: usize = 48;

/// The size and the start of some bytes.
pub(crate) struct Preview<'a>(pub &'a [u8]);

impl fmt::Display for Preview<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        preview(self.0.len() as u64, self.0).fmt(f)
    }
}

/// The same, for `len` bytes of which only the `start` is known.
pub(crate) fn preview(len: u64, start: &[u8]) -> impl fmt::Display {
    let start = &start[..start.len().min(BYTES_SHOWN)];
    let rest = if len > start.len() as u64 { "…" } else { "" };
    fmt::from_fn(move |f| write!(f, "{len} B \"{}\"{rest}", start.escape_ascii()))
}

pub(crate) fn escape_controls(text: String) -> String {
    if text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) || !text.contains(char::is_control) {
        return text;
    }
    text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() }).collect()
}

/// Without its module.
pub(crate) fn short_type_name(name: &str) -> &str {
    let path = name.split('<').next().unwrap_or(name);
    &name[path.rfind("::").map_or(0, |colons| colons + 2)..]
}
