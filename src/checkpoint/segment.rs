//! One call of a checkpointed module, from its first run until its graph is freed.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use tch::{Kind, Tensor};

use super::Failure;
use crate::hierarchy::{OpenScopes, Trail};
use crate::op::Location;
use crate::sys::{self, Cargo, Carried, Recording, Run, Saved, Saver, TensorRef, Verdict, Version};
use crate::util::{lock, panic_message};

pub(super) type Forward = Box<dyn Fn(&[Tensor]) -> Result<Vec<Tensor>, Failure> + Send + Sync>;

/// Its slots own it and autograd owns them, so it is freed with the graph.
pub(super) struct Segment {
    forward: Forward,
    inputs: Vec<Input>,
    scopes: OpenScopes,
    at: Location,
    trail: Arc<Trail>,
    /// Set when the first run is over.
    first: OnceLock<FirstRun>,
}

struct FirstRun {
    recording: Recording,
    slots: Vec<(Weak<Slot>, Signature)>,
}

enum Input {
    Undefined,
    /// Some operators take another path when two arguments are one tensor.
    SameAs(usize),
    Saved {
        tensor: Arc<dyn Saved>,
        version: Version,
        requires_grad: bool,
    },
}

/// What two runs must agree on for each saved tensor.
#[derive(Clone, PartialEq)]
struct Signature(Option<Kind>, Vec<i64>);

impl Signature {
    fn of(tensor: &Tensor) -> Self {
        Self(tensor.f_kind().ok(), TensorRef::from(tensor).shape())
    }

    fn describe(&self) -> String {
        self.0.map_or_else(|| format!("{:?}", self.1), |kind| format!("{kind:?} {:?}", self.1))
    }
}

/// Stands in for one tensor that autograd saved.
struct Slot {
    segment: Arc<Segment>,
    index: usize,
    signature: Signature,
    version: Version,
    /// Full while the segment first runs, and from a recompute until backward takes it.
    tensor: Mutex<Option<Tensor>>,
}

/// A tensor that is simply kept.
struct Kept(Mutex<Tensor>);

impl Saved for Kept {
    fn load(&self) -> Result<Tensor, String> {
        Ok(lock(&self.0).shallow_clone())
    }
}

struct FirstSaver<'a> {
    segment: &'a Arc<Segment>,
    slots: RefCell<Vec<(Weak<Slot>, Signature)>>,
}

impl Saver for FirstSaver<'_> {
    fn save(&self, tensor: TensorRef<'_>) -> Arc<dyn Saved> {
        let (mut slots, bare) = (self.slots.borrow_mut(), tensor.bare());
        let (segment, signature) = (self.segment.clone(), Signature::of(&bare));
        let slot = Arc::new(Slot {
            segment,
            index: slots.len(),
            signature,
            version: tensor.version(),
            tensor: Mutex::new(Some(bare)),
        });
        slots.push((Arc::downgrade(&slot), slot.signature.clone()));
        slot
    }
}

#[derive(Default)]
struct ReplaySaver(RefCell<Vec<Tensor>>);

impl Saver for ReplaySaver {
    fn save(&self, tensor: TensorRef<'_>) -> Arc<dyn Saved> {
        self.0.borrow_mut().push(tensor.bare());
        Arc::new(Kept(Mutex::new(tensor.bare())))
    }
}

impl Input {
    fn new(position: usize, inputs: &[Tensor]) -> Self {
        let (input, address) = (&inputs[position], |tensor| TensorRef::from(tensor).memory().tensor);
        if !input.defined() {
            return Self::Undefined;
        }
        if let Some(first) =
            inputs[..position].iter().position(|earlier| address(earlier) != 0 && address(earlier) == address(input))
        {
            return Self::SameAs(first);
        }
        // Inside another segment the input is one of that segment's activations, and is dropped with the rest.
        let given = TensorRef::from(input);
        let tensor = sys::current_saver(|outer| {
            outer.map_or_else(|| Arc::new(Kept(Mutex::new(given.bare()))) as _, |outer| outer.save(given))
        });
        Self::Saved { tensor, version: given.version(), requires_grad: input.requires_grad() }
    }
}

impl Segment {
    pub fn run(forward: Forward, inputs: &[Tensor], at: Location) -> Result<Vec<Tensor>, Failure> {
        sys::operators().map_err(Failure::Libtorch)?;
        let kept = (0..inputs.len()).map(|position| Input::new(position, inputs)).collect();
        let segment = Arc::new(Self {
            forward,
            inputs: kept,
            scopes: OpenScopes::now(),
            at,
            trail: Arc::default(),
            first: OnceLock::new(),
        });
        let saver = FirstSaver { segment: &segment, slots: RefCell::default() };
        let work = || sys::with_saver(&saver, || segment.trail.lay(|| (segment.forward)(inputs)));
        let (outputs, recording) = Run::first(work).map_err(Failure::Libtorch)?;
        let first = segment.first.get_or_init(|| FirstRun { recording, slots: saver.slots.take() });
        first.slots.iter().filter_map(|(slot, _)| slot.upgrade()).for_each(|slot| *lock(&slot.tensor) = None);
        outputs
    }

    fn restored_inputs(&self) -> Result<Vec<Tensor>, Failure> {
        let mut restored: Vec<Tensor> = Vec::new();
        for input in &self.inputs {
            restored.push(match input {
                Input::Undefined => Tensor::new(),
                Input::SameAs(first) => restored[*first].shallow_clone(),
                Input::Saved { tensor, requires_grad, .. } => {
                    TensorRef::from(&tensor.load().map_err(Failure::Outer)?).bare().set_requires_grad(*requires_grad)
                }
            });
        }
        Ok(restored)
    }

    fn check_unchanged(&self, first: &FirstRun) -> Result<(), Failure> {
        match self
            .inputs
            .iter()
            .position(|input| matches!(input, Input::Saved { version, .. } if version.has_changed()))
        {
            Some(position) => Err(Failure::InputChanged(position)),
            None => first.recording.changed().map_or(Ok(()), |shape| Err(Failure::ReadChanged(shape))),
        }
    }

    /// Runs the segment again, and gives what it saved.
    fn recompute(&self, first: &FirstRun) -> Result<Vec<Tensor>, Failure> {
        self.check_unchanged(first)?;
        let (inputs, saver) = (self.restored_inputs()?, ReplaySaver::default());
        let _recomputing = Carried::new(Cargo::Replay, 0);
        let mut result = Ok(());
        let work = || {
            result = sys::with_saver(&saver, || self.trail.follow(|| self.scopes.around(|| (self.forward)(&inputs))))
                .map(drop)
        };
        let verdict = sys::catch_panic(|| Run::again(&first.recording, work));
        let verdict =
            verdict.map_err(|panic| Failure::Panicked(panic_message(&*panic).into()))?.map_err(Failure::Libtorch)?;
        result?;

        let saved = saver.0.take();
        if saved.len() != first.slots.len() {
            return Err(Failure::OtherCount { first: first.slots.len(), again: saved.len() });
        }
        if let Some((again, (_, first))) =
            saved.iter().map(Signature::of).zip(&first.slots).find(|(again, (_, first))| again != first)
        {
            return Err(Failure::OtherTensor { first: first.describe(), again: again.describe() });
        }
        match verdict {
            Verdict::Same => Ok(saved),
            Verdict::OtherDraws => Err(Failure::OtherDraws),
            Verdict::OtherThreadDrew => Err(Failure::OtherThreadDrew),
            Verdict::HiddenRandomState => Err(Failure::HiddenRandomState),
        }
    }
}

impl Slot {
    fn take(&self) -> Result<Tensor, Failure> {
        let first = self.segment.first.get();
        if self.version.has_changed() {
            first.map_or(Ok(()), |first| self.segment.check_unchanged(first))?;
            return Err(Failure::SavedChanged(self.signature.describe()));
        }
        // A backward inside the segment's first run finds the tensors still there.
        let Some(first) = first else {
            return lock(&self.tensor).as_ref().map(Tensor::shallow_clone).ok_or(Failure::Reentered);
        };
        if let Some(tensor) = lock(&self.tensor).take() {
            return Ok(tensor);
        }
        let saved = self.segment.recompute(first)?;
        for (slot, tensor) in
            first.slots.iter().zip(&saved).filter_map(|((slot, _), tensor)| Some((slot.upgrade()?, tensor)))
        {
            *lock(&slot.tensor) = (slot.index != self.index).then(|| tensor.shallow_clone());
        }
        Ok(saved[self.index].shallow_clone())
    }
}

impl Saved for Slot {
    fn load(&self) -> Result<Tensor, String> {
        self.take().map_err(|failure| failure.message(&self.segment.scopes, self.segment.at))
    }
}
