//! Records each handler at its boundary: the callbacks that it receives, and what its calls to the context return.
//! `no_record.rs` replaces this module without the feature `record`.
//!
//! Everything that a handler does not save is outside that boundary: layers, futures, other handlers and other loops.
//! Each method of `Scope` that acts or answers goes through `taped!`. A replay calls the handlers, and takes no turns.
//! So each handler that can save its state is replayed on its own, from any checkpoint.

mod answer;
mod callbacks;
pub(crate) mod conductor;
mod guess;
mod readers;
mod settings;
mod states;
mod tape;
mod wrapper;

pub(crate) use crate::recording::calls::Method;
pub(crate) use answer::Argument;
pub(crate) use callbacks::{Replayed, call_of};
pub(crate) use settings::{Settings, Shared};
pub(crate) use tape::{Claim, Tape, Taping};

/// A call of the context. A recording keeps its answer, and a replay gives that without running `$real`.
macro_rules! taped {
    ($cx:ident.$method:ident($($argument:expr),*) => $real:expr $(, in_replay => $instead:expr)?) => {{
        use $crate::runtime::recorded::{Method, Taping};
        let arguments = || [$($crate::runtime::recorded::Argument::number(&$argument)),*];
        // A recording of the whole loop sees only the jobs that these become.
        if Method::$method.is_on_files()
            && let Some(journal) = $cx.state.driver.journal()
        {
            let numbers: &[u64] = &arguments();
            journal.note_action($crate::driver::replay::Op::File, &format!("{} {numbers:x?}", stringify!($method)));
        }
        match $cx.state.tape.begin(arguments) {
            Taping::Replay(arguments) => {
                $($instead;)?
                $cx.state.tape.answer(Method::$method, arguments)
            }
            taping => {
                let answer = $real;
                if let Taping::Record(arguments) = taping {
                    $cx.state.tape.note_answer(Method::$method, arguments, &answer);
                }
                answer
            }
        }
    }};
}

pub(crate) use taped;
