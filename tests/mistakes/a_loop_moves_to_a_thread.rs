// The error says: to run a loop on another thread, make it there

fn main() -> maypole::Result {
    let mut event_loop = maypole::EventLoop::new()?;
    std::thread::spawn(move || event_loop.run());
    Ok(())
}
