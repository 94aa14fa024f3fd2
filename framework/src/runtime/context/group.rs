//! Methods about the loop's group. A lone loop counts as a group of one.

use super::{Context, Scope};
use crate::base::id::TaskId;
use crate::runtime::diagnostics::{Dump, Part};
use crate::runtime::recorded::taped;
use crate::source::clock::Sleep;
use crate::sync::remote::{Notice, Remote};
use crate::sync::reply::{Response, oneshot};
use std::any::Any;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

/// How long a dump waits for a loop.
const DUMP_TIME: Duration = Duration::from_secs(1);
const FINISHED: &str = "the loop has finished";

type Asked = Result<Response<Box<dyn Any + Send>>, String>;

fn ask_for_part(remote: Option<Arc<Remote>>) -> Asked {
    let remote = remote.ok_or(FINISHED)?;
    if let Some(place) = remote.stuck_in() {
        return Err(format!("the loop is stuck in {place}"));
    }
    let (reply, response) = oneshot();
    remote.post(Notice::Dump(reply));
    Ok(response)
}

async fn part(asked: Asked, deadline: &mut Sleep) -> Result<Part, String> {
    let mut response = asked?;
    let answer = poll_fn(|cx| match Pin::new(&mut response).poll(cx) {
        Poll::Ready(answer) => Poll::Ready(answer.map_err(|_| FINISHED.to_string())),
        Poll::Pending => Pin::new(&mut *deadline).poll(cx).map(|()| Err(format!("no answer within {DUMP_TIME:?}"))),
    });
    Ok(*answer.await?.downcast().expect("a loop answers with its part"))
}

/// # The loop's group
impl<M: 'static> Context<'_, M> {
    /// Asks every loop of the group what it holds, and sends this handler `done(dump)` within a second.
    ///
    /// Each loop takes time in proportion to its streams and handlers.
    pub fn dump_group(&mut self, done: impl FnOnce(Dump) -> M + 'static) -> TaskId {
        let clock = self.clock();
        let remote = self.state.inbox.remote.clone();
        self.spawn_future(async move {
            let asked_at = clock.now();
            let mut deadline = clock.sleep(DUMP_TIME);
            let asked: Vec<_> = remote.group().into_iter().map(ask_for_part).collect();
            let mut loops = Vec::new();
            for asked in asked {
                loops.push(part(asked, &mut deadline).await);
            }
            done(Dump { asked_at, loops })
        })
    }
}

/// # The loop's group
impl<A: ?Sized> Scope<'_, A> {
    /// Returns the loop's index in its [`Group`](crate::Group), or 0 for a lone loop.
    pub fn loop_index(&self) -> usize {
        self.state.index
    }

    /// Returns the indices of the other loops of the group that are [stuck](crate::Group::run).
    pub fn stuck_loops(&self) -> Vec<usize> {
        let is_stuck = |(index, remote): &(usize, Option<Arc<Remote>>)| {
            *index != self.state.index && remote.as_ref().is_some_and(|remote| remote.stuck_in().is_some())
        };
        taped!(self.stuck_loops() => {
            self.state.inbox.remote.group().into_iter().enumerate().filter(is_stuck).map(|(index, _)| index).collect()
        })
    }
}
