//! Several chat servers on a real nats-server. `scripts/test-nats` runs those that need one.

mod cluster;
mod limits;
mod notices;
mod rig;
mod stored;

use crate::chat::Member;
use crate::program::{Program, chat};
use maypole_tests::*;
use rig::*;
use std::io::Write;
use std::net::TcpListener;
use std::thread;
use tempfile::TempDir;

#[test]
fn nats_that_cannot_be_reached_ends_the_server_and_no_password_is_shown() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || listener.incoming().for_each(drop));
    assert!(refusal(&format!("nats://ann:sesame@{address}"), 1).contains("cannot connect to NATS at"));
    assert!(refusal("http://ann:sesame@127.0.0.1", 2).contains("--nats"));
}

#[test]
#[ignore = "needs nats-server"]
fn nats_without_jetstream_or_with_another_format_is_refused() {
    let server = NatsServer::start(-1, &["--user", "ann", "--pass", "sesame"]);
    let url = format!("nats://ann:sesame@127.0.0.1:{}", server.port);
    assert!(refusal(&url, 1).contains("it has no JetStream; start it as nats-server -js"));

    let nats = JetStream::new();
    nats.server
        .request("$JS.API.STREAM.CREATE.MAYPOLE_CHAT", r#"{"name":"MAYPOLE_CHAT","description":"{\"format\":3}"}"#);
    assert!(refusal(&nats.server.url(), 1).contains("has format 3, and this release reads formats 1 and 2"));
}

#[test]
#[ignore = "needs nats-server"]
fn commands_span_the_servers() {
    let nats = JetStream::new();
    let servers = nats.three_chats();
    let [mut ann, mut bob, mut cat] = members_of(&servers);
    ann.send("hello\n/me waves\n");
    bob.hears("<ann> hello\n~ ann waves");
    cat.hears("<ann> hello\n~ ann waves");
    cat.asks("/nick BOB", "! the name BOB is taken");
    cat.asks("/join a.*.>", "* you are now in a.*.>");
    cat.send("unheard\n/msg ANN psst\n");
    ann.hears("* cat left\n[cat] psst");
    bob.asks("/rooms", "* cat left\n* rooms: a.*.> (1), lobby (2)");
    bob.asks("/who", "* members of lobby: ann, bob");
    bob.asks("/join A.*.>", "* you are now in a.*.>");
    assert_eq!(history(&mut bob, 5), ["<cat> unheard"]);
    bob.asks("/nick eve", "* you are now known as eve");
    bob.asks("/quit", "* goodbye");
    cat.hears("* bob joined\n* bob is now known as eve\n* eve left");
    ann.asks("/nick eve", "* bob left\n* you are now known as eve");
}

#[test]
#[ignore = "needs nats-server"]
fn a_rename_to_the_same_name_is_announced_on_no_server() {
    let nats = JetStream::new();
    let server = nats.chat(&[]);
    let mut ann = server.member("ann");
    let mut bob = server.member("bob");
    bob.asks("/nick bob", "* you are now known as bob");
    bob.asks("/nick Bob", "* you are now known as Bob");
    ann.hears("* bob joined\n* bob is now known as Bob");
}

#[test]
#[ignore = "needs nats-server"]
fn of_those_who_ask_for_a_name_at_once_one_gets_it() {
    let nats = JetStream::new();
    let servers = nats.three_chats();
    let mut holders = Vec::new();
    for round in 0..20 {
        let members = [0, 1, 2, 0, 1, 2].map(|index| Member::connect(servers[index].address));
        members.iter().for_each(|member| member.send(format!("name{round}\n")));
        for mut member in members {
            match member.line() {
                line if line.starts_with("* welcome") => holders.push(member),
                line => assert_eq!(line, format!("! the name name{round} is taken; try another")),
            }
        }
        assert_eq!(holders.len(), round + 1);
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_flood_from_every_server_has_one_order_and_loses_nothing() {
    const LINES: usize = 5000;
    let nats = JetStream::new();
    let servers = nats.three_chats();
    let padding = "x".repeat(200);
    let [mut ann, mut bob, mut cat] = members_of(&servers);
    let heard = thread::scope(|scope| {
        for (index, server) in servers.iter().enumerate() {
            let mut speaker = connect_narrow(server.address);
            let mut reader = speaker.try_clone().unwrap();
            let lines: String = (0..LINES).map(|number| format!("{number} {padding}\n")).collect();
            scope.spawn(move || write!(speaker, "speaker{index}\n{lines}/quit\n").unwrap());
            scope.spawn(move || read_all(&mut reader));
        }
        let listen = |member: &mut Member| -> Vec<_> {
            std::iter::repeat_with(|| member.line()).take(3 * (LINES + 2)).collect()
        };
        [&mut ann, &mut bob, &mut cat].map(|member| scope.spawn(move || listen(member))).map(|t| t.join().unwrap())
    });
    assert!(heard[0] == heard[1] && heard[0] == heard[2]);
    for index in 0..3 {
        let name = format!("<speaker{index}> ");
        let said = heard[0].iter().filter_map(|line| line.strip_prefix(&name));
        assert!(said.eq((0..LINES).map(|number| format!("{number} {padding}"))));
    }
}

#[test]
#[ignore = "needs nats-server"]
fn history_outlasts_every_server_and_nats_itself() {
    let mut nats = JetStream::new();
    let server = nats.chat(&[]);
    let mut ann = server.member("ann");
    ann.send("one\n/me two\n/msg ann private\n");
    ann.hears("[ann] private");
    server.stop();
    nats.server.signal(libc::SIGINT);
    nats.server.wait();
    nats.start_again();
    let server = nats.chat(&[]);
    assert_eq!(history(&mut server.member("ann"), 20), ["<ann> one", "~ ann two"]);
}

#[test]
#[ignore = "needs nats-server"]
fn a_session_goes_on_at_another_server_with_every_line_once() {
    let nats = JetStream::new();
    let servers = nats.three_chats();
    let mut bob = servers[2].member("bob");
    let (ann, first, at) = servers[0].session("ann", "");
    ann.send("/send 1 mine\n");
    bob.hears("* ann joined\n<ann> mine");
    servers[0].signal(libc::SIGKILL);
    bob.send("missed\n/msg ann private\n");
    assert!(news(&mut bob).is_empty());

    let (mut ann, lines, _) = servers[1].session("ann", &at);
    assert_eq!(lines[0], first[0].strip_suffix('0').unwrap().to_owned() + "1");
    assert_eq!(numbered(&lines), ["1 <ann> mine", "0 <bob> missed", "0 [bob] private"]);
    assert!(!lines.contains(&"= gap".into()));
    ann.asks("/send 1 mine", "= ok 1");
    ann.send("/send 2 more\n");
    bob.hears("<ann> more");
}

#[test]
#[ignore = "needs nats-server"]
fn of_the_hellos_that_a_session_sends_in_an_outage_the_last_one_counts() {
    let mut nats = JetStream::new();
    let server = nats.chat(&[]);
    let mut bob = server.member("bob");
    nats.server.kill();
    news(&mut bob);
    // The connections are made in the other order than their hellos.
    let mut tries = [(); 3].map(|()| Member::connect(server.address));
    for member in tries.iter_mut().rev() {
        member.send(format!("/hello {TOKEN} ann lobby\n"));
        while !member.line().starts_with("* this server cannot reach NATS") {}
    }
    nats.start_again();
    let [last, others @ ..] = tries;
    for mut member in others {
        assert_eq!(member.rest(), "");
    }
    bob.hears("* ann joined");
    last.send("/send 1 here\n");
    bob.hears("<ann> here");
}

#[test]
#[ignore = "needs nats-server"]
fn a_rename_that_waited_on_a_stopped_server_does_not_take_back_a_session_that_has_moved() {
    let nats = JetStream::new();
    let servers = nats.three_chats();
    let mut bob = servers[2].member("bob");
    let (mut old, _, at) = servers[0].session("ann", "");
    let _dan = servers[0].member("dan");
    bob.hears("* ann joined\n* dan joined");
    servers[0].signal(libc::SIGSTOP);
    old.send("/send 1 /nick amy\n");
    let (new, ..) = servers[1].session("ann", &at);
    bob.hears("* dan left");
    servers[0].signal(libc::SIGCONT);
    bob.hears("* dan joined");
    assert!(old.rest().ends_with("= replaced\n"));
    new.send("/send 1 here\n");
    bob.hears("<ann> here");
}

#[test]
#[ignore = "needs nats-server"]
fn a_private_message_that_a_session_sends_again_at_another_server_comes_once() {
    let nats = JetStream::new();
    let servers = nats.three_chats();
    let mut bob = servers[2].member("bob");
    let (ann, _, at) = servers[0].session("ann", "");
    ann.send("/send 1 /msg bob psst\n");
    bob.hears("* ann joined\n[ann] psst");
    servers[0].signal(libc::SIGKILL);

    // The last has not seen it sent, and knows of it only from NATS.
    for (number, server) in [(2, &servers[1]), (3, &nats.chat(&[]))] {
        let (ann, ..) = server.session("ann", &at);
        ann.send(format!("/send 1 /msg bob psst\n/send {number} /msg bob next\n"));
        assert!(!until(&mut bob, "[ann] next").contains(&"[ann] psst".into()));
    }
}

#[test]
#[ignore = "needs nats-server"]
fn the_members_of_a_killed_server_each_leave_once_and_their_names_are_free() {
    let nats = JetStream::new();
    let servers = nats.three_chats();
    let [_ann, mut bob, mut cat] = members_of(&servers);
    servers[0].signal(libc::SIGKILL);
    bob.hears("* ann left");
    cat.hears("* ann left");
    let _ann = servers[1].member("ann");
    assert_eq!([news(&mut bob), news(&mut cat)], [["* ann joined"]; 2]);
}

#[test]
#[ignore = "needs nats-server"]
fn a_stopped_server_holds_nobody_up_and_catches_up_with_the_names_that_are_left() {
    let nats = JetStream::new();
    let servers = nats.three_chats();
    let [mut ann, mut bob, mut cat] = members_of(&servers);
    let mut dan = servers[0].member("dan");
    bob.hears("* dan joined");
    servers[0].signal(libc::SIGSTOP);
    cat.send("meanwhile\n");
    bob.hears("<cat> meanwhile");
    let mut left = [bob.line(), bob.line()];
    left.sort();
    assert_eq!(left, ["* ann left", "* dan left"]);
    let _other = servers[1].member("dan");
    dan.send("no longer dan\n");
    bob.hears("* dan joined");

    servers[0].signal(libc::SIGCONT);
    let evicted = "! the name dan was given to another while this server could not reach NATS\n";
    assert!(dan.rest().ends_with(evicted));
    bob.hears("* ann joined");
    ann.send("back\n");
    bob.hears("<ann> back");
    assert_eq!(news(&mut ann), ["* dan joined", "<cat> meanwhile", "* dan left", "* dan joined"]);
    let heard = until(&mut cat, "<ann> back");
    assert_eq!(heard.iter().filter(|line| *line == "* ann left").count(), 1);
    assert!(!heard.contains(&"<dan> no longer dan".into()));
}

#[test]
#[ignore = "needs nats-server"]
fn through_a_restart_of_nats_each_line_comes_once_and_nobody_leaves() {
    let mut nats = JetStream::new();
    let servers = nats.three_chats();
    let [ann, mut bob, mut cat] = members_of(&servers);
    let say = |numbers: std::ops::Range<usize>| {
        for number in numbers {
            ann.send(format!("{number}\n"));
            thread::sleep(MS);
        }
    };
    for round in 0..3 {
        let first = round * 600;
        thread::scope(|scope| {
            scope.spawn(|| say(first..first + 600));
            (first..first + 100).for_each(|number| bob.hears(&format!("<ann> {number}")));
            nats.server.signal(libc::SIGINT);
            nats.server.wait();
            nats.start_again();
            (first + 100..first + 600).for_each(|number| bob.hears(&format!("<ann> {number}")));
        });
    }
    (0..1800).for_each(|number| cat.hears(&format!("<ann> {number}")));
    assert!(news(&mut bob).is_empty() && news(&mut cat).is_empty());
}

#[test]
#[ignore = "needs nats-server"]
fn in_a_long_outage_speakers_get_errors_and_after_a_loss_of_all_data_the_chat_goes_on() {
    let mut nats = JetStream::new();
    let servers = nats.three_chats();
    let [mut ann, mut bob, _cat] = members_of(&servers);
    nats.server.kill();
    // This returns once the server has noticed. A line that is sent before then would wait for NATS instead.
    news(&mut ann);
    ann.asks("refused", "! not done, since this server cannot reach NATS; try again later");
    ann.asks("/who", "* members of lobby: ann, bob, cat");

    nats.folder = TempDir::new().unwrap();
    nats.start_again();
    wait_until(|| {
        ann.send("/msg bob again\n");
        news(&mut ann);
        news(&mut bob).contains(&"[ann] again".into())
    });
    ann.send("spoken\n");
    assert!(!until(&mut bob, "<ann> spoken").contains(&"<ann> refused".into()));
    Member::connect(servers[0].address).asks("bob", "! the name bob is taken; try another");
}

#[test]
#[ignore = "needs nats-server"]
fn a_shutdown_that_leaves_lines_waiting_for_nats_fails() {
    let mut nats = JetStream::new();
    let server = nats.chat(&["--grace", "500ms"]);
    let mut ann = server.member("ann");
    let mut bob = server.member("bob");
    nats.server.kill();
    news(&mut ann);
    ann.send("one\ntwo\n");
    news(&mut bob);
    server.signal(libc::SIGTERM);
    let (_, log) = server.program.finish(1);
    assert!(log.contains("with 2 of the members' lines waiting for NATS"), "{log}");
}

#[test]
#[ignore = "needs nats-server"]
fn what_is_stored_keeps_to_the_limit_of_history() {
    let nats = JetStream::new();
    let server = nats.chat(&["--memory-limit", "16MiB"]);
    let mut ann = server.member("ann");
    ann.send(format!("{}\n", "x".repeat(4000)).repeat(500) + "last\n");
    news(&mut ann);
    wait_until(|| {
        let info = nats.server.request("$JS.API.STREAM.INFO.MAYPOLE_CHAT", "");
        let (_, rest) = info.split_once(r#""bytes":"#).unwrap();
        rest.split(',').next().unwrap().parse::<usize>().unwrap() <= MIB
    });
    let other = nats.chat(&[]);
    Member::connect(other.address).asks("ann", "! the name ann is taken; try another");
    assert_eq!(history(&mut other.member("bob"), 1), ["<ann> last"]);
}

#[test]
#[ignore = "needs nats-server"]
fn a_crowd_that_arrives_at_once_is_known_to_every_server_without_an_outage() {
    let nats = JetStream::new();
    let servers = nats.three_chats();
    let mut members: Vec<_> = (0..300).map(|number| Member::connect(servers[number % 3].address)).collect();
    for (number, member) in members.iter().enumerate() {
        member.send(format!("m{number}\n"));
    }
    members.iter_mut().for_each(|member| assert!(member.line().starts_with("* welcome")));
    for member in &mut members[..3] {
        member.send("/rooms\n");
        assert_eq!(news(member).pop().unwrap(), "* rooms: lobby (300)");
    }
    drop(members);
    assert_eq!(servers.map(Server::stop), [""; 3]);
}

#[test]
#[ignore = "needs nats-server"]
fn the_url_can_come_from_the_environment_and_the_login_from_a_file() {
    for (settings, login) in nats_logins() {
        let nats = JetStream::with(&settings);
        let file = nats.folder.path().join("login");
        std::fs::write(&file, login).unwrap();
        assert!(refusal(&nats.server.url(), 1).contains("authorization"));
        let mut command = chat(&["--nats", "--nats-creds", file.to_str().unwrap()]);
        command.env("NATS_URL", nats.server.url());
        let (_program, address) = Program::serve(command);
        Member::join(address, "ann");
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_nats_that_wants_tls_first_is_reached_and_its_certificate_is_checked() {
    let nats = JetStream::new();
    let [certificates, strangers] = [(); 2].map(|()| Certificates::default());
    let (_front, url) = tls_first_front(&nats.server, &certificates);
    let trusting = |roots: &Certificates| {
        let mut command = chat(&["--nats", &url]);
        command.env("SSL_CERT_FILE", roots.path("ca")).env_remove("SSL_CERT_DIR");
        command
    };
    assert!(Program::start(trusting(&strangers)).finish(1).1.contains("certificate"));
    let (_program, address) = Program::serve(trusting(&certificates));
    Member::join(address, "ann");
}

#[test]
fn a_missing_or_wrong_nats_url_is_named_and_not_shown() {
    for (value, problem) in
        [(None, "--nats needs a URL, or NATS_URL"), (Some("http://ann:sesame@a"), "NATS_URL: a NATS URL")]
    {
        let mut command = chat(&["--nats"]);
        command.env_remove("NATS_URL").envs(value.map(|value| ("NATS_URL", value)));
        let (_, stderr) = Program::start(command).finish(2);
        assert!(stderr.contains(problem) && !stderr.contains("sesame"), "{stderr}");
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_flight_recording_replays_without_nats() {
    let nats = JetStream::new();
    let folder = TempDir::new().unwrap();
    let folder = folder.path().to_str().unwrap();
    let recorded = nats.chat(&["--threads", "2", "--flight-recorder", folder, "--record-limit", "128KiB"]);
    let other = nats.chat(&[]);
    let mut ann = recorded.member("ann");
    let mut bob = other.member("bob");
    ann.hears("* bob joined");
    for number in 0..1000 {
        bob.send(format!("line {number}\n"));
        ann.hears(&format!("<bob> line {number}"));
    }
    ann.send("/nick anna\n/join den\n/join lobby\nlast\n");
    while bob.line() != "<anna> last" {}
    assert_eq!(recorded.stop(), "");
    let url = nats.server.url();
    drop((other, nats));
    let (timeline, _) = Program::start(chat(&["--threads", "2", "--nats", &url, "--replay", folder])).finish(0);
    assert!(timeline.contains("<bob> line 999") && !timeline.contains("<bob> line 0"), "{timeline}");
    for handler in ["Hub::", "Shard::"] {
        let mut callbacks = timeline.lines().filter(|line| line.contains(handler)).peekable();
        assert!(callbacks.peek().is_some() && callbacks.all(|line| !line.ends_with("not replayed")), "{timeline}");
    }
}
