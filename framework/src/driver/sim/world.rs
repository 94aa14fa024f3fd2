//! The hosts of a simulation, and the passing of its time.

use super::event_queue::{EventQueue, SimEvent};
use super::link::{Link, Packet};
use super::plan::Plan;
use super::process::Process;
use super::rng::SimRng;
use super::sockets::Sockets;
use super::{Faults, HostIndex, LoopPlace, SimDisk, SocketId, Timeline, Transcript};
use crate::driver::time::Skew;
use crate::driver::{Job, Lookup, TimeSource};
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The host of the scripted peers, which runs no loop and never fails.
pub(crate) const TESTER: HostIndex = 0;

pub(crate) struct Host {
    pub name: String,
    pub ip: IpAddr,
    pub is_up: bool,
    /// A fault has ended its program, and is not over.
    pub(super) is_killed: bool,
    pub(super) crashed_at: Option<Instant>,
    pub refuses: bool,
    pub descriptor_limit: usize,
    pub(super) next_port: u16,
    /// When all that it has sent so far will have left it.
    pub(super) busy_until: Instant,
    pub(super) loops: Vec<Process>,
    pub disk: SimDisk,
    pub(super) skew: Rc<Cell<Skew>>,
    pub(super) has_had_socket: bool,
    /// How many faults of each kind are under way.
    pub(super) shortages: usize,
    pub(super) pauses: usize,
    pub(super) stalls: usize,
    /// Those that would have ended, but for a pause or a stall.
    pub(super) held_jobs: Vec<Job>,
}

/// What the world cannot do by itself, since it runs users' code.
pub(crate) enum SimAction {
    Turn { place: LoopPlace, is_cut_short: bool },
    Run(HostIndex, Box<dyn FnOnce()>),
    Crash(HostIndex),
    Kill(HostIndex),
    Restart(HostIndex),
}

/// It has its methods in one file per job.
pub(crate) struct World {
    pub rng: SimRng,
    /// For `Sim::random`.
    pub testers_rng: SimRng,
    /// For `damage_rng`.
    pub(super) damage: SimRng,
    pub hosts: Vec<Host>,
    pub timeline: Timeline,
    pub transcripts: Vec<Transcript>,
    /// What the latest step has left to do.
    pub actions: VecDeque<SimAction>,
    pub(super) plan: Plan,
    pub clock: TimeSource,
    pub(super) epoch: Instant,
    pub(super) faults: Faults,
    pub(super) queue: EventQueue,
    pub(super) sockets: Sockets,
    pub(super) sockets_made: u64,
    /// By the hosts that they lead from and to.
    pub(super) links: BTreeMap<(HostIndex, HostIndex), Link>,
    /// Besides its own.
    pub(super) testers_addresses: BTreeSet<IpAddr>,
    /// Pairs of hosts of which the first cannot reach the second, with the number of the fault.
    pub(super) cuts: BTreeSet<(HostIndex, HostIndex, u64)>,
    pub(super) cuts_made: u64,
    /// Packets that met a partition or a host that was down, and when. Their senders keep trying.
    pub(super) held: Vec<(Instant, Packet)>,
    /// Senders of those whose way is free again, and who have yet to try it.
    pub(super) backing_off: BTreeSet<SocketId>,
    /// Sockets that were dropped between two handlers.
    pub(super) dropped_sockets: Arc<Mutex<Vec<SocketId>>>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let clock = TimeSource::new_virtual();
        let rng = SimRng::new(seed);
        let epoch = clock.now();
        let mut world = Self {
            testers_rng: rng.about(1),
            damage: rng.about(2),
            rng,
            hosts: Default::default(),
            timeline: Default::default(),
            transcripts: Vec::new(),
            actions: VecDeque::new(),
            plan: Plan::new(seed),
            clock,
            epoch,
            faults: Default::default(),
            queue: Default::default(),
            sockets: Default::default(),
            sockets_made: 0,
            links: Default::default(),
            testers_addresses: Default::default(),
            cuts: Default::default(),
            cuts_made: 0,
            held: Default::default(),
            backing_off: Default::default(),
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
            is_killed: false,
            crashed_at: None,
            refuses: false,
            descriptor_limit: usize::MAX,
            next_port: 0,
            busy_until: self.epoch,
            loops: Vec::new(),
            disk: SimDisk::default(),
            skew: Rc::default(),
            has_had_socket: false,
            shortages: 0,
            pauses: 0,
            stalls: 0,
            held_jobs: Vec::new(),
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

    /// Chooses what the host loses as it stops. Nothing that handlers have drawn changes that.
    pub(super) fn damage_rng(&self, host: HostIndex) -> SimRng {
        self.damage.about(host as u64).about(self.elapsed().as_nanos() as u64)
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
        let running = self.hosts.iter().filter(|host| host.pauses == 0);
        let wake_times = running.flat_map(|host| &host.loops).filter_map(Process::wake_time);
        let next =
            wake_times.chain(self.queue.next_time()).min().filter(|&next| limit.is_none_or(|limit| next <= limit));
        if let Some(time) = next.or(limit) {
            self.clock.advance(time.saturating_duration_since(self.now()));
        }
        self.wake_hosts();
        next.is_some()
    }

    /// Carries out one happening that is due. Follow it with the `actions`.
    pub fn step(&mut self) {
        let Some(event) = self.queue.take_due(self.now()) else { return };
        match event {
            SimEvent::Arrival(packet) | SimEvent::Retry(packet) => self.on_arrival(packet),
            SimEvent::Datagram(datagram) => self.on_datagram(datagram),
            SimEvent::BackoffEnd(socket) => self.end_backoff(socket),
            SimEvent::Departure(socket, size) => self.on_departure(socket, size),
            SimEvent::Unreachable(socket) => self.on_unreachable(socket),
            SimEvent::Turn(place) => self.begin_turn(place),
            SimEvent::JobStart(host, job, end) => self.start_job(host, job, end),
            SimEvent::JobEnd(host, job) => self.end_job(host, job),
            SimEvent::Lookup(host, Lookup { name, wanted, answer }) => {
                let addresses = self.resolve(&name);
                let job = Job { wanted, run: Box::new(move || answer(addresses)) };
                self.actions.push_back(SimAction::Run(host, Box::new(|| job.run_if_wanted())));
            }
            SimEvent::Recovery(recovery) => self.recover(recovery),
            SimEvent::Draw(kind) => self.draw(kind),
            SimEvent::Strike(strike) => self.strike(&strike),
            SimEvent::Keepalive(socket) => self.send_keepalive(socket),
            SimEvent::GiveUp(socket, since) => self.give_up(socket, since),
            SimEvent::NoRoom(socket) => self.give_up_on_room(socket),
        }
    }
}
