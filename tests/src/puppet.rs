//! A child process for tests, the same on every platform. Its arguments say what it does.

use maypole::{Context, EventLoop, Handler, Pipe, Result, StreamId};
use std::io::{self, Read, Write};
use std::process::{Command, exit};

/// Copies stdin to stdout through a loop, or with `once` only its first read.
struct Cat {
    stdout: Option<StreamId>,
    once: bool,
}

impl Handler for Cat {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        cx.open_pipe(Pipe::stdin())?;
        self.stdout = Some(cx.open_pipe(Pipe::stdout())?);
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, _: StreamId, data: &[u8]) -> Result {
        self.stdout.into_iter().for_each(|stdout| cx.write(stdout, data));
        if self.once {
            // After the next read has been asked for.
            cx.defer(());
        }
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context, (): ()) -> Result {
        cx.stop();
        Ok(())
    }

    fn on_eof(&mut self, cx: &mut Context, _: StreamId) -> Result {
        self.on_message(cx, ())
    }
}

fn main() -> Result {
    let args: Vec<_> = std::env::args().collect();
    for step in &args[1..] {
        match step.split_once('=').unwrap_or((step, "")) {
            ("cat", mode) => {
                let mut event_loop = EventLoop::new()?;
                event_loop.spawn(Cat { stdout: None, once: mode == "once" });
                event_loop.run()?;
            }
            ("out", len) => io::stdout().write_all(&maypole_tests::pattern(len.parse()?))?,
            ("say", text) => println!("{text}"),
            ("err", text) => eprintln!("{text}"),
            ("line", _) => println!("std read {:?}", io::stdin().lines().next().transpose()?),
            ("wait", _) => _ = io::stdin().read_to_end(&mut Vec::new())?,
            ("hang", _) => std::thread::sleep(2 * maypole_tests::PATIENCE),
            ("flood", _) => while io::stdout().write_all(&[b'\n'; 65_536]).is_ok() {},
            ("leave", step) => _ = Command::new(&args[0]).arg(step).spawn()?,
            ("exit", code) => exit(code.parse()?),
            _ => return Err(format!("no step is called {step}").into()),
        }
        io::stdout().flush()?;
    }
    Ok(())
}
