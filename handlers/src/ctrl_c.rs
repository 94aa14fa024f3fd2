use maypole::{Context, Handler, Result, Signal};

/// Shuts the loop down gracefully on Ctrl-C, or on SIGTERM on Unix. A second signal ends the grace time at once.
///
/// Spawn it as a top-level handler. It does not keep the loop alive.
#[derive(Debug, Clone, Copy, Default)]
pub struct ShutdownOnCtrlC {
    has_had_signal: bool,
}

/// The handler to spawn, as in `event_loop.spawn(ShutdownOnCtrlC)`.
#[expect(non_upper_case_globals)]
pub const ShutdownOnCtrlC: ShutdownOnCtrlC = ShutdownOnCtrlC { has_had_signal: false };

impl Handler for ShutdownOnCtrlC {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        cx.run_in_background();
        cx.watch_signal(Signal::Interrupt)?;
        if cfg!(unix) {
            cx.watch_signal(Signal::Terminate)?;
        }
        Ok(())
    }

    fn on_signal(&mut self, cx: &mut Context, _: Signal) -> Result {
        // The program, or another loop that has had the same signal, may have begun the shutdown.
        if std::mem::replace(&mut self.has_had_signal, true) {
            cx.shutdown_now();
        } else {
            cx.shutdown();
        }
        Ok(())
    }

    // Stays, to get the second signal.
    fn on_shutdown(&mut self, _: &mut Context) -> Result {
        Ok(())
    }
}
