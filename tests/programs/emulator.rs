//! A terminal emulator on the master side of a pty. Like a real one, it answers when asked where the cursor is.

use maypole_tests::*;
use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use vt100::{Callbacks, Color, Parser, Screen};

struct Answers(File);

impl Callbacks for Answers {
    fn unhandled_csi(&mut self, screen: &mut Screen, _: Option<u8>, _: Option<u8>, params: &[&[u16]], end: char) {
        if end == 'n' && params == [[6]] {
            let (row, column) = screen.cursor_position();
            let _ = self.0.write_all(format!("\x1b[{};{}R", row + 1, column.min(COLUMNS - 1) + 1).as_bytes());
        }
    }
}

pub struct Emulator {
    keyboard: File,
    shared: Arc<(Mutex<Parser<Answers>>, Condvar)>,
}

impl Emulator {
    pub fn new(mut master: File) -> Self {
        let (rows, columns) = (ROWS.try_into().unwrap(), COLUMNS.try_into().unwrap());
        let parser = Parser::new_with_callbacks(rows, columns, 0, Answers(master.try_clone().unwrap()));
        let emulator =
            Self { keyboard: master.try_clone().unwrap(), shared: Arc::new((parser.into(), Condvar::new())) };
        let (shared, mut bytes) = (Arc::clone(&emulator.shared), [0; 4096]);
        thread::spawn(move || {
            while let Ok(len @ 1..) = master.read(&mut bytes) {
                shared.0.lock().unwrap().process(&bytes[..len]);
                shared.1.notify_all();
            }
        });
        emulator
    }

    pub fn types(&self, keys: impl AsRef<[u8]>) {
        (&self.keyboard).write_all(keys.as_ref()).unwrap();
    }

    /// Waits until the screen ends with `end`, and returns all its text.
    #[track_caller]
    pub fn shows(&self, end: &str) -> String {
        let (parser, changed) = &*self.shared;
        let waited =
            changed.wait_timeout_while(parser.lock().unwrap(), PATIENCE, |parser| !text(parser).ends_with(end));
        let text = text(&waited.unwrap().0);
        assert!(text.ends_with(end), "the screen does not end with {end:?}:\n{text}");
        text
    }

    pub fn is_coloured(&self, row: u16, column: u16) -> bool {
        self.shared.0.lock().unwrap().screen().cell(row, column).unwrap().fgcolor() != Color::Default
    }
}

fn text(parser: &Parser<Answers>) -> String {
    let lines: Vec<_> = parser.screen().contents().lines().map(|line| line.trim_end().to_owned()).collect();
    lines.join("\n").trim_end().to_owned()
}
