//! Gets recordings onto the disk when a thread panics, since the process may abort before their threads have written.

use super::writer::Writer;
use crate::base::lock::lock;
use std::sync::{Arc, Mutex, Once, Weak};
use std::{panic, thread};

static WRITERS: Mutex<Vec<Weak<Writer>>> = Mutex::new(Vec::new());
static HOOK: Once = Once::new();

pub fn flush_on_panic(writer: &Arc<Writer>) {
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
            let writers: Vec<_> = lock(&WRITERS).iter().filter_map(Weak::upgrade).collect();
            for writer in writers {
                writer.flush();
            }
            earlier(info);
        }));
    });
}
