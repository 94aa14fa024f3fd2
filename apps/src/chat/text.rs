//! What members type, made safe to show to others.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::fmt;
use std::sync::Arc;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

const LONGEST_NAME: usize = 32;

/// Whether a terminal might act on `c`, or rearrange the line for it, instead of showing it.
fn is_unsafe(c: char) -> bool {
    let breaks_or_reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    (c.is_control() && c != '\t') || breaks_or_reorders
}

/// Whether `c` shows as nothing, so that two names could look the same. Those that scripts need are `is_modifier`.
fn is_invisible(c: char) -> bool {
    let is_filler = matches!(c, '\u{115f}' | '\u{1160}' | '\u{2800}' | '\u{3164}' | '\u{ffa0}' | '\u{1d159}');
    is_filler
        || matches!(
            c,
            '\u{ad}' | '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2060}'..='\u{206f}' | '\u{feff}'
        )
}

/// The rest of Unicode's default-ignorable characters, such as joiners and variation selectors. They show at most in
/// their neighbours, so they make no other name.
fn is_modifier(c: char) -> bool {
    matches!(c, '\u{34f}' | '\u{17b4}' | '\u{17b5}' | '\u{180b}'..='\u{180f}' | '\u{200c}' | '\u{200d}')
        || matches!(c, '\u{fe00}'..='\u{fe0f}' | '\u{fff0}'..='\u{fffb}' | '\u{1bca0}'..='\u{1bca3}')
        || matches!(c, '\u{1d173}'..='\u{1d17a}' | '\u{e0000}'..='\u{e0fff}')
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
        } else if text.chars().all(|c| is_modifier(c) || is_combining_mark(c)) {
            "a name needs a character that can be seen"
        } else if text.starts_with('/') {
            "a name cannot start with /"
        } else {
            // Up and down again, so that `ß` meets `SS`, and both sigmas meet.
            let folded = text
                .chars()
                .filter(|&c| !is_modifier(c))
                .nfkd()
                .collect::<String>()
                .to_lowercase()
                .to_uppercase()
                .to_lowercase();
            // A change of case can add marks, and leave them out of order.
            let key: String = folded.nfkc().collect();
            return Ok(Self { shown: text.into(), key: key.into() });
        };
        Err(rule.to_owned())
    }
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.shown)
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(&String::deserialize(deserializer)?).map_err(de::Error::custom)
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
    fn a_name_cannot_be_blank_or_differ_from_another_only_in_what_cannot_be_seen() {
        for blank in [
            "\u{3164}",
            "\u{ffa0}",
            "\u{115f}\u{1160}",
            "\u{2800}",
            "\u{200d}",
            "\u{fe0f}\u{301}",
            "\u{e0041}",
            "a\u{3164}",
        ] {
            assert!(Name::new(blank).is_err(), "{blank:?}");
        }
        assert_eq!(Name::new("a\u{200d}nn\u{fe0f}").unwrap().key, Name::new("ann").unwrap().key);
        assert_eq!(Name::new("👩‍💻").unwrap().to_string(), "👩‍💻");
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
