//! Gets recordings onto the disk when a thread panics, since the process may abort before their threads have written.

use super::Op;
use super::writer::Writer;
use crate::base::lock::lock;
use std::cell::RefCell;
use std::panic::{self, PanicHookInfo};
use std::rc::Rc;
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread;

pub const LONGEST_TEXT: usize = 4096;

static WRITERS: Mutex<Vec<Weak<Writer>>> = Mutex::new(Vec::new());
static HOOK: Once = Once::new();

/// What a loop has recorded, and not given to its writer yet.
pub(crate) trait Unwritten {
    fn write_now(&self);
}

thread_local! {
    static UNWRITTEN: RefCell<Vec<std::rc::Weak<dyn Unwritten>>> = const { RefCell::new(Vec::new()) };
}

/// For a panic on this thread.
pub fn write_on_panic(unwritten: &Rc<dyn Unwritten>) {
    UNWRITTEN.with_borrow_mut(|all| {
        all.retain(|unwritten| unwritten.strong_count() > 0);
        all.push(Rc::downgrade(unwritten));
    });
}

pub(super) fn flush_on_panic(writer: &Arc<Writer>) {
    let mut writers = lock(&WRITERS);
    writers.retain(|writer| writer.strong_count() > 0);
    writers.push(Arc::downgrade(writer));
    drop(writers);
    // A thread that is panicking may not change the hook.
    if thread::panicking() {
        return;
    }
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            on_panic(info);
            earlier(info);
        }));
    });
}

fn on_panic(info: &PanicHookInfo<'_>) {
    // It is gone only while the thread ends, after its loops.
    let _ = UNWRITTEN.try_with(|all| {
        for unwritten in all.borrow().iter().filter_map(std::rc::Weak::upgrade) {
            unwritten.write_now();
        }
    });
    let text = info.to_string().replacen(":\n", ": ", 1);
    let text = &text.as_bytes()[..text.floor_char_boundary(LONGEST_TEXT)];
    let writers: Vec<_> = lock(&WRITERS).iter().filter_map(Weak::upgrade).collect();
    for writer in writers.iter().filter(|writer| writer.loop_thread == thread::current().id()) {
        writer.add(Op::Panic, 0, &[], text);
    }
    Writer::flush_all(writers.iter().map(Arc::as_ref));
}
