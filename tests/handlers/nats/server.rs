//! What only a real server has: addresses, credentials, TLS, and standing still.

use super::world::{Message, World};
use crate::prelude::*;
use maypole_handlers::nats::{Credentials, Nats, Options};
use std::sync::{Arc, Mutex};

fn refusal(url: &str, options: &Options) -> Error {
    let error = Nats::connect(url, options).unwrap_err();
    assert!(!format!("{error} {options:?}").contains("secret"), "{error}");
    error
}

#[test]
fn a_wrong_url_or_a_closed_port_is_an_error_without_the_password() {
    let options = Options::new().token("secret");
    let wrong = [
        "",
        " , ",
        "secret://",
        "ws://127.0.0.1",
        "ann:secret",
        "nats://ann:1/secret@127.0.0.1",
        "secret,x@127.0.0.1",
        "secret,@127.0.0.1",
        ":secret@127.0.0.1",
        "ann:p@127.0.0.1,secret@127.0.0.1",
    ];
    for url in wrong {
        assert_eq!(refusal(url, &options).kind(), ErrorKind::Io(io::ErrorKind::InvalidInput), "{url}");
    }
    let (_socket, address) = refusing_port();
    let error = refusal(&format!(" NATS://ann:secret@{address}\r\n"), &options);
    assert!(error.to_string().starts_with(&format!("cannot connect to NATS at nats://{address}: ")), "{error}");
    assert_eq!(error.kind(), ErrorKind::Io(io::ErrorKind::ConnectionRefused));
}

#[test]
#[ignore = "needs nats-server"]
fn credentials_come_from_the_url_or_the_options() {
    let denied = ErrorKind::Io(io::ErrorKind::PermissionDenied);
    let none = Options::new();
    let server = NatsServer::start(-1, &["--user", "ann", "--pass", "secret/,@"]);
    let url = |login: &str| format!("{login}127.0.0.1:{}", server.port);
    Nats::connect(&url("ann:secret%2F%2C%40@"), &none).unwrap();
    Nats::connect(&url("ann:wrong@"), &none.clone().password("ann", "secret/,@")).unwrap();
    assert_eq!([url(""), url("ann:secret@")].map(|url| refusal(&url, &none).kind()), [denied; 2]);

    let server = NatsServer::start(-1, &["--auth", "secret"]);
    Nats::connect(&format!("nats://secret@127.0.0.1:{}", server.port), &none).unwrap();
    assert_eq!(refusal(&server.url(), &none.token("secret2")).kind(), denied);
}

#[test]
#[ignore = "needs nats-server"]
fn tls_checks_the_server_and_is_never_left_out() {
    let certificates = Certificates::default();
    let [certificate, key] = ["cert.pem", "key.pem"].map(|name| certificates.path(name).display().to_string());
    let server = NatsServer::start(-1, &["--tls", "--tlscert", &certificate, "--tlskey", &key]);
    let trusting = Options::new().tls(certificates.client());
    Nats::connect(&server.url(), &trusting).unwrap();
    assert!(refusal(&server.url(), &Options::new()).to_string().contains("certificate"));
    refusal(&NatsServer::start(-1, &[]).url(), &trusting);
}

#[test]
#[ignore = "needs nats-server"]
fn what_was_published_is_sent_when_the_connection_is_dropped() {
    let mut world = World::real(EventLoop::builder());
    let subscriber = world.node();
    world.subscribe(&subscriber, "news");
    let topic = Nats::connect(&world.server().url(), &Options::new()).unwrap().topic("news").unwrap();
    (0..1000).for_each(|_| topic.publish(&"x").unwrap());
    drop(topic);
    assert!(world.take(&subscriber, 1000).iter().all(Result::is_ok));
}

/// Publishes `count` messages of 1 KB, and drops the connection. Returns all that had been passed on to the server by then.
fn publish_through_slow_link(server: &NatsServer, count: usize) -> String {
    let (listener, address) = listener();
    let upstream = connect(([127, 0, 0, 1], server.port).into());
    let passed = Arc::new(Mutex::new(Vec::new()));
    let shared = passed.clone();
    thread::spawn(move || -> io::Result<()> {
        let (client, _) = listener.accept()?;
        let (mut from, mut to) = (upstream.try_clone()?, client.try_clone()?);
        thread::spawn(move || io::copy(&mut from, &mut to));
        let mut piece = [0; 8 * KIB];
        while let len @ 1.. = (&client).read(&mut piece)? {
            shared.lock().unwrap().extend(&piece[..len]);
            (&upstream).write_all(&piece[..len])?;
            thread::sleep(MS);
        }
        Ok(())
    });
    let topic = Nats::connect(&address.to_string(), &Options::new()).unwrap().topic("news").unwrap();
    (0..count).for_each(|_| topic.publish(&"x".repeat(1000)).unwrap());
    drop(topic);
    String::from_utf8_lossy(&passed.lock().unwrap()).into()
}

#[test]
#[ignore = "needs nats-server"]
fn a_slow_link_gets_pings_among_the_messages_and_the_drop_waits_for_it_whatever_the_permissions() {
    let status = in_own_process(|| {
        let (warnings, folder) = (Warnings::record(), tempfile::tempdir().unwrap());
        let rules = [("", 9), ("publish: 'maypole.>'", 9), ("subscribe: 'maypole.>'", 9), ("", 1)];
        for (permissions, subscriptions) in rules {
            let path = folder.path().join("nats.conf");
            let users = format!("users: [{{user: ann, password: x, permissions: {{{permissions}}}}}]");
            std::fs::write(
                &path,
                format!("max_subscriptions: {subscriptions}\nno_auth_user: ann\nauthorization {{{users}}}"),
            )
            .unwrap();
            let server = NatsServer::start(-1, &["-c", path.to_str().unwrap()]);
            let passed = publish_through_slow_link(&server, 500);
            assert_eq!(passed.matches("PUB maypole.").count(), 500, "{permissions}");
            assert!(passed.split("PING\r\n").all(|part| part.len() < 70 * KIB));
        }
        // One server forbids the subscription for answers.
        assert!(warnings.text().lines().count() == 1 && warnings.text().contains(".*"), "{}", warnings.text());
    });
    assert!(status.success());
}

#[cfg(unix)]
#[test]
#[ignore = "needs nats-server"]
fn a_server_that_stands_still_fills_the_buffer_and_is_given_up_with_what_waited() {
    let mut world = World::real(EventLoop::builder());
    let watcher = world.node_with(&Options::new().buffer_limit(32 * MIB));
    let [worker, asker] = [(); 2].map(|()| world.node_on(watcher.nats.clone()));
    world.run(&watcher, |cx| watcher.nats.watch(cx, Message::done));
    world.serve(&worker, "work");
    world.server().signal(libc::SIGSTOP);
    let topic = watcher.nats.topic("news").unwrap();
    let text = "x".repeat(100_000);
    let error = (0..1000).find_map(|_| topic.publish(&text).err());
    assert_eq!(error.unwrap().kind(), ErrorKind::Overflow);
    world.start_asking(&asker, "work", "stale", PATIENCE);
    for node in [&watcher, &worker, &asker] {
        assert_eq!(world.next(node), Err(ErrorKind::Io(io::ErrorKind::ConnectionReset)));
    }

    world.server().signal(libc::SIGCONT);
    assert_eq!(world.next(&watcher), Ok("done".into()));
    // Until the server drops the old connection, that shares the work. Two stay: the new one, and this request's.
    wait_until(|| world.server().request("$SYS.REQ.ACCOUNT.PING.CONNZ", "").contains(r#""num_connections":2,"#));
    assert_eq!(world.ask(&asker, "work", "new"), Ok("NEW".into()));
    assert_eq!(world.next(&worker), Ok("new".into()));
}

/// Publishes each line of its client, with a small send buffer.
#[cfg(unix)]
fn gateway(server: &NatsServer) -> (Rig, TcpStream, StreamId) {
    let nats = Nats::connect(&server.url(), &Options::new().buffer_limit(256 * KIB)).unwrap();
    let topic = nats.topic::<Vec<u8>>("lines").unwrap();
    let rig = Rig::new(move |cx, event| match event {
        Event::Accept(stream, _) => Ok(cx.set_framing(*stream, framing::Lines::new(MIB))),
        Event::Read(_, line) => Ok(topic.publish(line)?),
        _ => Ok(()),
    });
    let (client, stream) = rig.accept();
    (rig, client, stream)
}

#[cfg(unix)]
#[test]
#[ignore = "needs nats-server"]
fn a_client_that_is_faster_than_nats_is_paused_until_the_buffer_drains_or_nats_is_given_up() {
    const LINES: usize = 2000;
    for is_outage in [false, true] {
        let server = NatsServer::start(-1, &[]);
        let (rig, mut client, stream) = gateway(&server);
        server.signal(libc::SIGSTOP);
        let line = "x".repeat(10_000) + "\n";
        let sender = thread::spawn(move || client.write_all(line.repeat(LINES).as_bytes()));
        wait_until(|| rig.order(move |cx| cx.has_backpressure(stream) || !cx.is_open(stream)));
        if !is_outage {
            server.signal(libc::SIGCONT);
        }
        let mut lines = 0;
        let error = loop {
            match rig.next() {
                Event::Read(..) => lines += 1,
                Event::Eof(_) => break None,
                Event::Close(_, closed) => break Some(closed.to_string()),
                event => panic!("{event:?}"),
            }
        };
        match error {
            Some(error) => assert!(is_outage && error.contains("no connection"), "{error}"),
            None => assert!(!is_outage && lines == LINES, "{lines}"),
        }
        let _ = sender.join().unwrap();
    }
}

#[cfg(unix)]
#[test]
#[ignore = "needs nats-server"]
fn clients_that_each_publish_once_into_a_full_buffer_are_paused_too() {
    let server = NatsServer::start(-1, &[]);
    let (rig, mut first, stream) = gateway(&server);
    let address = first.peer_addr().unwrap();
    server.signal(libc::SIGSTOP);
    let line = "x".repeat(10_000) + "\n";
    let flood = line.repeat(2000);
    thread::spawn(move || first.write_all(flood.as_bytes()));
    wait_until(|| rig.order(move |cx| cx.has_backpressure(stream)));
    let _clients = [(); 100].map(|()| {
        let mut client = connect(address);
        client.write_all(line.as_bytes()).unwrap();
        client
    });
    let mut reads = 0;
    while reads < 100 {
        reads += usize::from(matches!(rig.next(), Event::Read(from, _) if from != stream));
    }
    assert_eq!(rig.order(|cx| cx.stats().streams), 101);
    server.signal(libc::SIGCONT);
}

#[test]
#[ignore = "needs nats-server"]
fn requests_wait_while_their_answers_would_not_fit_the_buffer() {
    let mut world = World::real(EventLoop::builder());
    let worker = world.node_with(&Options::new().buffer_limit(256 * KIB));
    let asker = world.node();
    world.serve(&worker, "work");
    let remote = asker.remote("work");
    world.run(&asker, |cx| (0..200).for_each(|_| _ = remote.ask(cx, &"long".into(), PATIENCE, Message::Text)));
    assert!(world.take(&worker, 200).iter().all(Result::is_ok));
    assert!(world.take(&asker, 200).iter().all(|answer| answer.as_ref().is_ok_and(|text| text.len() == 100 * KIB)));
}

#[test]
#[ignore = "needs nats-server"]
fn a_creds_file_or_an_nkey_logs_in() {
    let folder = tempfile::tempdir().unwrap();
    let save = |name: &str, text: String| {
        let path = folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        path.display().to_string()
    };
    for (settings, login) in nats_logins() {
        let server = NatsServer::start(-1, &["-c", &save("settings", settings)]);
        let credentials = Credentials::read(save("login", login)).unwrap();
        Nats::connect(&server.url(), &Options::new().credentials(credentials)).unwrap();
        assert_eq!(refusal(&server.url(), &Options::new()).kind(), ErrorKind::Io(io::ErrorKind::PermissionDenied));
    }
    for (secret, cause) in [("secret", "begins with SU"), ("SUAHALFOFASEED", "cut short")] {
        let error = Credentials::read(save("wrong", secret.into())).unwrap_err().to_string();
        assert!(error.contains("wrong") && error.contains(cause) && !error.contains(secret), "{error}");
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_server_that_wants_tls_first_is_reached() {
    let server = NatsServer::start(-1, &[]);
    let certificates = Certificates::default();
    let (_front, url) = tls_first_front(&server, &certificates);
    Nats::connect(&url, &Options::new().tls(certificates.client())).unwrap();
}
