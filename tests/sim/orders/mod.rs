//! Handlers that give random orders, with stale and foreign ids, errors and panics, while a ledger holds the loop to
//! its rules.

mod act;
mod ledger;
mod monkey;

use crate::prelude::*;
use crate::watched::*;
use ledger::Ledger;
use monkey::Monkey;

const HOSTS: [&str; 2] = ["a", "b"];

/// Keeps a few monkeys alive.
struct Keeper {
    host: usize,
    ledger: Rc<RefCell<Ledger>>,
}

impl Keeper {
    fn breed(&self, cx: &mut Context) {
        if self.ledger.borrow().orders_left > 0 && !cx.is_shutting_down() {
            cx.spawn(Monkey::new(self.host, None, &self.ledger));
        }
    }
}

impl Handler for Keeper {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        Ok((0..3).for_each(|_| self.breed(cx)))
    }

    fn on_child_stop(&mut self, cx: &mut Context, _: HandlerId, _: Result<(), Error>) -> Result {
        Ok(self.breed(cx))
    }
}

pub fn let_monkeys_loose(sim: &mut Sim) -> Result {
    // Children fail on purpose, some while their parents are stopping.
    sim.set_strict(false);
    let ledger = Rc::new(RefCell::new(Ledger::default()));
    ledger.borrow_mut().orders_left = 400;
    if !choose_faults(sim) {
        let harsh = Faults::harsh().resets(300 * MS).partitions(SECOND, SECOND);
        sim.set_faults(harsh.pauses(5 * SECOND, 300 * MS).crashes(Duration::MAX, SECOND));
    }
    for (host, name) in HOSTS.into_iter().enumerate() {
        let (builder, ledger) = (choose_builder(sim), ledger.clone());
        sim.host_with(name, builder, move |event_loop| _ = event_loop.spawn(Keeper { host, ledger: ledger.clone() }));
    }
    let violations = ledger.borrow().violations.clone();
    sim.run_until(600 * SECOND, |_| ledger.borrow().orders_left == 0 || violations.first().is_err())?;
    violations.first()?;
    // Most seeds check that all work gets done. The others shut down in the thick of it.
    if sim.random(0..4) == 0 {
        ledger.borrow_mut().orders_left = 50;
    } else {
        ledger.borrow().tell_all_to_relax();
        calm_down(sim)?;
        ledger.borrow().check_nothing_is_owed();
    }
    HOSTS.into_iter().try_for_each(|host| shut_down(sim, host))?;
    ledger.borrow().check_all_has_ended();
    assert_eq!(Rc::strong_count(&ledger.borrow().token), 1, "a handler, state, future or message was not dropped");
    violations.first()
}

#[test]
fn random_orders_break_no_rule() -> Result<(), Failure> {
    explore(0..100, let_monkeys_loose)
}
