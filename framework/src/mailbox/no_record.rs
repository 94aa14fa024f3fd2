//! Without the `record` feature, no message waits to be recorded.

use super::address::SendError;
use super::queue::{MailboxSender, Queue};
use crate::driver::replay::{Journal, Outside};
use std::marker::PhantomData;

pub(super) struct FromOutside<M>(PhantomData<fn() -> M>);

impl<M> FromOutside<M> {
    pub fn new() -> Self {
        Self(PhantomData)
    }
}

pub(super) struct Codec<M>(PhantomData<fn() -> M>);

impl<M> Codec<M> {
    pub fn of(_: Option<&Journal>) -> Self {
        Self(PhantomData)
    }
}

impl<M> MailboxSender<M> {
    pub(super) fn report_unrecorded(&self, _: &Queue<M>) {}

    pub(super) fn discard_unrecorded(&self) {}
}

impl<M: 'static> MailboxSender<M> {
    pub(super) fn open_inlet(&self, _: &Journal) {}

    pub(super) fn push_from_outside<T>(&self, _: &Outside, message: M) -> Result<T, M> {
        Err(message)
    }

    #[inline(always)]
    pub(super) fn send(&self, message: M) -> (Result<(), SendError<M>>, bool) {
        self.push(message)
    }
}
