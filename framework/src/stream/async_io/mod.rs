//! Streams that a future reads and writes. A future has no context, so it works on buffers that it shares with the
//! loop, and a notice has the loop act on them.

mod shared;
mod stream;

pub(crate) use shared::{AsyncShared, CloseRequest, Status};
pub use stream::AsyncStream;

use std::cell::RefCell;
use std::rc::Rc;
use std::task::Waker;

pub(crate) type AsyncHandle = Rc<RefCell<AsyncShared>>;

/// Wakers run after the borrow has ended, since they are users' code.
pub(crate) fn change_and_wake<W>(future: &AsyncHandle, change: impl FnOnce(&mut AsyncShared) -> W)
where
    W: IntoIterator<Item = Waker>,
{
    let wakers = change(&mut future.borrow_mut());
    for waker in wakers {
        waker.wake();
    }
}
