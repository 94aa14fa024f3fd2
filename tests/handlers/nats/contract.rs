//! What holds both for a real server and for the server in memory.

use super::world::{Message, Node, Recorder, Seen, World, pump_until};
use crate::prelude::*;
use maypole_handlers::nats::Options;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

type MakeWorld = fn(Builder) -> World;

macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        mod memory_server {
            $(#[test]
            fn $test() {
                super::$test(super::World::simulated);
            })*
        }

        mod real {
            $(#[test]
            #[ignore = "needs nats-server"]
            fn $test() {
                super::$test(super::World::real);
            })*
        }
    };
}

on_both![
    sends_and_asks_arrive_in_order_and_get_their_outcomes,
    handlers_under_one_name_share_the_work,
    every_subscriber_gets_a_topic_in_order,
    a_name_is_never_subject_syntax,
    every_failure_of_an_ask_is_an_error,
    a_full_buffer_refuses_says_so_and_counts_in_the_budget,
    questions_count_until_their_answers_and_too_many_are_refused,
    an_ask_that_has_timed_out_is_skipped_and_a_send_is_not,
    a_kept_reply_is_wanted_until_its_askers_timeout,
    a_subscription_ends_with_its_task_or_its_handler,
    a_draining_handler_answers_what_has_arrived_and_leaves_the_name_to_others,
    an_outage_is_an_error_for_everyone_and_all_goes_on_after_it,
];

/// Nine unanswered questions of this size stall a subscription whose buffer has 10,000 bytes.
const STALLING_SIZE: usize = 9_000;
const LOST: Seen = Err(ErrorKind::Io(io::ErrorKind::ConnectionReset));

fn ok(text: impl ToString) -> Seen {
    Ok(text.to_string())
}

fn sends_and_asks_arrive_in_order_and_get_their_outcomes(make: MakeWorld) {
    let mut world = make(EventLoop::builder());
    let [server, client] = [world.node(), world.node()];
    world.serve(&server, "work");
    let remote = client.remote("work");
    world.run(&client, |cx| {
        for number in 0..500 {
            remote.ask(cx, &format!("q{number}"), PATIENCE, Message::Text);
            remote.send(cx, &format!("s{number}"), PATIENCE, Message::done);
        }
    });
    let sent: Vec<_> = (0..500).flat_map(|number| [ok(format!("q{number}")), ok(format!("s{number}"))]).collect();
    assert_eq!(world.take(&server, 1000), sent);
    let outcomes = BTreeSet::from_iter(world.take(&client, 1000).into_iter().map(Result::unwrap));
    assert!(outcomes.len() == 501 && (0..500).all(|number| outcomes.contains(&format!("Q{number}"))));
}

fn handlers_under_one_name_share_the_work(make: MakeWorld) {
    let mut world = make(EventLoop::builder());
    let workers = [world.node(), world.node(), world.node()];
    let client = world.node();
    for worker in &workers {
        world.serve(worker, "work");
    }
    for _ in 0..300 {
        assert_eq!(world.ask(&client, "work", "job"), ok("JOB"));
    }
    let counts = workers.map(|worker| worker.count());
    assert!(counts.iter().sum::<usize>() == 300 && !counts.contains(&0), "{counts:?}");
}

fn every_subscriber_gets_a_topic_in_order(make: MakeWorld) {
    let mut world = make(EventLoop::builder());
    let nodes = [world.node(), world.node()];
    for node in &nodes {
        world.subscribe(node, "news");
    }
    let topic = nodes[0].nats.topic("news").unwrap();
    (0..1000).for_each(|number| topic.publish(&number.to_string()).unwrap());
    assert_eq!(topic.publish(&"x".repeat(MIB)).unwrap_err().kind(), ErrorKind::FrameTooLong);
    nodes[0].nats.topic("news").unwrap().publish(&200u8).unwrap();
    topic.publish(&"after".into()).unwrap();
    let expected: Vec<_> = (0..1000).map(ok).chain([Err(ErrorKind::BadMessage), ok("after")]).collect();
    for node in &nodes {
        assert_eq!(world.take(node, 1002), expected);
    }
}

fn a_name_is_never_subject_syntax(make: MakeWorld) {
    let mut world = make(EventLoop::builder());
    let longest = "é".repeat(128);
    let names = ["*", ">", "a", "A", "a.b", "a.*", "a%2Eb", "a b\r\nPUB a 0\r\n", &longest];
    let nodes = names.map(|_| world.node());
    for (node, name) in nodes.iter().zip(names) {
        world.subscribe(node, name);
    }
    let stranger = world.node_with(&Options::new().namespace("*"));
    stranger.nats.topic("a").unwrap().publish(&"other namespace").unwrap();
    world.sync(&stranger);
    for text in [None, Some("last")] {
        names.iter().for_each(|name| nodes[0].nats.topic(name).unwrap().publish(&text.unwrap_or(name)).unwrap());
    }
    for (node, name) in nodes.iter().zip(names) {
        assert_eq!(world.take(node, 2), [ok(name), ok("last")]);
    }
    assert_eq!(world.ask(&nodes[0], "a", "a topic is no name"), Err(ErrorKind::Gone));
    assert!(stranger.nats.topic::<()>("").is_err() && stranger.nats.remote::<(), ()>(&(longest + "x")).is_err());
}

fn every_failure_of_an_ask_is_an_error(make: MakeWorld) {
    let mut world = make(EventLoop::builder());
    let [server, client] = [world.node(), world.node()];
    world.run(&client, |cx| client.remote("work").send(cx, &"early".into(), PATIENCE, Message::done));
    assert_eq!(world.next(&client), Err(ErrorKind::Gone));
    world.serve(&server, "work");

    assert_eq!(world.ask(&client, "work", &"x".repeat(MIB)), Err(ErrorKind::FrameTooLong));
    assert_eq!(world.ask(&client, "work", "drop"), Err(ErrorKind::ReplyDropped));
    assert_eq!(world.ask(&client, "work", "large"), Err(ErrorKind::FrameTooLong));
    world.start_asking(&client, "work", "keep", 20 * MS);
    assert_eq!(world.next(&client), Err(ErrorKind::ReplyTimeout));
    world.run(&client, |cx| client.nats.remote("work").unwrap().ask(cx, &200u8, PATIENCE, Message::Text));
    assert_eq!(world.next(&client), Err(ErrorKind::BadMessage));
    world.run(&client, |cx| client.nats.remote("work").unwrap().ask(cx, &"no unit", PATIENCE, Message::done));
    assert_eq!(world.next(&client), Err(ErrorKind::BadMessage));

    let (too_large, bad) = (Err(ErrorKind::FrameTooLong), Err(ErrorKind::BadMessage));
    assert_eq!(world.take(&server, 6), [ok("drop"), ok("large"), too_large, ok("keep"), bad, ok("no unit")]);
}

fn a_full_buffer_refuses_says_so_and_counts_in_the_budget(make: MakeWorld) {
    let budget = MemoryBudget::new(64 * MIB);
    let mut world = make(EventLoop::builder().memory_budget(budget.clone()));
    let server = world.node_with(&Options::new().buffer_limit(35_000));
    let client = world.node();
    world.serve(&server, "work");
    // The server's loop is not run meanwhile.
    let question = "x".repeat(10_000);
    let mut other_loop = EventLoop::new().unwrap();
    let outcomes = Rc::new(RefCell::new(Vec::new()));
    let asker = other_loop.spawn(Recorder::new(outcomes.clone()));
    let ask = |cx: &mut Context<Message>| client.remote("work").ask(cx, &question, PATIENCE, Message::Text);
    other_loop.with(&asker, |_, cx| (0..10).for_each(|_| _ = ask(cx))).unwrap();
    pump_until(&mut other_loop, || outcomes.borrow().len() == 7);
    assert_eq!(outcomes.take(), vec![Err(ErrorKind::Overflow); 7]);
    assert!((30_000..=35_000).contains(&budget.used()));

    assert_eq!(world.take(&server, 4), [ok(&question), ok(&question), ok(&question), Err(ErrorKind::Overflow)]);
    pump_until(&mut other_loop, || outcomes.borrow().len() == 3);
    assert!(outcomes.borrow().iter().all(Result::is_ok));
    assert_eq!(budget.used(), 0);
}

fn questions_count_until_their_answers_and_too_many_are_refused(make: MakeWorld) {
    let budget = MemoryBudget::new(64 * MIB);
    let mut world = make(EventLoop::builder().memory_budget(budget.clone()));
    let server = world.node_with(&Options::new().buffer_limit(10_000));
    let client = world.node();
    let replies = serve_and_stall(&mut world, &server, &client);
    let question = "x".repeat(STALLING_SIZE);
    // This one waits in the buffer.
    world.start_asking(&client, "work", &question, PATIENCE);
    assert_eq!(world.ask(&client, "work", &question), Err(ErrorKind::Overflow));
    assert!(budget.used() >= 10 * question.len());
    replies.borrow_mut().clear();
    assert_eq!(world.take(&server, 2), [ok("kept"), Err(ErrorKind::Overflow)]);
}

/// The handler takes no more questions until the replies are dropped.
fn serve_and_stall(world: &mut World, server: &Node, client: &Node) -> Rc<RefCell<Vec<Reply<String>>>> {
    let replies = Rc::new(RefCell::new(Vec::new()));
    let kept = replies.clone();
    let keep = move |question: String, reply| match question.len() {
        ..STALLING_SIZE => Message::Request(question, reply),
        _ => Message::text((kept.borrow_mut().push(reply), "kept".into()).1),
    };
    world.run(server, |cx| server.remote("work").serve(cx, keep, Message::failure));
    world.sync(server);
    let asker = world.node_on(client.nats.clone());
    for _ in 0..9 {
        world.start_asking(&asker, "work", &"x".repeat(STALLING_SIZE), PATIENCE);
        assert_eq!(world.next(server), ok("kept"));
    }
    replies
}

fn an_ask_that_has_timed_out_is_skipped_and_a_send_is_not(make: MakeWorld) {
    let mut world = make(EventLoop::builder());
    let server = world.node_with(&Options::new().buffer_limit(10_000));
    let client = world.node_on(server.nats.clone());
    let replies = serve_and_stall(&mut world, &server, &client);
    world.start_asking(&client, "work", "late", 20 * MS);
    world.run(&client, |cx| client.remote("work").send(cx, &"sent".into(), 20 * MS, Message::done));
    assert_eq!(world.take(&client, 2), [Err(ErrorKind::ReplyTimeout), Err(ErrorKind::ReplyTimeout)]);
    // Its time counts from its arrival, which this refusal proves.
    assert_eq!(world.ask(&client, "work", &"x".repeat(10_000)), Err(ErrorKind::Overflow));
    world.pass(50 * MS);

    world.start_asking(&client, "work", "fresh", PATIENCE);
    replies.borrow_mut().clear();
    assert_eq!(world.take(&server, 3), [ok("sent"), Err(ErrorKind::Overflow), ok("fresh")]);
    assert_eq!(world.next(&client), ok("FRESH"));
}

fn a_kept_reply_is_wanted_until_its_askers_timeout(make: MakeWorld) {
    let mut world = make(EventLoop::builder());
    let server = world.node();
    let client = world.node();
    let replies = Rc::new(RefCell::new(Vec::new()));
    let kept = replies.clone();
    let keep = move |question, reply| {
        kept.borrow_mut().push(reply);
        Message::text(question)
    };
    world.run(&server, |cx| server.remote("news").serve(cx, keep, Message::failure));
    world.sync(&server);
    for timeout in [PATIENCE, Duration::MAX] {
        world.start_asking(&client, "news", "patient", timeout);
        assert_eq!(world.next(&server), ok("patient"));
    }
    // On a busy machine, one may time out before the handler gets it.
    while replies.borrow().len() < 3 {
        world.start_asking(&client, "news", "hasty", 50 * MS);
        assert_eq!(world.next(&client), Err(ErrorKind::ReplyTimeout));
    }
    world.pass(50 * MS);
    let wanted = Vec::from_iter(replies.borrow().iter().map(Reply::is_wanted));
    assert_eq!(wanted[..3], [true, true, false]);
}

#[test]
fn a_handler_catches_up_after_a_stall() {
    let mut world = World::simulated(EventLoop::builder());
    let server = world.node_with(&Options::new().buffer_limit(10_000));
    let client = world.node();
    let replies = serve_and_stall(&mut world, &server, &client);
    for (question, millis) in [("expired", 100), ("expired too", 400), ("old", 550), ("fresh", 100)] {
        world.start_asking(&client, "work", question, 1000 * MS);
        world.pass(millis * MS);
    }
    replies.borrow_mut().clear();
    assert_eq!(world.take(&server, 2), [ok("old"), ok("fresh")]);
}

/// Each question takes one of 8 job threads for 20 ms, so 400 can be answered in a second. One comes each millisecond.
fn answers_in_time(asks: usize, timeout_of: impl Fn(usize) -> Duration) -> usize {
    struct Worker;
    impl Handler<Message> for Worker {
        fn on_message(&mut self, cx: &mut Context<Message>, message: Message) -> Result {
            if let Message::Request(question, reply) = message {
                cx.spawn_job(move || reply.send(question), Message::done)?;
            }
            Ok(())
        }
    }
    let mut world = World::simulated(EventLoop::builder());
    let client = world.node();
    let remote = world.node().remote("work");
    let World::Simulated(sim, _) = &mut world else { unreachable!() };
    sim.set_faults(maypole::sim::Faults::none().job_time(20 * MS..=20 * MS));
    sim.host("worker", move |event_loop| {
        let worker = event_loop.spawn(Worker);
        event_loop.with(&worker, |_, cx| remote.serve(cx, Message::Request, Message::failure)).unwrap();
    });
    sim.run_until_quiet().unwrap();
    for number in 0..asks {
        world.start_asking(&client, "work", "job", timeout_of(number));
        world.pass(MS);
    }
    world.take(&client, asks).iter().filter(|outcome| outcome.is_ok()).count()
}

#[test]
fn an_overloaded_handler_goes_on_answering_in_time() {
    let answers = answers_in_time(10_000, |_| 1000 * MS);
    assert!(answers > 3800, "{answers}");
}

#[test]
fn a_backlog_that_can_be_answered_in_time_is_not_refused() {
    assert_eq!(answers_in_time(600, |_| 1000 * MS), 600);
    let one_is_impatient = |number| if number == 200 { 20 * MS } else { 1000 * MS };
    assert_eq!(answers_in_time(600, one_is_impatient), 599);
}

fn a_subscription_ends_with_its_task_or_its_handler(make: MakeWorld) {
    let mut world = make(EventLoop::builder());
    let client = world.node();
    for stops in [false, true] {
        let server = world.node();
        let task = world.serve(&server, "work");
        world.start_asking(&client, "work", "keep", PATIENCE);
        assert_eq!(world.next(&server), ok("keep"));
        if !stops {
            world.run(&server, |cx| cx.cancel_task(task));
            world.until_nobody_serves(&server, "work");
        }
        world.run(&server, |cx| cx.stop());
        assert_eq!(world.next(&client), Err(ErrorKind::ReplyDropped));
        world.until_nobody_serves(&server, "work");
    }
}

fn a_draining_handler_answers_what_has_arrived_and_leaves_the_name_to_others(make: MakeWorld) {
    let mut world = make(EventLoop::builder().grace(std::time::Duration::MAX));
    let (client, server) = (world.node(), world.node());
    world.serve(&server, "work");
    world.run(&server, |cx| cx.spawn_request(std::future::pending()));
    world.start_asking(&client, "work", "last", PATIENCE);
    // The server in memory has delivered that by now, though not to the handler.
    if matches!(world, World::Real(..)) {
        world.until(|| server.count() == 1);
    }
    world.run(&server, |cx| cx.shutdown());
    assert_eq!(world.next(&client), ok("LAST"));
    world.until_nobody_serves(&client, "work");
}

fn an_outage_is_an_error_for_everyone_and_all_goes_on_after_it(make: MakeWorld) {
    let mut world = make(EventLoop::builder());
    let [server, subscriber, client] = [world.node(), world.node(), world.node()];
    let watchers = [&server, &subscriber, &client].map(|node| world.node_on(node.nats.clone()));
    for watcher in &watchers {
        world.run(watcher, |cx| watcher.nats.watch(cx, Message::done));
    }
    world.serve(&server, "work");
    world.subscribe(&subscriber, "news");
    world.start_asking(&client, "work", "keep", PATIENCE);
    assert_eq!(world.next(&server), ok("keep"));

    world.stop_nats();
    for node in [&server, &subscriber, &client].into_iter().chain(&watchers) {
        assert_eq!(world.next(node), LOST);
    }
    let not_connected = ErrorKind::Io(io::ErrorKind::NotConnected);
    let topic = client.nats.topic("news").unwrap();
    assert_eq!(topic.publish(&"during").unwrap_err().kind(), not_connected);
    assert_eq!(world.ask(&client, "work", "during"), Err(not_connected));

    world.start_nats();
    for watcher in &watchers {
        assert_eq!(world.next(watcher), ok("done"));
        world.sync(watcher);
    }
    topic.publish(&"after").unwrap();
    assert_eq!(world.ask(&client, "work", "after"), ok("AFTER"));
    assert_eq!([world.next(&server), world.next(&subscriber)], [ok("after"), ok("after")]);
}
