//! Each name has its own colour, the same for everyone.

/// Those that read well on dark and on light. Red is for errors.
const PALETTE: [u8; 8] = [32, 33, 34, 35, 36, 94, 95, 96];
const RED: u8 = 31;
const DIM: u8 = 2;

fn styled(style: u8, text: &str) -> String {
    format!("\x1b[{style}m{text}\x1b[0m")
}

fn name(name: &str) -> String {
    let hash = name.bytes().fold(0_usize, |hash, byte| (hash * 31 + usize::from(byte)) % 65_521);
    styled(PALETTE[hash % PALETTE.len()], name)
}

/// `line` must be printable already.
pub(super) fn paint(line: &str) -> String {
    let Some((head, text)) = line.split_once(' ') else { return line.to_owned() };
    let within = |open, close| head.strip_prefix(open)?.strip_suffix(close);
    match (head, text.split_once(' '), within('<', '>'), within('[', ']')) {
        (_, _, Some(speaker), _) => format!("<{}> {text}", name(speaker)),
        (_, _, _, Some(speaker)) => format!("[{}] {text}", name(speaker)),
        ("~", Some((actor, action)), ..) => format!("~ {} {action}", name(actor)),
        ("*", ..) => styled(DIM, line),
        ("!", ..) => styled(RED, line),
        _ => line.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_speakers_name_is_coloured_and_always_alike() {
        let ann = name("a>nn");
        assert_eq!(paint("<a>nn> <bob> hi"), format!("<{ann}> <bob> hi"));
        assert_eq!(paint("[a>nn] psst"), format!("[{ann}] psst"));
        assert_eq!(paint("~ a>nn waves back"), format!("~ {ann} waves back"));
        assert_ne!(name("ann")[..5], name("eve")[..5]);
    }
}
