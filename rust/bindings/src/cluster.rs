//! The core's `cluster` module, which the actors of a Ray target drive.

use std::collections::BTreeSet;
use std::path::PathBuf;

use pyo3::prelude::*;
use runward_core::cluster;
use runward_core::ids::Scope;
use runward_core::store::control::Termination;

use crate::{detached, gil};

#[pyclass(frozen)]
pub struct Store(cluster::Store);

#[pymethods]
impl Store {
    #[new]
    fn new(home: PathBuf) -> Self {
        Self(cluster::Store::new(&home))
    }

    fn start(
        &self,
        py: Python,
        scope: &str,
        request: &str,
        cpus: u32,
        extras: &str,
    ) -> PyResult<String> {
        detached(py, || self.0.start(&Scope::parse(scope)?, request, cpus, extras))
    }

    fn retry(&self, py: Python, request: &str, extras: &str) -> PyResult<String> {
        detached(py, || self.0.retry(request, extras))
    }

    fn appointments(&self, py: Python) -> PyResult<Vec<cluster::Appointment>> {
        detached(py, || self.0.appointments())
    }

    fn manifest(&self, py: Python, batch_id: &str) -> PyResult<cluster::Manifest> {
        detached(py, || self.0.manifest(batch_id))
    }

    fn size(&self, py: Python, batch_id: &str, name: &str) -> u64 {
        gil::released(py, || self.0.size(batch_id, name))
    }

    fn read(
        &self,
        py: Python,
        batch_id: &str,
        name: &str,
        at: u64,
        len: usize,
    ) -> PyResult<Vec<u8>> {
        detached(py, || self.0.read(batch_id, name, at, len))
    }

    fn put(&self, py: Python, batch_id: &str, name: &str, at: u64, bytes: &[u8]) -> PyResult<()> {
        detached(py, || self.0.put(batch_id, name, at, bytes))
    }

    fn put_summary(&self, py: Python, batch_id: &str, summary: &str) -> PyResult<()> {
        detached(py, || self.0.put_summary(batch_id, summary))
    }

    fn abandon(&self, py: Python, batch_id: &str, round: u32) -> PyResult<()> {
        detached(py, || self.0.abandon(batch_id, round))
    }

    fn take_turn_to_prune(&self, py: Python) -> bool {
        gil::released(py, || self.0.take_turn_to_prune())
    }

    fn resume(&self, py: Python, batch_id: String, round: u32) -> PyResult<Option<Coordinator>> {
        detached(
            py,
            || Ok(cluster::Coordinator::resume(&self.0, batch_id, round)?.map(Coordinator)),
        )
    }
}

#[pyclass]
pub struct Coordinator(cluster::Coordinator);

type Stop = (Option<u32>, Option<f64>, Option<String>);

#[pymethods]
impl Coordinator {
    fn concurrency(&self) -> usize {
        self.0.state().concurrency()
    }

    fn progress(&self) -> (u32, u32, u32) {
        self.0.progress()
    }

    fn attempt(&self, task: u32) -> Option<u32> {
        self.0.state().attempt(task)
    }

    fn locate(&self, task: u32) -> Option<(String, String)> {
        self.0.locate(task)
    }

    fn chunks(&self) -> Vec<(u32, &str)> {
        self.0.chunks.iter().map(|(&number, chunk)| (number, &*chunk.handed.node_id)).collect()
    }

    fn slots(&self, chunk: u32) -> u32 {
        self.0.chunks.get(&chunk).map_or(0, |it| it.handed.width.min(it.held.len() as u32))
    }

    fn inquiry(&self, chunk: u32) -> (&str, &BTreeSet<u32>, &BTreeSet<u32>, Vec<Stop>, bool) {
        let cluster::Chunk { handed, held, started, stops, drain } = &self.0.chunks[&chunk];
        let stops = stops.iter().cloned().map(|(at, how)| (at, how.kill_after_s, how.signal));
        (&handed.id, held, started, stops.collect(), *drain)
    }

    fn order(&self, py: Python, chunk: u32) -> PyResult<Option<(Vec<u8>, String)>> {
        detached(py, || self.0.order(chunk))
    }

    fn take_redirected(&mut self) -> BTreeSet<u32> {
        std::mem::take(&mut self.0.redirected)
    }

    fn hand_out(
        &mut self,
        py: Python,
        node_id: String,
        slots: u32,
        tasks: usize,
    ) -> PyResult<Option<u32>> {
        detached(py, || self.0.hand_out(node_id, slots, tasks))
    }

    fn take_in(
        &mut self,
        py: Python,
        chunk: u32,
        report: &[u8],
        failure: Option<&str>,
    ) -> PyResult<()> {
        detached(py, || self.0.take_in(chunk, report, failure))
    }

    fn retire(&mut self, chunk: u32, loss: Option<String>) {
        self.0.retire(chunk, loss);
    }

    fn stop(
        &mut self,
        task: Option<(u32, u32)>,
        kill_after_s: Option<f64>,
        signal: Option<String>,
    ) {
        self.0.stop(task, Termination { kill_after_s, signal });
    }

    fn amend(&mut self, py: Python, request: &str, task: Option<u32>) -> PyResult<u32> {
        detached(py, || self.0.amend(request, task))
    }

    fn is_over(&self) -> bool {
        self.0.state().is_over()
    }

    fn give_up(&mut self, reason: String) {
        self.0.give_up(reason);
    }

    fn flush(&mut self, py: Python) -> bool {
        gil::released(py, || self.0.flush())
    }

    fn sync_if_due(&mut self, py: Python) -> Option<f64> {
        gil::released(py, || self.0.sync_if_due())
    }

    fn close(&mut self, py: Python) -> bool {
        gil::released(py, || self.0.close())
    }
}

#[pyclass]
pub struct ChunkLog(cluster::ChunkLog);

#[pymethods]
impl ChunkLog {
    #[new]
    fn new(store: &Store, chunk_id: String) -> Self {
        Self(cluster::ChunkLog::new(&store.0, chunk_id))
    }

    fn fault(&self) -> Option<&String> {
        self.0.fault.as_ref()
    }

    fn report(
        &mut self,
        py: Python,
        held: BTreeSet<u32>,
        started: BTreeSet<u32>,
        stopped: BTreeSet<u32>,
        is_finished: bool,
    ) -> PyResult<(Vec<u8>, Vec<cluster::Piece>, bool)> {
        detached(py, || self.0.report(&held, &started, &stopped, is_finished))
    }
}
