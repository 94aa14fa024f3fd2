//! What members type, made safe to show to others.

use icu_properties::props::{BidiClass, BidiControl, DefaultIgnorableCodePoint, GeneralCategory, Script};
use icu_properties::{CodePointMapData, CodePointSetData};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

/// A room, by the key of its name.
pub type RoomKey = Arc<str>;

const LONGEST_NAME: usize = 32;

/// The Braille pattern without dots and the notehead that is not drawn. No property of Unicode marks them as blank.
const BLANK_SYMBOLS: [char; 2] = ['\u{2800}', '\u{1d159}'];
/// Unicode does not call these ignorable, but the keys that are stored in NATS leave them out.
const ANNOTATION_MARKS: RangeInclusive<char> = '\u{fff9}'..='\u{fffb}';
const FIRST_SPECIAL: char = '\u{fff0}';

fn category(c: char) -> GeneralCategory {
    CodePointMapData::<GeneralCategory>::new().get(c)
}

fn is_ignorable(c: char) -> bool {
    CodePointSetData::new::<DefaultIgnorableCodePoint>().contains(c)
}

fn is_bidi_control(c: char) -> bool {
    CodePointSetData::new::<BidiControl>().contains(c)
}

/// Whether `c` sets the direction of the text after it. A mere mark counts as one letter of its direction.
fn reorders(c: char) -> bool {
    let letters = [BidiClass::LeftToRight, BidiClass::RightToLeft, BidiClass::ArabicLetter];
    is_bidi_control(c) && !letters.contains(&CodePointMapData::<BidiClass>::new().get(c))
}

/// Whether a terminal might act on `c`, or rearrange the line for it, instead of showing it.
fn is_unsafe(c: char) -> bool {
    // Every line passes through here, and most need no table.
    if c.is_ascii() {
        return c.is_control() && c != '\t';
    }
    match category(c) {
        GeneralCategory::Control | GeneralCategory::LineSeparator | GeneralCategory::ParagraphSeparator => true,
        GeneralCategory::Format => reorders(c),
        _ => false,
    }
}

/// Whether `c` shows as nothing, so that two names could look the same. Those that scripts need are `is_modifier`.
fn is_invisible(c: char) -> bool {
    if !is_ignorable(c) {
        return BLANK_SYMBOLS.contains(&c);
    }
    let is_filler = category(c) == GeneralCategory::OtherLetter;
    let script = CodePointMapData::<Script>::new().get(c);
    // Those from the specials on are for flags, music and shorthand, or are reserved. Stored names may have them.
    let serves_no_script = c < FIRST_SPECIAL && matches!(script, Script::Common | Script::Unknown);
    is_filler || serves_no_script || is_bidi_control(c)
}

/// The rest of Unicode's default-ignorable characters, such as joiners and variation selectors. They show at most in
/// their neighbours, so they make no other name.
fn is_modifier(c: char) -> bool {
    (is_ignorable(c) && !is_invisible(c)) || ANNOTATION_MARKS.contains(&c)
}

/// Whether a member cannot tell that it has typed or pasted `c`.
pub fn is_unseen(c: char) -> bool {
    c.is_whitespace() || is_unsafe(c) || is_invisible(c) || is_modifier(c)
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
    fn what_scripts_and_emoji_need_is_allowed_in_a_name_and_left_out_of_its_key() {
        for c in "\u{34f}\u{17b4}\u{180e}\u{200c}\u{fe00}\u{fff0}\u{fffb}\u{1bca0}\u{1d173}\u{e0067}\u{e0fff}".chars() {
            assert_eq!(&*Name::new(&format!("a{c}")).unwrap().key, "a", "{c:?}");
        }
    }

    #[test]
    fn marks_and_invisible_spacing_are_allowed_in_text_but_not_in_a_name() {
        for c in "\u{ad}\u{61c}\u{200b}\u{200e}\u{200f}\u{2060}\u{2065}\u{206f}\u{feff}\u{1d159}".chars() {
            let text = format!("a{c}");
            assert_eq!(printable(&text), text);
            assert!(Name::new(&text).is_err(), "{c:?}");
        }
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
