//! What a caller must know of a sandbox before the run is sent.

use std::ffi::OsString;
use std::io;
use std::os::fd::IntoRawFd;
use std::path::PathBuf;
use std::sync::OnceLock;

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
    environment: Vec<u8>,
    home: PathBuf,
    /// Only a run with a file to read needs it.
    layout: OnceLock<Option<Layout>>,
}

#[pymethods]
impl Sandbox {
    #[new]
    fn new(py: Python, home: PathBuf, spec: &str) -> PyResult<Self> {
        let environment = environment();
        detached(py, || {
            let spec = parse(spec)?;
            Layout::check(&spec, &environment, &home)?;
            Ok(Self { spec, environment, home, layout: OnceLock::new() })
        })
    }

    /// Whether the run would inherit this variable.
    fn passes(&self, name: OsString) -> bool {
        variables::passes(&self.spec, name.as_encoded_bytes())
    }

    fn open_readable(&self, py: Python, path: PathBuf) -> PyResult<i32> {
        let open = || {
            let lay_out = || Layout::of(&self.spec, &self.environment, &self.home).ok();
            let layout = self.layout.get_or_init(lay_out).as_ref();
            layout.ok_or(io::ErrorKind::PermissionDenied)?.open_readable(&path)
        };
        let opened = gil::released(py, open).map_err(|cause| {
            let number = cause.raw_os_error().unwrap_or_default();
            PyOSError::new_err((number, cause.to_string()))
        });
        Ok(opened?.into_raw_fd())
    }
}
