// The error says: use `Arc` in messages, in place of `Rc`

use maypole::*;
use std::rc::Rc;

struct Line(Rc<str>);
struct Chat;

impl Handler<Line> for Chat {}

fn main() -> Result {
    Group::new(2)?.each(|_, event_loop| event_loop.spawn(Chat));
    Ok(())
}
