//! What a flight recording keeps of calls whose work is done elsewhere, and of a handler's identity.

use crate::prelude::*;
use std::fs::File;
use std::io::Cursor;
use std::rc::Rc;
use tempfile::TempDir;

type Script = Rc<dyn Fn(&mut Context) -> Result>;

/// Runs its script at its start, reads whatever comes, and stops the loop when a stream ends.
struct Scripted(Script);

impl Handler for Scripted {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        self.0(cx)
    }

    fn on_close(&mut self, cx: &mut Context, _: StreamId, _: Closed) -> Result {
        cx.shutdown();
        Ok(())
    }

    fn save_checkpoint(&self, cx: &Context) -> Result<Option<Vec<u8>>> {
        Ok(Some(postcard::to_stdvec(&cx.id())?))
    }

    fn restore_checkpoint(&mut self, cx: &mut Context, saved: &[u8]) -> Result {
        assert_eq!(postcard::from_bytes::<HandlerId>(saved)?, cx.id());
        Ok(())
    }
}

pub fn run(builder: Builder, script: impl Fn(&mut Context) -> Result + 'static) -> Result<(), Error> {
    let script: Script = Rc::new(script);
    let mut event_loop = builder.build()?;
    event_loop.supervise(&Restart::new().limit(1).backoff(MS, MS), move || Scripted(script.clone()));
    event_loop.run()
}

pub fn recorder(folder: &TempDir) -> Builder {
    EventLoop::builder().flight_recorder(folder.path())
}

pub fn player(folder: &TempDir) -> Builder {
    EventLoop::builder().replay(folder.path())
}

/// A stream whose peer takes everything.
pub fn sink(cx: &mut Context) -> Result<StreamId> {
    let listener = cx.listen(any_port())?;
    Ok(cx.connect(cx.listener_addr(listener)?))
}

#[track_caller]
pub fn assert_differs(result: Result<(), Error>, text: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == ErrorKind::ReplayDiffers && error.to_string().contains(text), "{error}");
}

#[test]
fn a_replay_notices_another_variant_of_a_tag_that_has_no_encoding() {
    use maypole_handlers::websocket::Kind;
    let send = |builder, kind: Kind| {
        run(builder, move |cx| {
            let stream = sink(cx)?;
            cx.write_tagged(stream, kind, "hello");
            Ok(cx.close(stream))
        })
    };
    let folder = TempDir::new().unwrap();
    send(recorder(&folder), Kind::Text).unwrap();
    send(player(&folder), Kind::Text).unwrap();
    assert_differs(send(player(&folder), Kind::Binary), r#"got the tag "Kind", variant 1,"#);
}

#[test]
fn a_replay_notices_other_bytes_from_a_reader() {
    let send = |builder, data: Vec<u8>| {
        run(builder, move |cx| {
            let stream = sink(cx)?;
            cx.write_from(stream, Cursor::new(data.clone()));
            cx.close(stream);
            Ok(())
        })
    };
    let folder = TempDir::new().unwrap();
    let data = vec![1; 200 * KIB];
    send(recorder(&folder), data.clone()).unwrap();
    send(player(&folder), data.clone()).unwrap();
    for other in [[&data[1..], &[2]].concat(), data[1..].to_vec(), [&data[..], &[1]].concat()] {
        assert_differs(send(player(&folder), other), "`write_from` gave stream 1 204800 B");
    }
    let unchecked = ReplayOptions::new().check_output(false);
    send(EventLoop::builder().replay_with(folder.path(), &unchecked), Vec::new()).unwrap();
}

#[test]
fn a_replay_notices_a_file_of_another_length() {
    let [folder, files] = [(); 2].map(|()| TempDir::new().unwrap());
    let send = |builder, text| {
        let path = files.path().join("file");
        std::fs::write(&path, text).unwrap();
        run(builder, move |cx| {
            let stream = sink(cx)?;
            cx.send_file(stream, File::open(&path)?);
            cx.close(stream);
            Ok(())
        })
    };
    send(recorder(&folder), "text").unwrap();
    send(player(&folder), "text").unwrap();
    assert_differs(send(player(&folder), "more text"), "expected `send_file` with 1 and 4");
}

#[test]
fn a_replay_notices_another_new_owner() {
    let hand_over = |builder, choice: usize| {
        run(builder, move |cx| {
            let stream = sink(cx)?;
            let children = [(); 2].map(|()| cx.spawn(Scripted(Rc::new(|_| Ok(())))));
            cx.hand_over(stream, children[choice].id())?;
            cx.shutdown();
            Ok(())
        })
    };
    let folder = TempDir::new().unwrap();
    hand_over(recorder(&folder), 0).unwrap();
    hand_over(player(&folder), 0).unwrap();
    assert_differs(hand_over(player(&folder), 1), "expected `hand_over`");
}

#[test]
fn an_extra_child_does_not_take_the_place_of_a_recorded_one() {
    struct Helper;
    impl Handler for Helper {}
    let spawn = |builder, has_helper: bool| {
        run(builder, move |cx| {
            if has_helper {
                cx.spawn(Helper);
            }
            cx.spawn(Scripted(Rc::new(|cx| {
                cx.shutdown();
                panic!("the bug")
            })));
            Ok(())
        })
    };
    let folder = TempDir::new().unwrap();
    spawn(recorder(&folder), false).unwrap();
    assert_differs(spawn(player(&folder), true), "got `spawn` with the type of checksum");
    let unchecked = ReplayOptions::new().check_output(false);
    let failure = spawn(EventLoop::builder().replay_with(folder.path(), &unchecked), true).unwrap_err();
    assert!(failure.to_string().ends_with("panicked: the bug"), "{failure}");
}

#[test]
fn a_replayed_handler_has_one_id() {
    let compare = |cx: &mut Context| {
        assert_eq!(cx.address().id(), cx.id());
        cx.stop();
        Ok(())
    };
    let folder = TempDir::new().unwrap();
    run(recorder(&folder), compare).unwrap();
    run(player(&folder), compare).unwrap();
}

#[test]
fn a_large_broadcast_is_checked_for_each_member() {
    let folder = TempDir::new().unwrap();
    let script = |last: u8, count: usize| {
        move |cx: &mut Context| {
            let members = [sink(cx)?, sink(cx)?, sink(cx)?];
            cx.write_to_each(members[..count].iter().copied(), [vec![0; 100 * KIB], vec![last]].concat());
            Ok(cx.shutdown_now())
        }
    };
    run(recorder(&folder), script(1, 3)).unwrap();
    run(player(&folder), script(1, 3)).unwrap();
    assert_differs(run(player(&folder), script(2, 3)), "goes on differently");
    assert_differs(run(player(&folder), script(1, 2)), "expected a write of");
}

#[test]
fn a_state_without_an_encoding_is_named_once_while_it_is_recorded() {
    let status = in_own_process(|| {
        let (warnings, folder) = (Warnings::record(), TempDir::new().unwrap());
        let script = |cx: &mut Context| {
            let stream = sink(cx)?;
            cx.set_state(stream, 'a');
            cx.set_state(stream, 7_u64);
            assert!(cx.state::<char>(stream).is_some() && cx.state_mut::<char>(stream).is_some());
            assert!(cx.state::<u64>(stream).is_some() && cx.state::<Duration>(stream).is_none());
            Ok(cx.shutdown())
        };
        run(recorder(&folder), script).unwrap();
        assert_eq!(warnings.text(), "the recording cannot be replayed: a stream's state, a char, has no encoding\n");
    });
    assert!(status.success());
}

#[derive(serde::Serialize, serde::Deserialize, Debug)]
#[serde(tag = "type")]
enum Tagged {
    Any {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        absent: Option<u8>,
        value: serde_json::Value,
        sender: HandlerId,
        from: SocketAddr,
        failure: Error,
    },
}

struct Printer;

impl Handler<Tagged> for Printer {
    fn on_message(&mut self, cx: &mut Context<Tagged>, message: Tagged) -> Result {
        let Tagged::Any { absent, value, sender, from, failure } = message;
        Err(format!("{absent:?} {value} {} {from} {failure}", sender == cx.id()).into())
    }

    fn save_checkpoint(&self, _: &Context<Tagged>) -> Result<Option<Vec<u8>>> {
        Ok(Some(Vec::new()))
    }
}

#[test]
fn a_message_may_use_what_serde_has_for_json() {
    let folder = TempDir::new().unwrap();
    for builder in [recorder(&folder), player(&folder)] {
        let mut event_loop = builder.record_serde::<Tagged>().build().unwrap();
        let printer = event_loop.spawn(Printer);
        let (value, from) = (serde_json::json!({"a": [1, 2.5, null]}), "10.0.0.1:2".parse().unwrap());
        let failure = Error::new(ErrorKind::Gone, "gone");
        printer.address().send(Tagged::Any { absent: None, value, sender: printer.id(), from, failure }).unwrap();
        let error = event_loop.run().unwrap_err().to_string();
        assert!(error.ends_with(r#"None {"a":[1,2.5,null]} true 10.0.0.1:2 gone"#), "{error}");
    }
}

/// Each waits in one callback for an answer to change, by `amount`.
const BUSY: [fn(&mut Context, StreamId, u32); 3] = [
    |cx, _, amount| {
        let end = cx.now() + amount * MS;
        while cx.now() < end {
            thread::sleep(Duration::ZERO);
        }
    },
    |cx, stream, amount| {
        while cx.can_write(stream) && cx.queued(stream) < amount as usize {
            cx.write(stream, "x");
        }
    },
    |cx, _, amount| while cx.random(0..u64::from(amount) + 1) != 1 {},
];

fn run_busy(builder: Builder, to: SocketAddr, busy: fn(&mut Context, StreamId, u32), amount: u32) -> Result<(), Error> {
    run(builder, move |cx| {
        let stream = cx.connect(to);
        busy(cx, stream, amount);
        Ok(cx.abort(stream))
    })
}

#[test]
fn a_changed_handler_that_waits_for_an_answer_to_change_does_not_hang_its_replay() {
    let (_listener, to) = listener();
    // Queries alone are no difference.
    for (busy, differs) in BUSY.into_iter().zip([false, true, true]) {
        let folder = TempDir::new().unwrap();
        run_busy(recorder(&folder), to, busy, 1).unwrap();
        run_busy(player(&folder), to, busy, 1).unwrap();
        let failure = run_busy(player(&folder), to, busy, 20_000).err();
        assert_eq!(failure.map(|error| error.kind()), differs.then_some(ErrorKind::ReplayDiffers));
        let unchecked = ReplayOptions::new().check_output(false);
        run_busy(EventLoop::builder().replay_with(folder.path(), &unchecked), to, busy, 20_000).unwrap();
    }
}

#[test]
fn nor_does_one_whose_callback_is_cut_off() {
    let (_listener, to) = listener();
    for busy in BUSY {
        let folder = TempDir::new().unwrap();
        run_busy(recorder(&folder), to, busy, 2).unwrap();
        let path = folder.path().join("run-000001.loop-0.000001.rec");
        let file = File::options().write(true).open(path).unwrap();
        let events = || maypole::recording::Recording::open(&folder).unwrap().filter_map(Result::ok);
        while events().any(|event| event.name == "abort") {
            file.set_len(file.metadata().unwrap().len() - 1).unwrap();
        }
        run_busy(player(&folder), to, busy, 2).unwrap();
    }
}

#[test]
fn a_replay_notices_other_arguments_of_a_process_but_not_another_folder() {
    let spawn = |builder, arguments: [&'static str; 2]| {
        run(builder, move |cx| {
            cx.spawn_process(std::process::Command::new("no-such-program").args(arguments)).unwrap_err();
            Ok(cx.stop())
        })
    };
    let folder = TempDir::new().unwrap();
    spawn(recorder(&folder), ["-v", "here/input"]).unwrap();
    spawn(player(&folder), ["-v", "there/input"]).unwrap();
    for arguments in [["-q", "here/input"], ["-v", "here/other"], ["here/input", "-v"]] {
        assert_differs(spawn(player(&folder), arguments), "`spawn_process` with the command");
    }
}
