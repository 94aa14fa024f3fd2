//! One node: Raft, with reads under a lease. Each planted bug is one line that tests `self.bug`.

use crate::protocol::{Entry, Message};
use crate::storage::{Durable, Record};
use maypole::{Access, Error, FileId, Handler, Result, StreamId, TimerId};
use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

const HEARTBEAT: Duration = Duration::from_millis(100);
/// A node that has heard from a leader, or has just started, votes for nobody for this long.
const ELECTION: Duration = Duration::from_millis(600);
const LEASE: Duration = Duration::from_millis(500);
const BATCH: usize = 32;
const LONGEST_FILE: usize = 16 * 1024 * 1024;

type Context<'a> = maypole::Context<'a, Disk>;

#[derive(Clone, Copy, PartialEq)]
pub enum Bug {
    AckBeforeSync,
    StaleLeader,
    WallClockLease,
}

pub enum Disk {
    Loaded(FileId, Result<Vec<u8>, Error>),
    Synced(u64, Result<(), Error>),
}

#[derive(Default)]
struct Leader {
    /// For each node, how much it has, and from where it is sent entries.
    matched: [usize; 3],
    next: [usize; 3],
    committed: usize,
    lease_end: Duration,
    /// The clients that wait for entries, by their indices.
    waiting: BTreeMap<usize, SocketAddr>,
}

enum Role {
    Follower,
    Candidate,
    Leader(Leader),
}

pub struct Node {
    me: usize,
    nodes: [SocketAddr; 3],
    bug: Option<Bug>,
    /// Once the file has been read.
    io: Option<(FileId, StreamId)>,
    durable: Durable,
    role: Role,
    started: Option<Instant>,
    /// Since the start.
    heard_from_leader: Duration,
    election_time: Duration,
    writes: u64,
    synced: u64,
    /// Messages, each with the write that it waits for.
    outbox: VecDeque<(u64, SocketAddr, Message)>,
}

impl Handler<Disk> for Node {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        self.started = Some(cx.now());
        let file = cx.open_file("log", Access::Write)?;
        cx.read_at(file, 0, LONGEST_FILE, move |content| Disk::Loaded(file, content))?;
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context, message: Disk) -> Result {
        match message {
            Disk::Loaded(file, content) => {
                let (durable, whole) = Durable::load(&content?);
                self.durable = durable;
                self.io = Some((file, cx.bind_udp(self.nodes[self.me])?));
                // What a killed node has written is there, but may not be synced.
                cx.truncate(file, whole as u64)?;
                self.sync(cx, file)?;
                self.put_off_election(cx);
                cx.set_interval(HEARTBEAT);
            }
            Disk::Synced(writes, result) => self.synced = result.map(|()| writes)?,
        }
        self.flush(cx)
    }

    fn on_timer(&mut self, cx: &mut Context, _: TimerId) -> Result {
        if let Role::Leader(_) = self.role {
            self.replicate(cx);
        } else if self.uptime(cx) >= self.election_time {
            self.role = Role::Candidate;
            self.store(cx, Record::Term(self.durable.term + 1, Some(self.me)))?;
            self.put_off_election(cx);
            for peer in self.peers() {
                self.send(self.nodes[peer], Message::AskVote { term: self.durable.term, log: self.log_end() });
            }
        }
        self.flush(cx)
    }

    fn on_datagram(&mut self, cx: &mut Context, _: StreamId, from: SocketAddr, data: &[u8]) -> Result {
        let message = postcard::from_bytes(data)?;
        match self.nodes.iter().position(|&node| node == from) {
            Some(peer) => self.on_peer(cx, peer, message)?,
            None => self.on_client(cx, from, message)?,
        }
        self.flush(cx)
    }
}

impl Node {
    pub fn new(me: usize, nodes: [SocketAddr; 3], bug: Option<Bug>) -> Self {
        Self {
            me,
            nodes,
            bug,
            io: None,
            durable: Durable::default(),
            role: Role::Follower,
            started: None,
            heard_from_leader: Duration::ZERO,
            election_time: Duration::ZERO,
            writes: 0,
            synced: 0,
            outbox: VecDeque::new(),
        }
    }

    fn peers(&self) -> [usize; 2] {
        [(self.me + 1) % 3, (self.me + 2) % 3]
    }

    fn log_end(&self) -> (u64, usize) {
        (self.durable.log.last().map_or(0, |last| last.term), self.durable.log.len())
    }

    fn uptime(&self, cx: &Context) -> Duration {
        self.started.map_or(Duration::ZERO, |started| cx.now() - started)
    }

    fn lease_clock(&self, cx: &Context) -> Duration {
        if self.bug == Some(Bug::WallClockLease) {
            return cx.system_time().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        }
        self.uptime(cx)
    }

    fn put_off_election(&mut self, cx: &mut Context) {
        self.election_time = self.uptime(cx) + ELECTION + Duration::from_millis(cx.random(0..600));
    }

    fn store(&mut self, cx: &mut Context, record: Record) -> Result {
        let (file, _) = self.io.ok_or("the file has not been read")?;
        cx.append(file, self.durable.change(record)?)?;
        self.sync(cx, file)
    }

    fn sync(&mut self, cx: &mut Context, file: FileId) -> Result {
        self.writes += 1;
        let writes = self.writes;
        cx.sync_file(file, move |result| Disk::Synced(writes, result))?;
        Ok(())
    }

    fn send(&mut self, to: SocketAddr, message: Message) {
        let after = if self.bug == Some(Bug::AckBeforeSync) { 0 } else { self.writes };
        self.outbox.push_back((after, to, message));
    }

    /// Nothing is said until all that led to it is on the disk.
    fn flush(&mut self, cx: &mut Context) -> Result {
        let Some((_, socket)) = self.io else { return Ok(()) };
        while let Some((_, to, message)) = self.outbox.pop_front_if(|(after, ..)| *after <= self.synced) {
            cx.send_to(socket, to, postcard::to_stdvec(&message)?);
        }
        Ok(())
    }

    fn replicate(&mut self, cx: &Context) {
        for peer in self.peers() {
            let Role::Leader(leader) = &self.role else { return };
            let after = leader.next[peer];
            let after_term = self.durable.term_before(after).unwrap_or(0);
            let entries = self.durable.log[after..].iter().take(BATCH).copied().collect();
            let (term, sent) = (self.durable.term, self.lease_clock(cx));
            self.send(self.nodes[peer], Message::Replicate { term, after, after_term, entries, sent });
        }
    }

    fn add_entry(&mut self, cx: &mut Context, value: u64) -> Result {
        self.store(cx, Record::Entry(self.durable.log.len(), Entry { term: self.durable.term, value }))?;
        self.replicate(cx);
        Ok(())
    }

    fn on_client(&mut self, cx: &mut Context, client: SocketAddr, request: Message) -> Result {
        let now = self.lease_clock(cx);
        let Role::Leader(leader) = &mut self.role else { return Ok(()) };
        let has_lease = now < leader.lease_end || self.bug == Some(Bug::StaleLeader);
        match request {
            Message::Append(value) => {
                leader.waiting.insert(self.durable.log.len(), client);
                self.add_entry(cx, value)?;
            }
            // Until it has committed an entry, a leader does not know how many are.
            Message::Read(request) if has_lease && leader.committed > 0 => {
                let len = leader.committed;
                self.send(client, Message::Length { request, len });
            }
            _ => {}
        }
        Ok(())
    }

    fn on_peer(&mut self, cx: &mut Context, peer: usize, message: Message) -> Result {
        let term = match message {
            // The leader's lease relies on this.
            Message::AskVote { .. } if self.uptime(cx) < self.heard_from_leader + ELECTION => return Ok(()),
            Message::AskVote { term, .. } | Message::Vote { term } => term,
            Message::Replicate { term, .. } | Message::Replicated { term, .. } => term,
            _ => return Ok(()),
        };
        if term > self.durable.term {
            self.role = Role::Follower;
            self.store(cx, Record::Term(term, None))?;
        }
        match message {
            Message::Replicate { sent, .. } if term < self.durable.term => {
                self.send(self.nodes[peer], Message::Replicated { term: self.durable.term, matched: Err(0), sent });
            }
            _ if term < self.durable.term => {}
            Message::AskVote { log, .. }
                if self.durable.vote.is_none_or(|vote| vote == peer) && log >= self.log_end() =>
            {
                self.store(cx, Record::Term(term, Some(peer)))?;
                self.put_off_election(cx);
                self.send(self.nodes[peer], Message::Vote { term });
            }
            Message::Vote { .. } if matches!(self.role, Role::Candidate) => {
                cx.note(format_args!("it leads in term {term}"));
                self.role = Role::Leader(Leader { next: [self.durable.log.len(); 3], ..Leader::default() });
                self.add_entry(cx, 0)?;
            }
            Message::Replicate { after, after_term, entries, sent, .. } => {
                self.role = Role::Follower;
                self.heard_from_leader = self.uptime(cx);
                self.put_off_election(cx);
                let matched = self.follow(cx, after, after_term, entries)?;
                self.send(self.nodes[peer], Message::Replicated { term, matched, sent });
            }
            Message::Replicated { matched, sent, .. } => self.on_replicated(peer, matched, sent),
            _ => {}
        }
        Ok(())
    }

    fn follow(
        &mut self,
        cx: &mut Context,
        after: usize,
        after_term: u64,
        entries: Vec<Entry>,
    ) -> Result<Result<usize, usize>> {
        if self.durable.term_before(after) != Some(after_term) {
            return Ok(Err(self.durable.log.len().min(after.saturating_sub(BATCH / 2))));
        }
        for (index, &entry) in (after..).zip(&entries) {
            if self.durable.log.get(index) != Some(&entry) {
                self.store(cx, Record::Entry(index, entry))?;
            }
        }
        Ok(Ok(after + entries.len()))
    }

    fn on_replicated(&mut self, peer: usize, matched: Result<usize, usize>, sent: Duration) {
        let Role::Leader(leader) = &mut self.role else { return };
        let len = match matched {
            Ok(len) => len.max(leader.matched[peer]),
            Err(next) => return leader.next[peer] = next.max(leader.matched[peer]),
        };
        leader.matched[peer] = len;
        leader.next[peer] = len;
        // With this node, one other is a majority.
        leader.lease_end = leader.lease_end.max(sent + LEASE);
        if self.durable.term_before(len) == Some(self.durable.term) {
            leader.committed = leader.committed.max(len);
        }
        let answered: Vec<_> = leader.waiting.extract_if(..leader.committed, |_, _| true).collect();
        for (index, client) in answered {
            self.send(client, Message::Appended { value: self.durable.log[index].value, index });
        }
    }
}
