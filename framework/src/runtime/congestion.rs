//! Holding back whatever leads to a message that has congested a queue or mailbox.

use super::state::State;
use crate::base::table::Index;
use crate::mailbox::backpressure::{self, Obstacle};
use crate::mailbox::congestion::Congestion;
use crate::sync::remote::Notice;

impl State {
    /// Follows a callback for a plain message, or for a task of no stream, that has met `found`. Returns what the tasks
    /// that it has started are to wait for.
    #[inline(always)]
    pub fn spread_congestion(&mut self, handler: Index, found: &[Obstacle]) -> Vec<Obstacle> {
        let has_met_any = !found.is_empty() || self.streams.writer().congested.is_some();
        if has_met_any { self.spread_to_handler(handler, found) } else { Vec::new() }
    }

    #[cold]
    fn spread_to_handler(&mut self, handler: Index, found: &[Obstacle]) -> Vec<Obstacle> {
        let stream = self.streams.writer().congested.take();
        let own = self.actors.table().get(self.actors.key_at(handler)).map(|actor| actor.mailbox.clone());
        let Some(own) = own.filter(|_| !self.driver.has_old_turns()) else { return Vec::new() };
        let mut met = Vec::<Congestion>::new();
        met.extend(stream.and_then(|stream| self.congested.of_stream(stream, &mut self.streams)));
        // Pausing the senders does nothing about a backlog, whose next write would abort the stream.
        if let (Some(stream), Some(congestion)) = (stream, met.first())
            && self.streams.with(stream, |conn| conn.is_past_limit()) == Some(true)
            && own.depth() > 0
        {
            self.actors.add_holds(own.id.0, 1);
            congestion.obstacle.wake_when_gone(self.inbox.remote.waker(Notice::Relieved, own.id.0));
        }
        for obstacle in found {
            let Obstacle::Mailbox(mailbox) = obstacle else { continue };
            if mailbox.is_overloaded() && mailbox.id != own.id {
                met.extend(self.congested.of_mailbox(mailbox));
            } else if let Some(further) = mailbox.congestion() {
                // The sender has gone on with the message, which may yet lead elsewhere.
                further.spread_to(&own);
            }
        }
        for congestion in &met {
            congestion.spread_to(&own);
            if let Some(sender) = backpressure::sender() {
                congestion.obstacle.wake_when_gone(sender.into());
            }
        }
        met.into_iter().map(|congestion| congestion.obstacle).collect()
    }
}
