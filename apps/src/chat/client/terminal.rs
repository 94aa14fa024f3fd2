//! The line editor, which runs as a future on the client's loop and prints incoming lines above the prompt.

use super::{Context, Message, colour};
use rustyline_async::{Readline, ReadlineEvent, SharedWriter};
use std::io::{self, Write};
use std::{env, mem};

const HISTORY: usize = 1000;

pub(super) enum Typed {
    Line(String),
    /// Ctrl-C, which has cleared the line.
    Interrupt,
    /// Ctrl-D.
    End,
}

/// Dropping it prints what is left, takes the prompt away and restores the terminal.
pub(super) struct Editor(Readline);

impl Editor {
    /// The editor comes back in a message, with what was typed.
    pub fn read(mut self: Box<Self>, cx: &mut Context) {
        cx.spawn_future(async move {
            let typed = self.0.readline().await.map_err(io::Error::other).map(|event| match event {
                ReadlineEvent::Line(line) => {
                    self.0.add_history_entry(line.clone());
                    Typed::Line(line)
                }
                ReadlineEvent::Interrupted => Typed::Interrupt,
                ReadlineEvent::Eof => Typed::End,
            });
            Message::Typed(self, typed)
        });
    }
}

impl Drop for Editor {
    fn drop(&mut self) {
        let _ = self.0.flush();
    }
}

pub(super) struct Terminal {
    printer: SharedWriter,
    has_colour: bool,
    /// The printer takes only so many writes before the editor runs, so a turn's lines go in one.
    undrawn: String,
}

impl Terminal {
    pub fn open(cx: &mut Context) -> io::Result<Self> {
        let opened = Readline::new("> ".into());
        let (mut editor, printer) =
            opened.map_err(|error| io::Error::other(format!("cannot use the terminal: {error}")))?;
        editor.set_max_history(HISTORY);
        editor.should_print_line_on(true, false);
        Box::new(Editor(editor)).read(cx);
        let has_colour = env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Ok(Self { printer, has_colour, undrawn: String::new() })
    }

    pub fn show(&mut self, cx: &mut Context, line: &str) {
        if self.undrawn.is_empty() {
            cx.defer(Message::Draw);
        }
        self.undrawn += &if self.has_colour { colour::paint(line) } else { line.to_owned() };
        self.undrawn.push('\n');
    }

    pub fn draw(&mut self) -> io::Result<()> {
        self.printer.write_all(mem::take(&mut self.undrawn).as_bytes())
    }
}
