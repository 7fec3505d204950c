//! What tch hides of TorchScript modules.

use tch::{CModule, TrainableCModule};

use super::TensorRef;
use super::ffi::{self, C_tensor, Opaque, Owned, contained};

/// The module inside, whose parameter names still have their dots.
pub(crate) fn inner_module(module: &TrainableCModule) -> &CModule {
    const { assert!(size_of::<TrainableCModule>() == size_of::<CModule>()) };
    // SAFETY: in every supported tch it has a `CModule` field. With the sizes equal, that field is all of it.
    unsafe { &*std::ptr::from_ref(module).cast::<CModule>() }
}

type Spy = fn(Option<TensorRef<'_>>);

/// While `work` runs, calls `spy` before each operator: with `None`, then with each tensor argument.
pub(crate) fn spying<T>(spy: Spy, work: impl FnOnce() -> T) -> T {
    // SAFETY: a function is never freed. The result is new, of the type that this frees, and freed on this thread.
    let _active = unsafe { Owned::new(ffi::tf_spy_begin(spy as *const Opaque), ffi::tf_spy_free) };
    work()
}

pub(super) unsafe extern "C" fn spy(spy: *const Opaque, tensor: *const C_tensor) {
    // SAFETY: `spy` came from `spying`, and the kernel holds the tensor until this returns.
    let (spy, tensor) = unsafe { (std::mem::transmute::<*const Opaque, Spy>(spy), TensorRef::from_raw(tensor)) };
    contained(|| spy(tensor));
}
