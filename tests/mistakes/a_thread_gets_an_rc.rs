// The error says: within `Line`, the trait `Send` is not implemented for `Rc<str>`

use maypole::*;
use std::rc::Rc;

struct Line(Rc<str>);
struct Chat;

impl Handler<Line> for Chat {}

fn main() -> Result {
    let chat = EventLoop::new()?.spawn(Chat).address();
    std::thread::spawn(move || drop(chat));
    Ok(())
}
