//! The little JSON that dumps and traces need. `serde_json` would upset type inference in users' crates.

use std::fmt::{self, Display, Write};

pub(crate) fn quoted(text: &str) -> impl Display {
    fmt::from_fn(move |f| {
        f.write_char('"')?;
        for c in text.chars() {
            if matches!(c, '"' | '\\') || c.is_control() {
                write!(f, "\\u{:04x}", u32::from(c))?
            } else {
                f.write_char(c)?
            }
        }
        f.write_char('"')
    })
}
