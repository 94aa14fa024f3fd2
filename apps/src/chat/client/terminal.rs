//! The line editor. It blocks, so it has a thread of its own, and prints incoming lines above the prompt.

use super::{Context, Message, colour};
use maypole::Address;
use reedline::{
    EditCommand, ExternalOutput, FileBackedHistory, Prompt, PromptEditMode, PromptHistorySearch, Reedline, Signal,
};
use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{env, mem};

const HISTORY: usize = 1000;
/// The editor cannot be woken, so this is how long an incoming line may wait.
const DRAW_INTERVAL: Duration = Duration::from_millis(25);
const MOST_UNDRAWN: usize = 256 * 1024;

pub(super) enum Typed {
    /// Several lines, if the terminal has marked them as a paste. `has_more` if input was waiting behind them.
    Text { text: String, has_more: bool },
    /// Ctrl-C, which has dropped the line.
    Interrupt,
    /// Ctrl-D.
    End,
}

/// Dropping it takes the prompt away, restores the terminal and prints what is left.
pub(super) struct Terminal {
    shared: Arc<Shared>,
    editor: JoinHandle<()>,
    has_colour: bool,
}

#[derive(Default)]
struct Shared {
    undrawn: Mutex<String>,
    is_ending: Arc<AtomicBool>,
}

impl Shared {
    fn with_undrawn<T>(&self, change: impl FnOnce(&mut String) -> T) -> T {
        change(&mut self.undrawn.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Terminal {
    pub fn open(cx: &mut Context) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let link = Link { shared: Arc::clone(&shared), client: cx.address() };
        let editor = thread::Builder::new().name("editor".into()).spawn(move || {
            if let Err(error) = link.edit() {
                let _ = link.client.send(Message::Typed(Err(error)));
            }
        })?;
        let has_colour = env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Ok(Self { shared, editor, has_colour })
    }

    pub fn show(&self, line: &str) {
        let line = if self.has_colour { colour::paint(line) } else { line.to_owned() };
        self.shared.with_undrawn(|undrawn| undrawn.extend([&line, "\n"]));
    }

    /// If so, a `Message::Drawn` will come.
    pub fn is_behind(&self) -> bool {
        self.shared.with_undrawn(|undrawn| undrawn.len() > MOST_UNDRAWN)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.shared.is_ending.store(true, Ordering::Relaxed);
        // Once the terminal has hung up, the editor tries to read from it for ever.
        while !self.editor.is_finished() && io::stdin().is_terminal() {
            thread::sleep(DRAW_INTERVAL / 5);
        }
        let _ = io::stdout().write_all(self.shared.with_undrawn(mem::take).as_bytes());
    }
}

/// The editor's side.
#[derive(Clone)]
struct Link {
    shared: Arc<Shared>,
    client: Address<Message>,
}

impl Link {
    fn edit(&self) -> io::Result<()> {
        let mut editor = Reedline::create()
            .with_history(Box::new(FileBackedHistory::new(HISTORY).map_err(io::Error::other)?))
            .with_ansi_colors(false)
            .use_bracketed_paste(true)
            .with_external_printer(self.clone())
            .with_poll_interval(DRAW_INTERVAL)
            .with_break_signal(Arc::clone(&self.shared.is_ending));
        loop {
            let typed = match editor.read_line(&Plain("> "))? {
                Signal::Success(text) => Typed::Text { text, has_more: has_waiting_input().unwrap_or(true) },
                Signal::CtrlC(_) => Typed::Interrupt,
                Signal::ExternalBreak(_) => return self.erase_prompt(editor),
                _ => Typed::End,
            };
            let is_last = matches!(typed, Typed::End);
            if self.client.send(Message::Typed(Ok(typed))).is_err() || is_last {
                return Ok(());
            }
        }
    }

    /// Only the editor knows how many rows it has drawn, so it draws an empty prompt over them.
    fn erase_prompt(&self, mut editor: Reedline) -> io::Result<()> {
        editor.run_edit_commands(&[EditCommand::Clear]);
        self.shared.is_ending.store(true, Ordering::Relaxed);
        editor.read_line(&Plain("")).map(drop)
    }
}

/// It fails if the terminal is slow to answer.
fn has_waiting_input() -> io::Result<bool> {
    // The answer comes after all that the terminal has sent so far, however that is split on its way.
    crossterm::cursor::position()?;
    crossterm::event::poll(Duration::ZERO)
}

impl ExternalOutput for Link {
    fn drain(&mut self) -> io::Result<Vec<String>> {
        let text = self.shared.with_undrawn(mem::take);
        if text.len() > MOST_UNDRAWN {
            let _ = self.client.send(Message::Drawn);
        }
        Ok(text.lines().map(str::to_owned).collect())
    }
}

struct Plain(&'static str);

impl Prompt for Plain {
    fn render_prompt_left(&self) -> Cow<'_, str> {
        "".into()
    }

    fn render_prompt_right(&self) -> Cow<'_, str> {
        "".into()
    }

    fn render_prompt_indicator(&self, _: PromptEditMode) -> Cow<'_, str> {
        self.0.into()
    }

    fn render_prompt_multiline_indicator(&self) -> Cow<'_, str> {
        self.0.into()
    }

    fn render_prompt_history_search_indicator(&self, search: PromptHistorySearch) -> Cow<'_, str> {
        format!("(search: {}) ", search.term).into()
    }
}
