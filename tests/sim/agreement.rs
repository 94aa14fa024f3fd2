//! Scenarios that must go the same way on real sockets and in the simulator.

use crate::prelude::*;
use maypole::framing::LengthPrefix;

/// What one end of the connection does with each of its events.
type End = fn(&mut Cx, StreamId, &Event);

struct Scenario {
    options: fn(StreamOptions) -> StreamOptions,
    client: End,
    server: End,
}

#[derive(Default)]
struct Story {
    stream: Option<StreamId>,
    bytes: usize,
    /// Without the timing that a network is free to change: writes, and how reads are split.
    events: Vec<String>,
}

impl Story {
    fn hear(&mut self, event: &Event) {
        let text = match event {
            Event::Write(_) | Event::Timer(_) => return,
            Event::Read(_, data) => return self.bytes += data.len(),
            Event::Close(_, Closed { reason: CloseReason::Failed(error), .. }) => format!("{:?}", error.kind()),
            Event::Close(_, closed) => format!("{:?}", closed.reason),
            _ => event.name(),
        };
        self.events.extend((self.bytes > 0).then(|| format!("{} B", std::mem::take(&mut self.bytes))));
        self.events.push(text);
    }

    fn has_ended(&self) -> bool {
        self.stream.is_none() && !self.events.is_empty()
    }
}

type Stories = Rc<RefCell<[Story; 2]>>;

impl Scenario {
    fn new(client: End, server: End) -> Self {
        Self { options: |options| options, client, server }
    }

    /// Both ends are in one handler. A timer is heard by the client.
    fn probe(&self, stories: Stories) -> Probe {
        let (ends, options) = ([self.client, self.server], (self.options)(StreamOptions::new()));
        Probe::new(move |cx, event| {
            let stories = &mut *stories.borrow_mut();
            let end = match *event {
                Event::Start => {
                    let listener = cx.listen_with(any_port(), &ListenOptions::new().stream(options.clone()))?;
                    return Ok(stories[0].stream = Some(cx.connect(("localhost", cx.listener_addr(listener)?.port()))));
                }
                Event::Accept(stream, _) => (stories[1].stream = Some(stream), 1).1,
                Event::Connect(id)
                | Event::Read(id, _)
                | Event::Eof(id)
                | Event::BadFrame(id, _)
                | Event::Close(id, _) => usize::from(stories[0].stream != Some(id)),
                Event::Timer(_) => 0,
                _ => return Ok(()),
            };
            stories[end].hear(event);
            stories[end].stream.inspect(|&stream| ends[end](cx, stream, event));
            stories[end].stream.take_if(|_| matches!(event, Event::Close(..)));
            if stories.iter().all(Story::has_ended) {
                cx.stop();
            }
            Ok(())
        })
    }

    #[track_caller]
    fn gives(self, client: &str, server: &str) {
        let told = |stories: Stories| stories.take().map(|story| story.events.join(", "));
        let (mut event_loop, stories) = (EventLoop::new().unwrap(), Stories::default());
        event_loop.spawn(self.probe(stories.clone()));
        assert_eq!(event_loop.run_until(Instant::now() + PATIENCE).unwrap(), Status::Finished);
        assert_eq!(told(stories), [client, server], "on real sockets");
        for seed in 0..20 {
            let (mut sim, stories) = (Sim::new(seed), Stories::default());
            sim.set_faults(if seed == 0 { Faults::none() } else { Faults::mild() });
            sim.host("host", |_| {});
            sim.with("host", |event_loop| event_loop.spawn(self.probe(stories.clone())));
            sim.run_for(PATIENCE).unwrap();
            assert_eq!(told(stories), [client, server], "with seed {seed}:\n{:.30}", sim.timeline());
            assert!(!sim.is_running("host"));
        }
    }
}

fn close_at_eof(cx: &mut Cx, stream: StreamId, event: &Event) {
    matches!(event, Event::Eof(_)).then(|| cx.close(stream));
}

fn send_and_finish(cx: &mut Cx, stream: StreamId, event: &Event) {
    if let Event::Connect(_) = event {
        cx.write(stream, pattern(300_000));
        cx.shutdown_write(stream);
    }
}

#[test]
fn an_echo_after_a_half_close() {
    Scenario::new(send_and_finish, |cx, _, event| echo(cx, event).unwrap())
        .gives("connect, 300000 B, eof, Finished", "accept, 300000 B, eof, Finished");
}

#[test]
fn a_close_with_input_unread() {
    let reply = |cx: &mut Cx, stream, event: &Event| {
        if let Event::Accept(..) = event {
            cx.write(stream, pattern(200_000));
            cx.close(stream);
        }
    };
    Scenario::new(send_and_finish, reply).gives("connect, 200000 B, eof, Finished", "accept, Finished");
}

#[test]
fn a_truncated_frame() {
    let frame = |cx: &mut Cx, stream, event: &Event| match event {
        Event::Accept(..) => cx.set_framing(stream, LengthPrefix::new(usize::MAX).width(8).little_endian()),
        Event::BadFrame(..) => cx.write(stream, "no"),
        _ => {}
    };
    let send_half = |cx: &mut Cx, stream, event: &Event| {
        matches!(event, Event::Connect(_))
            .then(|| (cx.write(stream, [9, 0, 0, 0, 0, 0, 0, 0, 1]), cx.shutdown_write(stream)));
    };
    Scenario::new(send_half, frame).gives("connect, 2 B, eof, Finished", "accept, badframe, Truncated");
}

#[test]
fn an_idle_timeout() {
    Scenario { options: |options| options.idle_timeout(50 * MS), ..Scenario::new(close_at_eof, |_, _, _| {}) }
        .gives("connect, eof, Finished", "accept, IdleTimeout");
}

/// The simulator follows Linux, and other systems name or order these ends differently.
#[cfg(target_os = "linux")]
mod resets {
    use super::*;

    fn greet(cx: &mut Cx, stream: StreamId, event: &Event) {
        matches!(event, Event::Connect(_)).then(|| cx.write(stream, "!"));
    }

    #[test]
    fn an_abort() {
        Scenario::new(greet, |cx, stream, event| _ = matches!(event, Event::Read(..)).then(|| cx.abort(stream)))
            .gives("connect, Io(ConnectionReset)", "accept, 1 B, Aborted");
    }

    #[test]
    fn input_that_came_before_a_reset() {
        let read_late = |cx: &mut Cx, stream, event: &Event| match event {
            Event::Connect(_) => _ = (cx.write(stream, "!"), cx.pause(stream), cx.set_timer(200 * MS)),
            _ => cx.resume(stream),
        };
        let speak_and_abort = |cx: &mut Cx, stream, event: &Event| match event {
            Event::Accept(..) => cx.write(stream, "last words"),
            // A turn later, so that the words have left.
            Event::Read(..) => _ = cx.send_after(20 * MS, order(move |cx| cx.abort(stream))),
            _ => {}
        };
        Scenario::new(read_late, speak_and_abort).gives("connect, 10 B, Io(ConnectionReset)", "accept, 1 B, Aborted");
    }

    #[test]
    fn writing_on_to_a_peer_that_has_gone() {
        let write_on = |cx: &mut Cx, stream, event: &Event| match event {
            Event::Eof(_) => _ = cx.set_interval(10 * MS),
            Event::Timer(_) => cx.write(stream, "still there?"),
            _ => {}
        };
        let close = |cx: &mut Cx, stream, _: &Event| cx.close(stream);
        Scenario { options: |options| options.linger(Duration::ZERO), ..Scenario::new(write_on, close) }
            .gives("connect, eof, Io(BrokenPipe)", "accept, Finished");
    }

    #[test]
    fn an_overflow() {
        let flood = |cx: &mut Cx, stream, event: &Event| {
            (0..40).filter(|_| matches!(event, Event::Read(..))).for_each(|_| cx.write(stream, [0; MIB]));
        };
        let write_only = |cx: &mut Cx, stream, event: &Event| match event {
            Event::Connect(_) => _ = (cx.write(stream, "!"), cx.pause(stream), cx.set_timer(200 * MS)),
            _ => (cx.write(stream, "?"), cx.close(stream)).1,
        };
        Scenario { options: |options| options.queue_limit(MIB), ..Scenario::new(write_only, flood) }
            .gives("connect, Io(ConnectionReset)", "accept, 1 B, Overflow");
    }
}

/// Runs `probe` until it stops, on a real loop and in the simulator, and returns what each has logged.
fn on_both<T>(probe: impl Fn(Rc<RefCell<Vec<T>>>) -> Probe) -> [Vec<T>; 2] {
    let (mut event_loop, mut sim, logs) = (EventLoop::new().unwrap(), Sim::new(1), [(); 2].map(|()| Rc::default()));
    event_loop.spawn(probe(Rc::clone(&logs[0])));
    event_loop.run().unwrap();
    sim.host("host", |_| {});
    sim.with("host", |event_loop| event_loop.spawn(probe(Rc::clone(&logs[1]))));
    sim.run_until_quiet().unwrap();
    logs.map(|log| log.take())
}

#[test]
#[cfg(target_os = "linux")]
fn paths_that_cannot_name_a_file() {
    type Done = Box<dyn FnOnce(Result<(), Error>) -> Order>;
    type Call = fn(&mut Cx, &str, &str, Done) -> Result<TaskId, Error>;
    let calls: [Call; 7] = [
        |cx, _, path, done| cx.write_file(path, "", done),
        |cx, _, path, done| cx.read_file(path, 1, |read| done(read.map(drop))),
        |cx, _, path, done| cx.list_folder(path, |names| done(names.map(drop))),
        |cx, _, path, done| cx.sync_folder(path, done),
        |cx, _, path, done| cx.remove(path, done),
        |cx, file, path, done| cx.rename(file, path, done),
        |cx, _, path, done| cx.create_folder(path, done),
    ];
    for name in ["", &"n".repeat(256), "a\0b", "free/", "file/"] {
        for (place, call) in calls.into_iter().enumerate() {
            let folder = tempfile::tempdir().unwrap();
            let file = format!("{}/file", folder.path().display());
            let path = if name.is_empty() { String::new() } else { format!("{}/{name}", folder.path().display()) };
            let [real, simulated] = on_both(|log| {
                let (file, path) = (file.clone(), path.clone());
                Probe::new(move |cx, event| {
                    let Event::Start = event else { return Ok(()) };
                    let log = log.clone();
                    let done: Done = Box::new(move |result| {
                        log.borrow_mut().push(result.is_ok());
                        order(|cx| cx.stop())
                    });
                    cx.write_file(&file, "", |_| order(|_| ()))?;
                    call(cx, &file, &path, done)?;
                    Ok(())
                })
            });
            assert_eq!((real.len(), &real), (1, &simulated), "call {place} with {name:?}");
        }
    }
}

#[test]
fn set_up_errors() {
    let (_held, refusing) = refusing_port();
    let probe = move |log: Rc<RefCell<Vec<ErrorKind>>>| {
        Probe::new(move |cx, event| {
            if let Event::Start = event {
                let taken = cx.listen(any_port()).and_then(|listener| cx.listener_addr(listener))?;
                // The second is an address for documentation, which no machine has.
                log.borrow_mut()
                    .extend([taken, ([192, 0, 2, 1], 0).into()].map(|at| cx.listen(at).unwrap_err().kind()));
                cx.connect(refusing);
            } else if let Event::Close(_, closed) = event {
                log.borrow_mut().extend(error_kind(closed));
                cx.stop();
            }
            Ok(())
        })
    };
    use io::ErrorKind::{AddrInUse, AddrNotAvailable, ConnectionRefused};
    assert_eq!(on_both(probe), [[AddrInUse, AddrNotAvailable, ConnectionRefused].map(ErrorKind::Io); 2]);
}
