//! Whatever a member types, what others are shown is one printable line, and a name is the same in any letter case.

#![no_main]

#[allow(dead_code)]
#[path = "../../apps/src/chat/command.rs"]
mod command;
#[allow(dead_code)]
#[path = "../../apps/src/chat/text.rs"]
mod text;

use command::Command;
use text::Name;
use unicode_normalization::UnicodeNormalization;

fn check_shown(text: &str) {
    assert!(
        !text.contains(|c: char| c.is_control() && c != '\t' || ('\u{2028}'..='\u{202e}').contains(&c)),
        "{text:?}"
    );
}

fn check_name(name: &Name) {
    let shown = name.to_string();
    check_shown(&shown);
    assert!(
        (1..=32).contains(&shown.chars().count()) && !shown.contains(char::is_whitespace) && !shown.starts_with('/')
    );
    // Unicode defines a change of case on text whose marks are in order. An unseen character would keep them apart.
    let ordered: String = shown.chars().filter(|&c| !text::is_unseen(c)).nfd().collect();
    for other in [ordered.to_lowercase(), ordered.to_uppercase()].iter().flat_map(|other| Name::new(other)) {
        assert_eq!(other.key, name.key, "{shown:?} and {other:?}");
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let line = String::from_utf8_lossy(data);
    if line.trim().is_empty() {
        return;
    }
    Name::new(line.trim()).iter().for_each(check_name);
    match Command::parse_numbered(&line) {
        Ok(Command::Say(text) | Command::Me(text)) | Err(text) => check_shown(&text),
        Ok(Command::Msg(name, text)) => {
            check_name(&name);
            check_shown(&text);
        }
        Ok(Command::Join(name, _) | Command::Nick(name)) => check_name(&name),
        Ok(Command::History(..) | Command::Mark) => {}
        Ok(Command::Who | Command::Rooms | Command::Help | Command::Quit) => {}
    }
});
