//! Marks that follow a thread's work onto libtorch's own threads. See `cpp/carry.h`.

use std::marker::PhantomData;

use super::ffi;

/// The top byte of a handle, as in C++.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(crate) enum Cargo {
    Sink = 0xF0,
    /// The work is a recompute.
    Replay,
    /// The work holds a checkpoint's module.
    Lock,
    DryRun,
}

impl Cargo {
    pub(super) fn handle(self, id: u64) -> u64 {
        (self as u64) << 56 | id
    }

    pub(super) fn is(self, handle: u64) -> bool {
        handle >> 56 == self as u64
    }

    /// Whether this thread carries any mark of this kind.
    pub fn is_carried(self) -> bool {
        handles().any(|handle| self.is(handle))
    }

    /// Whether this thread carries that mark.
    pub fn is_carried_with(self, id: u64) -> bool {
        handles().any(|handle| handle == self.handle(id))
    }
}

pub(super) fn handles() -> impl Iterator<Item = u64> {
    (0..).map(|index| ffi::tf_carried_at(index)).take_while(|&handle| handle != 0)
}

/// A mark on this thread, until it is dropped.
#[derive(Debug)]
pub(crate) struct Carried {
    handle: u64,
    on_this_thread: PhantomData<*const ()>,
}

impl Carried {
    pub fn new(cargo: Cargo, id: u64) -> Self {
        let handle = cargo.handle(id);
        ffi::tf_set_carried(handle, true);
        Self { handle, on_this_thread: PhantomData }
    }
}

impl Drop for Carried {
    fn drop(&mut self) {
        ffi::tf_set_carried(self.handle, false);
    }
}
