//! What members type, made safe to show to others.

use std::fmt;
use std::sync::Arc;
use unicode_normalization::UnicodeNormalization;

const LONGEST_NAME: usize = 32;

/// Whether a terminal might act on `c`, or rearrange the line for it, instead of showing it.
fn is_unsafe(c: char) -> bool {
    let breaks_or_reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    (c.is_control() && c != '\t') || breaks_or_reorders
}

/// Whether `c` shows as nothing, so that two names could look the same. Joiners are left alone: scripts need them.
fn is_invisible(c: char) -> bool {
    matches!(c, '\u{ad}' | '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2060}'..='\u{2064}' | '\u{feff}')
}

/// Text with U+FFFD in place of whatever is unsafe.
pub fn printable(text: &str) -> String {
    text.replace(is_unsafe, "\u{fffd}")
}

/// The name of a member or a room. Two are the same if their keys are.
#[derive(Debug, Clone, PartialEq)]
pub struct Name {
    shown: Arc<str>,
    pub key: Arc<str>,
}

impl Name {
    pub fn new(text: &str) -> Result<Self, String> {
        let rule = if text.is_empty() || text.chars().count() > LONGEST_NAME {
            &format!("a name has 1 to {LONGEST_NAME} characters")
        } else if text.contains(char::is_whitespace) {
            "a name has no spaces"
        } else if text.contains(|c| is_unsafe(c) || is_invisible(c)) {
            "a name has no control characters"
        } else if text.starts_with('/') {
            "a name cannot start with /"
        } else {
            // Up and down again, so that `ß` meets `SS`, and both sigmas meet.
            let folded = text.nfkd().collect::<String>().to_lowercase().to_uppercase().to_lowercase();
            // A change of case can add marks, and leave them out of order.
            let key: String = folded.nfkc().collect();
            return Ok(Self { shown: text.into(), key: key.into() });
        };
        Err(rule.to_owned())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_steer_a_terminal() {
        assert_eq!(printable("a\r\x1b[2J\0\x7f\u{9b}\u{2028}\u{202e}b"), "a��[2J�����b");
        assert_eq!(printable("tab\tnaïve 👩‍💻"), "tab\tnaïve 👩‍💻");
    }

    #[test]
    fn names_match_in_any_case_and_composition() {
        for (one, other) in [("ann", "ANN"), ("éva", "E\u{301}VA"), ("straße", "STRASSE"), ("οδος", "ΟΔΟΣ")] {
            assert_eq!(Name::new(one).unwrap().key, Name::new(other).unwrap().key);
        }
        assert_eq!(Name::new("İ\u{655}").unwrap().key, Name::new("i\u{307}\u{655}").unwrap().key);
        assert_ne!(Name::new("eva").unwrap().key, Name::new("éva").unwrap().key);
    }

    #[test]
    fn a_bad_name_is_told_the_rule() {
        let long = "é".repeat(33);
        let cases =
            [(&*long, "1 to 32"), ("a\u{a0}b", "spaces"), ("a\x07", "control"), ("a\u{200b}", "control"), ("/a", "/")];
        for (text, rule) in cases {
            assert!(Name::new(text).unwrap_err().contains(rule), "{text:?}");
        }
        assert_eq!(Name::new(&long[2..]).unwrap().to_string(), long[2..]);
    }
}
