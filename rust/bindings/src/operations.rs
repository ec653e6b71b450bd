//! The core's starts, waits and stops, for `runward._targets.local.steps` to drive.

use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use pyo3::prelude::*;
use runward_core::client::{self, Client, Step};

use crate::{detached, gil};

#[pyclass(frozen)]
pub struct Operation {
    client: Arc<Client>,
    /// None once it is closed.
    state: Mutex<Option<Box<dyn client::Operation>>>,
}

#[derive(IntoPyObject)]
enum Need {
    Done(String),
    Sleep(Vec<RawFd>, Option<f64>),
}

impl Operation {
    pub fn new(client: &Arc<Client>, operation: impl client::Operation + 'static) -> Self {
        Self { client: client.clone(), state: Mutex::new(Some(Box::new(operation))) }
    }
}

#[pymethods]
impl Operation {
    fn step(&self, py: Python) -> PyResult<Option<Need>> {
        let step = detached(py, || {
            let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
            // A slow step can reach its thread after its caller was cancelled.
            state.as_mut().map_or(Ok(Step::Slow), |operation| operation.step(&self.client))
        })?;
        let seconds_to = |at: Instant| at.saturating_duration_since(Instant::now()).as_secs_f64();
        Ok(match step {
            Step::Done(reply) => Some(Need::Done(reply)),
            Step::Sleep { descriptors, until } => {
                Some(Need::Sleep(descriptors, until.map(seconds_to)))
            }
            Step::Slow => None,
        })
    }

    fn close(&self, py: Python) {
        gil::released(py, || {
            // A cancelled caller does not wait for a slow step, whose thread then drops it all.
            if let Some(mut operation) = self.state.try_lock().ok().and_then(|mut it| it.take()) {
                operation.close(&self.client);
            }
        });
    }
}
