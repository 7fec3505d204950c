//! The modules that a count has met, and which of them owns which. None is kept alive.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::sync::{Mutex, PoisonError};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyWeakrefReference};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet, FxHasher};
use smallvec::SmallVec;
use smol_str::SmolStr;
use tch_flops_core::weight_hash;
use tch_flops_report::{Parameters, build};

/// A position among the modules. An owner that was met first has the lower one.
pub type ModuleId = usize;

/// Tables start with room for a small model, for which growing them would be a cost that shows.
const FEW_MODULES: usize = 100;

struct Module {
    object: Py<PyWeakrefReference>,
    /// The name of its class, if no owner had been met before it.
    class: Option<String>,
    /// Each module that has this one as a child, with the child's name there. The first gives its full name.
    owners: SmallVec<[(ModuleId, SmolStr); 1]>,
    /// Its own, when it was met. `None` for a lazy module, which has no sizes before it has run.
    parameters: Option<Parameters>,
}

pub struct Modules {
    modules: Vec<Module>,
    by_address: FxHashMap<usize, ModuleId>,
    /// The latest module of each class that had no owner and no child, such as a loss that `forward` makes.
    loners: FxHashMap<String, ModuleId>,
    /// The addresses of the parameters that have been counted, so that a tied one counts once.
    counted_parameters: FxHashSet<usize>,
    /// Has hashed the class of each outermost module, and the name of each module in each of its owners.
    structure: FxHasher,
}

/// Python gives out a module's weak reference again while that is alive. So keeping these spares the next count an
/// object for each module.
impl Drop for Modules {
    fn drop(&mut self) {
        static LAST: Mutex<Vec<Module>> = Mutex::new(Vec::new());
        std::mem::swap(&mut *LAST.lock().unwrap_or_else(PoisonError::into_inner), &mut self.modules);
    }
}

impl Modules {
    pub fn new() -> Self {
        Self {
            modules: Vec::with_capacity(FEW_MODULES),
            by_address: FxHashMap::with_capacity_and_hasher(FEW_MODULES, FxBuildHasher),
            loners: FxHashMap::default(),
            counted_parameters: FxHashSet::with_capacity_and_hasher(FEW_MODULES, FxBuildHasher),
            structure: FxHasher::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.modules.len()
    }

    /// A hash of all that the modules' names depend on.
    #[inline]
    pub fn structure(&self) -> u64 {
        self.structure.finish()
    }

    /// A dead module's address may have gone to a new one, which is then not known.
    #[inline]
    pub fn known(&self, object: &Bound<'_, PyAny>) -> Option<ModuleId> {
        let id = *self.by_address.get(&object.as_ptr().addr())?;
        self.object(object.py(), id).is_some_and(|known| known.is(object)).then_some(id)
    }

    /// Adds a module and all that it owns, in the order of `named_modules`.
    pub fn add(&mut self, object: &Bound<'_, PyAny>) -> PyResult<ModuleId> {
        let (class, own_children) = (object.get_type().name()?.to_string(), children(object)?);
        let root = if own_children.is_empty() { self.add_loner(object, &class)? } else { self.add_one(object)? };
        (root, &class).hash(&mut self.structure);
        self.modules[root].class = Some(class);
        // The next to read is on top.
        let mut unread = Vec::with_capacity(FEW_MODULES);
        unread.extend(own_children.into_iter().rev().map(|(name, child)| (root, name, child)));
        while let Some((owner, name, child)) = unread.pop() {
            let id = match self.known(&child) {
                Some(id) => id,
                None => {
                    let (id, first_new) = (self.add_one(&child)?, unread.len());
                    each_child(&child, |name, grandchild| unread.push((id, name, grandchild)))?;
                    unread[first_new..].reverse();
                    id
                }
            };
            (id, owner, &name).hash(&mut self.structure);
            self.modules[id].owners.push((owner, name));
        }
        Ok(root)
    }

    /// Adds the children that a module has been given since it was added.
    pub fn add_new_children(&mut self, py: Python<'_>, owner: ModuleId) -> PyResult<()> {
        let Some(object) = self.object(py, owner) else { return Ok(()) };
        for (name, child) in children(&object)? {
            if self.known(&child).is_none() {
                let id = self.add(&child)?;
                (id, owner, &name).hash(&mut self.structure);
                self.modules[id].owners.insert(0, (owner, name));
            }
        }
        Ok(())
    }

    /// It takes the place of a dead one of its class, so that a count does not grow with each step.
    fn add_loner(&mut self, object: &Bound<'_, PyAny>, class: &str) -> PyResult<ModuleId> {
        let is_vacant = |&id: &ModuleId| self.object(object.py(), id).is_none() && self.modules[id].owners.is_empty();
        let Some(id) = self.loners.get(class).copied().filter(is_vacant) else {
            let id = self.add_one(object)?;
            self.loners.insert(class.into(), id);
            return Ok(id);
        };
        self.modules[id].object = PyWeakrefReference::new(object)?.unbind();
        self.by_address.insert(object.as_ptr().addr(), id);
        Ok(id)
    }

    fn add_one(&mut self, object: &Bound<'_, PyAny>) -> PyResult<ModuleId> {
        let (reference, parameters) = (PyWeakrefReference::new(object)?.unbind(), self.new_parameters(object)?);
        self.modules.push(Module { object: reference, class: None, owners: SmallVec::new(), parameters });
        self.by_address.insert(object.as_ptr().addr(), self.modules.len() - 1);
        Ok(self.modules.len() - 1)
    }

    /// Those of a module's own that no earlier module has. `None` if one has no size yet.
    fn new_parameters(&mut self, module: &Bound<'_, PyAny>) -> PyResult<Option<Parameters>> {
        let py = module.py();
        let mut own = SmallVec::<[_; 2]>::new();
        for parameter in own_parameters(module)? {
            let Ok(elements) = parameter.call_method0(intern!(py, "numel")) else { return Ok(None) };
            let is_trainable = parameter.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
            own.push((parameter.as_ptr().addr(), build::parameters(elements.extract().unwrap_or(0), is_trainable)));
        }
        let mut sum = Parameters::default();
        own.into_iter().filter(|&(address, _)| self.counted_parameters.insert(address)).for_each(|(_, new)| sum += new);
        Ok(Some(sum))
    }

    /// Whether it is a container that `modules[:2]` has just made, of another container's children.
    pub fn is_a_slice(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        let is_owned =
            |(_, child): &(_, Bound<'_, PyAny>)| self.known(child).is_some_and(|id| self.first_owner(id).is_some());
        Ok(object.hasattr("__getitem__")?
            && children(object).map(|children| !children.is_empty() && children.iter().all(is_owned))?)
    }

    pub fn object<'py>(&self, py: Python<'py>, id: ModuleId) -> Option<Bound<'py, PyAny>> {
        self.modules[id].object.bind(py).upgrade()
    }

    /// The owner that gives a module its full name, and the module's name there.
    pub fn first_owner(&self, id: ModuleId) -> Option<(ModuleId, &str)> {
        self.modules[id].owners.first().map(|(owner, name)| (*owner, name.as_str()))
    }

    /// A module and its first owners, outwards. A module that owns one of its own owners does not make this endless.
    pub fn lineage(&self, id: ModuleId) -> SmallVec<[ModuleId; 8]> {
        let mut lineage = SmallVec::from_elem(id, 1);
        while let Some((owner, _)) =
            self.first_owner(lineage[lineage.len() - 1]).filter(|(owner, _)| !lineage.contains(owner))
        {
            lineage.push(owner);
        }
        lineage
    }

    /// The shortest dotted name by which `owner` reaches `module`. It is empty if they are the same.
    pub fn name_within(&self, owner: ModuleId, module: ModuleId) -> Option<SmolStr> {
        if let Some((_, name)) = self.first_owner(module).filter(|&(first, _)| first == owner) {
            return Some(name.into());
        }
        let (mut unread, mut seen) = (VecDeque::from([(module, String::new())]), FxHashSet::default());
        while let Some((id, name)) = unread.pop_front() {
            if id == owner {
                return Some(name.into());
            }
            let new_owners = self.modules[id].owners.iter().filter(|(owner, _)| seen.insert(*owner));
            unread.extend(new_owners.map(|(owner, own_name)| (*owner, joined(own_name, &name))));
        }
        None
    }

    /// The class of a module's outermost owner, and then its name there. This is PyTorch's name for it.
    pub fn full_name(&self, id: ModuleId) -> String {
        let lineage = self.lineage(id);
        let class = self.modules[lineage[lineage.len() - 1]].class.clone();
        let names = lineage.iter().rev().skip(1).filter_map(|&id| self.first_owner(id));
        names.fold(class.unwrap_or_else(|| "Module".into()), |path, (_, name)| joined(&path, name))
    }

    /// A hash of each module's dotted name, which is the same in every process. A wrapper that was met later is no part of it.
    pub fn name_hashes(&self) -> Vec<u64> {
        let mut hashes = Vec::<u64>::with_capacity(self.len());
        for id in 0..self.len() {
            let within_owner = |(owner, name)| Some(weight_hash(name, &[*hashes.get::<ModuleId>(owner)? as i64]));
            hashes.push(self.first_owner(id).and_then(within_owner).unwrap_or(0));
        }
        hashes
    }

    pub fn parameter_objects<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let mut objects = Vec::new();
        for module in (0..self.len()).filter_map(|id| self.object(py, id)) {
            objects.extend(own_parameters(&module)?);
        }
        Ok(objects)
    }

    /// Each module's own parameters. A tied one counts once, in the first module that has it.
    pub fn parameters(&mut self, py: Python<'_>) -> PyResult<Vec<Parameters>> {
        let ids = 0..self.len();
        let of_module = |id: ModuleId| match self.modules[id].parameters {
            Some(known) => Ok(known),
            None => {
                self.object(py, id).map_or(Ok(None), |lazy| self.new_parameters(&lazy)).map(Option::unwrap_or_default)
            }
        };
        ids.map(of_module).collect()
    }
}

pub fn joined(path: &str, name: &str) -> String {
    if path.is_empty() || name.is_empty() { [path, name].concat() } else { [path, name].join(".") }
}

/// The first of `module.parameters()`, without the generators that would be a tenth of what a small count costs.
#[pyfunction]
pub fn first_parameter<'py>(module: Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let (mut unread, mut seen) = (vec![module], FxHashSet::default());
    while let Some(module) = unread.pop() {
        if let Some(parameter) = own_parameters(&module)?.into_iter().next() {
            return Ok(Some(parameter));
        }
        let new_children = children(&module)?.into_iter().filter(|(_, child)| seen.insert(child.as_ptr().addr()));
        unread.extend(new_children.map(|(_, child)| child).rev());
    }
    Ok(None)
}

fn each_child<'py>(module: &Bound<'py, PyAny>, mut visit: impl FnMut(SmolStr, Bound<'py, PyAny>)) -> PyResult<()> {
    each_entry(module, intern!(module.py(), "_modules"), |name, child| {
        visit(name.str()?.to_string_lossy().into(), child);
        Ok(())
    })
}

fn children<'py>(module: &Bound<'py, PyAny>) -> PyResult<Vec<(SmolStr, Bound<'py, PyAny>)>> {
    let mut children = Vec::new();
    each_child(module, |name, child| children.push((name, child)))?;
    Ok(children)
}

fn own_parameters<'py>(module: &Bound<'py, PyAny>) -> PyResult<SmallVec<[Bound<'py, PyAny>; 2]>> {
    let mut parameters = SmallVec::new();
    each_entry(module, intern!(module.py(), "_parameters"), |_, parameter| {
        parameters.push(parameter);
        Ok(())
    })?;
    Ok(parameters)
}

/// Visits the entries that are not `None` in one of a module's tables. TorchScript's tables are no `dict`s.
fn each_entry<'py>(
    module: &Bound<'py, PyAny>,
    table: &Bound<'py, PyString>,
    mut visit: impl FnMut(Bound<'py, PyAny>, Bound<'py, PyAny>) -> PyResult<()>,
) -> PyResult<()> {
    let table = module.getattr(table)?;
    let mut unless_none =
        |(name, value): (_, Bound<'py, PyAny>)| if value.is_none() { Ok(()) } else { visit(name, value) };
    match table.cast_exact::<PyDict>() {
        Ok(table) if table.is_empty() => Ok(()),
        Ok(table) => table.iter().try_for_each(unless_none),
        Err(_) => table.call_method0("items")?.try_iter()?.try_for_each(|pair| unless_none(pair?.extract()?)),
    }
}
