//! The chat on a cluster of three.

use super::rig::*;
use maypole_tests::*;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::{io, thread};
use tempfile::TempDir;

/// The connections between the nodes. `None` while they are cut.
type Routes = Arc<Mutex<Option<Vec<TcpStream>>>>;

struct Cluster {
    nodes: Vec<NatsServer>,
    routes: Routes,
    _folder: TempDir,
}

fn relay(near: TcpStream, to: SocketAddr, routes: &Routes) -> io::Result<()> {
    let Some(routes) = &mut *routes.lock().unwrap() else { return Ok(()) };
    let far = TcpStream::connect(to)?;
    for (from, to) in [(&near, &far), (&far, &near)] {
        let [mut from, mut to] = [from.try_clone()?, to.try_clone()?];
        to.set_nodelay(true)?;
        thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
    }
    routes.extend([near, far]);
    Ok(())
}

impl Cluster {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let routes = Routes::new(Some(Vec::new()).into());
        let relays = [(); 3].map(|()| listener());
        let urls = relays.each_ref().map(|(_, address)| format!("nats://{address}")).join(",");
        let nodes = relays.into_iter().enumerate().map(|(index, (listener, address))| {
            let name = index.to_string();
            let store = folder.path().join(&name);
            let cluster = ["--cluster", "nats://127.0.0.1:-1", "--cluster_name", "chat", "--routes", &urls];
            let own =
                ["-js", "-sd", store.to_str().unwrap(), "--name", &name, "--cluster_advertise", &address.to_string()];
            let node = NatsServer::start(-1, &[&cluster[..], &own].concat());
            let to = ([127, 0, 0, 1], node.route_port.unwrap()).into();
            let routes = routes.clone();
            thread::spawn(move || listener.incoming().flatten().for_each(|near| _ = relay(near, to, &routes)));
            node
        });
        Self { nodes: nodes.collect(), routes, _folder: folder }
    }

    /// One for each node. They learn of the others from that.
    fn chats(&self) -> [Server; 3] {
        [0, 1, 2].map(|index| Server::start(&["--nats", &self.nodes[index].url()]))
    }

    fn leader(&self) -> usize {
        stream_info(&self.nodes[0], "MAYPOLE_CHAT")["cluster"]["leader"].as_str().unwrap().parse().unwrap()
    }
}

/// `disturb` comes in the middle of a talk, in which somebody leaves too. It gets the node that leads the log.
fn talk_through(disturb: impl FnOnce(&mut Cluster, usize)) {
    const LINES: usize = 100;
    let mut cluster = Cluster::new();
    let servers = cluster.chats();
    for name in ["MAYPOLE_CHAT", "MAYPOLE_CHAT_NAMES", "MAYPOLE_CHAT_PRIVATE"] {
        assert_eq!(stream_info(&cluster.nodes[0], name)["config"]["num_replicas"], 3);
    }
    let leader = cluster.leader();
    let speakers = [0, 1, 2].map(|index| servers[index].member(&format!("speaker{index}")));
    let leaving = servers[leader].member("dan");
    let mut listeners = members_of(&servers);
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..LINES {
                speakers.iter().for_each(|speaker| speaker.send(format!("{number}\n")));
                thread::sleep(5 * MS);
            }
        });
        thread::sleep(100 * MS);
        drop(leaving);
        disturb(&mut cluster, leader);
    });
    // In a long outage a speaker's waiting lines are refused. Each is accepted or refused by the time that `news` returns.
    let refused: usize = speakers
        .into_iter()
        .map(|mut speaker| news(&mut speaker).iter().filter(|line| line.starts_with("! not done")).count())
        .sum();
    let heard = listeners.each_mut().map(|member| {
        let mut lines: Vec<String> = Vec::new();
        while lines.iter().filter(|line| line.ends_with(" left")).count() < 4 {
            lines.push(member.line());
        }
        lines
    });
    assert!(heard[0] == heard[1] && heard[0] == heard[2], "{heard:?}");
    assert_eq!(heard[0].len(), 3 * LINES - refused + 4, "{:?}", heard[0]);
    for index in 0..3 {
        let name = format!("<speaker{index}> ");
        let said = heard[0].iter().filter_map(|line| line.strip_prefix(&name)?.parse::<usize>().ok());
        assert!(said.is_sorted_by(|one, next| one < next));
    }
}

#[test]
#[ignore = "needs nats-server"]
fn each_line_and_leave_comes_once_and_in_one_order_through_a_cut_of_the_routes() {
    talk_through(|cluster, _| {
        for route in cluster.routes.lock().unwrap().take().unwrap() {
            let _ = route.shutdown(Shutdown::Both);
        }
        thread::sleep(500 * MS);
        *cluster.routes.lock().unwrap() = Some(Vec::new());
    });
}

#[test]
#[ignore = "needs nats-server"]
fn so_they_do_when_the_leader_is_killed() {
    talk_through(|cluster, leader| cluster.nodes[leader].kill());
}

#[test]
#[ignore = "needs nats-server"]
fn so_they_do_when_the_leader_hangs_and_nobody_is_taken_for_gone() {
    talk_through(|cluster, leader| cluster.nodes[leader].signal(libc::SIGSTOP));
}
