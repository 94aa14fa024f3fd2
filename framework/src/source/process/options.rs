//! How a child process is started.

use crate::base::id::StreamId;
use crate::driver::{Isolation, Launch, TerminalSize};

/// The settings of [`Scope::spawn_process_with`](crate::Scope::spawn_process_with).
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct ProcessOptions {
    pub(crate) is_detached: bool,
    leads_group: Option<bool>,
    creation_flags: u32,
    leads_session: bool,
    terminal: Option<TerminalSize>,
    pub(super) outputs: Vec<StreamId>,
}

impl ProcessOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether the process keeps running after its owner stops. Its pipes are closed either way. Default: it is
    /// killed. A kill of a detached process reaches its descendants only with [`own_group`](Self::own_group).
    pub fn detached(mut self, detached: bool) -> Self {
        self.is_detached = detached;
        self
    }

    /// Changes which descendants share the process's fate. By default a kill, or the end of its owner, reaches them all,
    /// and other signals reach only the process.
    ///
    /// - With `true` it always leads a process group, and other signals reach all of that too. On Unix it then receives
    ///   no Ctrl-C from this program's terminal, and must not read from it.
    /// - With `false` it stays in this program's group, and its descendants are left alone.
    pub fn own_group(mut self, own_group: bool) -> Self {
        self.leads_group = Some(own_group);
        self
    }

    /// Sets the process's creation flags on Windows, such as `CREATE_NO_WINDOW`. Other systems ignore them.
    ///
    /// Those of the `Command` are replaced, since the process starts suspended until it is in its job object.
    pub fn creation_flags(mut self, flags: u32) -> Self {
        self.creation_flags = flags;
        self
    }

    /// Whether it leads a new session, which is [a group of its own](Self::own_group) with no terminal. Unsupported on
    /// Windows. Default: no.
    pub fn own_session(mut self, own_session: bool) -> Self {
        self.leads_session = own_session;
        self
    }

    /// Runs the process on a new pseudo-terminal of this size, in [its own session](Self::own_session). Unsupported on
    /// Windows.
    ///
    /// The terminal replaces all three standard streams. Its master side is
    /// [`Process::terminal`](crate::Process::terminal), and closing that stream hangs up the terminal.
    /// [`resize_terminal`](crate::Scope::resize_terminal) changes the size.
    ///
    /// As in a terminal emulator, input is edited as UTF-8, and the process starts with no signal ignored.
    pub fn terminal(mut self, rows: u16, columns: u16) -> Self {
        self.terminal = Some(TerminalSize { rows, columns });
        self
    }

    pub(super) fn launch(&self) -> Launch {
        let isolation = match (self.terminal, self.leads_group) {
            (Some(size), _) => Isolation::Terminal(size),
            _ if self.leads_session => Isolation::Session,
            (None, Some(true)) => Isolation::Group,
            (None, None) if !self.is_detached => Isolation::Descendants,
            (None, _) => Isolation::None,
        };
        Launch { isolation, creation_flags: self.creation_flags }
    }

    /// Treats this [pipe](crate::Pipe) as output of the process, so that [`on_exit`](crate::Handler::on_exit) waits for
    /// it.
    ///
    /// Use it for a pty, or for one pipe shared by stdout and stderr.
    pub fn output(mut self, stream: StreamId) -> Self {
        self.outputs.push(stream);
        self
    }
}
