//! What a caller must know of a sandbox before the run is sent.

use std::ffi::OsString;
use std::os::fd::IntoRawFd;
use std::path::PathBuf;

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use runward_core::client::{environment, parse};
use runward_core::sandbox::{Layout, variables};
use runward_core::spec::RunSpec;

use crate::{detached, gil};

#[pyfunction]
pub fn credential_stores_at(path: PathBuf) -> Vec<OsString> {
    let stores = runward_core::sandbox::credential_stores_at(&path, &environment());
    stores.into_iter().map(PathBuf::into_os_string).collect()
}

#[pyfunction]
pub fn is_protected(path: PathBuf) -> bool {
    runward_core::sandbox::is_protected_anywhere(&path, &environment())
}

#[pyclass(frozen)]
pub struct Sandbox {
    spec: RunSpec,
    layout: Layout,
}

#[pymethods]
impl Sandbox {
    #[new]
    fn new(py: Python, home: PathBuf, spec: &str) -> PyResult<Self> {
        let environment = environment();
        detached(py, || {
            let spec = parse(spec)?;
            Ok(Self { layout: Layout::of(&spec, &environment, &home)?, spec })
        })
    }

    /// Whether the run would inherit this variable.
    fn passes(&self, name: OsString) -> bool {
        variables::passes(&self.spec, name.as_encoded_bytes())
    }

    fn open_readable(&self, py: Python, path: PathBuf) -> PyResult<i32> {
        let opened = gil::released(py, || self.layout.open_readable(&path)).map_err(|cause| {
            let number = cause.raw_os_error().unwrap_or_default();
            PyOSError::new_err((number, cause.to_string()))
        });
        Ok(opened?.into_raw_fd())
    }
}
