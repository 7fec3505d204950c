//! The places at which a count has seen modules and scopes run.
//!
//! Most counts meet the same sites as the last one, in the same order. They take those over, and spell no path again.

use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHashMap;
use smol_str::{SmolStr, format_smolstr};
use tch_flops_core::path_parts;

use crate::modules::ModuleId;

/// A position in the tree. A site is a module or a scope, as it is reached through one chain of callers.
pub type SiteId = usize;
pub const ROOT: SiteId = 0;

/// Between a name and its site's id, where two sites would have had one path. No module's name has it.
const SITE_MARK: char = '\0';

/// The path that a user sees.
pub fn without_site_marks(path: &str) -> String {
    path.split('.').filter_map(|name| name.split(SITE_MARK).next()).collect::<Vec<_>>().join(".")
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Callee {
    Root,
    Module(ModuleId),
    Scope(SmolStr),
}

/// A caller, and what it calls.
pub type SiteKey = (SiteId, Callee);

pub struct Site {
    key: SiteKey,
    /// What [`Modules::structure`](crate::modules::Modules::structure) gave when it was named.
    structure: u64,
    /// What it adds to its caller's path. A model's own call adds nothing.
    pub name: SmolStr,
    pub path: Arc<str>,
    /// The module within which the modules that it calls are named.
    pub namespace: Option<ModuleId>,
    pub has_run_compiled: bool,
}

impl Site {
    pub fn caller(&self) -> SiteId {
        self.key.0
    }

    pub fn module(&self) -> Option<ModuleId> {
        if let Callee::Module(id) = self.key.1 { Some(id) } else { None }
    }
}

#[derive(Default)]
struct Tables {
    sites: Vec<Site>,
    by_key: FxHashMap<SiteKey, SiteId>,
    /// The innermost site with each path.
    by_path: FxHashMap<Arc<str>, SiteId>,
    /// Whether a child that is called alone gets another row than when its parent calls it. PyTorch's keys need that.
    keeps_callers_apart: bool,
}

/// Those of the count that was dropped last.
static LAST: Mutex<Option<Tables>> = Mutex::new(None);

/// One count's sites. It derefs to those that the count has met.
pub struct Sites {
    tables: Tables,
    /// How many this count has met. The rest are an earlier count's.
    met: usize,
}

impl Sites {
    /// `model` is the root's namespace.
    pub fn new(model: Option<ModuleId>, keeps_callers_apart: bool) -> Self {
        let is_alike =
            |last: &Tables| last.keeps_callers_apart == keeps_callers_apart && last.sites[ROOT].namespace == model;
        let last = LAST.lock().unwrap_or_else(PoisonError::into_inner).take().filter(is_alike);
        let mut sites = Self { tables: last.unwrap_or(Tables { keeps_callers_apart, ..Tables::default() }), met: 0 };
        let key = (ROOT, Callee::Root);
        if sites.find(&key, 0).is_none() {
            sites.add(key, 0, "", model);
        }
        sites
    }

    /// The site that this count has met, or that the last one met next among modules of that `structure`.
    #[inline]
    pub fn find(&mut self, key: &SiteKey, structure: u64) -> Option<SiteId> {
        match self.tables.sites.get_mut(self.met) {
            Some(next) if next.key == *key && next.structure == structure => {
                next.has_run_compiled = false;
                self.met += 1;
                Some(self.met - 1)
            }
            _ => self.tables.by_key.get(key).copied().filter(|&id| id < self.met),
        }
    }

    pub fn add(&mut self, key: SiteKey, structure: u64, name: &str, namespace: Option<ModuleId>) -> SiteId {
        self.forget_unmet();
        let (Tables { sites, by_key, by_path, keeps_callers_apart }, id) = (&mut self.tables, self.met);
        let mut path = sites.get(key.0).map(|caller| caller.path.to_string()).unwrap_or_default();
        path_parts(name).for_each(|part| path.extend([if path.is_empty() { "" } else { "." }, part]));
        let mut own_name = SmolStr::new(name);
        if *keeps_callers_apart && !name.is_empty() && by_path.contains_key(&*path) {
            own_name = format_smolstr!("{name}{SITE_MARK}{id}");
            path.push_str(&own_name[name.len()..]);
        }
        let path = Arc::<str>::from(path);
        by_path.insert(path.clone(), id);
        by_key.insert(key.clone(), id);
        sites.push(Site { key, structure, name: own_name, path, namespace, has_run_compiled: false });
        self.met += 1;
        id
    }

    /// The innermost site with that path, or else the root.
    pub fn at_path(&mut self, path: &str) -> SiteId {
        if self.tables.by_path.get(path).is_some_and(|&id| id >= self.met) {
            self.forget_unmet();
        }
        self.tables.by_path.get(path).copied().unwrap_or(ROOT)
    }

    pub fn mark_compiled(&mut self, id: SiteId) {
        self.tables.sites[id].has_run_compiled = true;
    }

    pub fn set_every_namespace(&mut self, namespace: Option<ModuleId>) {
        self.forget_unmet();
        self.tables.sites.iter_mut().for_each(|site| site.namespace = namespace);
    }

    fn forget_unmet(&mut self) {
        let Tables { sites, by_key, by_path, .. } = &mut self.tables;
        if self.met < sites.len() {
            sites.truncate(self.met);
            by_key.retain(|_, id| *id < self.met);
            *by_path = sites.iter().zip(0..).map(|(site, id)| (site.path.clone(), id)).collect();
        }
    }
}

impl Deref for Sites {
    type Target = [Site];

    fn deref(&self) -> &[Site] {
        &self.tables.sites[..self.met]
    }
}

impl Drop for Sites {
    fn drop(&mut self) {
        *LAST.lock().unwrap_or_else(PoisonError::into_inner) = Some(std::mem::take(&mut self.tables));
    }
}
