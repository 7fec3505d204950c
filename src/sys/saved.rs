//! Takes over the tensors that autograd saves for backward.

use std::sync::Arc;

use tch::Tensor;

use super::TensorRef;
use super::ffi::{self, C_tensor, Opaque, Text, contained};

pub(crate) trait Saver {
    fn save(&self, tensor: TensorRef<'_>) -> Arc<dyn Saved>;
}

pub(crate) trait Saved: Send + Sync {
    /// The error becomes that of the backward call.
    fn load(&self) -> Result<Tensor, String>;
}

/// Gives `saver` what autograd saves on this thread while `work` runs.
pub(crate) fn with_saver<T>(saver: &dyn Saver, work: impl FnOnce() -> T) -> T {
    struct Restore(*const Opaque);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: this is null, or the saver of a `with_saver` further up this thread's stack.
            unsafe { ffi::tf_swap_saver(self.0) };
        }
    }
    // SAFETY: `saver` outlives `_restore`, which takes the pointer back, on a panic too.
    let _restore = Restore(unsafe { ffi::tf_swap_saver((&raw const saver).cast()) });
    work()
}

/// Calls `use_it` with the saver that is on, if any is.
pub(crate) fn current_saver<T>(use_it: impl FnOnce(Option<&dyn Saver>) -> T) -> T {
    // SAFETY: the pointer is null, or to the argument of a `with_saver` further up this thread's stack.
    use_it(unsafe { ffi::tf_saver().cast::<&dyn Saver>().as_ref() }.copied())
}

pub(super) unsafe extern "C" fn pack(saver: *const Opaque, tensor: *const C_tensor) -> *mut Opaque {
    // SAFETY: `saver` is as in `current_saver`, and autograd holds the tensor until this returns.
    let (saver, tensor) = unsafe { (saver.cast::<&dyn Saver>().as_ref(), TensorRef::from_raw(tensor)) };
    let saved = contained(|| Some(saver?.save(tensor?))).flatten();
    saved.map_or(std::ptr::null_mut(), |saved| Box::into_raw(Box::new(saved)).cast())
}

pub(super) unsafe extern "C" fn unpack(saved: *const Opaque, error: *mut Opaque) -> *mut C_tensor {
    // SAFETY: `saved` came from `pack` and has not been released.
    let saved = unsafe { &*saved.cast::<Arc<dyn Saved>>() };
    match contained(|| saved.load()).unwrap_or_else(|| Err("a checkpoint panicked while it loaded a tensor".into())) {
        // C++ deletes it.
        Ok(tensor) => std::mem::ManuallyDrop::new(tensor).as_mut_ptr(),
        Err(message) => {
            // SAFETY: `error` is the caller's `std::string`, which copies the text.
            unsafe { ffi::tf_set_text(error, Text::of(message.as_bytes())) };
            std::ptr::null_mut()
        }
    }
}

pub(super) unsafe extern "C" fn release(saved: *mut Opaque) {
    // SAFETY: `saved` came from `pack`, and is released once.
    let saved = unsafe { Box::from_raw(saved.cast::<Arc<dyn Saved>>()) };
    contained(|| drop(saved));
}
