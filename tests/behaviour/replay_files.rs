//! A recording's file: making it, its limit, and reading one that is old, cut, damaged or foreign.

use crate::prelude::*;
use crate::replay_rig::*;
use std::fs;

fn replay(bytes: &[u8]) -> (Result<(), Error>, Vec<String>) {
    let (_folder, path) = new_path();
    fs::write(&path, bytes).unwrap();
    run(EventLoop::builder().replay(path), answering(return_it))
}

/// The first release with recordings made it, with `record_echo`. It must never be made anew.
const FORMAT_1: &[u8] = include_bytes!("echo-format-1.rec");

#[test]
fn a_recording_of_format_1_replays_whole() {
    let (result, events) = replay(FORMAT_1);
    result.unwrap();
    let input: Vec<_> = events.iter().filter_map(|event| event.strip_prefix("Read(stream 1, ")).collect();
    assert_eq!(input, ["[111, 110, 101])", "[116, 119, 111])", "[115, 105, 120])"]);
    assert_eq!(events.last().unwrap(), "Stop");
}

#[test]
fn a_file_that_is_cut_anywhere_replays_up_to_the_cut() {
    let whole = replay(FORMAT_1).1;
    let mut count = 0;
    for len in 1..FORMAT_1.len() {
        let (result, events) = replay(&FORMAT_1[..len]);
        result.unwrap();
        assert!(whole.starts_with(&events) && events.len() >= count, "{len} bytes give {events:?}");
        count = events.len();
    }
    assert_eq!(count, whole.len());
}

#[test]
fn any_damaged_byte_and_any_foreign_file_is_an_error() {
    for at in 0..FORMAT_1.len() {
        let mut bytes = FORMAT_1.to_vec();
        bytes[at] ^= 0x10;
        let error = replay(&bytes).0.unwrap_err().to_string();
        let expected = match at {
            0..18 => "it is not a maypole recording",
            18..22 => "and this release reads formats 1 and 4",
            _ => "it is damaged in the block at byte",
        };
        assert!(error.contains(expected), "{at}: {error}");
    }
    assert!(replay(b"").0.unwrap_err().to_string().ends_with("it is empty"));
}

#[test]
fn the_file_is_private_and_none_is_overwritten() {
    let (_folder, path) = new_path();
    record_echo(&path);
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777, 0o600);
    let before = fs::read(&path).unwrap();
    let error = EventLoop::builder().record(&path).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io(io::ErrorKind::AlreadyExists));
    assert_eq!(fs::read(&path).unwrap(), before);
}

#[test]
fn at_its_size_limit_a_recording_ends_and_the_server_goes_on() {
    let (_folder, path) = new_path();
    let react = |cx: &mut Cx, event: &Event, _: &Log| match event {
        Event::Start => with_client(cx, |client| assert_streams_back(client, MIB)),
        Event::Close(..) => Ok(cx.stop()),
        _ => echo(cx, event),
    };
    let (result, recorded) =
        run(EventLoop::builder().record_with(&path, &RecordOptions::new().size_limit(300_000)), react);
    result.unwrap();
    assert!((200_000..=300_000).contains(&path.metadata().unwrap().len()));
    let (result, events) = run(EventLoop::builder().replay(&path), react);
    assert!(result.unwrap_err().to_string().ends_with("the run went on: it has reached its limit of 300000 bytes"));
    assert!(events.len() > 2 && events.len() < recorded.len() && recorded.starts_with(&events));
}
