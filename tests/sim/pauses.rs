//! A queue of the program's own, which pauses whatever fills it.

use crate::answering::Served;
use crate::prelude::*;
use maypole::Pause;
use std::sync::{Arc, Mutex};
use std::task::Poll;

/// Each entry pauses its source.
#[derive(Clone, Default)]
struct Queue(Arc<Mutex<Vec<Option<Pause>>>>);

impl Queue {
    fn push(&self) {
        self.0.lock().unwrap().push(Pause::begin());
    }

    /// How many entries have come in each of several seconds.
    fn rates(&self, served: &mut Served) -> [usize; 4] {
        [(); 4].map(|()| {
            served.run_for(SECOND);
            std::mem::take(&mut *self.0.lock().unwrap()).len()
        })
    }
}

#[test]
fn a_stream_waits_with_its_buffered_lines_until_the_pause_is_dropped() {
    let queue = Queue::default();
    let shared = queue.clone();
    let mut served = Served::new(move |_, _, _| Ok(shared.push()));
    let _client = served.client("1\n2\n3\n");
    assert_eq!(queue.rates(&mut served), [1, 1, 1, 0]);
}

#[test]
fn so_does_a_producer() {
    let queue = Queue::default();
    let mut served = Served::new(|_, _, _| Ok(()));
    let mut items = vec![queue.clone(); 3].into_iter().map(|queue| order(move |_| queue.push()));
    served.order(|cx| cx.spawn_producer(move |_| Poll::Ready(items.next())));
    assert_eq!(queue.rates(&mut served), [1, 1, 1, 0]);
}

#[test]
fn the_result_of_a_job_pauses_the_stream_that_started_it() {
    let queue = Queue::default();
    let shared = queue.clone();
    let mut served = Served::new(move |cx, _, _| {
        let queue = shared.clone();
        Ok(_ = cx.spawn_job(|| (), move |_| order(move |_| queue.push()))?)
    });
    let client = served.client("1\n");
    served.run_for(SECOND);
    client.write("2\n");
    assert_eq!(queue.rates(&mut served), [1, 1, 0, 0]);
}

#[test]
fn a_pause_that_is_dropped_in_its_callback_holds_nothing_up_and_a_host_has_no_source() {
    let mut served = Served::new(|cx, stream, line| {
        assert!(Pause::begin().is_some());
        Ok(cx.write(stream, line))
    });
    let client = served.client("1\n2\n");
    served.run_for(SECOND);
    assert_eq!(client.take(), b"12");
    assert!(served.order(|_| Pause::begin()).is_none());
}
