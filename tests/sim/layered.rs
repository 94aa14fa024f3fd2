//! WebSocket over TLS, through the proxy, under all faults.

use crate::prelude::*;
use crate::watched::*;
use maypole_handlers::tls::Tls;
use maypole_handlers::websocket::{Options, WebSocket};
use maypole_handlers::{Echo, Proxy};

/// What one of the client's streams has sent and had back.
#[derive(Default)]
struct Talk {
    sent: Vec<usize>,
    heard: usize,
    has_handshake: bool,
    has_eof: bool,
    end: Option<String>,
}

type Talks = Rc<RefCell<BTreeMap<StreamId, Talk>>>;

/// Sends messages at random times, pauses now and then, and half-closes.
fn talker(options: ConnectOptions, talks: Talks) -> Probe {
    let mut steps = 30;
    Probe::new(move |cx, event| {
        let mut talks = talks.borrow_mut();
        match event {
            Event::Start | Event::Timer(_) if steps == 0 => {
                talks.keys().for_each(|&stream| (cx.resume(stream), cx.shutdown_write(stream)).1)
            }
            Event::Start | Event::Timer(_) => {
                if talks.is_empty() || cx.random(0..8) == 0 {
                    talks.insert(cx.connect_with("proxy:8", &options), Talk::default());
                }
                let pick = cx.random(0..talks.len() as u64) as usize;
                let (&stream, talk) = talks.iter_mut().nth(pick).unwrap();
                match cx.random(0..10) {
                    0 => cx.pause(stream),
                    1 => cx.resume(stream),
                    size => {
                        talk.sent.push(cx.random(0..[0, 100_000, 200][size.min(4) as usize - 2]) as usize);
                        cx.write(stream, pattern(talk.sent[talk.sent.len() - 1]));
                    }
                }
                let delay = cx.random(0..30) as u32 * MS;
                (steps, _) = (steps - 1, cx.set_timer(delay));
            }
            Event::Handshake(stream) => {
                assert!(!std::mem::replace(&mut talks.get_mut(stream).unwrap().has_handshake, true))
            }
            Event::Read(stream, message) => {
                let talk = talks.get_mut(stream).unwrap();
                assert!(talk.has_handshake && *message == pattern(talk.sent[talk.heard]));
                talk.heard += 1;
            }
            Event::Eof(stream) => talks.get_mut(stream).unwrap().has_eof = true,
            Event::Close(stream, closed) => talks.get_mut(stream).unwrap().end = Some(closed.to_string()),
            _ => echo(cx, event)?,
        }
        Ok(())
    })
}

fn talk_through_a_proxy(sim: &mut Sim, certificates: &Certificates) -> Result {
    let (server_config, config, violations) = (certificates.server(), certificates.client(), Violations::default());
    let (builders, is_mild) = ([(); 3].map(|()| choose_builder(sim)), choose_faults(sim));
    if !is_mild {
        let often = 300 * MS;
        sim.set_faults(Faults::harsh().resets(often).partitions(often, SECOND).crashes(Duration::MAX, SECOND));
    }
    let [first, second, third] = builders;
    let (shared, options) =
        (violations.clone(), ListenOptions::new().layer(move || Tls::server(server_config.clone())));
    let options = options.layer(|| WebSocket::server(Options::new()));
    sim.host_with("server", first, move |event_loop| {
        // The high mark, and the message that passed it.
        let echo = event_loop.spawn(Watched::new(Echo, 170 * KIB, &shared));
        event_loop.with(&echo, |_, cx| cx.listen_with("0.0.0.0:7", &options)).unwrap().unwrap();
    });
    sim.host_with("proxy", second, |event_loop| {
        let proxy = event_loop.spawn(Proxy::new("server:7"));
        event_loop.with(&proxy, |_, cx| cx.listen("0.0.0.0:8")).unwrap().unwrap();
    });
    let (talks, options) =
        (Talks::default(), ConnectOptions::new().layer(move || Tls::client(config.clone(), "localhost")));
    let (shared, options) = (talks.clone(), options.layer(|| WebSocket::client("server", "/", Options::new())));
    sim.host_with("client", third, move |event_loop| _ = event_loop.spawn(talker(options.clone(), shared.clone())));
    sim.run_for(2 * SECOND)?;
    calm_down(sim)?;
    for (stream, Talk { sent, heard, has_eof, end, .. }) in talks.borrow().iter() {
        assert!(!has_eof || *heard == sent.len(), "{stream} heard {heard} of {} messages, and then EOF", sent.len());
        assert!(end.as_ref().is_some_and(|end| !is_mild || *has_eof && end == "closed"), "{stream} ended as {end:?}");
    }
    assert_eq!(["server", "proxy", "client"].map(|host| sim.descriptors(host)), [1, 1, 0]);
    violations.first()
}

#[test]
fn layers_lose_no_message_and_never_pass_a_cut_stream_for_a_whole_one() -> Result<(), Failure> {
    let certificates = Certificates::default();
    explore(0..20, |sim| talk_through_a_proxy(sim, &certificates))
}
