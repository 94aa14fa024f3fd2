//! `replay/` without the feature `record`. Its types have no values, so each branch for them compiles to nothing.

use super::{Chunk, ChunkSource, Driver, Output, Wanted};
use crate::base::id::StreamId;
use std::fmt::Display;
use std::io;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, SystemTime};

pub(crate) const IS_BUILT: bool = false;

#[derive(Clone)]
pub(crate) enum Journal {}

pub(crate) type SharedJournal = Journal;

pub(crate) enum Outside {}

macro_rules! never {
    ($(fn $name:ident$(<$generic:ident>)?($($argument:ty),*) $(-> $result:ty)?;)*) => {$(
        pub fn $name$(<$generic>)?(&self, $(_: $argument),*) $(-> $result)? {
            match *self {}
        }
    )*};
}

impl Journal {
    never! {
        fn as_driver() -> &(dyn Driver + 'static);
        fn attach(Waker) -> Arc<Outside>;
        fn system_time() -> SystemTime;
        fn is_replay() -> bool;
        fn is_regression_test() -> bool;
        fn time_left(Duration) -> Duration;
        fn has_old_turns() -> bool;
        fn has_stopped_recording() -> bool;
        fn stop(impl Display);
        fn note_ending();
        fn note_output(StreamId, Output, &[u8]);
        fn note_tagged(&[u8]);
        fn expect_result<D>(D) -> D;
        fn submit_job<T>(Weak<Wanted>, impl FnOnce() -> T, impl FnOnce(T)) -> io::Result<()>;
        fn submit_chunk(Weak<Wanted>, ChunkSource, impl FnOnce(ChunkSource) -> Chunk, impl FnOnce(Chunk)) -> io::Result<()>;
    }
}

impl Outside {
    never! {
        fn is_replay() -> bool;
        fn is_host_in_control() -> bool;
        fn stop(&dyn Display);
        fn request_shutdown();
    }
}
