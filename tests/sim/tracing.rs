//! The feature `tracing`.

use crate::prelude::*;
use std::sync::{Arc, Mutex};

#[derive(Clone, Default)]
struct Output(Arc<Mutex<Vec<u8>>>);

impl io::Write for Output {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Fragile;

impl Handler for Fragile {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        cx.listen("0.0.0.0:7")?;
        Ok(())
    }

    fn on_read(&mut self, _: &mut Context, _: StreamId, _: &[u8]) -> Result {
        tracing::info!("the user's own");
        panic!("two\nlines")
    }
}

#[test]
fn a_callback_is_a_span_and_closes_failures_and_restarts_are_events() {
    // The subscriber is the process's.
    let status = in_own_process(|| {
        let output = Output::default();
        let writer = output.clone();
        let format = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).without_time();
        tracing::subscriber::set_global_default(format.with_writer(move || writer.clone()).finish()).unwrap();

        let mut sim = Sim::new(1);
        sim.set_faults(Faults::none());
        sim.host("server", |event_loop| _ = event_loop.supervise(&Restart::new(), || Fragile));
        let client = sim.connect("server:7");
        client.write("x");
        sim.run_for(SECOND).unwrap();

        let text = String::from_utf8(output.0.lock().unwrap().clone()).unwrap();
        let expected: [&[&str]; 4] = [
            &[
                "INFO callback{callback=\"on_read\" handler=\"",
                "Fragile\" id=handler ",
                " stream=stream ",
                "the user's own",
            ],
            &["ERROR maypole: handler failed handler=\"", "on_read panicked: two\\nlines"],
            &["DEBUG maypole: stream closed handler=\"", " peer=10.", " reason=\""],
            &["WARN maypole: handler restarted handler=\""],
        ];
        assert_eq!(text.lines().count(), expected.len(), "{text}");
        for (line, parts) in text.lines().zip(expected) {
            assert!(parts.iter().all(|part| line.contains(part)), "{line}");
        }
    });
    assert!(status.success());
}
