//! Goes through the objects that a module or its arguments hold, to see whether a call has changed any.

use std::hash::Hasher;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PySet, PyString, PyTuple, PyType};
use rustc_hash::FxHasher;

/// A Hugging Face cache has its tensors at depth 4, and an encoder-decoder's at 5.
const MOST_DEPTH: usize = 6;
/// Under one argument or attribute. A cache of 128 layers has about a quarter as many.
const MOST_OBJECTS: usize = 4096;

type Object<'py> = Bound<'py, PyAny>;

/// What a walk needs of Python: mainly the classes that it does not go into.
struct Classes {
    tensor: Py<PyType>,
    module: Py<PyType>,
    generator: Py<PyType>,
    /// Its children are every logger of the process.
    logger: Py<PyType>,
    python_module: Py<PyType>,
    deque: Py<PyType>,
    /// `object`'s own lookup, since a Hugging Face config has a slow one in Python.
    read_attribute: Py<PyAny>,
}

fn classes(py: Python<'_>) -> PyResult<&Classes> {
    static CLASSES: PyOnceLock<Classes> = PyOnceLock::new();
    let class = |package: &str, name: &str| PyResult::Ok(py.import(package)?.getattr(name)?.cast_into()?.unbind());
    CLASSES.get_or_try_init(py, || {
        Ok(Classes {
            tensor: class("torch", "Tensor")?,
            module: class("torch.nn", "Module")?,
            generator: class("torch", "Generator")?,
            logger: class("logging", "Logger")?,
            python_module: class("types", "ModuleType")?,
            deque: class("collections", "deque")?,
            read_attribute: py.get_type::<PyAny>().getattr("__getattribute__")?.unbind(),
        })
    })
}

/// It reads what objects store, and runs none of their properties.
pub struct Walk<'py> {
    classes: &'py Classes,
    hasher: FxHasher,
    objects_left: usize,
    pub has_generator: bool,
    /// `None` unless they are wanted.
    pub tensors: Option<Vec<Object<'py>>>,
}

impl<'py> Walk<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        Ok(Self {
            classes: classes(py)?,
            hasher: FxHasher::default(),
            objects_left: 0,
            has_generator: false,
            tensors: None,
        })
    }

    /// It is the same for two walks that met the same objects in the same order.
    pub fn fingerprint(&self) -> u64 {
        self.hasher.finish()
    }

    pub fn add(&mut self, object: &Object<'py>) {
        self.objects_left = MOST_OBJECTS;
        self.visit(object, 1);
    }

    #[inline(always)]
    fn visit(&mut self, object: &Object<'py>, depth: usize) {
        self.hasher.write_usize(object.as_ptr().addr());
        let is_plain = object.is_none()
            || object.is_exact_instance_of::<PyBool>()
            || object.is_exact_instance_of::<PyInt>()
            || object.is_exact_instance_of::<PyString>()
            || object.is_exact_instance_of::<PyFloat>();
        self.objects_left = self.objects_left.saturating_sub(1);
        if is_plain || depth > MOST_DEPTH || self.objects_left == 0 {
            return;
        }
        self.visit_inside(object, depth);
    }

    #[inline(never)]
    fn visit_inside(&mut self, object: &Object<'py>, depth: usize) {
        if let Ok(dict) = object.cast::<PyDict>() {
            self.visit_values(dict, depth);
        } else if let Ok(list) = object.cast::<PyList>() {
            list.iter().for_each(|item| self.visit(&item, depth + 1));
        } else if let Ok(tuple) = object.cast::<PyTuple>() {
            tuple.iter_borrowed().for_each(|item| self.visit(&item, depth + 1));
        } else if let Ok(set) = object.cast::<PySet>() {
            self.hasher.write_usize(set.len());
        } else if !object.is_instance_of::<PyInt>() && !object.is_instance_of::<PyString>() {
            self.visit_instance(object, depth);
        }
    }

    /// A tuple lends its items. Going through the dict would take a reference to each key and each value.
    fn visit_values(&mut self, dict: &Bound<'py, PyDict>, depth: usize) {
        dict.values().to_tuple().iter_borrowed().for_each(|value| self.visit(&value, depth + 1));
    }

    fn visit_instance(&mut self, object: &Object<'py>, depth: usize) {
        let (py, class, classes) = (object.py(), object.get_type(), self.classes);
        let is_a = |base: &Py<PyType>| class.is(base) || class.is_subclass(base.bind(py)).unwrap_or(false);
        if is_a(&classes.tensor) {
            self.tensors.iter_mut().for_each(|tensors| tensors.push(object.clone()));
        } else if class.is(&classes.generator) {
            self.has_generator = true;
        } else if class.is(&classes.deque) {
            let items = object.try_iter().into_iter().flatten().map_while(Result::ok);
            items.for_each(|item| self.visit(&item, depth + 1));
        } else if !(object.is_instance_of::<PyType>()
            || [&classes.module, &classes.logger, &classes.python_module].into_iter().any(is_a))
        {
            self.visit_attributes(object, &class, depth);
        }
    }

    fn visit_attributes(&mut self, object: &Object<'py>, class: &Bound<'py, PyType>, depth: usize) {
        let (py, read) = (object.py(), self.classes.read_attribute.bind(object.py()));
        if let Ok(attributes) = read.call1((object, intern!(py, "__dict__"))) {
            attributes.cast::<PyDict>().into_iter().for_each(|attributes| self.visit_values(attributes, depth));
        } else if let Ok(Some(slots)) = class.getattr_opt(intern!(py, "__slots__")) {
            let names = slots.try_iter().into_iter().flatten().map_while(Result::ok);
            names.filter_map(|name| read.call1((object, name)).ok()).for_each(|value| self.visit(&value, depth + 1));
        }
    }
}
