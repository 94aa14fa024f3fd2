//! Jobs that are under way as a stream changes its owner, or ends it.

use crate::prelude::*;

/// Hands a stream to `Greeter` once a job has checked its first line.
struct Doorman(HandlerId);

impl Handler<StreamId> for Doorman {
    fn on_read(&mut self, cx: &mut Context<StreamId>, stream: StreamId, line: &[u8]) -> Result {
        if line == b"wait" {
            cx.pause(stream);
        }
        Ok(cx.spawn_job(|| (), move |_| stream).map(drop)?)
    }

    fn on_message(&mut self, cx: &mut Context<StreamId>, stream: StreamId) -> Result {
        Ok(cx.hand_over(stream, self.0)?)
    }
}

struct Greeter;

impl Handler for Greeter {
    fn on_adopt(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        Ok(cx.write(stream, "welcome"))
    }
}

#[test]
fn a_stream_that_a_result_hands_over_after_a_half_close_is_answered_by_its_new_owner() {
    for seed in 0..10 {
        let mut sim = Sim::new(seed);
        sim.host("server", |event_loop| {
            let greeter = event_loop.spawn(Greeter).id();
            let doorman = event_loop.spawn(Doorman(greeter));
            Ok(event_loop.with(&doorman, |_, cx| cx.listen("0.0.0.0:7").map(drop))??)
        });
        let client = sim.connect("server:7");
        client.write(["let me in", "wait"][seed as usize % 2]);
        client.shutdown_write();
        sim.run_for(SECOND).unwrap();
        assert_eq!((client.take_text(), client.has_eof()), ("welcome".into(), true), "seed {seed}");
    }
}

#[test]
fn a_job_from_the_on_close_that_ends_its_handler_is_finished() {
    struct Session(Results);
    impl Handler for Session {
        fn on_close(&mut self, cx: &mut Context, _: StreamId, _: Closed) -> Result {
            let saved = self.0.clone();
            Ok(cx.spawn_job(move || saved.lock().unwrap().push("saved".into()), drop).map(drop)?)
        }
    }
    let saved = Results::default();
    let shared = saved.clone();
    let mut sim = Sim::new(1);
    sim.host("server", move |event_loop| {
        let saved = shared.clone();
        event_loop.spawn(Probe::new(move |cx, event| match event {
            Event::Start => Ok(cx.listen("0.0.0.0:7").map(drop)?),
            Event::Accept(stream, _) => Ok(cx.spawn_for(*stream, Session(saved.clone())).map(drop)?),
            _ => Ok(()),
        }));
    });
    sim.connect("server:7").shutdown_write();
    sim.run_for(SECOND).unwrap();
    assert_eq!(*saved.lock().unwrap(), ["saved"]);
}

#[test]
fn a_stream_can_be_moved_from_on_eof() {
    let mut sim = Sim::new(1);
    let server =
        crate::server::Server::new(&mut sim, StreamOptions::new(), |cx: &mut Cx, event: &Event| match *event {
            Event::Adopt(stream) => Ok((cx.write(stream, "answer"), cx.close(stream)).0),
            Event::Eof(stream) => Ok(cx.move_to(stream, &cx.address())?),
            _ => Ok(()),
        });
    let (client, _) = server.accept(&mut sim);
    client.shutdown_write();
    sim.run_for(SECOND).unwrap();
    assert_eq!((client.take_text(), client.has_eof()), ("answer".into(), true));
}
