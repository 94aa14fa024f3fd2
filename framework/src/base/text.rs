//! Text for timelines.

use std::fmt;

const BYTES_SHOWN: usize = 48;

/// The size and the start of some bytes.
pub(crate) struct Preview<'a>(pub &'a [u8]);

impl fmt::Display for Preview<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (start, rest) = self.0.split_at(self.0.len().min(BYTES_SHOWN));
        write!(f, "{} B \"{}\"{}", self.0.len(), start.escape_ascii(), if rest.is_empty() { "" } else { "…" })
    }
}

pub(crate) fn escape_controls(text: String) -> String {
    if !text.contains(char::is_control) {
        return text;
    }
    text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() }).collect()
}

/// Without its module.
pub(crate) fn short_type_name(name: &str) -> &str {
    let path = name.split('<').next().unwrap_or(name);
    &name[path.rfind("::").map_or(0, |colons| colons + 2)..]
}
