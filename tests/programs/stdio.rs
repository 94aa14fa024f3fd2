//! Standard input and output as streams, whatever they are.

use maypole_tests::*;
use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Stdio};

fn puppet(steps: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_puppet"));
    command.args(steps).stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}

#[test]
fn regular_files_and_the_null_device_work() {
    let folder = tempfile::tempdir().unwrap();
    let (input, output) = (folder.path().join("input"), folder.path().join("output"));
    fs::write(&input, pattern(3 * MIB)).unwrap();
    let open = || File::open(&input).unwrap();
    assert!(puppet(&["cat"]).stdin(open()).stdout(File::create(&output).unwrap()).status().unwrap().success());
    assert!(fs::read(&output).unwrap() == pattern(3 * MIB));
    assert!(puppet(&["cat"]).stdin(open()).stdout(Stdio::null()).status().unwrap().success());
    let nothing = puppet(&["cat"]).stdin(Stdio::null()).output().unwrap();
    assert!(nothing.status.success() && nothing.stdout.is_empty());
}

#[test]
fn exit_waits_for_no_more_input() {
    let mut child = puppet(&["cat=once"]).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(b"one\n").unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stdout == b"one\n");
}

#[cfg(unix)] // Windows has no ptys, and cannot take back a read.
#[test]
fn a_terminal_keeps_its_flags_and_the_line_after_the_stream_has_closed() {
    let (mut master, slave) = open_pty();
    let flags = || rustix::fs::fcntl_getfl(&slave).unwrap();
    let (before, mut command) = (flags(), puppet(&["cat=once", "say=closed", "line"]));
    let mut child = command.stdin(slave.try_clone().unwrap()).spawn().unwrap();
    master.write_all(b"one\n").unwrap();
    assert_eq!(read_exactly(child.stdout.as_mut().unwrap(), 11), b"one\nclosed\n");
    master.write_all(b"two\n").unwrap();
    assert_eq!(child.wait_with_output().unwrap().stdout, b"std read Some(\"two\")\n");
    assert_eq!(flags(), before);
}

#[cfg(unix)] // Windows has no such flag.
#[test]
fn pipes_that_someone_else_made_non_blocking_lose_nothing() {
    let ((stdin, mut input), (output, stdout)) = (std::io::pipe().unwrap(), std::io::pipe().unwrap());
    rustix::io::ioctl_fionbio(&stdin, true).and(rustix::io::ioctl_fionbio(&stdout, true)).unwrap();
    let mut child = puppet(&["cat"]).stdin(stdin).stdout(stdout).spawn().unwrap();
    std::thread::spawn(move || input.write_all(&pattern(3 * MIB)).unwrap());
    assert!(read_all(output) == pattern(3 * MIB) && child.wait().unwrap().success());
}
