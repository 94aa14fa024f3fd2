//! The program of one simulated host, from boot to crash.

use crate::base::error::{Error, Result, drop_guarded, run_guarded};
use crate::base::id::HandlerId;
use crate::base::text::short_type_name;
use crate::driver::SharedDriver;
use crate::driver::sim::{HostIndex, LoopPlace, SimDriver, World};
use crate::event_loop::EventLoop;
use crate::event_loop::builder::Builder;
use crate::event_loop::group::Group;
use crate::runtime::turn::observer::{Observer, Subject};
use crate::sync::remote::TRACED_SENDS;
use std::any::Any;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// How many turns and callbacks a loop may make without sleeping.
const MOST_BUSY_STEPS: usize = 3_000_000;

type Boot = Box<dyn FnMut(&mut Group) -> Result>;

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

/// How a host's program is made.
pub(super) struct Program {
    pub builder: Builder,
    pub loops: usize,
    /// It takes turns only when the test pumps it.
    pub is_pumped: bool,
    pub boot: Boot,
}

pub(super) struct Node {
    pub group: Option<Group>,
    /// `None` unless the test has chosen.
    pub is_strict: Option<bool>,
    pub lent: Option<Rc<RefCell<dyn Any>>>,
    world: Rc<RefCell<World>>,
    host: HostIndex,
    program: Program,
    busy_steps: Rc<Cell<usize>>,
    failure: Option<Error>,
}

/// Tells a trace of the messages that have been sent since the last call.
fn record_sends(world: &mut World, has_callback_ended: bool) {
    if let Some(receivers) = TRACED_SENDS.replace(world.is_traced().then(Vec::new)) {
        world.record_sends(&receivers, has_callback_ended);
    }
}

impl Node {
    pub fn new(world: Rc<RefCell<World>>, host: HostIndex, program: Program) -> Self {
        Self {
            group: None,
            is_strict: None,
            lent: None,
            world,
            host,
            program,
            busy_steps: Rc::default(),
            failure: None,
        }
    }

    fn loops(&self) -> &[EventLoop] {
        self.group.as_ref().map_or(&[], |group| &group.local)
    }

    pub fn is_running(&self) -> bool {
        self.loops().iter().any(|event_loop| !event_loop.is_finished())
    }

    fn build_loop(&self, index: usize, builder: &Builder) -> Result<EventLoop, Error> {
        let place = (self.host, index);
        let driver = SimDriver::new(&self.world, place, builder.config.limits.events, builder.config.jobs.threads);
        let observer = TimelineObserver { world: self.world.clone(), place, busy_steps: self.busy_steps.clone() };
        EventLoop::simulated(SharedDriver::Sim(Rc::new(driver)), builder, Box::new(observer), self.program.is_pumped)
    }

    /// The handlers start at once, so that a test's first packet finds them listening.
    pub fn start(&mut self) {
        self.kill();
        self.world.borrow_mut().end_faults_of_program(self.host);
        self.world.borrow_mut().record(self.host, format_args!("boots"));
        record_sends(&mut self.world.borrow_mut(), true);
        let clock = self.world.borrow().clock.clone();
        let Program { builder, loops, .. } = &self.program;
        let group = Group::simulated(builder, *loops, &clock, |index, builder| self.build_loop(index, builder));
        let booted = group.map_err(Into::into).and_then(|group| (self.program.boot)(self.group.insert(group)));
        if let Err(error) = booted {
            self.kill();
            self.failure.get_or_insert(Error::custom("cannot boot", error));
        }
        for index in 0..self.loops().len() {
            // It will not see itself finish.
            if let Some(group) = self.group.as_mut().filter(|group| index > 0 && group.local[index].is_finished()) {
                group.note_finished(index);
            }
            if !self.program.is_pumped {
                self.take_turn(index, false);
            }
        }
        self.world.borrow_mut().power_on(self.host);
    }

    /// A job that has started may have had its effect, or a part of it.
    fn interrupt_jobs(&mut self) {
        let (interrupted, others) = self.world.borrow_mut().interrupt_jobs(self.host);
        for job in interrupted {
            self.world.borrow_mut().set_ending(self.host, true);
            run_guarded(job.run);
        }
        self.world.borrow_mut().set_ending(self.host, false);
        others.into_iter().for_each(drop_guarded);
    }

    pub fn kill(&mut self) {
        self.note_last_failure();
        if self.is_running() {
            self.interrupt_jobs();
            self.world.borrow_mut().record(self.host, format_args!("is killed"));
        }
        // First, so that the loop's destructor has no socket left to say goodbye on.
        self.world.borrow_mut().end_process(self.host);
        self.group = None;
    }

    pub fn crash(&mut self) {
        self.note_last_failure();
        self.interrupt_jobs();
        self.world.borrow_mut().power_off(self.host);
        self.group = None;
    }

    /// No pump will return it any more.
    pub fn note_last_failure(&mut self) {
        self.note_failure(false);
    }

    /// At once, and not when the loop has finished: a test may end, or the host crash, before that.
    fn note_failure(&mut self, is_left_to_pump: bool) {
        for event_loop in self.group.iter_mut().flat_map(|group| &mut group.local) {
            let unhandled = event_loop.remote_ref().take_unhandled().filter(|_| self.is_strict != Some(false));
            let top_level = if is_left_to_pump { None } else { event_loop.take_failure() };
            if let Some(failure) = top_level.or(unhandled) {
                self.failure.get_or_insert(failure);
            }
        }
    }

    pub fn take_turn(&mut self, index: usize, is_cut_short: bool) {
        let Some(group) = &mut self.group else { return };
        let event_loop = &mut group.local[index];
        let was_finished = event_loop.is_finished();
        let mut lent = self.lent.as_ref().map(|lent| lent.borrow_mut());
        match event_loop.take_simulated_turn(is_cut_short, lent.as_deref_mut()) {
            Ok(is_busy) => self.busy_steps.update(|steps| if is_busy { steps + 1 } else { 0 }),
            Err(failure) => _ = self.failure.get_or_insert(failure),
        }
        record_sends(&mut self.world.borrow_mut(), true);
        if event_loop.is_finished() && !was_finished {
            if group.local.len() > 1 {
                group.note_finished(index);
            }
            if !self.is_running() {
                self.world.borrow_mut().record(self.host, format_args!("finishes"));
            }
        }
    }

    /// Reports each failure once.
    pub fn check(&mut self) -> Result<(), Error> {
        if self.program.is_pumped {
            self.busy_steps.set(0);
        }
        // A pump returns it, as a real one does.
        self.note_failure(self.program.is_pumped && self.is_strict != Some(true));
        let failure = if self.loops().iter().any(|event_loop| event_loop.remote_ref().take_foreign_send()) {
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
    place: LoopPlace,
    busy_steps: Rc<Cell<usize>>,
}

impl Observer for TimelineObserver {
    fn begin(&mut self, id: HandlerId, handler: &'static str, callback: &'static str, subject: Subject<'_>) -> bool {
        self.busy_steps.update(|steps| steps + 1);
        let world = &mut *self.world.borrow_mut();
        record_sends(world, false);
        let is_mail = matches!(subject, Subject::Mail);
        world.record_callback(self.place, (id, short_type_name(handler)), callback, &subject, is_mail);
        true
    }

    fn fail(&mut self, failure: &Error) {
        self.world.borrow_mut().record_failure(self.place.0, format_args!("FAILED: {failure}"));
    }
}
