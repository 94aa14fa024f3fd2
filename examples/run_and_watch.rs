//! Runs a command, prefixes each line of its output, and restarts it when files change.
//!
//! `cargo run --features watch --example run_and_watch -- --watch src -- cargo test`

use clap::Parser;
use maypole::framing::{Frame, Framing, Lines};
use maypole::{Context, EventLoop, Handler, Pipe, Process, ProcessId, ProcessOptions, Result, Signal, StreamId};
use maypole_handlers::{FileWatcher, ShutdownOnCtrlC};
use same_file::Handle;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

const LONGEST_LINE: usize = 64 * 1024;

/// Runs a command, and restarts it when files change
#[derive(Parser)]
struct Flags {
    /// A file or folder to watch. May be repeated. Folders called .git or target are left out, and so is the file that
    /// stdout is. Let `tee` write elsewhere
    #[arg(long, default_value = ".")]
    watch: Vec<PathBuf>,
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

/// Lines, of which one that is too long is split.
struct Wrapped;

impl Framing for Wrapped {
    fn max_len(&self) -> usize {
        LONGEST_LINE + 1
    }

    fn find(&mut self, input: &[u8], seen: usize) -> Result<Option<Frame>> {
        let start = &input[..input.len().min(LONGEST_LINE)];
        let line = Lines::new(LONGEST_LINE).find(start, seen.min(start.len()))?;
        Ok(line.or((start.len() == LONGEST_LINE).then(|| Frame::new(0..LONGEST_LINE, LONGEST_LINE))))
    }

    fn find_last(&mut self, rest: &[u8]) -> Result<Frame> {
        Ok(Frame::new(0..rest.len(), rest.len()))
    }
}

struct Changed(Vec<PathBuf>);

struct Runner {
    flags: Flags,
    stdout: Option<StreamId>,
    running: Option<Process>,
    must_restart: bool,
}

impl Runner {
    fn print(&self, cx: &mut Context<Changed>, prefix: &str, line: impl AsRef<[u8]>) {
        if let Some(stdout) = self.stdout {
            cx.write(stdout, [prefix.as_bytes(), line.as_ref(), b"\n"].concat());
        }
    }

    fn start(&mut self, cx: &mut Context<Changed>) -> Result<(), maypole::Error> {
        let mut command = Command::new(&self.flags.command[0]);
        command.args(&self.flags.command[1..]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // So that a kill also ends whatever the command has started.
        let process = cx.spawn_process_with(&mut command, &ProcessOptions::new().own_group(true))?;
        for output in [process.stdout, process.stderr].into_iter().flatten() {
            cx.set_framing(output, Wrapped);
        }
        self.running = Some(process);
        Ok(())
    }

    /// A build may have taken the program away for a moment, so a failure here waits for the next change.
    fn restart(&mut self, cx: &mut Context<Changed>) {
        self.start(cx).unwrap_or_else(|error| self.print(cx, "--- ", error.to_string()));
    }
}

impl Handler<Changed> for Runner {
    fn on_start(&mut self, cx: &mut Context<Changed>) -> Result {
        let watched = self.flags.watch.clone();
        let is_output = |inner: &Path| inner.iter().any(|part| part == ".git" || part == "target");
        let stdout = Handle::stdout()?;
        let is_ignored = move |path: &Path| {
            // Resolved each time, since a link may have been pointed elsewhere.
            let roots = watched.iter().flat_map(|root| root.canonicalize());
            let in_output = roots.flat_map(|root| path.strip_prefix(root).map(is_output));
            // Otherwise each line that is saved in a watched folder would restart the command.
            let is_stdout = || path.is_file() && Handle::from_path(path).is_ok_and(|file| file == stdout);
            in_output.reduce(|one, other| one && other) == Some(true) || is_stdout()
        };
        cx.spawn(FileWatcher::new(&self.flags.watch, cx.address(), Changed)?.ignore(is_ignored));
        // In a group of its own, the command gets neither from the terminal.
        for signal in [Signal::Hangup, Signal::Quit].into_iter().filter(|_| cfg!(unix)) {
            cx.watch_signal(signal)?;
        }
        self.stdout = Some(cx.open_pipe(Pipe::stdout())?);
        Ok(self.start(cx)?)
    }

    fn on_read(&mut self, cx: &mut Context<Changed>, stream: StreamId, line: &[u8]) -> Result {
        let is_stderr = self.running.is_some_and(|process| process.stderr == Some(stream));
        self.print(cx, if is_stderr { "err | " } else { "out | " }, line);
        Ok(())
    }

    fn on_signal(&mut self, cx: &mut Context<Changed>, _: Signal) -> Result {
        cx.shutdown();
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<Changed>, Changed(paths): Changed) -> Result {
        self.print(cx, "--- ", format!("changed: {:?}", paths[0]));
        self.must_restart = self.running.is_some();
        match self.running {
            Some(process) => cx.kill_process(process.id)?,
            None => self.restart(cx),
        }
        Ok(())
    }

    fn on_exit(
        &mut self,
        cx: &mut Context<Changed>,
        _: ProcessId,
        status: Result<ExitStatus, maypole::Error>,
    ) -> Result {
        self.running = None;
        self.print(cx, "--- ", status?.to_string());
        if std::mem::take(&mut self.must_restart) {
            self.restart(cx);
        }
        Ok(())
    }
}

fn main() -> Result {
    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(ShutdownOnCtrlC);
    event_loop.spawn(Runner { flags: Flags::parse(), stdout: None, running: None, must_restart: false });
    Ok(event_loop.run()?)
}
