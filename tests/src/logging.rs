//! Hearing what is logged. A process has one logger, so this belongs in a test with a process of its own.

use std::sync::Mutex;

pub struct Warnings(Mutex<String>);

impl Warnings {
    /// Records warnings and errors from now on.
    pub fn record() -> &'static Self {
        static WARNINGS: Warnings = Warnings(Mutex::new(String::new()));
        log::set_logger(&WARNINGS).unwrap();
        log::set_max_level(log::LevelFilter::Warn);
        &WARNINGS
    }

    /// A line for each, so far.
    pub fn text(&self) -> String {
        self.0.lock().unwrap().clone()
    }
}

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        *self.0.lock().unwrap() += &format!("{}\n", record.args());
    }

    fn flush(&self) {}
}
