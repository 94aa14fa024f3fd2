//! Child processes that work for a stream.

use crate::prelude::*;
use std::process::{ExitStatus, Stdio};

/// Runs a process for each line, and answers with its output.
#[derive(Default)]
struct Cgi {
    client: Option<StreamId>,
    running: usize,
    most_running: usize,
}

impl Handler for Cgi {
    fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: ListenerId) -> Result {
        self.client = Some(stream);
        cx.configure(stream, |options| options.task_limit(4))?;
        Ok(cx.set_framing(stream, framing::Lines::new(KIB)))
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
        if Some(stream) != self.client {
            return Ok(cx.write(self.client.unwrap(), data));
        }
        self.running += 1;
        self.most_running = self.most_running.max(self.running);
        Ok(cx.spawn_process(&mut puppet(&["say=hi"])).map(drop)?)
    }

    fn on_exit(&mut self, _: &mut Context, _: ProcessId, _: Result<ExitStatus, Error>) -> Result {
        Ok(self.running -= 1)
    }
}

#[test]
fn processes_that_requests_start_pause_their_client_and_answer_after_its_half_close() {
    let mut event_loop = EventLoop::new().unwrap();
    let cgi = event_loop.spawn(Cgi::default());
    let address = event_loop.with(&cgi, |_, cx| cx.listen(any_port()).and_then(|id| cx.listener_addr(id)));
    let mut client = connect(address.unwrap().unwrap());
    client.write_all(&b"run\n".repeat(20)).unwrap();
    client.shutdown(std::net::Shutdown::Write).unwrap();
    let answers = thread::spawn(move || read_all(client));
    wait_until(|| event_loop.pump(Duration::MAX).is_ok() && answers.is_finished());
    assert_eq!(answers.join().unwrap(), b"hi\n".repeat(20));
    // The limit doubles for each second in which none ends.
    let most_running = event_loop.with(&cgi, |cgi, _| cgi.most_running).unwrap();
    assert!((4..20).contains(&most_running), "{most_running}");
}

#[test]
fn processes_that_the_lines_of_a_pipe_start_end_before_its_close() {
    let (mut input, mut exits) = (None, 0);
    let rig = Rig::new(move |cx, event| {
        match *event {
            Event::Start => {
                let lines = *input.insert(cx.open_pipe(Pipe::reader(io::Cursor::new("run\n".repeat(20))))?);
                cx.configure(lines, |options| options.task_limit(4))?;
                cx.set_framing(lines, framing::Lines::new(KIB));
            }
            Event::Read(stream, _) if Some(stream) == input => _ = cx.spawn_process(&mut puppet(&[]))?,
            Event::Eof(stream) => cx.close_after_tasks(stream),
            Event::Exit(..) => exits += 1,
            Event::Close(stream, _) if Some(stream) == input => {
                assert_eq!(exits, 20);
                cx.stop();
            }
            _ => {}
        }
        Ok(())
    });
    rig.join().0.unwrap();
}

#[test]
fn a_client_that_half_closes_waits_for_a_process_from_its_on_accept_unless_that_is_fed() {
    for is_fed in [false, true] {
        let mut client = None;
        let rig = Rig::new(move |cx, event| {
            match *event {
                Event::Accept(stream, _) => {
                    client = Some(stream);
                    let stdin = if is_fed { Stdio::piped() } else { Stdio::null() };
                    cx.spawn_process(puppet(&["wait", "say=hi"]).stdin(stdin))?;
                }
                Event::Eof(stream) => cx.close_after_tasks(stream),
                Event::Read(_, ref data) => cx.write(client.unwrap(), data),
                Event::Close(_, ref closed) => assert!(closed.error().is_none(), "{closed}"),
                _ => {}
            }
            Ok(())
        });
        let (client, _) = rig.accept();
        client.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(read_all(client), if is_fed { "" } else { "hi\n" }.as_bytes());
        rig.order(|cx| cx.stop());
        rig.join().0.unwrap();
    }
}

/// Runs a puppet for each of its lines, and copies their output.
struct Filter {
    lines: StreamId,
    output: StreamId,
    step: &'static str,
    children: Vec<Process>,
}

impl Handler for Filter {
    fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
        if stream == self.lines {
            self.children.push(cx.spawn_process(&mut puppet(&[self.step]))?);
        } else {
            cx.write(self.output, data);
        }
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context, stream: StreamId, closed: Closed) -> Result {
        assert!(closed.error().is_none(), "{closed}");
        Ok(if stream == self.lines {
            cx.stop()
        })
    }
}

fn filter(lines: usize, task_limit: usize, step: &'static str) -> (EventLoop, Handle<Filter>, io::PipeReader) {
    let (reader, writer) = io::pipe().unwrap();
    let mut event_loop = EventLoop::new().unwrap();
    let opener = event_loop.spawn(maypole_handlers::Echo);
    let filter = event_loop.with(&opener, |_, cx| -> Result<_> {
        let lines = cx.open_pipe(Pipe::reader(io::Cursor::new("run\n".repeat(lines))))?;
        cx.configure(lines, |options| options.task_limit(task_limit))?;
        cx.set_framing(lines, framing::Lines::new(KIB));
        let output = cx.open_pipe(writer)?;
        let filter = cx.spawn(Filter { lines, output, step, children: Vec::new() });
        cx.hand_over(lines, filter.id())?;
        cx.hand_over(output, filter.id())?;
        Ok(filter)
    });
    (event_loop, filter.unwrap().unwrap(), reader)
}

#[test]
fn children_that_wait_for_a_slow_reader_are_neither_given_up_nor_joined_by_more() {
    for lines in [1, 6] {
        let (mut event_loop, filter, mut reader) = filter(lines, 2, "out=1000000");
        let is_held = |filter: &mut Filter, cx: &mut Context| {
            filter.children.iter().any(|child| cx.has_backpressure(child.stdout.unwrap()))
        };
        wait_until(|| event_loop.pump(Duration::MAX).is_ok() && event_loop.with(&filter, is_held).unwrap());
        let set_timeout = |timeout| {
            move |filter: &mut Filter, cx: &mut Context| {
                cx.configure(filter.lines, |options| options.flush_timeout(timeout)).unwrap();
                filter.children.len()
            }
        };
        let started = event_loop.with(&filter, set_timeout(100 * MS)).unwrap();
        event_loop.run_until(Instant::now() + 1200 * MS).unwrap();
        assert_eq!(event_loop.with(&filter, set_timeout(PATIENCE)).unwrap(), started.max(lines.min(2)));
        let output = thread::spawn(move || io::copy(&mut reader, &mut io::sink()).unwrap());
        wait_until(|| event_loop.pump(Duration::MAX).is_ok() && output.is_finished());
        assert_eq!(output.join().unwrap(), lines as u64 * 1_000_000);
    }
}

#[cfg(unix)] // Windows has no limit on descriptors.
#[test]
fn childrens_pipes_pause_their_source_before_the_descriptors_run_out() {
    let status = in_own_process(|| {
        rlimit::setrlimit(rlimit::Resource::NOFILE, 128, 128).unwrap();
        let (mut event_loop, filter, _reader) = filter(100, 100, "hang");
        let is_paused = |filter: &mut Filter, cx: &mut Context| cx.has_backpressure(filter.lines);
        wait_until(|| event_loop.pump(Duration::MAX).is_ok() && event_loop.with(&filter, is_paused).unwrap());
        assert_eq!(event_loop.with(&filter, |filter, _| filter.children.len()).unwrap(), 64_usize.div_ceil(3));
    });
    assert!(status.success());
}
