//! Membership of a broadcast group. `sim/handlers.rs` has its policy for slow members.

use crate::prelude::*;
use maypole_handlers::Broadcast;

#[test]
fn members_hear_small_and_large_messages_until_they_leave() {
    let rig = Rig::new(ignore);
    let [(first, one), (second, two)] = [(); 2].map(|()| rig.accept());
    rig.order(move |cx| {
        let mut group = Broadcast::new();
        assert_eq!([two, one, two].map(|stream| group.join(cx, stream)), [true, true, false]);
        group.send(cx, pattern(20 * KIB));
        group.send_except(cx, one, "a");
        assert_eq!([two, two].map(|stream| group.leave(stream)), [true, false]);
        group.send(cx, "b");
        [one, two].into_iter().for_each(|stream| cx.close(stream));
    });
    assert!(read_all(first) == [pattern(20 * KIB), b"b".into()].concat());
    assert!(read_all(second) == [pattern(20 * KIB), b"a".into()].concat());
}

#[test]
fn members_that_close_without_leaving_do_not_pile_up() {
    let (rig, (_socket, address)) = (Rig::new(ignore), listener());
    rig.order(move |cx| {
        let mut group = Broadcast::new();
        for _ in 0..50 {
            let stream = cx.connect(address);
            assert!(group.join(cx, stream) && group.members().len() <= 2);
            cx.close(stream);
            assert!(!Broadcast::new().join(cx, stream));
        }
    });
}
