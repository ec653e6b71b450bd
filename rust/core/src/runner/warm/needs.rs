//! What a task needs of a template, and whether a given template meets that.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::path::PathBuf;

/// Variables that the interpreter, the C library or a numerical library reads as it is loaded.
/// Those that Python code reads during the imports are noted by the template.
const READ_AT_START: &[&str] = &["HOME", "LANG", "LANGUAGE", "LOCPATH", "PATH", "TZ", "TZDIR"];
const PREFIXES_READ_AT_START: &[&str] = &[
    "__PYVENV",
    "ARROW_",
    "BLIS_",
    "COVERAGE_",
    "GLIBC_",
    "GOMP_",
    "GOTO_",
    "KMP_",
    "LC_",
    "LD_",
    "MALLOC_",
    "MKL_",
    "NPY_",
    "OMP_",
    "OPENBLAS_",
    "OPENSSL_",
    "PYENV_",
    "PYTHON",
    "TORCH_",
];

/// What cannot be changed once an interpreter has started, apart from its variables.
#[derive(Clone, PartialEq)]
pub struct Interpreter {
    pub program: PathBuf,
    /// Its `argv[0]`, and then its flags.
    pub words: Vec<Vec<u8>>,
    /// The number of the confinement that it is under.
    pub confinement: Option<u64>,
    pub max_file_bytes: Option<u64>,
    pub max_stack_bytes: Option<u64>,
}

pub struct Needs {
    pub interpreter: Interpreter,
    pub directory: PathBuf,
    /// Where Python looks first for modules.
    pub first_directory: PathBuf,
    pub scratch: Option<PathBuf>,
    /// In a sandbox: the parent of that directory, as the sandbox's variables spell it.
    pub scratch_parent: Option<PathBuf>,
    /// The task's whole environment.
    pub environment: Vec<CString>,
}

/// What one template was started with.
#[derive(Clone, PartialEq)]
pub struct Terms {
    pub interpreter: Interpreter,
    /// Its variables, except those that follow the task's directory.
    pub fixed: HashSet<CString>,
    /// Present if the interpreter, its path or the imports depend on the task's directory.
    pub directory: Option<PathBuf>,
    /// Present if a module was imported from there.
    pub first_directory: Option<PathBuf>,
}

pub fn name_of(entry: &CStr) -> &[u8] {
    entry.to_bytes().split(|&byte| byte == b'=').next().unwrap_or_default()
}

/// The names of the variables that a task cannot add after the fork.
#[derive(Default)]
pub struct EarlyVariables(HashSet<Vec<u8>>);

impl EarlyVariables {
    /// `names` are separated by `=`. The name `*` stands for every variable.
    pub fn learn(&mut self, names: &[u8]) {
        self.0.extend(names.split(|&byte| byte == b'=').map(<[u8]>::to_vec));
    }

    fn has(&self, entry: &CStr) -> bool {
        let name = name_of(entry);
        self.0.contains(name)
            || self.0.contains(&b"*"[..])
            || READ_AT_START.iter().any(|known| known.as_bytes() == name)
            || PREFIXES_READ_AT_START.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
    }
}

impl Needs {
    /// `PWD`, and in a scratch directory `TMPDIR` and the caches, differ for every task.
    fn follows_directory(&self, entry: &CStr) -> bool {
        let scratch = self.scratch_parent.as_ref().map(|path| path.as_os_str().as_encoded_bytes());
        let value = entry.to_bytes().get(name_of(entry).len() + 1..).unwrap_or_default();
        // The path may come after a flag, as it does in `MAVEN_OPTS`.
        name_of(entry) == b"PWD"
            || scratch.is_some_and(|it| memchr::memmem::find(value, it).is_some())
    }

    /// The terms of a template for this task. A task's `own` variables are left out where they
    /// can be, so that the template serves other tasks too and shows them nothing of this one.
    pub fn terms(&self, early: &EarlyVariables, is_own: impl Fn(&CStr) -> bool) -> Terms {
        let is_fixed = |entry: &&CString| {
            !self.follows_directory(entry) && (!is_own(entry) || early.has(entry))
        };
        Terms {
            interpreter: self.interpreter.clone(),
            fixed: self.environment.iter().filter(is_fixed).cloned().collect(),
            directory: self.starts_by_directory().then(|| self.directory.clone()),
            first_directory: None,
        }
    }

    /// The environment that a template is started with.
    pub fn environment_under(&self, terms: &Terms) -> Vec<&CStr> {
        let is_given =
            |entry: &&CString| terms.fixed.contains(*entry) || self.follows_directory(entry);
        self.environment.iter().filter(is_given).map(CString::as_c_str).collect()
    }

    /// The variables that the task sets after the fork.
    pub fn additions_to<'a>(&'a self, terms: &'a Terms) -> impl Iterator<Item = &'a CString> {
        self.environment.iter().filter(|entry| !terms.fixed.contains(*entry))
    }

    /// A template may have no variable that the task lacks, since its memory would still show it.
    pub fn are_met_by(&self, terms: &Terms, early: &EarlyVariables) -> bool {
        let is_bound_elsewhere =
            |bound: &Option<PathBuf>, own| bound.as_ref().is_some_and(|it| it != own);
        if terms.interpreter != self.interpreter
            || is_bound_elsewhere(&terms.directory, &self.directory)
            || is_bound_elsewhere(&terms.first_directory, &self.first_directory)
        {
            return false;
        }

        let additions: Vec<_> = self.additions_to(terms).collect();
        self.environment.len() - additions.len() >= terms.fixed.len()
            && additions.iter().all(|entry| self.follows_directory(entry) || !early.has(entry))
    }

    /// A relative `PYTHONPATH` is resolved at the start, and a version manager's script chooses an
    /// interpreter by the directory. In a scratch directory such a script finds nothing to go by.
    fn starts_by_directory(&self) -> bool {
        use std::io::Read;

        let mut search_paths = self.environment.iter().filter_map(|entry| {
            entry.to_bytes().strip_prefix(b"PYTHONPATH=").filter(|value| !value.is_empty())
        });
        let is_relative = |part: &[u8]| !part.starts_with(b"/");
        let mut magic = [0; 2];
        let read =
            std::fs::File::open(&self.interpreter.program).and_then(|mut it| it.read(&mut magic));
        search_paths.any(|value| value.split(|&byte| byte == b':').any(is_relative))
            || self.scratch.is_none() && read.is_ok() && magic == *b"#!"
    }
}
