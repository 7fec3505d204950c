//! Names each call of a module after its caller, so that a row holds all that ran inside it.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::FxHashSet;
use smol_str::SmolStr;
use tch_flops_core::weight_hash;
use tch_flops_report::Parameters;

use crate::modules::{ModuleId, Modules, joined};
use crate::sites::{Callee, ROOT, Site, SiteId, Sites};

/// A path, and the parameters of the module there.
type ParametersAt = (Arc<str>, Parameters);

pub struct CallTree {
    modules: Modules,
    model: Option<ModuleId>,
    sites: Sites,
}

impl CallTree {
    pub fn new(model: Option<&Bound<'_, PyAny>>, keeps_callers_apart: bool) -> PyResult<Self> {
        let mut modules = Modules::new();
        let model = model.map(|model| modules.add(model)).transpose()?;
        Ok(Self { modules, model, sites: Sites::new(model, keeps_callers_apart) })
    }

    /// Goes on as if the count had started with this model, unless a module has already been given its row.
    pub fn set_model(&mut self, model: &Bound<'_, PyAny>) -> PyResult<()> {
        if self.sites.iter().all(|site| site.module().is_none()) {
            self.modules = Modules::new();
            self.model = Some(self.modules.add(model)?);
            self.sites.set_every_namespace(self.model);
        }
        Ok(())
    }

    pub fn site(&self, id: SiteId) -> &Site {
        &self.sites[id]
    }

    pub fn knows(&self, module: &Bound<'_, PyAny>) -> bool {
        self.modules.known(module).is_some()
    }

    pub fn at_path(&mut self, path: &str) -> SiteId {
        self.sites.at_path(path)
    }

    pub fn mark_compiled(&mut self, id: SiteId) {
        self.sites.mark_compiled(id);
    }

    pub fn scope(&mut self, caller: SiteId, name: &str) -> SiteId {
        let (key, structure) = ((caller, Callee::Scope(name.into())), self.modules.structure());
        let namespace = self.sites[caller].namespace;
        self.sites.find(&key, structure).unwrap_or_else(|| self.sites.add(key, structure, name, namespace))
    }

    /// The site of a module's call. `None` for a module that a compiler or a slice made, which has no row.
    #[inline]
    pub fn module(&mut self, caller: SiteId, object: &Bound<'_, PyAny>, is_backward: bool) -> PyResult<Option<SiteId>> {
        let id = match self.modules.known(object) {
            Some(id) => Some(id),
            None => self.meet(caller, object, is_backward)?,
        };
        Ok(id.map(|id| {
            let known = self.sites.find(&(caller, Callee::Module(id)), self.modules.structure());
            known.unwrap_or_else(|| self.add_site(caller, id))
        }))
    }

    /// For a module that is not known yet.
    #[cold]
    fn meet(&mut self, caller: SiteId, object: &Bound<'_, PyAny>, is_backward: bool) -> PyResult<Option<ModuleId>> {
        let (py, namespace) = (object.py(), self.sites[caller].namespace);
        if let Some(namespace) = namespace {
            self.modules.add_new_children(py, namespace)?;
        }
        if let Some(id) = self.modules.known(object) {
            return Ok(Some(id));
        }
        if is_from_a_compiler(object)? {
            // `torch.compile`'s wrapper stands for the module inside it.
            if let Some(inside) = object.getattr_opt(intern!(py, "_orig_mod"))? {
                return self.meet(caller, &inside, is_backward);
            }
            if is_backward || self.is_in_compiled_code(caller) {
                return Ok(None);
            }
        }
        if namespace.is_some() && self.modules.is_a_slice(object)? {
            Ok(None)
        } else {
            self.modules.add(object).map(Some)
        }
    }

    #[cold]
    fn add_site(&mut self, caller: SiteId, id: ModuleId) -> SiteId {
        let namespace = self.sites[caller].namespace;
        // A wrapper such as DDP adds nothing to the names of the model that the user gave.
        let is_a_child = self.modules.first_owner(id).is_some_and(|(owner, _)| Some(owner) == namespace);
        let wraps_the_model = !is_a_child
            && namespace == self.model
            && self.model.is_some_and(|model| self.modules.name_within(id, model).is_some());
        let (name, namespace) =
            if wraps_the_model { (SmolStr::default(), self.model) } else { (self.name_of(id, namespace), Some(id)) };
        self.sites.add((caller, Callee::Module(id)), self.modules.structure(), &name, namespace)
    }

    /// A module's name within the nearest module that owns both it and its caller.
    fn name_of(&self, id: ModuleId, caller: Option<ModuleId>) -> SmolStr {
        let within_owner = |caller| {
            self.modules.name_within(caller, id).or_else(|| {
                self.modules
                    .lineage(caller)
                    .into_iter()
                    .find_map(|owner| self.modules.name_within(owner, id).filter(|name| !name.is_empty()))
            })
        };
        caller.and_then(within_owner).unwrap_or_else(|| self.modules.full_name(id).into())
    }

    /// The name that a plan has for the module that has just been called at a site: that in `named_modules`, or its
    /// full name if no model was given. It is empty for the model itself, and for a module that the model does not own.
    pub fn name_in_model(&self, site: SiteId, object: &Bound<'_, PyAny>) -> Arc<str> {
        let Some(id) = self.modules.known(object) else { return "".into() };
        let lineage = self.modules.lineage(id);
        let inside = match self.model {
            Some(model) => &lineage[..lineage.iter().position(|&owner| owner == model).unwrap_or(0)],
            None if lineage.len() > 1 => return self.modules.full_name(id).into(),
            None => &[],
        };
        let names = || inside.iter().rev().filter_map(|&id| self.modules.first_owner(id)).map(|(_, name)| name);
        let path = &self.sites[site].path;
        if path.split('.').eq(names()) { path.clone() } else { Vec::from_iter(names()).join(".").into() }
    }

    fn is_in_compiled_code(&self, id: SiteId) -> bool {
        self.with_callers(id).any(|site| site.has_run_compiled)
    }

    fn with_callers(&self, id: SiteId) -> impl Iterator<Item = &Site> {
        std::iter::successors(Some(id), |&id| (id != ROOT).then(|| self.sites[id].caller())).map(|id| &self.sites[id])
    }

    /// PyTorch's names for the modules that are running at a site.
    pub fn running_modules(&self, id: SiteId) -> Vec<String> {
        self.with_callers(id).filter_map(|site| Some(self.modules.full_name(site.module()?))).collect()
    }

    /// The outermost paths at which compiled code ran.
    pub fn compiled_paths(&self) -> Vec<Arc<str>> {
        let is_outermost = |id: SiteId| {
            self.sites[id].has_run_compiled && !self.with_callers(id).skip(1).any(|site| site.has_run_compiled)
        };
        let mut seen = FxHashSet::default();
        let paths = (0..self.sites.len()).filter(|&id| is_outermost(id)).map(|id| &self.sites[id].path);
        paths.filter(|&path| seen.insert(path)).cloned().collect()
    }

    /// Each module's parameters, at the path where it first ran, and the key of their weight set.
    pub fn parameters(&mut self, py: Python<'_>) -> PyResult<(Vec<ParametersAt>, u64)> {
        let mut first_paths = vec![None; self.modules.len()];
        for site in self.sites.iter().rev() {
            site.module().into_iter().for_each(|id| first_paths[id] = Some(&site.path));
        }
        if let Some(model) = self.model {
            first_paths[model].get_or_insert(&self.sites[ROOT].path);
        }
        let name_hashes = self.modules.name_hashes();
        let (mut by_path, mut set) = (Vec::with_capacity(self.modules.len()), 0u64);
        for (id, own) in self.modules.parameters(py)?.into_iter().enumerate().filter(|(_, own)| own.total() > 0) {
            set = set.wrapping_add(weight_hash("", &[name_hashes[id] as i64, own.total() as i64]));
            by_path.push((first_paths[id].cloned().unwrap_or_else(|| self.idle_path(id, &first_paths).into()), own));
        }
        Ok((by_path, set))
    }

    pub fn parameter_objects<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.modules.parameter_objects(py)
    }

    /// A module that never ran stands under its nearest owner that did.
    fn idle_path(&self, id: ModuleId, first_paths: &[Option<&Arc<str>>]) -> String {
        let under_owner = |owner: ModuleId| Some(joined(first_paths[owner]?, &self.modules.name_within(owner, id)?));
        self.modules.lineage(id).into_iter().find_map(under_owner).unwrap_or_else(|| self.modules.full_name(id))
    }
}

/// Whether a module's class is one of torch's own graphs or private wrappers.
fn is_from_a_compiler(module: &Bound<'_, PyAny>) -> PyResult<bool> {
    let package = module.get_type().module()?;
    let package = package.to_string_lossy();
    Ok(package.starts_with("torch._") || package.starts_with("torch.fx."))
}
