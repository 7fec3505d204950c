//! Reads and sets libtorch's state for the calling thread.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tch_flops_core::Context;

use crate::ffi::{Modes, Owned};
use crate::functions::{cpp, last_error};

/// What this thread is doing.
pub fn context() -> Context {
    (cpp().context)().into()
}

/// Whether autograd is recording on this thread.
pub fn grad_enabled() -> bool {
    (cpp().grad_enabled)()
}

/// Whether counts may see the operators that this thread runs now.
pub fn is_visible() -> bool {
    (cpp().visible)()
}

/// Calls a function when it is dropped, also in a panic.
pub(crate) struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Runs `work` hidden from counters, checkpoints and dry runs.
pub fn hidden<T>(work: impl FnOnce() -> T) -> T {
    let hidden_state = (cpp().hide)();
    let _reveal = OnDrop(|| (cpp().reveal)(hidden_state));
    work()
}

/// While this lives the thread is hidden, and the user's code may run and panic with no effect on the step around it.
pub struct Isolation {
    on_this_thread: PhantomData<*const ()>,
    modes: Modes,
    hidden_state: u64,
}

impl Isolation {
    /// Drop isolations in the reverse order of their beginning.
    #[cold]
    pub fn begin() -> Self {
        Self { on_this_thread: PhantomData, modes: (cpp().modes)(), hidden_state: (cpp().hide)() }
    }
}

impl Drop for Isolation {
    fn drop(&mut self) {
        (cpp().reveal)(self.hidden_state);
        (cpp().set_modes)(self.modes);
    }
}

/// Runs `work` under CPU autocast, which tch has no switch for.
pub fn autocast_on_cpu<T>(work: impl FnOnce() -> T) -> T {
    let was_on = (cpp().set_cpu_autocast)(true);
    let _restore = OnDrop(|| _ = (cpp().set_cpu_autocast)(was_on));
    work()
}

/// Runs `work` with CUDA's fp32 products in tf32, or in full precision. Allowing tf32 affects every thread meanwhile.
///
/// # Errors
/// libtorch refuses the setting.
pub fn with_tf32<T>(is_allowed: bool, work: impl FnOnce() -> T) -> Result<T, String> {
    // SAFETY: the choice is null or ours, and is freed on the thread that made it.
    let _choice = unsafe { Owned::new((cpp().tf32_choose)(is_allowed), cpp().tf32_restore) }.ok_or_else(last_error)?;
    Ok(work())
}

/// `catch_unwind`, for code after which the thread goes on training.
///
/// # Errors
/// `work` panicked. The modes that tch's `no_grad` and `autocast` leave on in a panic are then put back.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> std::thread::Result<T> {
    let before = (cpp().modes)();
    catch_unwind(AssertUnwindSafe(work)).inspect_err(|_| (cpp().set_modes)(before))
}

#[cfg(all(test, feature = "tch"))]
mod tests {
    use super::*;

    #[test]
    fn a_panic_inside_autocast_and_no_grad_leaves_neither_on() {
        let caught = catch_panic(|| {
            // SAFETY: these set thread-local flags, as `tch::autocast` does where there is a GPU.
            unsafe { (torch_sys::at_autocast_set_enabled(1), torch_sys::at_autocast_increment_nesting()) };
            tch::no_grad(|| std::panic::panic_any((cpp().modes)()))
        });
        let inside = *caught.unwrap_err().downcast::<Modes>().unwrap();
        assert_eq!(inside, Modes { grad: false, cuda_autocast: true, autocast_nesting: 1 });
        assert_eq!((cpp().modes)(), Modes { grad: true, cuda_autocast: false, autocast_nesting: 0 });
    }
}
