//! Large frames that several responses or requests send from one buffer, such as a cached file. The memory budget
//! counts such a frame for the first of them, and once more for all the others.

use hyper::body::Buf;
use maypole::MemoryCharge;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::rc::Rc;

/// A shorter frame counts no more than a connection's own buffers.
const SHORTEST: usize = 64 * 1024;

/// A frame's address and length.
type Place = (usize, usize);

struct Senders {
    count: usize,
    is_charged: bool,
}

struct Frames {
    senders: BTreeMap<Place, Senders>,
    charged: usize,
    charge: MemoryCharge,
}

/// Those of one server, or of one pool.
#[derive(Clone)]
pub(super) struct SharedFrames(Rc<RefCell<Frames>>);

/// One response or request is sending the frame.
pub(super) struct Sending {
    frames: SharedFrames,
    place: Place,
    pub is_first: bool,
}

impl SharedFrames {
    pub fn new(charge: MemoryCharge) -> Self {
        Self(Rc::new(RefCell::new(Frames { senders: BTreeMap::new(), charged: 0, charge })))
    }

    /// `None` for a frame that is short, or in several pieces.
    pub fn begin(&self, frame: &impl Buf) -> Option<Sending> {
        let len = frame.remaining();
        if len < SHORTEST || frame.chunk().len() < len {
            return None;
        }
        let place = (frame.chunk().as_ptr().addr(), len);
        let frames = &mut *self.0.borrow_mut();
        let senders = frames.senders.entry(place).or_insert(Senders { count: 0, is_charged: false });
        senders.count += 1;
        let is_first = senders.count == 1;
        if !is_first && !std::mem::replace(&mut senders.is_charged, true) {
            frames.charged += len;
            frames.charge.resize(frames.charged);
        }
        Some(Sending { frames: self.clone(), place, is_first })
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        let frames = &mut *self.frames.0.borrow_mut();
        let Entry::Occupied(mut senders) = frames.senders.entry(self.place) else { return };
        senders.get_mut().count -= 1;
        if senders.get().count == 0 && senders.remove().is_charged {
            frames.charged -= self.place.1;
            frames.charge.resize(frames.charged);
        }
    }
}
