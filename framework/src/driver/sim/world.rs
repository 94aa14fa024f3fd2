//! The hosts of a simulation, and the passing of its time.

use super::event_queue::{EventQueue, SimEvent};
use super::link::{Link, Packet};
use super::process::Process;
use super::rng::SimRng;
use super::sockets::Sockets;
use super::{Faults, HostIndex, SocketId, Timeline};
use crate::driver::{Job, Lookup, TimeSource};
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, io};

/// The host of the scripted peers, which runs no loop and never fails.
pub(crate) const TESTER: HostIndex = 0;

pub(crate) struct Host {
    pub name: String,
    pub ip: IpAddr,
    pub is_up: bool,
    pub refuses: bool,
    pub descriptor_limit: usize,
    pub(super) next_port: u16,
    /// When all that it has sent so far will have left it.
    pub(super) busy_until: Instant,
    pub(super) process: Process,
}

/// What the world cannot do by itself, since it runs users' code.
pub(crate) enum SimAction {
    Turn { host: HostIndex, is_cut_short: bool },
    Run(Job),
    Crash(HostIndex),
    Restart(HostIndex),
}

/// It has its methods in one file per job.
pub(crate) struct World {
    pub rng: SimRng,
    pub hosts: Vec<Host>,
    pub timeline: Timeline,
    pub(super) clock: TimeSource,
    epoch: Instant,
    pub(super) faults: Faults,
    pub(super) queue: EventQueue,
    pub(super) sockets: Sockets,
    pub(super) sockets_made: u64,
    /// By the hosts that they lead from and to.
    pub(super) links: BTreeMap<(HostIndex, HostIndex), Link>,
    /// Besides its own.
    pub(super) testers_addresses: BTreeSet<IpAddr>,
    /// Pairs of hosts of which the first cannot reach the second.
    pub(super) partitions: BTreeSet<(HostIndex, HostIndex)>,
    /// Packets that met a partition or a host that was down, and when. Their senders keep trying.
    pub(super) held: Vec<(Instant, Packet)>,
    /// Sockets that were dropped between two handlers.
    pub(super) dropped_sockets: Arc<Mutex<Vec<SocketId>>>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let clock = TimeSource::new_virtual();
        let rng = SimRng::new(seed);
        let epoch = clock.now();
        let mut world = Self {
            rng,
            hosts: Default::default(),
            timeline: Default::default(),
            clock,
            epoch,
            faults: Default::default(),
            queue: Default::default(),
            sockets: Default::default(),
            sockets_made: 0,
            links: Default::default(),
            testers_addresses: Default::default(),
            partitions: Default::default(),
            held: Default::default(),
            dropped_sockets: Default::default(),
        };
        world.add_host("tester");
        world
    }

    pub fn add_host(&mut self, name: &str) -> HostIndex {
        let index = self.hosts.len();
        self.hosts.push(Host {
            name: name.to_owned(),
            ip: Ipv4Addr::from_bits(0x0a00_0001 + index as u32).into(),
            is_up: true,
            refuses: false,
            descriptor_limit: usize::MAX,
            next_port: 0,
            busy_until: self.epoch,
            process: Process::default(),
        });
        index
    }

    pub fn host_named(&self, name: &str) -> Option<HostIndex> {
        self.hosts.iter().position(|host| host.name.eq_ignore_ascii_case(name))
    }

    /// The host that `ip` means to `asker`.
    pub(super) fn host_at(&self, asker: HostIndex, ip: IpAddr) -> Option<HostIndex> {
        let ip = ip.to_canonical();
        if ip.is_loopback() || ip.is_unspecified() {
            return Some(asker);
        }
        self.hosts.iter().position(|host| host.ip == ip).or(self.testers_addresses.contains(&ip).then_some(TESTER))
    }

    pub fn resolve(&self, name: &str) -> io::Result<Vec<SocketAddr>> {
        let parts = name.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?)));
        let (host, port) =
            parts.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, "invalid socket address"))?;
        if host.eq_ignore_ascii_case("localhost") {
            return Ok(vec![(Ipv6Addr::LOCALHOST, port).into(), (Ipv4Addr::LOCALHOST, port).into()]);
        }
        let found = self.host_named(host).map(|index| vec![(self.hosts[index].ip, port).into()]);
        found.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "the simulation has no host of that name"))
    }

    pub fn now(&self) -> Instant {
        self.clock.now()
    }

    pub fn elapsed(&self) -> Duration {
        self.now() - self.epoch
    }

    pub fn record(&mut self, host: HostIndex, what: fmt::Arguments<'_>) {
        self.timeline.add(self.now() - self.epoch, &self.hosts[host].name, what);
    }

    pub(super) fn schedule(&mut self, delay: Duration, event: SimEvent) {
        if let Some(at) = self.now().checked_add(delay) {
            self.queue.add(at, event);
        }
    }

    /// Nothing is under way, though timers may be set.
    pub fn is_quiet(&mut self) -> bool {
        self.wake_hosts();
        self.queue.is_quiet()
    }

    /// Moves the time on to the next happening or timer. If `limit` comes first it moves there, and returns false.
    pub fn advance(&mut self, limit: Option<Instant>) -> bool {
        self.wake_hosts();
        let wake_times = self.hosts.iter().filter_map(|host| host.process.wake_time());
        let next =
            wake_times.chain(self.queue.next_time()).min().filter(|&next| limit.is_none_or(|limit| next <= limit));
        if let Some(time) = next.or(limit) {
            self.clock.advance(time.saturating_duration_since(self.now()));
        }
        self.wake_hosts();
        next.is_some()
    }

    /// Carries out one happening that is due.
    pub fn step(&mut self) -> Option<SimAction> {
        match self.queue.take_due(self.now())? {
            SimEvent::Arrival(packet) | SimEvent::Retry(packet) => self.on_arrival(packet),
            SimEvent::Datagram(datagram) => self.on_datagram(datagram),
            SimEvent::Departure(socket, size) => self.on_departure(socket, size),
            SimEvent::Unreachable(socket) => self.on_unreachable(socket),
            SimEvent::Turn(host) => return Some(self.begin_turn(host)),
            SimEvent::Job(host, job) => {
                self.record(host, format_args!("a job {}", if job.is_wanted() { "runs" } else { "is skipped" }));
                return Some(SimAction::Run(job));
            }
            SimEvent::Lookup(_, Lookup { name, wanted, answer }) => {
                let addresses = self.resolve(&name);
                return Some(SimAction::Run(Job { wanted, run: Box::new(move || answer(addresses)) }));
            }
            SimEvent::Recovery(recovery) => return self.recover(recovery),
            SimEvent::Fault(fault) => return self.inject(fault),
            SimEvent::Keepalive(socket) => self.send_keepalive(socket),
            SimEvent::GiveUp(socket, since) => self.give_up(socket, since),
            SimEvent::NoRoom(socket) => self.give_up_on_room(socket),
        }
        None
    }
}
