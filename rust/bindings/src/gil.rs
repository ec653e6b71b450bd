//! Releasing the GIL, in a way that is safe for a daemon thread while the interpreter exits.
//!
//! Before 3.14, Python ends a thread that asks for the GIL during finalization by unwinding its
//! stack. The wheels carry an unwinder of their own, which crashes when the C library's unwinder
//! reaches our frames. So once the exit has begun, such a thread must not ask for the GIL.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, ThreadId};
use std::time::Duration;

use pyo3::prelude::*;

const PAUSE: Duration = Duration::from_millis(2);
/// How many pauses a thread is held back for. A later `atexit` handler may be waiting for it.
const MAX_PAUSES: u32 = 250;

static EXITING_THREAD: OnceLock<ThreadId> = OnceLock::new();
/// How many threads are waiting to get the GIL back.
static RETURNING: AtomicUsize = AtomicUsize::new(0);

pub fn released<T: Send>(py: Python, call: impl FnOnce() -> T + Send) -> T {
    let result = py.detach(|| {
        let result = call();
        RETURNING.fetch_add(1, SeqCst);
        if EXITING_THREAD.get().is_some_and(|exiting| *exiting != thread::current().id()) {
            RETURNING.fetch_sub(1, SeqCst);
            hold_back();
            RETURNING.fetch_add(1, SeqCst);
        }
        result
    });
    RETURNING.fetch_sub(1, SeqCst);
    result
}

/// Never returns if finalization begins meanwhile. The thread then ends with the process.
fn hold_back() {
    for _ in 0..MAX_PAUSES {
        thread::sleep(PAUSE);
        #[allow(unsafe_code)]
        // SAFETY: Python allows this call from any thread, without the GIL.
        while unsafe { pyo3::ffi::Py_IsInitialized() } == 0 {
            thread::park();
        }
    }
}

/// Lets the threads that are already waiting for the GIL have it, while that is still safe.
#[pyfunction]
fn before_exit(py: Python) {
    EXITING_THREAD.get_or_init(|| thread::current().id());
    py.detach(|| {
        // This is a write, so a thread that is not counted yet will see that the exit has begun.
        while RETURNING.fetch_add(0, SeqCst) > 0 {
            thread::sleep(PAUSE);
        }
    });
}

pub fn watch_for_exit(module: &Bound<PyModule>) -> PyResult<()> {
    let handler = wrap_pyfunction!(before_exit, module)?;
    module.py().import("atexit")?.call_method1("register", (handler,)).map(drop)
}

/// The threads that were counted do not exist in the child.
pub fn after_fork() {
    RETURNING.store(0, SeqCst);
}
