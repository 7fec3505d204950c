//! Starts and finishes counts on the calling thread.

use std::sync::{Arc, OnceLock, Weak};

use tch_flops_core::{Count, NameClash, NameSource, Settings, StorageId, WeightNames};
use tch_flops_report::{Error, Location, Report, build};

use crate::operators::{observe_for_user_formulas, operators};
use crate::registry::{Attachment, ObservedCount};
use crate::scope::OpenScopes;
use crate::tags::TagKind;
use crate::thread::context;
use crate::weights::{Identity, WeightFinder, WeightIndex};

/// A counter's names, and what finds the tensors that have them.
type NamedWeights = (Arc<WeightNames>, Arc<WeightIndex>);

/// Settings and names, from which any number of counts can start.
#[derive(Clone, Default)]
pub struct Counter {
    settings: Arc<Settings>,
    sources: Vec<Arc<NameSource<Identity>>>,
    /// Worked out at the first start.
    named_weights: OnceLock<Result<Option<NamedWeights>, NameClash>>,
    /// Set once the operators with a user's formula have kernels.
    has_kernels_for_formulas: OnceLock<()>,
}

impl Counter {
    /// Those that its counts get.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Changes the settings of the counts that start from now on.
    pub fn settings_mut(&mut self) -> &mut Settings {
        self.has_kernels_for_formulas.take();
        Arc::make_mut(&mut self.settings)
    }

    /// Names rows after more weights.
    pub fn add_names(&mut self, source: NameSource<Identity>) {
        self.named_weights.take();
        self.sources.push(Arc::new(source));
    }

    /// Starts counting this thread, and the threads that libtorch runs for it.
    ///
    /// # Errors
    /// Two weights have the same path, or a formula names no operator.
    pub fn start(&self, at: Location) -> Result<RunningCount, Error> {
        let (names, index) = self.named_weights()?.unzip();
        self.observe_operators()?;
        let now = context();
        let finder =
            names.clone().zip(index.clone()).map(|(names, index)| WeightFinder::new(names, index, now.next_node));
        let count = Count::new(self.settings.clone(), names, now, at);
        OpenScopes::now().iter().for_each(|(name, at)| count.open_scope(name, at, now));
        let observed = Arc::new(ObservedCount::new(count, finder));
        let attachment = Attachment::new(&observed);
        index.iter().filter(|_| self.settings.memory).for_each(|index| index.show_gradients());
        Ok(RunningCount { attachment, observed })
    }

    fn named_weights(&self) -> Result<Option<NamedWeights>, Error> {
        let joined = self.named_weights.get_or_init(|| {
            let joined = WeightNames::join(&self.sources, Identity::address)?;
            Ok(joined.map(|(names, identities)| (Arc::new(names), Arc::new(WeightIndex::new(identities)))))
        });
        joined.clone().map_err(|NameClash { path, first, second }| build::duplicate_path_error(path, first, second))
    }

    fn observe_operators(&self) -> Result<(), Error> {
        let operators = operators().map_err(build::libtorch_error)?;
        if self.has_kernels_for_formulas.get().is_none() {
            self.settings
                .with_user_formulas(&operators)?
                .into_iter()
                .try_for_each(observe_for_user_formulas)
                .map_err(build::libtorch_error)?;
            self.has_kernels_for_formulas.get_or_init(|| ());
        }
        Ok(())
    }
}

/// A count that sees the thread which started it. Dropping it stops the count.
pub struct RunningCount {
    attachment: Attachment,
    observed: Arc<ObservedCount>,
}

impl RunningCount {
    /// A reference that any thread may keep, and that does not keep the count running.
    pub fn handle(&self) -> CountHandle {
        CountHandle { id: self.observed.id, observed: Arc::downgrade(&self.observed) }
    }

    /// Stops counting, and gives the report.
    ///
    /// # Errors
    /// Those of [`Count::finish`].
    pub fn finish(self) -> Result<Report, Error> {
        drop(self.attachment);
        let ObservedCount { count, weights, storages, clock, .. } = &*self.observed;
        if count.settings().time {
            count.leave_out_time(clock.time_paused());
        }
        storages.iter().for_each(|storages| count.record_storage_changes(storages.lock().poll()));
        weights.iter().for_each(|finder| count.record_sign_of_use(finder.finish()));
        let parameters = weights.as_deref().map(WeightFinder::parameters).unwrap_or_default();
        let _isolation = self.observed.isolation_for_user_code();
        count.finish(parameters)
    }
}

/// See [`RunningCount::handle`].
#[derive(Clone, Debug)]
pub struct CountHandle {
    id: u64,
    pub(crate) observed: Weak<ObservedCount>,
}

impl CountHandle {
    /// False once the count has been finished or dropped.
    pub fn is_running(&self) -> bool {
        self.observed.strong_count() > 0
    }

    /// Whether the count sees the calling thread.
    pub fn sees_this_thread(&self) -> bool {
        TagKind::Count.is_on_this_thread(self.id)
    }

    /// Whether some thread is in an [`Exclusion`](crate::Exclusion) from the count.
    pub fn is_paused(&self) -> bool {
        self.observed.upgrade().is_some_and(|observed| observed.clock.is_paused())
    }

    /// Runs `work` unseen by this count, which must see the calling thread. Other counts see it.
    pub fn unseen<T>(&self, work: impl FnOnce() -> T) -> T {
        TagKind::Count.without(self.id, work)
    }

    /// The count's ids for those of the storages at these addresses that it has met.
    pub fn storage_ids(&self, addresses: &[usize]) -> Vec<StorageId> {
        self.observed
            .upgrade()
            .and_then(|observed| Some(observed.storages.as_ref()?.lock().ids_of(addresses)))
            .unwrap_or_default()
    }

    /// Gives `work` the count, unless it has ended.
    pub fn with<T>(&self, work: impl FnOnce(&Count) -> T) -> Option<T> {
        self.observed.upgrade().map(|observed| work(&observed.count))
    }
}
