//! Waking an async host when a pump is due.

use super::EventLoop;
use super::embedding::HostWake;
use crate::base::error::{Error, Result};
use crate::base::threading::{Mutex, lock};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

#[derive(Default)]
pub(super) struct DueFlag(Mutex<State>);

#[derive(Default)]
struct State {
    is_due: bool,
    waker: Option<Waker>,
}

impl DueFlag {
    fn set(&self) {
        let mut state = lock(&self.0);
        state.is_due = true;
        let waker = state.waker.take();
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Comes before the helper thread waits again.
    pub fn clear(&self) {
        lock(&self.0).is_due = false;
    }
}

impl EventLoop {
    /// Waits, on any async runtime, until a pump is due: for I/O, a message, a timer or leftover work. On a
    /// loop that has finished it returns at once.
    ///
    /// It always lets the runtime's other tasks run first, and can be dropped at any time, as in a `select!`. It uses the
    /// helper thread of [`wake_with`](Self::wake_with), so a loop takes one or the other.
    ///
    /// ```
    /// # use maypole::{EventLoop, Result, Status};
    /// # use std::time::Duration;
    /// async fn serve(event_loop: &mut EventLoop) -> Result {
    ///     while event_loop.pump(Duration::from_millis(2))? != Status::Finished {
    ///         event_loop.due().await?;
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub async fn due(&mut self) -> Result<(), Error> {
        let flag = match &self.due {
            Some(flag) => flag.clone(),
            None => {
                let flag = Arc::new(DueFlag::default());
                let shared = flag.clone();
                let wake = Box::new(move || shared.set());
                self.set_host_wake(HostWake::Future, |event_loop| event_loop.state.driver.wake_with(wake))?;
                self.due.insert(flag).clone()
            }
        };
        let is_finished = self.state.is_finished();
        let mut has_yielded = false;
        poll_fn(|cx| {
            let mut state = lock(&flag.0);
            if !state.is_due && !is_finished {
                state.waker = Some(cx.waker().clone());
            } else if has_yielded {
                return Poll::Ready(Ok(()));
            } else {
                drop(state);
                cx.waker().wake_by_ref();
            }
            has_yielded = true;
            Poll::Pending
        })
        .await
    }
}
