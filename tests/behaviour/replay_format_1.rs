//! A recording whose loop did not yet keep a stream open for the jobs that its input had started.

use crate::prelude::*;
use maypole::framing::Lines;
use std::cell::RefCell;
use std::rc::Rc;

/// The first release with recordings made it. One client sent two lines and half-closed, and then another sent one line
/// and waited. It must never be made anew.
const RECORDING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/behaviour/jobs-format-1.rec");

type Length = (StreamId, u64);
type Answer = fn(&mut Context<Length>, StreamId, u64);

/// Answers each line after a job, with `answer`.
struct Measurer {
    answer: Answer,
    log: Rc<RefCell<Vec<&'static str>>>,
}

impl Handler<Length> for Measurer {
    fn on_start(&mut self, cx: &mut Context<Length>) -> Result {
        cx.listen("127.0.0.1:17461")?;
        Ok(())
    }

    fn on_accept(&mut self, cx: &mut Context<Length>, stream: StreamId, _: ListenerId) -> Result {
        Ok(cx.set_framing(stream, Lines::new(100)))
    }

    fn on_read(&mut self, cx: &mut Context<Length>, stream: StreamId, line: &[u8]) -> Result {
        self.log.borrow_mut().push("line");
        let len = line.len() as u64;
        cx.spawn_job(move || len, move |len| (stream, len.unwrap()))?;
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<Length>, (stream, len): Length) -> Result {
        self.log.borrow_mut().push("answer");
        (self.answer)(cx, stream, len);
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context<Length>, _: StreamId, _: Closed) -> Result {
        self.log.borrow_mut().push("close");
        if self.log.borrow().iter().filter(|event| **event == "close").count() == 2 {
            cx.stop();
        }
        Ok(())
    }
}

fn replay(is_checked: bool, answer: Answer) -> Result<String, Error> {
    let mut event_loop = EventLoop::builder()
        .record_encoding(|len: &u64| Ok(len.to_le_bytes().to_vec()), |bytes| Ok(u64::from_le_bytes(bytes.try_into()?)))
        .replay_with(RECORDING, &ReplayOptions::new().check_output(is_checked))
        .build()?;
    let log = Rc::default();
    event_loop.spawn(Measurer { answer, log: Rc::clone(&log) });
    event_loop.run()?;
    Ok(log.take().join(" "))
}

const WHOLE: &str = "line line close answer answer line answer close";

#[test]
fn its_events_come_in_the_recorded_order() {
    for is_checked in [true, false] {
        assert_eq!(replay(is_checked, |cx, stream, len| cx.write(stream, len.to_string())).unwrap(), WHOLE);
    }
}

#[test]
fn a_step_that_it_lacks_does_not_end_the_replay() {
    let and_half_close: Answer = |cx, stream, len| {
        cx.write(stream, len.to_string());
        if len == 3 {
            cx.shutdown_write(stream);
        }
    };
    assert_eq!(replay(true, and_half_close).unwrap(), WHOLE);
}

#[test]
fn a_write_that_differs_or_is_missing_is_an_error() {
    let answers: [Answer; 2] = [|cx, stream, _| cx.write(stream, "many"), |_, _, _| ()];
    for answer in answers {
        assert_eq!(replay(true, answer).unwrap_err().kind(), ErrorKind::ReplayDiffers);
    }
}
