//! `Reactor` on the simulated network.

use super::{SimDriver, unsupported};
use crate::driver::{Event, Interest, Reactor, TimeSource, Token, Wait};
use std::io;
use std::task::Waker;
use std::time::Instant;

impl Reactor for SimDriver {
    fn now(&self) -> Instant {
        self.clock.now()
    }

    fn time_source(&self) -> TimeSource {
        self.clock.clone()
    }

    fn watch(&self, token: Token, interest: Interest) -> io::Result<()> {
        self.with(token, |world, id| {
            world.watch(id, interest);
            Ok(())
        })
    }

    /// Even in level mode, since a loop that kept asking would never be quiet.
    fn reports_resets(&self) -> bool {
        true
    }

    /// Only its `Sim` runs the loop, and that does the waiting.
    fn wait(&self, _: Wait, events: &mut Vec<Event>) -> io::Result<()> {
        self.world.borrow_mut().collect_events(self.place, self.event_batch, events);
        Ok(())
    }

    fn waker(&self) -> Waker {
        self.world.borrow_mut().process(self.place).wake_flag.clone().into()
    }

    fn wake_with(&self, _: Box<dyn FnMut() + Send>) -> io::Result<()> {
        unsupported("a helper thread")
    }

    #[cfg(unix)]
    fn descriptor(&self) -> io::Result<std::os::fd::OwnedFd> {
        unsupported("a real descriptor")
    }

    fn hand_off(&self, wait: Wait) {
        self.world.borrow_mut().process(self.place).begin_sleep(wait);
    }

    fn take_back(&self, _: &mut Vec<Event>) {}
}
