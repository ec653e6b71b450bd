//! What has come of a chunk, read on its node from the journal and the output of its local batch.
//!
//! A task is known by its position in the chunk, which is its index in that batch.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;

use serde::{Deserialize, Serialize};

use super::store::Store;
use crate::Result;
use crate::client::to_json;
use crate::error::Context;
use crate::status::{Outcome, Tally};
use crate::store::address::Address;
use crate::store::home::Home;
use crate::store::output::{self, STREAMS, Stored};
use crate::store::record::{self, Ended, Event, Started};
use crate::sys::file;

const LARGEST_INLINE_STREAM: u64 = 1 << 20;
const MESSAGE_BYTES: u64 = 4 << 20;
/// Files that are an attempt's alone.
const OWN_FILES: [&str; 3] = ["screen", "stdout-spool", "stderr-spool"];

/// Bytes that do not travel in a report: from this file of the chunk, at this offset and of this
/// size, to this file of the batch, at this offset.
pub type Piece = (String, u64, u64, String, u64);

/// On the wire it is a line of JSON, and then the inline streams, one after another.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Report {
    pub started: Vec<(u32, Started)>,
    pub ended: Vec<Ending>,
    /// Tasks that have not started here, and never will.
    pub returned: Vec<u32>,
    pub warning: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Ending {
    pub position: u32,
    /// None if the program never ran.
    pub started: Option<Started>,
    pub ended: Ended,
    /// The sizes of its two streams in the report, each as it is stored, header and all.
    pub inline: [usize; 2],
    /// The extensions of the files that come in pieces.
    pub files: Vec<String>,
}

/// Where pieces gather on the head, until their task's end is stored.
pub(super) fn part_name(chunk_id: &str, position: u32, extension: &str) -> String {
    format!("output/{chunk_id}.{position}.{extension}.part")
}

pub struct ChunkLog {
    home: Home,
    id: String,
    read_bytes: u64,
    started: HashMap<u32, Started>,
    ended: HashMap<u32, Ended>,
    /// Once the batch has halted: the only tasks that can still have started.
    spared: Option<Vec<u32>>,
    warning: Option<String>,
    /// Why its keeper gave up, if it did, as when it can start no process.
    pub fault: Option<String>,
}

impl ChunkLog {
    pub fn new(store: &Store, id: String) -> Self {
        let (started, ended, spared, warning, fault) = Default::default();
        Self { home: store.0.clone(), id, read_bytes: 0, started, ended, spared, warning, fault }
    }

    /// All that is new about the `held` tasks, of which those in `started` are known to have.
    /// `stopped` are those that the coordinator has stopped, and `is_finished` is from before this
    /// call. Returns the report, empty if there is no news, its pieces, and whether it is the last.
    pub fn report(
        &mut self,
        held: &BTreeSet<u32>,
        started: &BTreeSet<u32>,
        stopped: &BTreeSet<u32>,
        is_finished: bool,
    ) -> Result<(Vec<u8>, Vec<Piece>, bool)> {
        self.catch_up()?;

        let (mut report, mut streams, mut pieces) = (Report::default(), Vec::new(), Vec::new());
        let mut is_last = is_finished;
        for &position in held {
            if streams.len() as u64 > MESSAGE_BYTES {
                is_last = false;
                break;
            }

            let start = self.started.get(&position);
            if start.is_none() && self.will_never_start(position) {
                report.returned.push(position);
            } else if is_finished || self.ended.contains_key(&position) {
                let mut ending = self.ending(position, stopped.contains(&position));
                self.attach_output(&mut ending, &mut streams, &mut pieces)?;
                report.ended.push(ending);
            } else if let Some(start) = start.filter(|_| !started.contains(&position)) {
                report.started.push((position, start.clone()));
            }
        }

        if report.started.is_empty() && report.ended.is_empty() && report.returned.is_empty() {
            return Ok((Vec::new(), pieces, is_last));
        }
        report.warning = self.warning.clone();
        Ok(([to_json(&report).as_bytes(), b"\n", &streams].concat(), pieces, is_last))
    }

    fn catch_up(&mut self) -> Result<()> {
        let path = self.home.batch(&self.id).journal();
        let journal = File::open(&path).at("open", &path)?;
        let len = journal.metadata().at("read", &path)?.len().saturating_sub(self.read_bytes);
        let fresh = file::read_range(&journal, self.read_bytes, len as usize).at("read", &path)?;
        let whole = memchr::memrchr(b'\n', &fresh).map_or(0, |last| last + 1);
        self.read_bytes += whole as u64;

        for line in record::parse_all(&fresh[..whole]) {
            match (line.task, line.event) {
                (Some(task), Event::Started(started)) => _ = self.started.insert(task, started),
                (Some(task), Event::Ended(ended)) => _ = self.ended.entry(task).or_insert(ended),
                (None, Event::Halted { except, tally, error, .. }) if self.spared.is_none() => {
                    self.spared = Some(except);
                    self.fault = error.filter(|_| tally == Tally::Stopped);
                }
                (None, Event::Warned { text }) => self.warning = Some(text),
                _ => {}
            }
        }
        Ok(())
    }

    fn will_never_start(&self, position: u32) -> bool {
        match self.ended.get(&position) {
            Some(ended) => matches!(ended.tally(), Tally::Stopped | Tally::Skipped),
            None => self.spared.as_ref().is_some_and(|spared| !spared.contains(&position)),
        }
    }

    fn ending(&self, position: u32, was_stopped: bool) -> Ending {
        let mut ended = self.ended.get(&position).cloned().unwrap_or_else(Ended::abandoned);
        if ended.outcome == Outcome::Stopped && !was_stopped {
            // Nobody asked: it followed its owner, and may have done any part of its work.
            let error = Some("its node's actor died".into());
            ended = Ended { outcome: Outcome::Lost, error, exit_code: None, signal: None, ..ended };
        }

        let started = self.started.get(&position).cloned();
        Ending { position, started, ended, inline: [0, 0], files: Vec::new() }
    }

    fn attach_output(
        &self,
        Ending { position, started, ended, inline, files }: &mut Ending,
        streams: &mut Vec<u8>,
        pieces: &mut Vec<Piece>,
    ) -> Result<()> {
        let produced = ended.usage.as_ref().map_or([1, 1], |usage| usage.produced);
        let Some(started) = started.as_ref().filter(|_| produced != [0, 0]) else { return Ok(()) };
        let address = Address { id: self.id.clone(), task: Some(*position), attempt: 1 };

        let mut extracts = Vec::new();
        for stream in (0..2).filter(|&stream| produced[stream] > 0) {
            let path = output::stream_path(&self.home, &address, &started.seat, stream);
            let offset = started.output_at[stream];
            let size = Stored::open(&path, offset, &address)?.extent.bytes_on_disk();
            extracts.push((path, offset, size, STREAMS[stream]));
        }
        extracts.retain(|extract| extract.2 > 0);

        // The two streams are found by one seat, so they travel the same way.
        if extracts.iter().all(|extract| extract.2 <= LARGEST_INLINE_STREAM) {
            for (path, offset, size, name) in extracts.drain(..) {
                let read =
                    File::open(&path).and_then(|it| file::read_range(&it, offset, size as _));
                let bytes = read.at("read", &path)?;
                inline[usize::from(name == STREAMS[1])] = bytes.len();
                streams.extend(bytes);
            }
        }

        for extension in OWN_FILES {
            let path = output::attempt_path(&self.home, &address, extension);
            let size = path.metadata().map_or(0, |found| found.len());
            extracts.extend((size > 0).then_some((path, 0, size, extension)));
        }
        for (path, offset, size, extension) in extracts {
            let source = format!("output/{}", path.file_name().unwrap_or_default().display());
            let part = part_name(&self.id, *position, extension);
            for at in (0..size).step_by(MESSAGE_BYTES as usize) {
                let len = MESSAGE_BYTES.min(size - at);
                pieces.push((source.clone(), offset + at, len, part.clone(), at));
            }
            files.push(extension.into());
        }
        Ok(())
    }
}
