// The error says: copy what a job or a thread needs beforehand

use maypole::{Context, Handler, Result};
struct Chat;
impl Handler<String> for Chat {
    fn on_start(&mut self, cx: &mut Context<String>) -> Result {
        cx.spawn_job(|| cx.id(), |_| String::new())?;
        Ok(())
    }
}
fn main() {}
