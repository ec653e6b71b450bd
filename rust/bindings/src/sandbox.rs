//! What a caller must know of a sandbox before the run is sent.

use std::os::fd::IntoRawFd;
use std::path::PathBuf;

use pyo3::prelude::*;
use runward_core::client::{environment, parse};
use runward_core::sandbox::Layout;

use crate::detached;

#[pyclass(frozen)]
pub struct Sandbox(Layout);

#[pymethods]
impl Sandbox {
    #[new]
    fn new(py: Python, home: PathBuf, spec: &str) -> PyResult<Self> {
        let environment = environment();
        detached(py, || Layout::of(&parse(spec)?, &environment, &home)).map(Self)
    }

    fn open_readable(&self, py: Python, path: PathBuf) -> PyResult<i32> {
        Ok(py.detach(|| self.0.open_readable(&path))?.into_raw_fd())
    }
}
