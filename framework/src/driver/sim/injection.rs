//! The faults that strike at seeded times.

use super::event_queue::SimEvent;
use super::faults::FaultRate;
use super::socket::Role;
use super::world::{SimAction, TESTER, World};
use super::{Faults, HostIndex, SocketId};
use std::time::Duration;

#[derive(Clone, Copy)]
pub(super) enum Fault {
    Reset,
    Shortage,
    Partition,
    Crash,
}

pub(super) enum Recovery {
    Descriptors(HostIndex),
    Heal(HostIndex, HostIndex),
    Restart(HostIndex),
}

impl World {
    /// A fault that has begun runs its course.
    pub fn set_faults(&mut self, faults: Faults) {
        self.faults = faults;
        self.queue.cancel(|event| matches!(event, SimEvent::Fault(_)));
        for next in [Fault::Reset, Fault::Shortage, Fault::Partition, Fault::Crash] {
            self.plan(next);
        }
    }

    fn rate(&self, fault: Fault) -> FaultRate {
        match fault {
            Fault::Reset => self.faults.resets,
            Fault::Shortage => self.faults.shortages,
            Fault::Partition => self.faults.partitions,
            Fault::Crash => self.faults.crashes,
        }
    }

    fn plan(&mut self, fault: Fault) {
        let every = self.rate(fault).every.max(Duration::from_millis(1));
        if every != Duration::MAX {
            let delay = self.rng.time(Duration::ZERO..=every.saturating_mul(2));
            self.schedule(delay, SimEvent::Fault(fault));
        }
    }

    pub(super) fn inject(&mut self, fault: Fault) -> Option<SimAction> {
        self.plan(fault);
        let hosts: Vec<_> = (TESTER + 1..self.hosts.len()).filter(|&host| self.hosts[host].is_up).collect();
        let host = self.rng.pick(&hosts)?;
        let longest = self.rate(fault).longest;
        let length = if longest == Duration::MAX { longest } else { self.rng.time(Duration::ZERO..=longest) };
        match fault {
            Fault::Reset => {
                let connections = self.connections_of(host);
                if let Some(socket) = self.rng.pick(&connections) {
                    self.reset(socket);
                }
            }
            Fault::Shortage => {
                self.record(host, format_args!("FAULT: runs out of descriptors"));
                self.hosts[host].process.shortages += 1;
                self.schedule(length, SimEvent::Recovery(Recovery::Descriptors(host)));
            }
            Fault::Partition => {
                let is_linked =
                    |&to: &HostIndex| to != host && self.can_reach(host, to) && !self.partitions.contains(&(to, host));
                let others: Vec<_> = (0..self.hosts.len()).filter(is_linked).collect();
                let other = self.rng.pick(&others)?;
                self.partition(host, other);
                self.schedule(length, SimEvent::Recovery(Recovery::Heal(host, other)));
            }
            Fault::Crash => {
                self.schedule(length, SimEvent::Recovery(Recovery::Restart(host)));
                return Some(SimAction::Crash(host));
            }
        }
        None
    }

    pub(super) fn recover(&mut self, recovery: Recovery) -> Option<SimAction> {
        match recovery {
            Recovery::Descriptors(host) => {
                self.record(host, format_args!("has descriptors again"));
                self.hosts[host].process.shortages -= 1;
            }
            Recovery::Heal(one, other) => self.heal(one, other),
            Recovery::Restart(host) => return (!self.hosts[host].is_up).then_some(SimAction::Restart(host)),
        }
        None
    }

    pub fn connections_of(&self, host: HostIndex) -> Vec<SocketId> {
        let is_live = |role: &Role| matches!(role, Role::Connection(connection) if connection.is_established());
        self.sockets
            .iter()
            .filter(|(_, socket)| socket.host == host && is_live(&socket.role))
            .map(|(id, _)| *id)
            .collect()
    }
}
