//! Packets between hosts: their delay, and what keeps them from arriving.

use super::event_queue::SimEvent;

use super::tcp::{Content, Segment};
use super::world::World;
use super::{Faults, HostIndex, SocketId};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

const LOOPBACK_LATENCY: Duration = Duration::from_micros(10);
/// How long Linux keeps trying to send, and to connect.
const SEND_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(127);

/// Linux's shortest time before it sends a segment again, and its first for a SYN. Each doubles with every loss.
const RETRANSMIT_TIME: Duration = Duration::from_millis(200);
const SYN_RETRANSMIT_TIME: Duration = Duration::from_secs(1);
const MOST_RETRANSMITS: u32 = 6;
const MOST_BACKOFFS: usize = 8;

/// When a segment is sent again after that many losses, from its first try.
fn time_of_retransmit(segment: &Segment, losses: usize) -> Duration {
    let first = if matches!(segment, Segment::Syn { .. }) { SYN_RETRANSMIT_TIME } else { RETRANSMIT_TIME };
    first * ((1 << losses) - 1)
}

/// One direction between two hosts, with faults of its own.
pub(super) struct Link {
    faults: Faults,
    busy_until: Instant,
}

pub(super) struct Packet {
    pub from: HostIndex,
    pub to: HostIndex,
    pub sender: SocketId,
    pub segment: Segment,
    pub sent: Instant,
    /// When it leaves its host for the last time.
    pub leaves: Instant,
}

impl World {
    pub fn set_link_faults(&mut self, from: HostIndex, to: HostIndex, faults: Option<Faults>) {
        match faults {
            Some(faults) => self.links.insert((from, to), Link { faults, busy_until: self.now() }),
            None => self.links.remove(&(from, to)),
        };
    }

    pub(super) fn faults_between(&self, from: HostIndex, to: HostIndex) -> &Faults {
        self.links.get(&(from, to)).map_or(&self.faults, |link| &link.faults)
    }

    /// How much later a TCP segment arrives for the times that it is lost.
    pub(super) fn retransmit_delay(&mut self, from: HostIndex, to: HostIndex, segment: &Segment) -> Duration {
        let chance = if from == to { 0.0 } else { self.faults_between(from, to).segment_losses };
        let losses = (0..MOST_RETRANSMITS).take_while(|_| self.rng.chance(chance)).count();
        let delay = time_of_retransmit(segment, losses);
        if losses > 0 {
            let to = self.hosts[to].name.clone();
            self.record(from, format_args!("FAULT: a segment to {to} is lost, and comes {delay:?} late"));
        }
        delay
    }

    /// When `len` bytes that are sent now will have left, and when they will arrive.
    pub(super) fn travel(&mut self, from: HostIndex, to: HostIndex, len: usize) -> (Instant, Instant) {
        let now = self.now();
        if from == to {
            return (now, now + LOOPBACK_LATENCY);
        }
        let (faults, busy_until) = match self.links.get_mut(&(from, to)) {
            Some(link) => (&link.faults, &mut link.busy_until),
            None => (&self.faults, &mut self.hosts[from].busy_until),
        };
        let sending = Duration::from_nanos((len as u64).saturating_mul(1_000_000_000) / faults.bandwidth);
        *busy_until = now.max(*busy_until) + sending;
        (*busy_until, *busy_until + self.rng.time(faults.latency.clone()))
    }

    pub(super) fn can_reach(&self, from: HostIndex, to: HostIndex) -> bool {
        self.hosts[to].is_up && self.cuts.range((from, to, 0)..=(from, to, u64::MAX)).next().is_none()
    }

    fn may_arrive(&self, packet: &Packet) -> bool {
        self.can_reach(packet.from, packet.to) && !self.backing_off.contains(&packet.sender)
    }

    pub(super) fn on_arrival(&mut self, packet: Packet) {
        if self.may_arrive(&packet) {
            return self.on_segment(packet);
        }
        // Nobody is left to send it again, or what follows it.
        if self.hosts[packet.from].crashed_at >= Some(packet.sent) && !self.sockets.contains_key(&packet.sender) {
            return self.lose_packets(|other| other.sender == packet.sender);
        }
        if !self.held.iter().any(|(_, other)| other.sender == packet.sender) {
            let timeout = if matches!(packet.segment, Segment::Syn { .. }) { CONNECT_TIMEOUT } else { SEND_TIMEOUT };
            let chosen = self.connection(packet.sender).ok().and_then(|connection| connection.delivery_timeout);
            self.schedule(chosen.unwrap_or(timeout), SimEvent::GiveUp(packet.sender, self.now()));
        }
        self.held.push((self.now(), packet));
    }

    pub(super) fn give_up(&mut self, socket: SocketId, since: Instant) {
        if self.held.iter().any(|(at, packet)| packet.sender == socket && *at == since) {
            self.time_out(socket);
        }
    }

    pub(super) fn time_out(&mut self, socket: SocketId) {
        self.lose_packets(|packet| packet.sender == socket);
        self.break_connection(socket, std::io::ErrorKind::TimedOut);
    }

    fn lose_packets(&mut self, is_lost: impl Fn(&Packet) -> bool) {
        self.held.retain(|(_, packet)| !is_lost(packet));
        self.queue
            .cancel(|event| matches!(event, SimEvent::Arrival(packet) | SimEvent::Retry(packet) if is_lost(packet)));
    }

    /// Some packets that were held may have a way now.
    pub(super) fn resend_held(&mut self) {
        if self.faults.has_backoff {
            self.begin_backoffs();
        } else {
            self.queue.cancel(|event| matches!(event, SimEvent::BackoffEnd(_)));
            self.backing_off.clear();
        }
        self.deliver_held();
    }

    /// A sender tries at doubling intervals, so what it holds may arrive long after a newer connection's data.
    fn begin_backoffs(&mut self) {
        for place in 0..self.held.len() {
            let (since, packet) = &self.held[place];
            let sender = packet.sender;
            if self.may_arrive(packet) && self.sockets.contains_key(&sender) {
                let waited = self.now() - *since;
                let tries = (1..).map(|tries| time_of_retransmit(&packet.segment, tries));
                let next = tries.take(MOST_BACKOFFS).find(|&next| next >= waited).unwrap_or(waited);
                self.backing_off.insert(sender);
                self.schedule(next - waited, SimEvent::BackoffEnd(sender));
            }
        }
    }

    pub(super) fn end_backoff(&mut self, sender: SocketId) {
        self.backing_off.remove(&sender);
        for (since, packet) in Vec::from_iter(self.held.extract_if(.., |(_, packet)| packet.sender == sender)) {
            self.deliver_or_hold(since, packet);
        }
    }

    fn deliver_held(&mut self) {
        for (since, packet) in std::mem::take(&mut self.held) {
            self.deliver_or_hold(since, packet);
        }
    }

    fn deliver_or_hold(&mut self, since: Instant, packet: Packet) {
        if self.may_arrive(&packet) { self.on_segment(packet) } else { self.held.push((since, packet)) }
    }

    /// Returns the number of these cuts.
    pub fn cut(&mut self, from: &[HostIndex], to: &[HostIndex], is_two_way: bool) -> u64 {
        self.cuts_made += 1;
        let names = to.iter().map(|&host| self.hosts[host].name.as_str()).collect::<Vec<_>>().join(", ");
        for &one in from {
            for &other in to.iter().filter(|&&other| other != one) {
                self.cuts.insert((one, other, self.cuts_made));
                self.cuts.extend(is_two_way.then_some((other, one, self.cuts_made)));
            }
            self.record(
                one,
                format_args!("FAULT: {} {names}", if is_two_way { "cut off from" } else { "cannot reach" }),
            );
        }
        for &host in from.iter().chain(to) {
            self.probe_peers_on(host);
        }
        self.cuts_made
    }

    pub(super) fn end_cut(&mut self, number: u64) {
        self.end_cuts(|&(.., its)| its == number);
    }

    pub fn heal(&mut self, one: HostIndex, other: HostIndex) {
        self.end_cuts(|&(from, to, _)| [(one, other), (other, one)].contains(&(from, to)));
    }

    fn end_cuts(&mut self, is_ended: impl Fn(&(HostIndex, HostIndex, u64)) -> bool) {
        let ended: BTreeSet<_> = self.cuts.extract_if(.., is_ended).map(|(from, to, _)| (from, to)).collect();
        let shown = Vec::from_iter(ended.iter().filter(|&&(from, to)| from < to || !ended.contains(&(to, from))));
        for links in shown.chunk_by(|one, next| one.0 == next.0) {
            let names = links.iter().map(|&&(_, to)| self.hosts[to].name.as_str()).collect::<Vec<_>>().join(", ");
            self.record(links[0].0, format_args!("its cut from {names} ends"));
        }
        self.resend_held();
    }

    /// Data that has left a host arrives after its crash, unless something before it is lost.
    fn lose_unsent(&mut self, host: HostIndex) {
        let now = self.now();
        self.hosts[host].crashed_at = Some(now);
        let stuck: BTreeSet<_> = self.held.iter().map(|(_, packet)| packet.sender).collect();
        let connecting: BTreeSet<_> = self.sockets_connecting_to(host).into_iter().collect();
        self.lose_packets(|packet| {
            let is_data = matches!(packet.segment, Segment::To(to, Content::Data(_)) if !connecting.contains(&to));
            let has_left = packet.to != host && packet.leaves <= now && !stuck.contains(&packet.sender);
            packet.from == host && !(is_data && has_left)
        });
    }

    fn sockets_connecting_to(&mut self, host: HostIndex) -> Vec<SocketId> {
        let mut sockets = Vec::from_iter(self.sockets.iter().map(|(id, _)| *id));
        sockets.retain(|&socket| self.connection(socket).is_ok_and(|connection| connection.is_connecting_to(host)));
        sockets
    }

    /// Its sockets vanish without a word.
    pub fn power_off(&mut self, host: HostIndex) {
        self.record(host, format_args!("FAULT: crashes"));
        self.hosts[host].is_up = false;
        self.sockets.retain(|socket| socket.host != host);
        self.lose_unsent(host);
        self.end_process(host);
        self.hosts[host].disk.state().lose_power(&mut self.damage_rng(host));
        self.record_disk(host);
        // The answer to its SYN may be among the lost.
        for socket in self.sockets_connecting_to(host) {
            self.lose_packets(|packet| packet.sender == socket);
            self.send_syn(socket);
        }
        for socket in Vec::from_iter(self.sockets.iter().map(|(id, _)| *id)) {
            self.transmit(socket);
        }
        self.probe_peers_on(host);
    }

    /// What was sent to it meanwhile arrives, and is answered with resets.
    pub fn power_on(&mut self, host: HostIndex) {
        self.cancel_restart(host);
        self.hosts[host].is_up = true;
        self.hosts[host].is_killed = false;
        self.resend_held();
    }
}
