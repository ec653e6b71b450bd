//! `runward._native`: the core's client, for Python. Structured values cross as JSON text.
//!
//! Every call that touches the disk or a socket releases the GIL.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd};
use std::path::PathBuf;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use runward_core::ids::Scope;
use runward_core::{Error, Result, client, spec};
use serde::{Deserialize, Serialize};

/// Raises the `runward.Error` that has the same code.
fn raise(py: Python, error: &Error) -> PyErr {
    let build = || py.import("runward._errors")?.call_method1("error_from_json", (to_json(error),));
    build().map_or_else(|_| PyException::new_err(error.message.clone()), PyErr::from_value)
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("results serialize")
}

fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T> {
    serde_json::from_str(json)
        .map_err(|cause| Error::invalid(format!("the request is malformed: {cause}"), ""))
}

fn detached<T: Send>(py: Python, call: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    py.detach(call).map_err(|error| raise(py, &error))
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

#[pyclass(frozen)]
struct Client(client::Client);

#[pyclass]
struct Pending(Option<client::Pending>);

#[pyclass]
struct Watch {
    #[pyo3(get)]
    status: String,
    #[pyo3(get)]
    was_unfinished: bool,
    #[pyo3(get)]
    complete: bool,
    descriptors: Vec<std::fs::File>,
}

#[pyclass]
struct OutputWait(client::OutputWait);

impl Client {
    fn call<T: Send>(
        &self,
        py: Python,
        scope: &str,
        call: impl FnOnce(&client::Client, &Scope) -> Result<T> + Send,
    ) -> PyResult<T> {
        detached(py, || call(&self.0, &Scope::parse(scope)?))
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
        detached(py, || client::Client::new(&home, &executable, force_fallback).map(Self))
    }

    fn capabilities(&self) -> String {
        to_json(&self.0.capabilities())
    }

    fn submit_run(
        &self,
        py: Python,
        scope: &str,
        request: &str,
        defaults: &[u8],
        foreground: Vec<i32>,
    ) -> PyResult<Pending> {
        let environment = environment(defaults);
        let borrow = |&descriptor: &i32| {
            // SAFETY: the caller keeps these open for the call, and -1 was filtered out.
            #[allow(unsafe_code)]
            unsafe {
                BorrowedFd::borrow_raw(descriptor)
            }
        };
        let foreground: Vec<_> =
            foreground.iter().filter(|&&descriptor| descriptor >= 0).map(borrow).collect();
        self.call(py, scope, |client, scope| {
            client.submit_run(scope, parse(request)?, &environment, &foreground)
        })
        .map(Pending::new)
    }

    fn submit_batch(
        &self,
        py: Python,
        scope: &str,
        request: &str,
        defaults: &[u8],
    ) -> PyResult<Pending> {
        let environment = environment(defaults);
        self.call(py, scope, |client, scope| {
            client.submit_batch(scope, parse(request)?, &environment)
        })
        .map(Pending::new)
    }

    fn submit_retry(
        &self,
        py: Python,
        scope: &str,
        request: &str,
        defaults: &[u8],
    ) -> PyResult<Pending> {
        let environment = environment(defaults);
        self.call(py, scope, |client, scope| {
            client.submit_retry(scope, parse(request)?, &environment)
        })
        .map(Pending::new)
    }

    fn answer(&self, py: Python, mut pending: PyRefMut<Pending>) -> PyResult<Option<String>> {
        let pending = pending.0.take();
        detached(py, || pending.map_or(Ok(None), |pending| self.0.answer(pending)))
    }

    fn follow(&self, py: Python, scope: &str, run_id: &str) -> PyResult<Option<Pending>> {
        self.call(py, scope, |client, scope| Ok(client.follow(scope, run_id).map(Pending::new)))
    }

    fn unfollow(
        &self,
        py: Python,
        mut followed: PyRefMut<Pending>,
        is_readable: bool,
    ) -> Option<String> {
        let followed = followed.0.take()?;
        py.detach(|| self.0.unfollow(followed, is_readable))
    }

    fn send_stop(
        &self,
        py: Python,
        followed: PyRef<Pending>,
        kill_after_s: Option<f64>,
    ) -> PyResult<bool> {
        let followed = followed.0.as_ref();
        detached(py, || followed.map_or(Ok(false), |run| self.0.send_stop(run, kill_after_s)))
    }

    fn drain(&self, py: Python, scope: &str, batch_id: &str) -> PyResult<()> {
        self.call(py, scope, |client, scope| client.drain(scope, batch_id))
    }

    fn give_up_on(&self, py: Python, mut pending: PyRefMut<Pending>) {
        let pending = pending.0.take();
        py.detach(|| pending.into_iter().for_each(|pending| self.0.give_up_on(pending)));
    }

    fn status(&self, py: Python, scope: &str, reference: &str) -> PyResult<String> {
        self.json(py, scope, |client, scope| client.status(scope, reference))
    }

    fn watch(
        &self,
        py: Python,
        scope: &str,
        reference: &str,
        progress: bool,
        stop: Option<&str>,
    ) -> PyResult<Watch> {
        self.call(py, scope, |client, scope| {
            let watch =
                client.watch(scope, reference, progress, stop.map(parse).transpose()?.as_ref())?;
            let client::Watch { status, was_unfinished, descriptors, complete } = watch;
            Ok(Watch { status: to_json(&status), was_unfinished, complete, descriptors })
        })
    }

    fn claim_stop(
        &self,
        py: Python,
        scope: &str,
        reference: &str,
        key: &str,
        kill_after_s: Option<f64>,
    ) -> PyResult<(String, bool)> {
        self.call(py, scope, |client, scope| client.claim_stop(scope, reference, key, kill_after_s))
    }

    fn list(&self, py: Python, scope: &str, query: &str) -> PyResult<String> {
        self.json(py, scope, |client, scope| client.list(scope, &parse(query)?))
    }

    fn tasks(&self, py: Python, scope: &str, batch_id: &str, query: &str) -> PyResult<String> {
        self.json(py, scope, |client, scope| client.tasks(scope, batch_id, &parse(query)?))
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

    fn has_printed(
        &self,
        py: Python,
        scope: &str,
        reference: &str,
        mut wait: PyRefMut<OutputWait>,
    ) -> PyResult<bool> {
        let wait = &mut wait.0;
        self.call(py, scope, |client, scope| client.has_printed(scope, reference, wait))
    }

    fn is_listening(&self, py: Python, scope: &str, reference: &str, port: u16) -> PyResult<bool> {
        self.call(py, scope, |client, scope| client.is_listening(scope, reference, port))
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

    fn processes(&self, py: Python, scope: &str, reference: &str) -> PyResult<String> {
        self.json(py, scope, |client, scope| client.processes(scope, reference))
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

    fn close(&self, py: Python) {
        py.detach(|| self.0.close());
    }
}

impl Pending {
    fn new(pending: client::Pending) -> Self {
        Self(Some(pending))
    }
}

#[pymethods]
impl Pending {
    fn fileno(&self) -> i32 {
        self.0.as_ref().map_or(-1, |pending| pending.as_fd().as_raw_fd())
    }

    fn close(&mut self) {
        self.0 = None;
    }
}

#[pymethods]
impl Watch {
    fn filenos(&self) -> Vec<i32> {
        self.descriptors.iter().map(AsRawFd::as_raw_fd).collect()
    }

    fn close(&mut self) {
        self.descriptors.clear();
    }
}

#[pymethods]
impl OutputWait {
    #[new]
    fn new(py: Python, pattern: &str, cursor: Option<String>) -> PyResult<Self> {
        detached(py, || client::OutputWait::new(pattern, cursor).map(Self))
    }
}

#[pyfunction]
fn after_fork() {
    client::after_fork();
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
    module.add_class::<Client>()?;
    module.add_class::<Pending>()?;
    module.add_class::<Watch>()?;
    module.add_class::<OutputWait>()?;
    module.add_function(wrap_pyfunction!(after_fork, module)?)?;
    module.add_function(wrap_pyfunction!(is_supervised, module)?)?;
    module.add_function(wrap_pyfunction!(open_pidfd, module)?)?;
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("DEFAULT_KILL_AFTER_S", spec::DEFAULT_KILL_AFTER_S)?;
    module.add("DEFAULT_LINGER_S", spec::DEFAULT_LINGER_S)?;
    module.add("SIGNALS", runward_core::signal_names())?;
    module.add("DEFAULT_MAX_OUTPUT_BYTES", spec::DEFAULT_MAX_OUTPUT_BYTES)?;
    module.add("DEFAULT_ROWS", spec::DEFAULT_ROWS)?;
    module.add("DEFAULT_COLS", spec::DEFAULT_COLS)?;
    module.add("MAX_TASKS", spec::MAX_TASKS)?;
    module.add("MAX_TERMINAL_CELLS", spec::MAX_TERMINAL_CELLS)?;
    module.add("MAX_NAME_CHARS", runward_core::ids::MAX_NAME_CHARS)?;
    module.add("MAX_PATTERN_CHARS", runward_core::text::MAX_PATTERN_CHARS)
}
