//! Activation checkpointing.
//!
//! The real autograd graph is kept, and only its saved tensors are dropped. The first one that backward
//! asks for runs the segment again, which refills them all.

mod failure;
mod segment;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tch::Tensor;
use tch::nn::{self, Module, ModuleT};

use self::failure::Failure;
use self::segment::Segment;
use crate::hierarchy::OpenScopes;
use crate::op::Location;
use crate::sys::{self, Cargo, Carried};
use crate::util::lock;

/// A module whose activations are freed after its forward, and computed again in backward. See [`checkpoint`].
pub struct Checkpoint<M> {
    module: Arc<Shared<M>>,
    at: Location,
}

/// Trades compute for memory: `module` runs again in backward instead of keeping its activations.
///
/// Gradients are the same, bit for bit. A counter is not needed; if one is on, it charges the second run to
/// `recompute`. The result is a `ModuleT` when the module is one; for any other method use [`Checkpoint::run`].
///
/// When the second run cannot give the first one's activations, `f_backward` returns an error that says why.
///
/// ```
/// # use tch::{Device, Kind, Tensor, nn, nn::ModuleT};
/// # use tch_flops::{FlopCounter, checkpoint};
/// let vs = nn::VarStore::new(Device::Cpu);
/// let block = checkpoint(nn::linear(vs.root() / "fc", 16, 16, Default::default()));
/// let x = Tensor::ones([4, 16], (Kind::Float, Device::Cpu));
/// let (_, report) = FlopCounter::new().count(|| block.forward_t(&x, true).sum(Kind::Float).backward())?;
/// assert_eq!(report.total().recompute, 2 * 4 * 16 * 16);
/// # Ok::<(), tch_flops::Error>(())
/// ```
#[track_caller]
pub fn checkpoint<M>(module: M) -> Checkpoint<M> {
    Checkpoint {
        module: Arc::new(Shared { module: Mutex::new(module), edits: AtomicU64::new(0) }),
        at: Location::caller(),
    }
}

/// A module is not `Sync`, and backward may run it on another thread.
struct Shared<M> {
    module: Mutex<M>,
    /// How often `with_mut` has been called.
    edits: AtomicU64,
}

impl<M> Shared<M> {
    /// Fails, where waiting would never end, if this thread or the one that it works for has the module.
    fn with<T>(&self, work: impl FnOnce(&mut M) -> T) -> Result<T, Failure> {
        let id = std::ptr::from_ref(self).addr() as u64 & (u64::MAX >> 8);
        if Cargo::Lock.is_carried_with(id) {
            return Err(Failure::Reentered);
        }
        let _held = Carried::new(Cargo::Lock, id);
        Ok(work(&mut lock(&self.module)))
    }
}

impl<M> Checkpoint<M> {
    /// Gives `work` the module itself, with no checkpointing.
    ///
    /// # Panics
    /// If it is called from inside the module.
    #[track_caller]
    pub fn with<T>(&self, work: impl FnOnce(&M) -> T) -> T {
        self.or_panic(self.module.with(|module| work(module)))
    }

    /// As [`with`](Self::with), to change the module between steps. The backward of an earlier forward then fails.
    #[track_caller]
    pub fn with_mut<T>(&self, work: impl FnOnce(&mut M) -> T) -> T {
        self.module.edits.fetch_add(1, Ordering::Relaxed);
        self.or_panic(self.module.with(work))
    }

    #[track_caller]
    fn or_panic<T>(&self, result: Result<T, Failure>) -> T {
        match result {
            Ok(value) => value,
            Err(failure) => panic!("{}", failure.message(&OpenScopes::now(), self.at)),
        }
    }
}

impl<M: Send + 'static> Checkpoint<M> {
    /// Runs `forward` as a checkpointed segment, with any number of inputs and outputs.
    ///
    /// `forward` runs again in backward, so it must do the same work each time, and own what it captures.
    ///
    /// ```
    /// # use tch::{Device, Kind, Tensor, nn, nn::Module};
    /// # let vs = nn::VarStore::new(Device::Cpu);
    /// # let (x, mask) = (Tensor::ones([4, 16], (Kind::Float, Device::Cpu)), Tensor::ones([4, 16], (Kind::Float, Device::Cpu)));
    /// let block = tch_flops::checkpoint(nn::linear(vs.root(), 16, 16, Default::default()));
    /// let outputs = block.run(&[&x, &mask], |fc, inputs| vec![fc.forward(&inputs[0]) * &inputs[1]]);
    /// # assert_eq!(outputs[0].size(), [4, 16]);
    /// ```
    ///
    /// # Panics
    /// If `forward` does, or if it is called from inside the module.
    #[track_caller]
    pub fn run(
        &self,
        inputs: &[&Tensor],
        forward: impl Fn(&M, &[Tensor]) -> Vec<Tensor> + Send + 'static,
    ) -> Vec<Tensor> {
        let (module, forward) = (self.module.clone(), Mutex::new(forward));
        let edits = module.edits.load(Ordering::Relaxed);
        let forward = move |inputs: &[Tensor]| {
            let is_unchanged = || module.edits.load(Ordering::Relaxed) == edits;
            module.with(|module| is_unchanged().then(|| lock(&forward)(module, inputs)))?.ok_or(Failure::Edited)
        };
        let inputs: Vec<_> = inputs.iter().map(|input| input.shallow_clone()).collect();
        self.or_panic(if sys::grad_enabled() {
            Segment::run(Box::new(forward), &inputs, self.at)
        } else {
            forward(&inputs)
        })
    }
}

// tch makes every `Module` a `ModuleT`, so one wrapper cannot implement both.
impl<M: Module + 'static> Checkpoint<M> {
    /// Runs the module's `forward` as a checkpointed segment.
    pub fn forward(&self, xs: &Tensor) -> Tensor {
        self.forward_t(xs, false)
    }

    /// The same as a `Module`, which `nn::seq()` asks for.
    pub fn into_module(self) -> impl Module {
        nn::func(move |xs| self.forward(xs))
    }
}

impl<M: ModuleT + 'static> ModuleT for Checkpoint<M> {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Tensor {
        self.run(&[xs], move |module, inputs| vec![module.forward_t(&inputs[0], train)]).remove(0)
    }
}

impl<M: fmt::Debug> fmt::Debug for Checkpoint<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Checkpoint").field(&self.module.module).finish()
    }
}
