//! SIGHUP: a request to read the certificate again, or the loss of the terminal.

use crate::systemd::{Reload, Service};
use maypole::{Context, Error, Handler, Result, Signal, TimerId};
use maypole_handlers::tls::ServerCertificate;
use std::io::{self, IsTerminal};
use std::time::Duration;

const RECHECK: Duration = Duration::from_secs(1);

type Reloaded = Result<(), Error>;

/// Without a certificate, shuts down gracefully if the program's terminal has gone. Otherwise the program runs on, as it
/// must under `nohup` or after `systemctl reload`.
pub(crate) struct OnHangup {
    had_terminal: bool,
    recheck: Option<TimerId>,
    certificate: Option<ServerCertificate>,
    /// One reload runs at a time, so that an older pair cannot replace a newer.
    is_reloading: bool,
    is_due: bool,
    service: Option<Service>,
    /// Until the last reload that was asked for has ended.
    notice: Option<Reload>,
}

/// A terminal that has hung up no longer counts as one.
fn has_terminal() -> bool {
    io::stdin().is_terminal() || io::stdout().is_terminal() || io::stderr().is_terminal()
}

impl OnHangup {
    pub fn new(certificate: Option<ServerCertificate>) -> Self {
        Self {
            had_terminal: has_terminal(),
            recheck: None,
            certificate,
            is_reloading: false,
            is_due: false,
            service: None,
            notice: None,
        }
    }

    /// Tells `service` when each reload begins and ends.
    pub fn reporting_to(self, service: Service) -> Self {
        Self { service: Some(service), ..self }
    }

    fn advance(&mut self, cx: &mut Context<Reloaded>) {
        if !self.is_reloading && std::mem::take(&mut self.is_due) {
            self.reload(cx);
        }
        if !self.is_reloading {
            self.notice = None;
        }
    }

    fn reload(&mut self, cx: &mut Context<Reloaded>) {
        let Some(certificate) = self.certificate.clone() else {
            return log::info!("SIGHUP: there is nothing to reload");
        };
        match cx.spawn_job(move || certificate.reload(), Result::flatten) {
            Ok(_) => self.is_reloading = true,
            Err(error) => report(Err(error)),
        }
    }
}

fn report(result: Reloaded) {
    match result {
        Ok(()) => log::info!("the certificate has been read again"),
        Err(error) => log::error!("the old certificate stays: {error}"),
    }
}

impl Handler<Reloaded> for OnHangup {
    fn on_start(&mut self, cx: &mut Context<Reloaded>) -> Result {
        cx.run_in_background();
        Ok(cx.watch_signal(Signal::Hangup)?)
    }

    fn on_signal(&mut self, cx: &mut Context<Reloaded>, _: Signal) -> Result {
        if self.certificate.is_none() && self.had_terminal {
            if !has_terminal() {
                cx.shutdown();
                return Ok(());
            }
            // A shell can pass the signal on before the terminal has closed, and no second one comes.
            self.recheck.get_or_insert_with(|| cx.set_interval(RECHECK));
        }
        self.notice = self.service.as_ref().map(Service::reloading);
        self.is_due = true;
        self.advance(cx);
        Ok(())
    }

    fn on_timer(&mut self, cx: &mut Context<Reloaded>, _: TimerId) -> Result {
        if !has_terminal() {
            cx.shutdown();
        }
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<Reloaded>, result: Reloaded) -> Result {
        report(result);
        self.is_reloading = false;
        self.advance(cx);
        Ok(())
    }

    // Stays, or a SIGHUP during the grace time would end the program.
    fn on_shutdown(&mut self, _: &mut Context<Reloaded>) -> Result {
        Ok(())
    }
}
