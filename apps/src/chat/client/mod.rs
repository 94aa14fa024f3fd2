//! `maypole-chat join`: a line editor on a terminal, and plain lines anywhere else.

mod colour;
mod decode;
mod flags;
mod paste;
mod server;
mod session;
mod terminal;

pub use flags::Flags;

use super::command::{Command, is_join, looks_private};
use super::telnet::{LONGEST_LINE, TelnetLines};
use super::text::{Name, printable};
use crate::hangup::OnHangup;
use crate::program;

use decode::Decode;
use maypole::{Closed, Error, EventLoop, Handler, Pipe, Result, StreamId, TimerId};
use maypole_handlers::ShutdownOnCtrlC;
use paste::Paste;
use server::Server;
use session::Session;
use std::cell::RefCell;
use std::env;
use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;
use terminal::{Terminal, Typed};

/// Piped input is not read while the server has yet to take this many lines.
const MOST_WAITING: usize = 256;
/// A shorter outage is told of only when it is over.
const QUIET_OUTAGE: Duration = Duration::from_secs(3);
/// How a server that expected a handshake begins its answer to a name.
const TLS_ALERT: &[u8] = b"\x15\x03";
const WELCOME_TIME: Duration = Duration::from_secs(30);

type Context<'a> = maypole::Context<'a, Message>;

/// Chats until the input ends.
pub fn run(flags: Flags) -> ExitCode {
    program::run(|| {
        let name = Name::new(flags.name.trim()).map_err(|rule| refusal(&flags.name, &rule))?;
        let options = flags.connect_options()?;
        let mut event_loop = EventLoop::new()?;
        let failure = Rc::default();
        let is_dumb = env::var_os("TERM").is_some_and(|terminal| terminal == "dumb");
        let is_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
        let is_interactive = is_terminal && !is_dumb;
        if is_interactive {
            // So that the terminal is restored.
            event_loop.spawn(ShutdownOnCtrlC);
        }
        if cfg!(unix) {
            event_loop.spawn(OnHangup::new(None));
        }
        let session = (is_terminal || flags.reconnect).then(|| Session::new(name.to_string()));
        event_loop.spawn(Client {
            server: Server::new(flags.address, options, session),
            name,
            is_interactive,
            is_scripted: !io::stdin().is_terminal(),
            waits_for_server: flags.reconnect,
            outage: None,
            stage: Stage::Joining,
            user: None,
            paste: Paste::default(),
            failure: Rc::clone(&failure),
        });
        event_loop.run()?;
        failure.take().map_or(Ok(()), |failure| Err(failure.into()))
    })
}

fn refusal(name: &str, reason: &str) -> String {
    format!("cannot join as {name:?}: {}", reason.trim_end_matches("; try another"))
}

enum Message {
    Typed(io::Result<Typed>),
    /// The terminal has caught up.
    Drawn,
    Ping,
    Reconnect,
    /// The outage has lasted long enough to mention.
    StillAway,
}

#[derive(PartialEq, Eq)]
enum Stage {
    Joining,
    Chatting,
    /// The input has ended.
    Leaving,
    Done,
}

enum User {
    Terminal(Terminal),
    /// `stdout` is `None` once nobody reads it.
    Piped {
        stdin: StreamId,
        stdout: Option<StreamId>,
    },
}

/// The time from a lost connection to the next welcome.
struct Outage {
    cause: String,
    notice: TimerId,
    was_refused: bool,
}

struct Client {
    server: Server,
    name: Name,
    is_interactive: bool,
    /// Its input is no terminal, so nobody sees a refusal in time.
    is_scripted: bool,
    waits_for_server: bool,
    outage: Option<Outage>,
    stage: Stage,
    /// Present from the welcome on, so that no line of input is taken for a name.
    user: Option<User>,
    paste: Paste,
    /// The first.
    failure: Rc<RefCell<Option<String>>>,
}

impl Client {
    fn begin(&mut self, cx: &mut Context) -> Result {
        self.stage = Stage::Chatting;
        self.user = Some(if self.is_interactive {
            User::Terminal(Terminal::open(cx)?)
        } else {
            let stdin = cx.open_pipe(Pipe::stdin())?;
            let stdout = cx.open_pipe(Pipe::stdout())?;
            // A stray control key is no sign of a binary file.
            if self.is_scripted {
                cx.add_layer(stdin, Decode::new());
            }
            cx.set_framing(stdin, TelnetLines::without_commands(LONGEST_LINE));
            User::Piped { stdin, stdout: Some(stdout) }
        });
        Ok(())
    }

    fn on_server_line(&mut self, cx: &mut Context, line: &str) -> Result {
        if self.stage == Stage::Joining || self.outage.is_some() {
            match line.strip_prefix("! ") {
                Some(reason) => self.on_refusal(cx, reason),
                None if line.starts_with("* welcome") => return self.on_welcome(cx, line),
                None if line.starts_with("= ") => self.show_from_server(cx, line),
                None => {}
            }
            return Ok(());
        }
        let is_goodbye = line == "* goodbye";
        if !(is_goodbye && self.stage == Stage::Leaving) {
            self.show_from_server(cx, line);
        }
        if is_goodbye {
            self.finish(cx);
        }
        Ok(())
    }

    fn on_refusal(&mut self, cx: &mut Context, reason: &str) {
        // The name has been checked, so only a server without sessions refuses it for its form.
        if self.stage == Stage::Joining && reason.starts_with("a name ") && self.server.session.take().is_some() {
            return self.server.write(cx, &self.name.to_string());
        }
        if let Some(outage) = &mut self.outage
            && let Some(stream) = self.server.stream
            && self.waits_for_server
        {
            if !std::mem::replace(&mut outage.was_refused, true) {
                self.show(cx, &format!("! {}; waiting for it", reason.trim_end_matches("; try another")));
            }
            return cx.abort(stream);
        }
        let name = self.server.session.as_ref().map_or(self.name.to_string(), |session| session.name().into());
        self.fail(cx, refusal(&name, reason));
    }

    fn on_welcome(&mut self, cx: &mut Context, welcome: &str) -> Result {
        self.server.start_pings(cx)?;
        if let Some(outage) = self.outage.take() {
            cx.cancel_timer(outage.notice);
            self.show(cx, "* you are back after a lost connection");
        } else {
            self.begin(cx)?;
            self.show(cx, welcome);
        }
        Ok(())
    }

    fn show_from_server(&mut self, cx: &mut Context, line: &str) {
        let Some(session) = &mut self.server.session else { return self.show_answer(cx, line) };
        let lines = session.receive(line);
        let refused_join = session.refused_join.take();
        if session.doubtful > 0 && !self.is_interactive {
            self.failure
                .borrow_mut()
                .get_or_insert("the server lost its state, so some lines may not have been delivered".into());
        }
        if let Some(User::Piped { stdin, .. }) = self.user
            && session.waiting() < MOST_WAITING
        {
            cx.resume(stdin);
        }
        if let Some(reason) = refused_join {
            self.stop_at_join(cx, &reason);
        }
        for line in lines {
            self.show_answer(cx, &line);
        }
        self.server.send_waiting(cx);
    }

    fn show_answer(&mut self, cx: &mut Context, line: &str) {
        if let Some(reason) = line.strip_prefix("! ").filter(|_| self.is_scripted) {
            self.note_failure(format!("a line was refused: {reason}"));
        }
        self.show(cx, line);
    }

    /// The connection has ended after a welcome.
    fn on_loss(&mut self, cx: &mut Context, closed: &Closed) {
        // Only its own `/quit` waits.
        if self.stage == Stage::Leaving && self.server.session.as_ref().is_some_and(|session| session.waiting() <= 1) {
            return self.finish(cx);
        }
        let cause = closed.error().map_or("it closed the connection".into(), Error::to_string);
        let is_there = self.outage.is_none() || !closed.error().is_some_and(server::has_stopped);
        let outage = self.outage.get_or_insert_with(|| Outage {
            cause,
            was_refused: false,
            notice: cx.send_after(QUIET_OUTAGE, Message::StillAway),
        });
        let is_wanted = self.stage != Stage::Leaving || !self.is_interactive;
        if self.server.session.is_some() && is_wanted && (is_there || self.waits_for_server) {
            return self.server.connect_later(cx);
        }
        let failure = format!("the server at {} has gone: {}", self.server.address, outage.cause);
        self.fail(cx, failure);
    }

    /// The server's goodbye will show that it has taken every line.
    fn leave(&mut self, cx: &mut Context) {
        self.stage = Stage::Leaving;
        self.server.say(cx, "/quit");
    }

    fn show(&mut self, cx: &mut Context, line: &str) {
        match &mut self.user {
            Some(User::Terminal(terminal)) => {
                terminal.show(line);
                if let Some(server) = self.server.stream
                    && terminal.is_behind()
                {
                    cx.pause(server);
                }
            }
            Some(User::Piped { stdout: Some(stdout), .. }) => cx.write(*stdout, format!("{line}\n")),
            _ => {}
        }
    }

    fn say_typed(&mut self, cx: &mut Context, text: &str, has_more: bool) {
        match self.paste.enter(text, has_more) {
            // No server is there to say goodbye.
            Ok(lines)
                if self.outage.is_some()
                    && matches!(&lines[..], [line] if Command::parse(line) == Ok(Command::Quit)) =>
            {
                self.end_typing(cx)
            }
            Ok(lines) => {
                // A slow terminal can make a line that was typed look like the end of a paste.
                if let [line] = &lines[..]
                    && let Ok(Command::Msg(name, _)) = Command::parse(line)
                    && !looks_private(text)
                    && !has_more
                {
                    self.show(cx, &format!("* that went only to {name}, as the end of a paste"));
                }
                for line in lines {
                    self.server.say(cx, &line);
                }
            }
            Err(refusal) => self.show(cx, &format!("! {refusal}")),
        }
    }

    fn end_typing(&mut self, cx: &mut Context) {
        match self.server.session.as_ref().map(Session::undelivered) {
            None | Some(0) => self.finish(cx),
            Some(_) if self.outage.is_some() => {
                self.fail(cx, format!("there is no connection to {}", self.server.address))
            }
            Some(_) => self.leave(cx),
        }
    }

    fn say_piped(&mut self, cx: &mut Context, stdin: StreamId, line: &str) {
        // Each of several files that were joined may have a byte order mark.
        let line = line.trim_start_matches('\u{feff}');
        if self.is_scripted
            && is_join(line)
            && let Err(reason) = Command::parse(line)
        {
            return self.stop_at_join(cx, &reason);
        }
        // It has grown, since a byte that is not UTF-8 becomes three. The server would hang up on it each time.
        if line.len() > LONGEST_LINE {
            let reason = format!("with U+FFFD for what is not UTF-8, it is over the limit of {LONGEST_LINE} bytes");
            return self.show_answer(cx, &format!("! not sent: {reason}"));
        }
        self.server.say(cx, line);
        if self.server.session.as_ref().is_some_and(|session| session.waiting() >= MOST_WAITING) {
            cx.pause(stdin);
        }
    }

    /// The rest of piped input is for a room that the client has not reached.
    fn stop_at_join(&mut self, cx: &mut Context, reason: &str) {
        if let Some(User::Piped { stdin, .. }) = self.user
            && self.is_scripted
        {
            self.note_failure(format!("stopped at a /join that was refused: {reason}"));
            cx.close(stdin);
        }
    }

    fn note_failure(&self, failure: String) {
        self.failure.borrow_mut().get_or_insert(failure);
    }

    fn fail(&mut self, cx: &mut Context, mut failure: String) {
        if let Some(count @ 1..) = self.server.session.as_ref().map(Session::undelivered) {
            failure += &format!("; lines that it has not confirmed: {count}");
        }
        self.note_failure(failure);
        self.finish(cx);
    }

    /// Stays until stdout is flushed, which may yet fail.
    fn finish(&mut self, cx: &mut Context) {
        self.stage = Stage::Done;
        if let Some(server) = self.server.stream {
            cx.close(server);
        }
        match self.user {
            Some(User::Piped { stdout: Some(stdout), .. }) => cx.close(stdout),
            _ => cx.stop(),
        }
    }
}

impl Handler<Message> for Client {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        self.server.connect(cx, &self.name.to_string());
        Ok(())
    }

    fn on_connect(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        let timer = cx.set_timer(WELCOME_TIME);
        cx.tie_timer(timer, stream);
        Ok(())
    }

    fn on_timer(&mut self, cx: &mut Context, _: TimerId) -> Result {
        if self.stage == Stage::Joining {
            self.fail(
                cx,
                format!("{} sent no welcome within {WELCOME_TIME:?}: it is full, or no chat", self.server.address),
            );
        } else if let Some(stream) = self.server.stream.filter(|_| self.outage.is_some()) {
            cx.abort(stream);
        }
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, line: &[u8]) -> Result {
        if Some(stream) != self.server.stream {
            self.say_piped(cx, stream, &String::from_utf8_lossy(line));
        } else if self.stage == Stage::Joining && line.starts_with(TLS_ALERT) {
            self.fail(cx, format!("the server at {} speaks TLS: add --tls", self.server.address));
        } else if let Err(error) = self.on_server_line(cx, &printable(&String::from_utf8_lossy(line))) {
            self.fail(cx, error.to_string());
        }
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context, message: Message) -> Result {
        match message {
            Message::Drawn => {
                if let Some(server) = self.server.stream {
                    cx.resume(server);
                }
            }
            Message::Ping => self.server.write(cx, "/mark"),
            Message::Reconnect if self.stage == Stage::Done => {}
            Message::Reconnect => self.server.connect(cx, &self.name.to_string()),
            Message::StillAway => self.show(cx, "* the connection is lost, and your lines wait for the next one"),
            Message::Typed(Ok(Typed::Text { text, has_more })) => self.say_typed(cx, &text, has_more),
            Message::Typed(Ok(Typed::Interrupt)) => {
                self.paste = Paste::default();
                self.show(cx, "* Ctrl-D leaves");
            }
            Message::Typed(Ok(Typed::End)) => self.end_typing(cx),
            Message::Typed(Err(error)) => self.fail(cx, format!("cannot use the terminal: {error}")),
        }
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context, stream: StreamId, closed: Closed) -> Result {
        let is_done = self.stage == Stage::Done || cx.is_shutting_down();
        match (&mut self.user, closed.error()) {
            (Some(User::Piped { stdin, .. }), _) if stream == *stdin && is_done => {}
            (Some(User::Piped { stdin, .. }), error) if stream == *stdin => {
                if let Some(error) = error {
                    self.note_failure(format!("stdin: {error}"));
                }
                self.leave(cx);
            }
            (Some(User::Piped { stdout, .. }), error) if Some(stream) == *stdout => {
                *stdout = None;
                // A reader such as `head` has had enough, which is no reason to leave lines unsent.
                match error.filter(|error| !is_broken_pipe(error)) {
                    Some(error) => self.fail(cx, format!("stdout: {error}")),
                    None if is_done => cx.stop(),
                    None => {}
                }
            }
            _ if is_done => {}
            (None, Some(error)) if is_not_tls(error) => {
                self.fail(cx, format!("the server at {} does not speak TLS: leave out --tls", self.server.address));
            }
            (None, Some(error)) => self.fail(cx, error.to_string()),
            (None, None) => {
                self.fail(cx, format!("the server at {} has gone: it closed the connection", self.server.address))
            }
            (Some(_), _) => {
                self.server.stream = None;
                self.on_loss(cx, &closed);
            }
        }
        Ok(())
    }
}

fn is_not_tls(error: &Error) -> bool {
    use maypole_handlers::tls::rustls::{Error::InvalidMessage, InvalidMessage::InvalidContentType};
    matches!(error.downcast_ref(), Some(InvalidMessage(InvalidContentType)))
}

fn is_broken_pipe(error: &Error) -> bool {
    error.kind() == maypole::ErrorKind::Io(io::ErrorKind::BrokenPipe)
}
