//! `runward._native`: the core's client, for Python. Structured values cross as JSON text.
//!
//! Every call that touches the disk or a socket releases the GIL.

mod cluster;
mod gil;
mod jsonc;
mod operations;
mod sandbox;
mod text;

use std::ffi::OsString;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use runward_core::client::{
    Amend, Events, Restart, Start, Stop, Wait, parse, search_path, to_json,
};
use runward_core::ids::Scope;
use runward_core::{Error, Result, client, spec};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::operations::Operation;

/// Raises the `runward.Error` that has the same code.
fn raise(py: Python, error: &Error) -> PyErr {
    let build =
        || py.import("runward._base.errors")?.call_method1("error_from_json", (to_json(error),));
    build().map_or_else(|_| PyException::new_err(error.message.clone()), PyErr::from_value)
}

fn borrow<'call>(descriptor: i32) -> BorrowedFd<'call> {
    // SAFETY: Python keeps it open for the call, and -1 has been filtered out.
    #[allow(unsafe_code)]
    unsafe {
        BorrowedFd::borrow_raw(descriptor)
    }
}

fn detached<T: Send>(py: Python, call: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    gil::released(py, call).map_err(|error| raise(py, &error))
}

/// The process's environment over `defaults`, each `NAME=value` and a NUL. Call with the GIL.
fn environment(defaults: &[u8]) -> Vec<u8> {
    let mut block = client::environment();
    let name = |entry: &[u8]| entry.split(|&byte| byte == b'=').next().map(<[u8]>::to_vec);
    for default in defaults.split_inclusive(|&byte| byte == 0) {
        let kept =
            block.split_inclusive(|&byte| byte == 0).filter(|entry| name(entry) != name(default));
        block = kept.chain([default]).collect::<Vec<_>>().concat();
    }
    block
}

/// What every request about existing work has.
#[derive(Deserialize)]
struct About {
    id: String,
}

#[derive(Deserialize)]
struct Forget {
    id: String,
    attempts: Vec<(u32, u32)>,
}

#[pyclass(frozen)]
struct Client(Arc<client::Client>);

impl Client {
    fn call<T: Send>(
        &self,
        py: Python,
        scope: &str,
        call: impl FnOnce(&client::Client, &Scope) -> Result<T> + Send,
    ) -> PyResult<T> {
        detached(py, || call(&self.0, &Scope::parse(scope)?))
    }

    fn begin<T: client::Operation + 'static>(
        &self,
        py: Python,
        scope: &str,
        new: impl FnOnce(Scope) -> Result<T> + Send,
    ) -> PyResult<Operation> {
        let operation = detached(py, || new(Scope::parse(scope)?))?;
        Ok(Operation::new(&self.0, operation))
    }

    fn json<T: Serialize>(
        &self,
        py: Python,
        scope: &str,
        call: impl FnOnce(&client::Client, &Scope) -> Result<T> + Send,
    ) -> PyResult<String> {
        self.call(py, scope, |client, scope| call(client, scope).map(|value| to_json(&value)))
    }
}

#[pymethods]
impl Client {
    #[new]
    fn new(py: Python, home: PathBuf, executable: PathBuf, force_fallback: bool) -> PyResult<Self> {
        detached(py, || {
            client::Client::new(&home, &executable, force_fallback).map(Arc::new).map(Self)
        })
    }

    fn capabilities(&self) -> String {
        to_json(&self.0.capabilities())
    }

    fn start(
        &self,
        py: Python,
        scope: &str,
        request: &str,
        defaults: &[u8],
        foreground: Vec<i32>,
        input: Option<&[u8]>,
    ) -> PyResult<Operation> {
        let environment = environment(defaults);
        let open: Vec<_> = foreground.into_iter().filter(|&it| it >= 0).map(borrow).collect();
        self.begin(py, scope, |scope| Start::run(scope, parse(request)?, environment, &open, input))
    }

    fn rehearse(
        &self,
        py: Python,
        scope: &str,
        request: &str,
        defaults: &[u8],
    ) -> PyResult<String> {
        let environment = environment(defaults);
        self.json(py, scope, |client, scope| client.rehearse(scope, &parse(request)?, &environment))
    }

    fn start_batch(
        &self,
        py: Python,
        scope: &str,
        request: String,
        defaults: &[u8],
        task_file: Option<i32>,
    ) -> PyResult<Operation> {
        let environment = environment(defaults);
        let tasks = task_file.filter(|&it| it >= 0).map(|it| borrow(it).try_clone_to_owned());
        let tasks = tasks.transpose()?.map(Into::into);
        self.begin(py, scope, |scope| Ok(Start::batch(scope, request, environment, tasks)))
    }

    fn retry(
        &self,
        py: Python,
        scope: &str,
        request: &str,
        defaults: &[u8],
    ) -> PyResult<Operation> {
        let environment = environment(defaults);
        self.begin(py, scope, |scope| Start::retry(scope, parse(request)?, environment))
    }

    fn amend(&self, py: Python, scope: &str, request: String) -> PyResult<Operation> {
        self.begin(py, scope, |scope| Ok(Amend::new(scope, request)))
    }

    fn wait(&self, py: Python, scope: &str, request: &str) -> PyResult<Operation> {
        self.begin(py, scope, |scope| Wait::new(scope, parse(request)?))
    }

    fn restart(&self, py: Python, scope: &str, request: &str) -> PyResult<Operation> {
        self.begin(py, scope, |scope| Ok(Restart::new(scope, parse(request)?)))
    }

    fn events(&self, py: Python, scope: &str, request: &str) -> PyResult<Operation> {
        self.begin(py, scope, |scope| Ok(Events::new(scope, parse(request)?)))
    }

    fn stop(&self, py: Python, scope: &str, request: &str) -> PyResult<Operation> {
        self.begin(py, scope, |scope| Ok(Stop::new(scope, parse(request)?)))
    }

    fn drain(&self, py: Python, scope: &str, batch_id: &str) -> PyResult<()> {
        self.call(py, scope, |client, scope| client.drain(scope, batch_id))
    }

    fn status(&self, py: Python, scope: &str, reference: &str) -> PyResult<String> {
        self.json(py, scope, |client, scope| client.status(scope, reference))
    }

    /// Whether a stop with a key is still to be sent.
    fn claim_stop(&self, py: Python, scope: &str, request: &str) -> PyResult<bool> {
        self.call(py, scope, |client, scope| Ok(client.claim_stop(scope, &parse(request)?)?.1))
    }

    fn list(&self, py: Python, scope: &str, query: &str) -> PyResult<String> {
        self.json(py, scope, |client, scope| client.list(scope, &parse(query)?))
    }

    /// The operations of Python's table that are one call, with no more to them than JSON.
    fn carry_out(
        &self,
        py: Python,
        operation: &str,
        scope: &str,
        request: &str,
    ) -> PyResult<String> {
        let id = || parse::<About>(request).map(|about| about.id);
        self.call(py, scope, |client, scope| match operation {
            "tasks" => Ok(to_json(&client.tasks(scope, &id()?, &parse(request)?)?)),
            "forget" => {
                let Forget { id, attempts } = parse(request)?;
                client.forget_tasks(scope, &id, &attempts).map(|()| "{}".to_owned())
            }
            "details" => {
                Ok(json!({"details": client.details(scope, &parse(request)?)?}).to_string())
            }
            "read_lines" => Ok(to_json(&client.read_lines(scope, &id()?, &parse(request)?)?)),
            "processes" => Ok(json!({"processes": client.processes(scope, &id()?)?}).to_string()),
            "reserve_ports" => Ok(to_json(&client.reserve_ports(scope, &parse(request)?)?)),
            "batch_options" => Ok(to_json(&client.batch_options(scope, &id()?)?)),
            "may_have_env_files" => Ok(to_json(&client.may_have_env_files(scope, &id()?)?)),
            "stored_tasks" => {
                let (id, start): (String, u32) = parse(request)?;
                Ok(to_json(&client.stored_tasks(scope, &id, start)?))
            }
            _ => Err(Error::invalid(format!("the core has no operation {operation}"), "")),
        })
    }

    fn read_text(&self, py: Python, scope: &str, reference: &str, query: &str) -> PyResult<String> {
        self.json(py, scope, |client, scope| client.read_text(scope, reference, &parse(query)?))
    }

    fn read_bytes(
        &self,
        py: Python,
        scope: &str,
        reference: &str,
        stderr: bool,
        position: u64,
        len: usize,
    ) -> PyResult<(u64, Py<PyBytes>)> {
        let (start, bytes) = self.call(py, scope, |client, scope| {
            client.read_bytes(scope, reference, stderr.into(), position, len)
        })?;
        Ok((start, PyBytes::new(py, &bytes).unbind()))
    }

    fn read_spool(
        &self,
        py: Python,
        scope: &str,
        reference: &str,
        stderr: bool,
        position: u64,
        len: usize,
    ) -> PyResult<Option<Vec<u8>>> {
        self.call(py, scope, |client, scope| {
            client.read_spool(scope, reference, stderr.into(), position, len)
        })
    }

    fn end_cursor(&self, py: Python, scope: &str, reference: &str) -> PyResult<String> {
        self.call(py, scope, |client, scope| client.end_cursor(scope, reference))
    }

    fn screen(&self, py: Python, scope: &str, reference: &str) -> PyResult<String> {
        self.json(py, scope, |client, scope| client.screen(scope, reference))
    }

    fn send_input(
        &self,
        py: Python,
        scope: &str,
        reference: &str,
        data: &[u8],
        eof: bool,
    ) -> PyResult<usize> {
        self.call(py, scope, |client, scope| client.send_input(scope, reference, data, eof))
    }

    fn send_signal(
        &self,
        py: Python,
        scope: &str,
        reference: &str,
        name: &str,
        pid: Option<i32>,
    ) -> PyResult<()> {
        self.call(py, scope, |client, scope| client.send_signal(scope, reference, name, pid))
    }

    fn resize(
        &self,
        py: Python,
        scope: &str,
        reference: &str,
        rows: u16,
        cols: u16,
    ) -> PyResult<()> {
        self.call(py, scope, |client, scope| client.resize(scope, reference, rows, cols))
    }

    fn max_running(&self, py: Python, scope: &str) -> PyResult<Option<u32>> {
        self.call(py, scope, client::Client::max_running)
    }

    fn set_max_running(&self, py: Python, scope: &str, limit: Option<u32>) -> PyResult<()> {
        self.call(py, scope, |client, scope| client.set_max_running(scope, limit))
    }

    fn workspaces(&self, py: Python) -> PyResult<Vec<String>> {
        detached(py, || self.0.workspaces())
    }

    fn prune(&self, py: Python, policy: &str) -> PyResult<String> {
        detached(py, || Ok(to_json(&self.0.prune(&parse(policy)?)?)))
    }

    fn diagnose(&self, py: Python) -> PyResult<String> {
        detached(py, || Ok(to_json(&self.0.diagnose()?)))
    }

    fn forget_machine(&self, py: Python, id_or_name: &str) -> PyResult<usize> {
        detached(py, || self.0.forget_machine(id_or_name))
    }

    fn close(&self, py: Python) {
        gil::released(py, || self.0.close());
    }
}

/// Where a runner would find `word`, from `directory`.
#[pyfunction]
fn find_program(
    py: Python,
    word: &[u8],
    search_path: &[u8],
    directory: PathBuf,
) -> Option<OsString> {
    gil::released(py, || {
        search_path::programs(word, search_path, &directory).next().map(Into::into)
    })
}

#[pyfunction]
fn plain_words(line: &[u8]) -> Option<Vec<Vec<u8>>> {
    runward_core::plain_words::split(line)
}

#[pyfunction]
fn check_pattern(py: Python, pattern: &str) -> PyResult<()> {
    detached(py, || client::OutputWait::new(pattern, None, None).map(drop))
}

#[pyfunction]
fn check_tasks(py: Python, tasks: &str, scratch: std::path::PathBuf) -> PyResult<()> {
    detached(py, || runward_core::keeper::check_tasks(tasks, &scratch))
}

#[pyfunction]
fn after_fork() {
    gil::after_fork();
    client::after_fork();
}

#[pyfunction]
fn retain_executable(path: PathBuf) {
    client::retain_executable(&path);
}

#[pyfunction]
fn is_supervised() -> bool {
    client::is_supervised()
}

/// Python lacks `os.pidfd_open` where it was built against old kernel headers, as conda's is.
#[pyfunction]
fn open_pidfd(pid: i32) -> std::io::Result<i32> {
    runward_core::open_pidfd(pid).map(IntoRawFd::into_raw_fd)
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    gil::watch_for_exit(module)?;
    module.add_class::<Client>()?;
    module.add_class::<cluster::Store>()?;
    module.add_class::<cluster::Coordinator>()?;
    module.add_class::<cluster::ChunkLog>()?;
    module.add_class::<text::Cursor>()?;
    module.add_function(wrap_pyfunction!(text::pattern_matches, module)?)?;
    module.add_class::<Operation>()?;
    module.add_class::<sandbox::Sandbox>()?;
    module.add_function(wrap_pyfunction!(sandbox::credential_stores_at, module)?)?;
    module.add_function(wrap_pyfunction!(sandbox::is_protected, module)?)?;
    module.add_function(wrap_pyfunction!(check_pattern, module)?)?;
    module.add_function(wrap_pyfunction!(text::check_globs, module)?)?;
    module.add_function(wrap_pyfunction!(text::sha256, module)?)?;
    module.add_function(wrap_pyfunction!(check_tasks, module)?)?;
    module.add_function(wrap_pyfunction!(after_fork, module)?)?;
    module.add_function(wrap_pyfunction!(retain_executable, module)?)?;
    module.add_function(wrap_pyfunction!(is_supervised, module)?)?;
    module.add_function(wrap_pyfunction!(open_pidfd, module)?)?;
    module.add_function(wrap_pyfunction!(find_program, module)?)?;
    module.add_function(wrap_pyfunction!(plain_words, module)?)?;
    module.add_function(wrap_pyfunction!(jsonc::read_jsonc, module)?)?;
    module.add_function(wrap_pyfunction!(jsonc::edit_jsonc, module)?)?;
    module.add("DEFAULT_PATH", search_path::DEFAULT)?;
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("DEFAULTS", spec::defaults().to_string())?;
    module.add("SIGNALS", runward_core::signal_names())?;
    module.add("MAX_TASKS", spec::MAX_TASKS)?;
    module.add("MAX_TERMINAL_CELLS", spec::MAX_TERMINAL_CELLS)?;
    module.add("MAX_LABEL_CHARS", runward_core::ids::MAX_LABEL_CHARS)?;
    module.add("MAX_NAME_CHARS", runward_core::ids::MAX_NAME_CHARS)?;
    module.add("MAX_PATTERN_CHARS", runward_core::text::MAX_PATTERN_CHARS)
}
