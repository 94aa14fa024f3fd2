//! What the tests of recordings share.

use crate::prelude::*;
use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use tempfile::TempDir;

pub type Log = Rc<RefCell<Vec<String>>>;

pub fn new_path() -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("run.rec");
    (folder, path)
}

/// Returns every event of the probe, and whatever `react` adds.
pub fn run(
    builder: Builder,
    mut react: impl FnMut(&mut Cx, &Event, &Log) -> Result + 'static,
) -> (Result<(), Error>, Vec<String>) {
    let log = Log::default();
    let shared = log.clone();
    let result = builder.build().and_then(|mut event_loop| {
        event_loop.spawn(Probe::new(move |cx, event| {
            shared.borrow_mut().push(format!("{event:?}"));
            react(cx, event, &shared)
        }));
        event_loop.run()
    });
    (result, log.take())
}

pub fn with_client(cx: &mut Cx, client: impl FnOnce(TcpStream) + Send + 'static) -> Result {
    let listener =
        cx.listen_with(any_port(), &ListenOptions::new().stream(StreamOptions::new().send_buffer(64 * KIB)))?;
    let address = cx.listener_addr(listener)?;
    if !cx.is_replay() {
        thread::spawn(move || client(connect_narrow(address)));
    }
    Ok(())
}

/// A client says three lines, each after the last one's answer.
pub fn answering(answer: fn(&mut Cx, StreamId, &[u8])) -> impl FnMut(&mut Cx, &Event, &Log) -> Result + Clone {
    move |cx, event, _| match event {
        Event::Start => with_client(cx, |mut client| {
            for word in ["one", "two", "six"] {
                let _ = client.write_all(word.as_bytes()).and_then(|()| client.read_exact(&mut [0; 3]));
            }
        }),
        Event::Read(stream, data) => Ok(answer(cx, *stream, data)),
        Event::Eof(_) => Ok(cx.stop()),
        _ => Ok(()),
    }
}

pub fn return_it(cx: &mut Cx, stream: StreamId, data: &[u8]) {
    cx.write(stream, data);
}

pub fn record_echo(path: &Path) -> Vec<String> {
    let (result, events) = run(EventLoop::builder().record(path), answering(return_it));
    result.unwrap();
    events
}
