//! Finding a peer that has vanished. Probes start only after a fault, since before one they would all be answered, and
//! a run of a simulated year would be made of little else.

use super::Stage;
use super::segments::Content;
use crate::driver::Keepalive;
use crate::driver::sim::event_queue::SimEvent;
use crate::driver::sim::{HostIndex, SocketId, World};
use std::time::Duration;

impl World {
    /// `host` has crashed, or is cut off from another.
    pub(in crate::driver::sim) fn probe_peers_on(&mut self, host: HostIndex) {
        for id in Vec::from_iter(self.sockets.iter().map(|(id, _)| *id)) {
            if self.connection(id).is_ok_and(|connection| connection.remote_host == host) {
                self.start_probes(id);
            }
        }
    }

    /// The socket's keepalive has changed.
    pub(super) fn restart_probes(&mut self, id: SocketId) {
        if self.connection(id).is_ok_and(|connection| connection.lost_probes.take().is_some()) {
            self.queue.cancel(|event| matches!(event, SimEvent::Keepalive(socket) if *socket == id));
        }
        self.start_probes(id);
    }

    fn start_probes(&mut self, id: SocketId) {
        let Ok(Stage::Established(peer)) = self.connection(id).map(|connection| connection.stage) else { return };
        if self.sockets.contains_key(&peer) && self.has_path(id) {
            return;
        }
        if let Ok(connection) = self.connection(id)
            && let (Some(keepalive), None) = (connection.keepalive, connection.lost_probes)
        {
            connection.lost_probes = Some(0);
            self.schedule(keepalive.idle, SimEvent::Keepalive(id));
        }
    }

    /// Whether a probe and its answer would get through.
    fn has_path(&mut self, id: SocketId) -> bool {
        let own = self.sockets.get(&id).map(|socket| socket.host);
        let other = self.connection(id).ok().map(|connection| connection.remote_host);
        own.zip(other).is_some_and(|(own, other)| self.can_reach(own, other) && self.can_reach(other, own))
    }

    pub(in crate::driver::sim) fn send_keepalive(&mut self, id: SocketId) {
        let has_path = self.has_path(id);
        let is_resending = self.held.iter().any(|(_, packet)| packet.sender == id);
        let now = self.elapsed();
        let Some(connection) = self.connection(id).ok().filter(|connection| !connection.is_broken()) else { return };
        let Some((keepalive, lost)) = connection.keepalive.zip(connection.lost_probes.take()) else { return };
        if has_path {
            return self.send_to_peer(id, Content::Keepalive);
        }
        // As on Linux, output that is not acknowledged is sent again in place of probes, and has its own timeout.
        let quiet =
            if is_resending && connection.unacknowledged > 0 { Duration::ZERO } else { now - connection.heard_at };
        if quiet < keepalive.idle {
            connection.lost_probes = Some(0);
            return self.schedule(keepalive.idle - quiet, SimEvent::Keepalive(id));
        }
        // As on Linux, a delivery timeout takes the place of the count.
        let silence = keepalive.idle + keepalive.interval * lost;
        if connection.delivery_timeout.map_or(lost == Keepalive::PROBES, |timeout| lost > 0 && silence >= timeout) {
            return self.time_out(id);
        }
        connection.lost_probes = Some(lost + 1);
        self.schedule(keepalive.interval, SimEvent::Keepalive(id));
    }
}
