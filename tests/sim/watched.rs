//! A real server's handler, with checks around each callback.

use crate::prelude::*;

/// What has gone wrong. A panic would only cost the handler.
#[derive(Clone, Default)]
pub struct Violations(Rc<RefCell<Vec<String>>>);

impl Violations {
    pub fn check(&self, holds: bool, problem: impl FnOnce() -> String) {
        self.0.borrow_mut().extend((!holds).then(problem));
    }

    pub fn first(&self) -> Result {
        self.0.borrow().first().map_or(Ok(()), |problem| Err(problem.as_str().into()))
    }
}

pub struct Watched<H> {
    handler: H,
    most_queued: usize,
    open: BTreeSet<StreamId>,
    violations: Violations,
}

impl<H> Watched<H> {
    pub fn new(handler: H, most_queued: usize, violations: &Violations) -> Self {
        Self { handler, most_queued, open: BTreeSet::new(), violations: violations.clone() }
    }

    fn around<M>(
        &mut self,
        cx: &mut Context<M>,
        about: Option<StreamId>,
        call: impl FnOnce(&mut H, &mut Context<M>) -> Result,
    ) -> Result {
        self.violations
            .check(about.is_none_or(|stream| self.open.contains(&stream)), || format!("{about:?} is not open"));
        let result = call(&mut self.handler, cx);
        for &stream in &self.open {
            self.violations
                .check(cx.queued(stream) <= self.most_queued, || format!("{stream} has {} queued", cx.queued(stream)));
        }
        result
    }
}

impl<H: Handler<M>, M> Handler<M> for Watched<H> {
    fn on_start(&mut self, cx: &mut Context<M>) -> Result {
        self.handler.on_start(cx)
    }
    fn on_accept(&mut self, cx: &mut Context<M>, stream: StreamId, listener: ListenerId) -> Result {
        self.violations.check(self.open.insert(stream), || format!("{stream} came twice"));
        self.around(cx, Some(stream), |handler, cx| handler.on_accept(cx, stream, listener))
    }
    fn on_handshake(&mut self, cx: &mut Context<M>, stream: StreamId) -> Result {
        self.around(cx, Some(stream), |handler, cx| handler.on_handshake(cx, stream))
    }
    fn on_read(&mut self, cx: &mut Context<M>, stream: StreamId, data: &[u8]) -> Result {
        self.around(cx, Some(stream), |handler, cx| handler.on_read(cx, stream, data))
    }
    fn on_bad_frame(&mut self, cx: &mut Context<M>, stream: StreamId, error: &Error) -> Result {
        self.around(cx, Some(stream), |handler, cx| handler.on_bad_frame(cx, stream, error))
    }
    fn on_write(&mut self, cx: &mut Context<M>, stream: StreamId) -> Result {
        self.around(cx, Some(stream), |handler, cx| handler.on_write(cx, stream))
    }
    fn on_eof(&mut self, cx: &mut Context<M>, stream: StreamId) -> Result {
        self.around(cx, Some(stream), |handler, cx| handler.on_eof(cx, stream))
    }
    fn on_close(&mut self, cx: &mut Context<M>, stream: StreamId, closed: Closed) -> Result {
        let result = self.around(cx, Some(stream), |handler, cx| handler.on_close(cx, stream, closed));
        self.open.remove(&stream);
        result
    }
    fn on_message(&mut self, cx: &mut Context<M>, message: M) -> Result {
        self.around(cx, None, |handler, cx| handler.on_message(cx, message))
    }
    fn on_shutdown(&mut self, cx: &mut Context<M>) -> Result {
        self.handler.on_shutdown(cx)
    }
    fn on_stop(&mut self, cx: &mut Context<M>) -> Result {
        self.violations.check(self.open.is_empty(), || format!("{:?} had no on_close", self.open));
        self.handler.on_stop(cx)
    }
    fn mailbox_limit(&self) -> usize {
        self.handler.mailbox_limit()
    }
}

/// Half the seeds get faults that break nothing, so that more can be asked of them. Returns whether this is one.
pub fn choose_faults(sim: &mut Sim) -> bool {
    let (is_mild, often) = (sim.random(0..2) == 0, 300 * MS);
    let harsh = Faults::harsh()
        .resets(often)
        .descriptor_shortages(often, often)
        .partitions(often, 2 * SECOND)
        .pauses(5 * SECOND, often)
        .crashes(4 * SECOND, often);
    sim.set_faults(if is_mild { Faults::mild() } else { harsh });
    is_mild
}

/// Default shares, or tiny ones.
pub fn choose_builder(sim: &mut Sim) -> Builder {
    if sim.random(0..2) == 0 {
        return EventLoop::builder();
    }
    let mut few = || sim.random(1..4) as usize;
    let builder = EventLoop::builder().event_batch(few()).callback_share(few());
    builder.read_share(few() * 3000).write_share(few() * 3000)
}

/// Lets every fault and retry run its course.
pub fn calm_down(sim: &mut Sim) -> Result {
    sim.note("the faults end");
    sim.set_faults(Faults::none());
    sim.run_for(10 * SECOND)?;
    Ok(sim.run_until_quiet()?)
}

/// A shutdown must end the program within its grace time, with nothing left open.
pub fn shut_down(sim: &mut Sim, host: &str) -> Result {
    sim.with(host, |event_loop| event_loop.shutdown_handle().shutdown());
    sim.run_for(6 * SECOND)?;
    Ok(assert_eq!((sim.is_running(host), sim.descriptors(host)), (false, 0), "{host} is not done"))
}
