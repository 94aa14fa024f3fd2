//! The real echo handler, under all faults.

use crate::prelude::*;
use crate::watched::*;

struct Client {
    peer: Peer,
    sent: usize,
    heard: Vec<u8>,
    has_finished: bool,
}

pub fn serve_rough_clients(sim: &mut Sim) -> Result {
    let (violations, builder) = (Violations::default(), choose_builder(sim));
    let shared = violations.clone();
    sim.host_with("server", builder, move |event_loop| {
        // The high mark, and the read that passed it.
        let echo = event_loop.spawn(Watched::new(maypole_handlers::Echo, 128 * KIB, &shared));
        let options = ListenOptions::new().stream(StreamOptions::new().flush_timeout(Duration::MAX));
        event_loop.with(&echo, |_, cx| cx.listen_with("0.0.0.0:7", &options)).unwrap().unwrap();
    });
    let (is_mild, bytes, mut clients) = (choose_faults(sim), pattern(400 * KIB), Vec::<Client>::new());
    for _ in 0..40 {
        if clients.is_empty() || sim.random(0..6) == 0 {
            clients.push(Client { peer: sim.connect("server:7"), sent: 0, heard: Vec::new(), has_finished: false });
        }
        let index = sim.random(0..clients.len() as u64) as usize;
        let client = &mut clients[index];
        match sim.random(0..16) {
            0 => clients.swap_remove(index).peer.abort(),
            1 => drop(clients.swap_remove(index)),
            2 => (client.has_finished, _) = (true, client.peer.shutdown_write()),
            3 | 4 => client.peer.pause(),
            5 => client.peer.resume(),
            _ if client.has_finished => {}
            size => {
                let len = sim.random(1..if size == 6 { 300_000 } else { 3000 }) as usize;
                let data = &bytes[client.sent..bytes.len().min(client.sent + len)];
                client.peer.write(data);
                client.sent += data.len();
            }
        }
        let pause = sim.random(0..40) as u32;
        sim.run_for(pause * MS)?;
    }
    calm_down(sim)?;
    for client in &clients {
        client.peer.resume();
        client.peer.shutdown_write();
    }
    sim.run_until_quiet()?;
    for Client { peer, sent, heard, .. } in &mut clients {
        heard.extend(peer.take());
        assert!(bytes[..*sent].starts_with(heard), "{peer:?} heard what it did not send");
        assert!(
            !peer.has_eof() || heard.len() == *sent,
            "{peer:?} heard {} of {sent} bytes, and then EOF",
            heard.len()
        );
        // After a crash, a client that had sent all it had to send waits for ever.
        let was_abandoned = sim.timeline().to_string().contains("crashes");
        assert!(peer.has_eof() || !is_mild && (peer.error().is_some() || was_abandoned), "{peer:?} was left hanging");
    }
    assert!(!is_mild || sim.descriptors("server") == 1, "the server has {} sockets", sim.descriptors("server"));
    shut_down(sim, "server")?;
    violations.first()
}

#[test]
fn echo_loses_no_byte_and_leaves_nothing_behind() -> Result<(), Failure> {
    explore(0..40, serve_rough_clients)
}
