//! Which public types may cross threads, stated so that the compiler's errors are short.
//!
//! These impls allow nothing that the compiler would not. Without them it explains a mistake through every private
//! field, which takes nearly 2,000 lines for a context that a job has captured.

#![expect(unsafe_code)]

use super::EventLoop;
use crate::mailbox::address::Address;
use crate::runtime::context::Scope;

/// Nothing implements it.
#[diagnostic::on_unimplemented(
    message = "a loop and its `cx` cannot leave their thread",
    label = "this needs `Send`",
    note = "copy what a job or a thread needs beforehand, and let it answer with a message, as through `cx.address()`",
    note = "to run a loop on another thread, make it there, or use a `Group`"
)]
trait LeavesItsThread {}

macro_rules! never {
    ($($auto_trait:ident)*) => {$(
        #[doc(hidden)]
        // SAFETY: the bound never holds.
        unsafe impl $auto_trait for EventLoop where for<'a> &'a Self: LeavesItsThread {}

        #[doc(hidden)]
        // SAFETY: the bound never holds.
        unsafe impl<A: ?Sized> $auto_trait for Scope<'_, A> where Self: LeavesItsThread {}
    )*};
}

never!(Send Sync);

// SAFETY: its only field is `Send` then, as `check_address` proves.
unsafe impl<M: Send> Send for Address<M> {}
// SAFETY: its only field is `Sync` then, as `check_address` proves.
unsafe impl<M: Send> Sync for Address<M> {}

#[expect(dead_code)]
fn check_address<M: Send>(Address(field): Address<M>) -> impl Send + Sync {
    field
}
