//! The chat on a cluster of three.

use super::rig::*;
use crate::chat::Member;
use maypole_tests::*;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use tempfile::TempDir;

/// For each node, whether it is cut off from the others.
type Cuts = Arc<[AtomicBool; 3]>;

struct Cluster {
    nodes: Vec<NatsServer>,
    cuts: Cuts,
    /// Where each node's routes are reached.
    relays: [SocketAddr; 3],
    folder: TempDir,
}

/// Carries one direction of a route. The node that sends names itself first.
fn carry(mut from: &TcpStream, mut to: &TcpStream, cuts: &Cuts) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut buffer = vec![0; 64 * KIB];
    let mut sender = None;
    while let len @ 1.. = from.read(&mut buffer)? {
        let is_named =
            |node: &usize| String::from_utf8_lossy(&buffer[..len]).contains(&format!(r#"name":"node{node}""#));
        sender = sender.or_else(|| (0..3).find(is_named));
        if sender.is_some_and(|node| cuts[node].load(SeqCst)) {
            break;
        }
        to.write_all(&buffer[..len])?;
    }
    Ok(())
}

fn relay(near: TcpStream, to: SocketAddr, cuts: &Cuts) -> io::Result<()> {
    let far = TcpStream::connect(to)?;
    for ends in [[near.try_clone()?, far.try_clone()?], [far, near]] {
        let cuts = cuts.clone();
        thread::spawn(move || {
            let _ = carry(&ends[0], &ends[1], &cuts);
            ends.map(|end| end.shutdown(Shutdown::Both))
        });
    }
    Ok(())
}

/// Whether it can place a stream on all three nodes. A try that had no answer may have left its `name` unusable.
fn has_formed(node: &NatsServer, name: &str) -> bool {
    let request = format!(r#"{{"name":"{name}","num_replicas":3,"storage":"memory"}}"#);
    let answer = node.request_within(1000 * MS, &format!("$JS.API.STREAM.CREATE.{name}"), &request);
    answer.is_some_and(|answer| !answer.contains("error"))
}

impl Cluster {
    fn new() -> Self {
        let listeners = [(); 3].map(|()| listener());
        let relays = listeners.each_ref().map(|(_, address)| *address);
        let mut cluster = Self { nodes: Vec::new(), cuts: Cuts::default(), relays, folder: TempDir::new().unwrap() };
        for (index, (listener, _)) in listeners.into_iter().enumerate() {
            let node = cluster.start_node(index, [-1; 2]);
            let to = ([127, 0, 0, 1], node.route_port.unwrap()).into();
            let cuts = cluster.cuts.clone();
            thread::spawn(move || listener.incoming().flatten().for_each(|near| _ = relay(near, to, &cuts)));
            cluster.nodes.push(node);
        }
        let mut tries = 0..;
        wait_until(|| has_formed(&cluster.nodes[0], &format!("PROBE{}", tries.next().unwrap())));
        cluster
    }

    fn store(&self, index: usize) -> PathBuf {
        self.folder.path().join(format!("node{index}"))
    }

    fn start_node(&self, index: usize, [port, route_port]: [i32; 2]) -> NatsServer {
        // Two nodes of NATS 2.10 that dial each other at once can be left without a route. The first has to name one.
        let routes =
            Vec::from_iter(self.relays[..index.max(1)].iter().map(|relay| format!("nats://{relay}"))).join(",");
        let own_route = format!("nats://127.0.0.1:{route_port}");
        let cluster = ["--cluster", &own_route, "--cluster_name", "chat", "--routes", &routes];
        let [store, name, relay] =
            [self.store(index).display().to_string(), format!("node{index}"), self.relays[index].to_string()];
        let own = ["-js", "-sd", &store, "--name", &name, "--cluster_advertise", &relay];
        NatsServer::start(port, &[&cluster[..], &own].concat())
    }

    fn restart(&mut self, index: usize) {
        let NatsServer { port, route_port, .. } = self.nodes[index];
        self.nodes[index] = self.start_node(index, [port, route_port.unwrap()].map(i32::from));
    }

    /// One for each node. They learn of the others from that.
    fn chats(&self) -> [Server; 3] {
        [0, 1, 2].map(|index| Server::start(&["--nats", &self.nodes[index].url()]))
    }

    /// Each is given all nodes, and chooses one.
    fn chats_on_any(&self) -> [Server; 3] {
        let urls = self.nodes.iter().map(NatsServer::url).collect::<Vec<_>>();
        [(); 3].map(|()| Server::start(&urls.iter().flat_map(|url| ["--nats", url]).collect::<Vec<_>>()))
    }

    /// One to which a chat server is connected.
    fn node_in_use(&self) -> usize {
        let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
        self.nodes.iter().position(|node| sockets.contains(&format!(":{:04X} 01 ", node.port))).unwrap()
    }

    fn leader(&self) -> usize {
        stream_info(&self.nodes[0], "MAYPOLE_CHAT")["cluster"]["leader"].as_str().unwrap()["node".len()..]
            .parse()
            .unwrap()
    }
}

fn assert_replicated(cluster: &Cluster) {
    for name in ["MAYPOLE_CHAT", "MAYPOLE_CHAT_NAMES", "MAYPOLE_CHAT_PRIVATE"] {
        assert_eq!(stream_info(&cluster.nodes[0], name)["config"]["num_replicas"], 3);
    }
}

/// `disturb` comes in the middle of a talk, in which somebody joins, leaves and is renamed too. It gets the node that
/// leads the log.
fn talk_through(start: fn(&Cluster) -> [Server; 3], disturb: impl FnOnce(&mut Cluster, usize)) {
    const LINES: usize = 100;
    const RENAMES: usize = 10;
    let mut cluster = Cluster::new();
    let servers = start(&cluster);
    assert_replicated(&cluster);
    let leader = cluster.leader();
    let speakers = [0, 1, 2].map(|index| servers[index].member(&format!("speaker{index}")));
    let leaving = servers[leader].member("dan");
    let mut renamed = servers[(leader + 1) % 3].member("eve");
    let mut joining = servers[leader].member("fay");
    joining.send("/join den\n");
    news(&mut joining);
    let mut listeners = members_of(&servers);
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..LINES {
                speakers.iter().for_each(|speaker| speaker.send(format!("{number}\n")));
                if number % (LINES / RENAMES) == 0 {
                    renamed.send(format!("/nick eve{number}\n"));
                }
                if number == LINES / 4 {
                    joining.send("/join lobby\n");
                }
                thread::sleep(5 * MS);
            }
        });
        thread::sleep(100 * MS);
        drop(leaving);
        disturb(&mut cluster, leader);
    });
    // In a long outage a speaker's waiting lines are refused. Each is accepted or refused by the time that `news` returns.
    let refusals = |member: &mut Member| news(member).iter().filter(|line| line.starts_with("! not done")).count();
    let mut refused = refusals(&mut renamed) + refusals(&mut joining);
    refused += speakers.into_iter().map(|mut speaker| refusals(&mut speaker)).sum::<usize>();
    let heard = listeners.each_mut().map(|member| {
        let mut lines: Vec<String> = Vec::new();
        while lines.iter().filter(|line| line.ends_with(" left")).count() < 4 {
            lines.push(member.line());
        }
        lines
    });
    let same = (0..heard[0].len())
        .take_while(|&index| heard.iter().all(|lines| lines.get(index) == heard[0].get(index)))
        .count();
    let rests = heard.each_ref().map(|lines| &lines[same..lines.len().min(same + 8)]);
    assert!(rests.iter().all(|rest| rest.is_empty()), "after {same} lines: {rests:?}");
    assert_eq!(heard[0].len(), 3 * LINES + RENAMES + 1 - refused + 4, "{:?}", heard[0]);
    for index in 0..3 {
        let name = format!("<speaker{index}> ");
        let said = heard[0].iter().filter_map(|line| line.strip_prefix(&name)?.parse::<usize>().ok());
        assert!(said.is_sorted_by(|one, next| one < next));
    }
}

#[test]
#[ignore = "needs nats-server"]
fn each_line_and_leave_comes_once_and_in_one_order_through_a_cut_of_the_routes() {
    talk_through(Cluster::chats, |cluster, _| {
        for is_cut in [true, false] {
            cluster.cuts.iter().for_each(|cut| cut.store(is_cut, SeqCst));
            thread::sleep(500 * MS);
        }
    });
}

#[test]
#[ignore = "needs nats-server"]
fn so_they_do_when_the_leader_is_killed() {
    talk_through(Cluster::chats, |cluster, leader| cluster.nodes[leader].kill());
}

#[test]
#[ignore = "needs nats-server"]
fn so_they_do_when_the_leader_hangs_and_nobody_is_taken_for_gone() {
    talk_through(Cluster::chats, |cluster, leader| cluster.nodes[leader].signal(libc::SIGSTOP));
}

#[test]
#[ignore = "needs nats-server"]
fn so_they_do_when_a_node_is_cut_off_for_good_and_still_answers_its_server() {
    talk_through(Cluster::chats_on_any, |cluster, _| cluster.cuts[cluster.node_in_use()].store(true, SeqCst));
}

#[test]
#[ignore = "needs nats-server"]
fn a_power_cut_that_takes_the_last_writes_of_every_node_is_shown() {
    let mut cluster = Cluster::new();
    let servers = cluster.chats_on_any();
    let mut members = members_of(&servers);
    cluster.nodes.iter().for_each(|node| node.signal(libc::SIGSTOP));
    let synced = [0, 1, 2].map(|index| Snapshot::of(&cluster.store(index)));
    cluster.nodes.iter().for_each(|node| node.signal(libc::SIGCONT));
    members[0].send("unsynced\n");
    members[1..].iter_mut().for_each(|member| member.hears("<ann> unsynced"));

    cluster.nodes.iter_mut().for_each(NatsServer::kill);
    synced.into_iter().for_each(Snapshot::restore);
    (0..3).for_each(|index| cluster.restart(index));
    for member in &mut members {
        member.hears("* lines may be missing here, since NATS no longer had them for this server");
    }
    wait_until(|| {
        members[0].send("after\n");
        !news(&mut members[0]).iter().any(|line| line.starts_with("! not done"))
    });
    members[1..].iter_mut().for_each(|member| _ = until(member, "<ann> after"));
}

#[test]
#[ignore = "needs nats-server"]
fn a_log_of_format_1_gets_three_replicas() {
    let cluster = Cluster::new();
    create_log_of_format_1(&cluster.nodes[0]);
    let servers = cluster.chats();
    let [ann, mut bob, _cat] = members_of(&servers);
    ann.send("hello\n");
    bob.hears("<ann> hello");
    assert_replicated(&cluster);
}

#[test]
#[ignore = "needs nats-server"]
fn of_those_who_ask_at_once_for_a_name_that_was_just_given_up_one_gets_it() {
    let cluster = Cluster::new();
    let servers = cluster.chats();
    let mut ann = servers[0].member("name0");
    for round in 0..30 {
        let mut members = servers.each_ref().map(|server| Member::connect(server.address));
        let next = format!("name{}", round + 1);
        ann.send(format!("/nick {next}\n"));
        until(&mut ann, &format!("* you are now known as {next}"));
        members.iter().for_each(|member| member.send(format!("name{round}\n")));
        let answers = members.each_mut().map(|member| member.line());
        assert_eq!(answers.iter().filter(|answer| answer.starts_with("* welcome")).count(), 1, "{answers:?}");
    }
}
