// The error says: within `Line`, the trait `Send` is not implemented for `Rc<str>`

use maypole::*;
use std::rc::Rc;

struct Line(Rc<str>);
struct Chat;

impl Handler<Line> for Chat {}

fn main() -> Result {
    let mut group = Group::new(2)?;
    let chat = group.first().spawn(Chat).address();
    group.each(move |_, _| drop(chat.id()));
    Ok(())
}
