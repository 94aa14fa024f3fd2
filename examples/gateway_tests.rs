//! The gateway's own set-up, in a simulation: `cargo test -p maypole-examples --features axum --example gateway`.

use maypole::sim::{Failure, Faults, PeerListener, Sim, explore};
use maypole::{MemoryBudget, Result, Signal};
use maypole_handlers::sim::{HttpPeer, WebSocketPeer};
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

/// The service at `AUTH_URL`. It admits the cookie `good`, refuses `bad`, and is silent for others.
struct Backend(PeerListener, Vec<HttpPeer>);

impl Backend {
    fn serve_for(&mut self, sim: &mut Sim, time: Duration) -> Result {
        let step = Duration::from_millis(20);
        for _ in 0..time.as_millis() / step.as_millis() {
            sim.run_for(step)?;
            self.1.extend(std::iter::from_fn(|| self.0.accept()).map(HttpPeer::new));
            for peer in &self.1 {
                match peer.take().as_ref().and_then(|request| request.header("cookie")) {
                    Some("good") => peer.respond(200, &[], "yes"),
                    Some("bad") => peer.respond(401, &[], "no"),
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

fn start(sim: &mut Sim, builder: maypole::Builder) -> Backend {
    let set_up = |group: &mut _| super::set_up(group, "0.0.0.0:80", "http://tester:9000/check").map(drop);
    sim.group_host("gateway", builder, super::LOOPS, set_up);
    Backend(sim.listen(9000), Vec::new())
}

fn request(sim: &mut Sim, method: &str, target: &str, cookie: &str, body: &str) -> HttpPeer {
    let client = HttpPeer::new(sim.connect("gateway:80"));
    client.request(method, target, &[("Cookie", cookie)], body);
    client
}

fn websocket(sim: &mut Sim, target: &str, cookie: &str) -> WebSocketPeer {
    WebSocketPeer::client(sim.connect("gateway:80"), target, &[("Cookie", cookie)])
}

#[test]
fn subscribers_of_both_kinds_on_both_loops_get_one_order_and_a_clean_end() -> Result<(), Failure> {
    explore(0..10, |sim| {
        sim.set_faults(Faults::mild());
        let mut backend = start(sim, super::builder());
        let sockets = ["/ws/news", "/ws/news", "/ws/other"].map(|target| websocket(sim, target, "good"));
        let sources = [(); 2].map(|()| request(sim, "GET", "/events/news", "good", ""));
        let refused = ["bad", "silent"]
            .map(|cookie| (websocket(sim, "/ws/news", cookie), request(sim, "GET", "/events/news", cookie, "")));
        backend.serve_for(sim, 2 * SECOND)?;
        for (socket, source) in &refused {
            assert_eq!((socket.status(), source.take().map(|response| response.status)), (Some(403), Some(403)));
        }

        let texts = ["one", "two\r\n\nevent: forged", "", "four"];
        let publishers = texts.map(|text| request(sim, "POST", "/publish/news", "", text));
        sim.run_for(SECOND)?;
        assert!(publishers.iter().all(|publisher| publisher.take().is_some_and(|response| response.status == 200)));
        let order = sockets[0].take_text();
        assert!(order.len() == texts.len() && texts.iter().all(|text| order.contains(&text.to_string())), "{order:?}");
        assert_eq!([sockets[1].take_text(), sockets[2].take_text()], [order.clone(), Vec::new()]);

        sim.signal("gateway", Signal::Terminate);
        sim.run_until(6 * SECOND, |sim| {
            sockets.iter().filter_map(WebSocketPeer::close_code).count() == 3 && !sim.is_running("gateway")
        })?;
        let event = |text: &String| format!("data: {}\n\n", text.replace("\r\n\n", "\ndata: \ndata: "));
        for source in &sources {
            assert_eq!(
                source.take().ok_or("a stream of events was cut short")?.text(),
                order.iter().map(event).collect::<String>()
            );
        }
        Ok(())
    })
}

#[test]
fn subscribers_that_never_read_stay_within_the_budget_and_cost_a_reader_nothing() -> Result {
    let mut sim = Sim::new(1);
    sim.set_faults(Faults::none());
    let budget = MemoryBudget::new(8 << 20);
    let mut backend = start(&mut sim, super::builder().memory_budget(budget.clone()));
    let reader = websocket(&mut sim, "/ws/news", "good");
    let stalled: Vec<_> = (0..40).map(|_| request(&mut sim, "GET", "/events/news", "good", "")).collect();
    backend.serve_for(&mut sim, SECOND)?;
    stalled.iter().for_each(|source| source.peer().pause());
    let publisher = HttpPeer::new(sim.connect("gateway:80"));
    let text = "x".repeat(8000);
    let mut most_used = 0;
    for _ in 0..400 {
        publisher.request("POST", "/publish/news", &[], &text);
        sim.run_until(10 * SECOND, |_| publisher.take().is_some_and(|response| response.status == 200))?;
        most_used = most_used.max(budget.used());
    }
    sim.run_for(SECOND)?;
    assert_eq!(reader.take().len(), 400);
    assert!((1 << 20..10 << 20).contains(&most_used), "{most_used}");
    Ok(())
}
