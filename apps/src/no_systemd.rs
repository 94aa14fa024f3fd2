//! What stands in for `maypole_handlers::systemd` on Windows, where no socket is ever passed and nobody is told anything.

use maypole::{Endpoint, Error, ListenOptions, ListenerId, Scope};
use std::io;

#[derive(Debug, Clone)]
pub struct Service;

pub struct Reload;

impl Service {
    pub fn from_env() -> io::Result<Self> {
        Ok(Self)
    }

    pub fn reloading(&self) -> Reload {
        Reload
    }
}

#[derive(Debug)]
pub enum PassedListener {}

pub fn take_listeners() -> io::Result<Vec<PassedListener>> {
    Ok(Vec::new())
}

impl PassedListener {
    pub fn name(&self) -> &str {
        match *self {}
    }

    pub fn endpoint(&self) -> io::Result<Endpoint> {
        match *self {}
    }

    pub fn adopt(self, _: &mut Scope, _: &ListenOptions) -> Result<ListenerId, Error> {
        match self {}
    }
}
