//! The program of one simulated host, from boot to crash.

use crate::base::error::{Error, Result};
use crate::base::text::short_type_name;
use crate::driver::SharedDriver;
use crate::driver::sim::{HostIndex, SimDriver, World};
use crate::event_loop::EventLoop;
use crate::event_loop::builder::Builder;
use crate::runtime::turn::observer::{Observer, Subject};
use std::any::Any;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// How many turns and callbacks a loop may make without sleeping.
const MOST_BUSY_STEPS: usize = 3_000_000;

type Boot = Box<dyn FnMut(&mut EventLoop) -> Result>;

/// What the `main` of a [host](super::Sim::host) returns: nothing, or a [`Result`].
pub trait BootResult {
    /// `Ok` if the program is to run.
    fn into_result(self) -> Result;
}

impl BootResult for () {
    fn into_result(self) -> Result {
        Ok(())
    }
}

impl BootResult for Result {
    fn into_result(self) -> Result {
        self
    }
}

pub(super) struct Node {
    pub event_loop: Option<EventLoop>,
    /// It takes turns only when the test pumps it.
    pub is_pumped: bool,
    /// `None` unless the test has chosen.
    pub is_strict: Option<bool>,
    pub lent: Option<Rc<RefCell<dyn Any>>>,
    world: Rc<RefCell<World>>,
    host: HostIndex,
    builder: Builder,
    boot: Boot,
    busy_steps: Rc<Cell<usize>>,
    failure: Option<Error>,
}

impl Node {
    pub fn new(world: Rc<RefCell<World>>, host: HostIndex, builder: Builder, boot: Boot) -> Self {
        Self {
            event_loop: None,
            is_pumped: false,
            is_strict: None,
            lent: None,
            world,
            host,
            builder,
            boot,
            busy_steps: Rc::default(),
            failure: None,
        }
    }

    pub fn is_running(&self) -> bool {
        self.event_loop.as_ref().is_some_and(|event_loop| !event_loop.is_finished())
    }

    /// The handlers start at once, so that a test's first packet finds them listening.
    pub fn start(&mut self) {
        self.kill();
        self.world.borrow_mut().record(self.host, format_args!("boots"));
        let driver =
            SimDriver::new(&self.world, self.host, self.builder.config.limits.events, self.builder.config.jobs.threads);
        let observer =
            TimelineObserver { world: self.world.clone(), host: self.host, busy_steps: self.busy_steps.clone() };
        let event_loop =
            EventLoop::simulated(SharedDriver::Sim(Rc::new(driver)), &self.builder, Box::new(observer), self.is_pumped);
        let booted =
            event_loop.map_err(Into::into).and_then(|event_loop| (self.boot)(self.event_loop.insert(event_loop)));
        if let Err(error) = booted {
            self.kill();
            self.failure.get_or_insert(Error::custom("cannot boot", error));
        }
        if !self.is_pumped {
            self.take_turn(false);
        }
        self.world.borrow_mut().power_on(self.host);
    }

    pub fn kill(&mut self) {
        if self.is_running() {
            self.world.borrow_mut().record(self.host, format_args!("is killed"));
        }
        // First, so that the loop's destructor has no socket left to say goodbye on.
        self.world.borrow_mut().end_process(self.host);
        self.drop_loop();
    }

    pub fn crash(&mut self) {
        self.world.borrow_mut().power_off(self.host);
        self.drop_loop();
    }

    fn drop_loop(&mut self) {
        self.note_failure();
        self.event_loop = None;
    }

    /// At once, and not when the loop has finished: a test may end, or the host crash, before that.
    fn note_failure(&mut self) {
        let Some(event_loop) = &mut self.event_loop else { return };
        let unhandled = event_loop.remote_ref().take_unhandled().filter(|_| self.is_strict != Some(false));
        // A pump returns it, as a real one does.
        let top_level = if self.is_pumped && self.is_strict != Some(true) { None } else { event_loop.take_failure() };
        if let Some(failure) = top_level.or(unhandled) {
            self.failure.get_or_insert(failure);
        }
    }

    pub fn take_turn(&mut self, is_cut_short: bool) {
        let Some(event_loop) = &mut self.event_loop else { return };
        let was_finished = event_loop.is_finished();
        let mut lent = self.lent.as_ref().map(|lent| lent.borrow_mut());
        match event_loop.take_simulated_turn(is_cut_short, lent.as_deref_mut()) {
            Ok(is_busy) => self.busy_steps.update(|steps| if is_busy { steps + 1 } else { 0 }),
            Err(failure) => _ = self.failure.get_or_insert(failure),
        }
        if event_loop.is_finished() && !was_finished {
            self.world.borrow_mut().record(self.host, format_args!("finishes"));
        }
    }

    /// Reports each failure once.
    pub fn check(&mut self) -> Result<(), Error> {
        if self.is_pumped {
            self.busy_steps.set(0);
        }
        self.note_failure();
        let failure = if self.event_loop.as_ref().is_some_and(|event_loop| event_loop.remote_ref().take_foreign_send())
        {
            Error::unsupported("another thread sent to it, which cannot be simulated; use a job or a host")
        } else if self.busy_steps.get() >= MOST_BUSY_STEPS {
            self.busy_steps.set(0);
            super::timed_out(format_args!("it made {MOST_BUSY_STEPS} turns and callbacks without sleeping"))
        } else if let Some(failure) = self.failure.take() {
            failure
        } else {
            return Ok(());
        };
        Err(Error::custom(format_args!("host {}", self.world.borrow().hosts[self.host].name), failure.into()))
    }
}

/// Writes callbacks into the timeline.
struct TimelineObserver {
    world: Rc<RefCell<World>>,
    host: HostIndex,
    busy_steps: Rc<Cell<usize>>,
}

impl Observer for TimelineObserver {
    fn begin(&mut self, handler: &'static str, callback: &'static str, subject: Subject<'_>) -> bool {
        self.busy_steps.update(|steps| steps + 1);
        let handler = short_type_name(handler);
        self.world.borrow_mut().record(self.host, format_args!("{handler}::{callback}({subject})"));
        true
    }

    fn fail(&mut self, failure: &Error) {
        self.world.borrow_mut().record(self.host, format_args!("FAILED: {failure}"));
    }
}
