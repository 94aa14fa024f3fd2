//! Which faults strike, and when. Each kind draws from a stream of its own, so nothing that handlers do moves a fault.

use super::HostIndex;
use super::event_queue::SimEvent;
use super::faults::{FaultRate, Faults, KINDS, Kind};
use super::injection::Recovery;
use super::rng::SimRng;
use super::socket::Holder;
use super::strike::{Effect, Strike};
use super::world::{TESTER, World};
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

/// In millionths.
const MOST_DRIFT: u64 = 100_000;
/// A wrong clock stays so for up to this many times the interval between such faults.
const CLOCK_FAULT_LENGTH: u32 = 4;
/// Of the seeds, with a mixed rate.
const CHANCE_OF_KIND: f64 = 0.7;
/// How many times longer a seed's jobs take, with mixed faults.
const JOB_FACTORS: [u32; 4] = [1, 1, 4, 16];
/// Of the seeds, and in those of the cuts and pauses with a mixed rate. Such a fault can outlast a lease.
const CHANCE_OF_LONG: f64 = 0.25;
const LONG_FACTOR: u32 = 8;

pub(super) struct Plan {
    /// By kind.
    streams: Vec<SimRng>,
    /// How often each kind comes in this seed if its rate is mixed, as a factor of its interval.
    mix: Vec<Option<f64>>,
    job_factor: u32,
    has_long_faults: bool,
    has_backoff: bool,
    /// The rest of the script, while the test has its timed faults off.
    paused_script: Vec<Strike>,
    /// All that `Faults::hosts` has been given.
    named: BTreeSet<String>,
    /// A script takes the place of the seeded faults.
    is_scripted: bool,
    have_clocks_been_set: bool,
    /// The seeded faults so far.
    pub struck: Vec<Strike>,
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        let mut rng = SimRng::new(!seed);
        let streams = KINDS.iter().map(|_| rng.fork()).collect();
        let mut factor = || rng.chance(CHANCE_OF_KIND).then(|| f64::from(1 << rng.number(0..=4)) / 4.0);
        let mix = KINDS.iter().map(|_| factor()).collect();
        let job_factor = rng.pick(&JOB_FACTORS).unwrap_or(1);
        Self {
            streams,
            mix,
            job_factor,
            has_long_faults: rng.chance(CHANCE_OF_LONG),
            has_backoff: rng.chance(0.5),
            paused_script: Vec::new(),
            named: BTreeSet::new(),
            is_scripted: false,
            have_clocks_been_set: false,
            struck: Vec::new(),
        }
    }
}

/// So that a script can say it.
fn whole_millis(time: Duration) -> Duration {
    Duration::from_millis(time.as_millis() as u64)
}

impl World {
    pub fn set_faults(&mut self, mut faults: Faults) {
        if faults.has_mixed_job_time {
            faults.job_time = *faults.job_time.start()..=faults.job_time.end().saturating_mul(self.plan.job_factor);
        }
        faults.has_backoff &= self.plan.has_backoff;
        self.plan.named.extend(faults.hosts.iter().flatten().cloned());
        let before = mem::replace(&mut self.faults, faults);
        self.queue.cancel(|event| matches!(event, SimEvent::Draw(_)));
        if self.faults.has_timed() {
            let (script, now) = (mem::take(&mut self.plan.paused_script), self.elapsed());
            self.queue_script(script.into_iter().filter(|strike| strike.at > now));
        } else if before.has_timed() {
            self.end_long_faults();
            let rest = self.queue.take(|event| matches!(event, SimEvent::Strike(_)));
            let strikes = rest
                .into_iter()
                .filter_map(|event| if let SimEvent::Strike(strike) = event { Some(*strike) } else { None });
            self.plan.paused_script = strikes.collect();
        }
        if before.has_backoff {
            self.resend_held();
        }
        for kind in KINDS {
            self.plan_next(kind);
        }
    }

    pub fn set_script(&mut self, variation: u64, script: impl IntoIterator<Item = Strike>) {
        self.plan.is_scripted = true;
        self.plan.paused_script.clear();
        self.queue.cancel(|event| matches!(event, SimEvent::Draw(_) | SimEvent::Strike(_)));
        self.rng.vary(variation);
        self.damage.vary(variation);
        self.queue_script(script);
    }

    fn queue_script(&mut self, script: impl IntoIterator<Item = Strike>) {
        for (place, strike) in (0..).zip(script) {
            if let Some(at) = self.epoch.checked_add(strike.at) {
                self.queue.add_first(at, place, SimEvent::Strike(Box::new(strike)));
            }
        }
    }

    /// A name that `Faults::hosts` was given, and that no host has.
    pub fn unknown_target(&self) -> Option<&String> {
        self.plan.named.iter().find(|name| self.host_named(name).is_none())
    }

    pub fn struck(&self) -> &[Strike] {
        &self.plan.struck
    }

    fn plan_next(&mut self, kind: Kind) {
        let FaultRate { every, is_mixed, .. } = self.faults.rates[kind as usize];
        let factor = if is_mixed { self.plan.mix[kind as usize] } else { Some(1.0) };
        let Some(factor) = factor.filter(|_| every != Duration::MAX && !self.plan.is_scripted) else { return };
        let longest = Duration::try_from_secs_f64(2.0 * factor * every.as_secs_f64()).unwrap_or(Duration::MAX);
        let is_first_of_clocks = kind == Kind::Clock && !self.plan.have_clocks_been_set;
        let delay = self.plan.streams[kind as usize]
            .time(Duration::ZERO..=if is_first_of_clocks { Duration::ZERO } else { longest });
        let at = whole_millis(self.elapsed() + delay) + Duration::from_millis(1);
        self.queue.add_first(self.epoch + at, kind as u32, SimEvent::Draw(kind));
    }

    pub(super) fn draw(&mut self, kind: Kind) {
        let mut rng = self.plan.streams[kind as usize].fork();
        let targets = self.targets(kind);
        let FaultRate { every, longest, is_mixed } = self.faults.rates[kind as usize];
        if kind == Kind::Clock && !mem::replace(&mut self.plan.have_clocks_been_set, true) {
            for &host in &targets {
                self.strike_seeded(clock_step(&mut rng, longest), Duration::MAX, &[host], &[]);
            }
        } else {
            // First, since how much the choice draws depends on the handlers.
            let longest = if kind == Kind::Clock { every.saturating_mul(CLOCK_FAULT_LENGTH) } else { longest };
            let length =
                if longest == Duration::MAX { longest } else { whole_millis(rng.time(Duration::ZERO..=longest)) };
            let may_be_long = is_mixed && matches!(kind, Kind::Isolation | Kind::Split | Kind::OneWay | Kind::Pause);
            let is_long = may_be_long && self.plan.has_long_faults && rng.chance(CHANCE_OF_LONG);
            match self.choose(kind, &mut rng, targets) {
                Some((effect, hosts, others)) if is_long => {
                    self.strike_long(effect, length * LONG_FACTOR, &hosts, &others)
                }
                Some((effect, hosts, others)) => self.strike_seeded(effect, length, &hosts, &others),
                None => {}
            }
        }
        self.plan_next(kind);
    }

    fn strike_seeded(&mut self, effect: Effect, length: Duration, hosts: &[HostIndex], others: &[HostIndex]) {
        let names = |hosts: &[HostIndex]| hosts.iter().map(|&host| self.hosts[host].name.clone()).collect();
        let strike = Strike { at: self.elapsed(), length, effect, hosts: names(hosts), others: names(others) };
        self.strike(&strike);
        self.plan.struck.push(strike);
    }

    /// For a cut or a pause.
    fn strike_long(&mut self, effect: Effect, length: Duration, hosts: &[HostIndex], others: &[HostIndex]) {
        self.strike_seeded(effect, Duration::MAX, hosts, others);
        let place = self.plan.struck.len() - 1;
        self.plan.struck[place].length = length;
        let end = if effect == Effect::Pause { Recovery::Of(effect, hosts[0]) } else { Recovery::Heal(self.cuts_made) };
        self.schedule(length, SimEvent::Recovery(Recovery::Long(place, Box::new(end))));
    }

    /// A test that turns its faults off then waits for its hosts to recover, and seldom for so long.
    fn end_long_faults(&mut self) {
        let taken = self.queue.take(|event| matches!(event, SimEvent::Recovery(Recovery::Long(..))));
        // In the order in which a script ends them.
        let by_place = BTreeMap::from_iter(taken.into_iter().filter_map(|event| match event {
            SimEvent::Recovery(Recovery::Long(place, end)) => Some((place, end)),
            _ => None,
        }));
        for (place, end) in by_place {
            let ends_at = whole_millis(self.elapsed()) + Duration::from_millis(1);
            let strike = &mut self.plan.struck[place];
            strike.length = ends_at - strike.at;
            self.queue.add(self.epoch + ends_at, SimEvent::Recovery(*end));
        }
    }

    /// The hosts on which it would not be wasted.
    fn targets(&self, kind: Kind) -> Vec<HostIndex> {
        let is_target = |&index: &HostIndex| {
            let host = &self.hosts[index];
            let is_named = |names: &Vec<String>| names.iter().any(|name| name.eq_ignore_ascii_case(&host.name));
            let is_used = match kind {
                Kind::Reset => !self.connections_of(index).is_empty(),
                Kind::SlowDisk | Kind::DiskErrors | Kind::FullDisk => host.disk.state().is_used,
                Kind::Shortage | Kind::Partition | Kind::Isolation | Kind::Split | Kind::OneWay => host.has_had_socket,
                Kind::Crash | Kind::PowerCut | Kind::Kill | Kind::Pause | Kind::Clock => true,
            };
            host.is_up && !host.is_killed && is_used && self.faults.hosts.as_ref().is_none_or(is_named)
        };
        (TESTER + 1..self.hosts.len()).filter(is_target).collect()
    }

    /// Those that a target can be cut off from. A scripted peer's socket is the test's doing, not a handler's.
    fn peers(&self, targets: &[HostIndex]) -> Vec<HostIndex> {
        let has_scripts = self.sockets.iter().any(|(_, socket)| matches!(socket.holder, Holder::Script { .. }));
        let is_peer = |&index: &HostIndex| match index {
            _ if self.faults.hosts.as_ref().is_some_and(|names| names.len() > 1) => targets.contains(&index),
            TESTER => has_scripts,
            _ => self.hosts[index].has_had_socket,
        };
        (0..self.hosts.len()).filter(is_peer).collect()
    }

    fn choose(
        &self,
        kind: Kind,
        rng: &mut SimRng,
        targets: Vec<HostIndex>,
    ) -> Option<(Effect, Vec<HostIndex>, Vec<HostIndex>)> {
        let host = rng.pick(&targets)?;
        let mut others = self.peers(&targets);
        others.retain(|&other| other != host);
        rng.shuffle(&mut others);
        let effect = match kind {
            Kind::Partition => return Some((Effect::Split, vec![host], vec![*others.first()?])),
            Kind::Isolation => return others.first().map(|_| (Effect::Split, vec![host], others.clone())),
            Kind::Split | Kind::OneWay => {
                others.first()?;
                let mut one = others.split_off(rng.number(1..=others.len() as u64) as usize);
                // Those that are left out reach both groups.
                one.truncate(if rng.chance(0.5) { one.len() } else { 0 });
                one.push(host);
                let effect = if kind == Kind::Split { Effect::Split } else { Effect::OneWay };
                return Some(if rng.chance(0.5) { (effect, one, others) } else { (effect, others, one) });
            }
            Kind::PowerCut => return Some((Effect::PowerCut, targets, Vec::new())),
            Kind::Reset => Effect::Reset(rng.number(0..=self.connections_of(host).len() as u64 - 1) as u32),
            Kind::Shortage => Effect::NoDescriptors,
            Kind::Crash => Effect::PowerCut,
            Kind::Kill => Effect::Kill,
            Kind::Pause => Effect::Pause,
            Kind::SlowDisk => Effect::SlowDisk,
            Kind::DiskErrors => Effect::DiskErrors,
            Kind::FullDisk => Effect::FullDisk,
            Kind::Clock if rng.chance(0.25) => Effect::ClockDrift(signed(rng, MOST_DRIFT) as i32),
            Kind::Clock => clock_step(rng, self.faults.rates[kind as usize].longest),
        };
        Some((effect, vec![host], Vec::new()))
    }
}

fn signed(rng: &mut SimRng, most: u64) -> i64 {
    rng.number(0..=most) as i64 * if rng.chance(0.5) { 1 } else { -1 }
}

fn clock_step(rng: &mut SimRng, most: Duration) -> Effect {
    let most = most.as_millis().min(u32::MAX.into()) as u64 >> rng.number(0..=4);
    Effect::ClockStep(signed(rng, most))
}
