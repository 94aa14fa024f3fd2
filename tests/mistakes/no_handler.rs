// The error says: write `impl Handler for Chat {}`

struct Chat;

fn main() -> maypole::Result {
    maypole::EventLoop::new()?.spawn(Chat);
    Ok(())
}
