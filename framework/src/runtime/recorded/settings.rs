//! What a builder says about recording.

use super::conductor::Conductor;
use crate::base::error::Error;
use crate::base::table::Key;
use crate::driver::TimeSource;
use crate::driver::replay::{Encodings, Mode, Reader};
use crate::recording::recorder::Run;
use crate::recording::steps::Steps;
use crate::runtime::handler::Handler;
use crate::runtime::state::State;
use std::any::type_name;
use std::collections::BTreeMap;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

type Factory = Arc<dyn Fn(&mut State) -> Key + Send + Sync + RefUnwindSafe>;

/// What the loops of a group share, if it is their handlers that are recorded or replayed.
#[derive(Clone)]
pub(crate) enum Shared {
    Record(Arc<Run>),
    Replay(Arc<Conductor>),
}

#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub mode: Option<Mode>,
    pub encodings: Encodings,
    /// By the names of the handlers' types.
    pub factories: BTreeMap<&'static str, Factory>,
    pub shared: Option<Shared>,
}

impl Settings {
    pub fn add_factory<H: Handler<M>, M: 'static>(&mut self, make: fn() -> H) {
        self.factories.insert(type_name::<H>(), Arc::new(move |state| state.spawn(None, Box::new(make())).id().0));
    }

    /// Opens the recording for all loops, unless it is one of a whole loop.
    pub fn share(&mut self, loops: usize, clock: &TimeSource) -> Result<(), Error> {
        let (path, run) = match &self.mode {
            _ if self.shared.is_some() => return Ok(()),
            None => return Ok(()),
            Some(Mode::Record(..)) if loops == 1 => return Ok(()),
            Some(Mode::Record(path, options)) => (path, Run::in_file(path, options, loops, clock)),
            Some(Mode::Flight(path, options)) => (path, Run::in_folder(path, options, loops, clock)),
            Some(Mode::Replay(path, options)) => {
                let failure = |error: Error| Error::custom(format_args!("cannot replay {path:?}"), error.into());
                let steps = Steps::open(path, options.run).map_err(failure)?;
                if loops > 1 && steps.is_none() && !path.is_file() {
                    return Err(failure(Reader::needs_file()));
                }
                let recorded = steps.as_ref().map_or(1, Steps::loops);
                if recorded != loops && recorded > 0 {
                    return Err(failure(Error::invalid(format_args!("its run had {recorded} loops, not {loops}"))));
                }
                self.shared = steps.map(|steps| Shared::Replay(Arc::new(Conductor::new(path, steps, options, loops))));
                return Ok(());
            }
        };
        let run = run.map_err(|error| Error::io(format_args!("cannot record to {path:?}"), error))?;
        self.shared = Some(Shared::Record(Arc::new(run)));
        Ok(())
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.mode.fmt(f)
    }
}
