//! Cursors, patterns and globs, which only the core parses, and digests.

use pyo3::prelude::*;
use runward_core::text;

use crate::{detached, raise};

#[pyclass(frozen)]
pub struct Cursor(text::Cursor);

#[pymethods]
impl Cursor {
    #[new]
    fn new(run_id: Option<&str>, attempt: u32, positions: (u64, u64)) -> Self {
        Self(text::Cursor::new(run_id, attempt, positions.into()))
    }

    #[staticmethod]
    fn parse(py: Python, text: &str) -> PyResult<Self> {
        text.parse().map(Self).map_err(|error| raise(py, &error))
    }

    #[getter]
    fn positions(&self) -> (u64, u64) {
        self.0.positions.into()
    }

    fn is_of(&self, run_id: &str) -> bool {
        self.0.is_of(run_id)
    }

    fn positions_in(&self, py: Python, run_id: &str, attempt: u32) -> PyResult<(u64, u64)> {
        self.0.positions_in(run_id, attempt).map(Into::into).map_err(|error| raise(py, &error))
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

/// Python's `hashlib` loads OpenSSL, which would add milliseconds to most commands.
#[pyfunction]
pub fn sha256(bytes: &[u8]) -> String {
    runward_core::ids::sha256(bytes)
}

#[pyfunction]
pub fn check_globs(py: Python, field: &str, globs: Vec<String>) -> PyResult<()> {
    detached(py, || runward_core::file_watch::check_globs(field, &globs))
}

#[pyfunction]
pub fn pattern_matches(py: Python, pattern: &str, text: &str) -> PyResult<bool> {
    detached(py, || text::is_match(pattern, text))
}
