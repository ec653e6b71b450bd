//! Forgetting finished tasks: their output, `env`, `input` and `files` go, and their statuses stay.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::path::PathBuf;

use super::address::Address;
use super::durable;
use super::forgotten::{self, Marks};
use super::home::{BatchDirectory, Home};
use super::ledger::Ledger;
use super::output::{self, Stored};
use super::plan::{self, secrets};
use super::record::Started;
use crate::error::{Code, Context, if_present};
use crate::spec::Stdin;
use crate::sys::file;
use crate::{Error, Result};

/// Where all that is to go is stored.
pub struct Forgetting {
    directory: BatchDirectory,
    /// Each task with its attempt.
    tasks: Vec<(u32, u32)>,
    streams: BTreeMap<PathBuf, Vec<Range<u64>>>,
    screens: Vec<PathBuf>,
    secrets: Vec<(u32, Range<u64>)>,
}

impl Forgetting {
    /// It passes over an attempt that has not ended, or that is no longer its task's latest.
    pub fn prepare(home: &Home, ledger: &Ledger, asked: &[(u32, u32)]) -> Result<Self> {
        let directory = home.batch(&ledger.batch_id);
        let mut marks = Marks::open(&directory)?;
        let mut tasks = Vec::new();
        for &(task, attempt) in asked {
            let entry = ledger.entries.get(task as usize);
            let has_ended = entry.is_some_and(|it| it.tally.is_final() && it.attempt == attempt);
            if has_ended && marks.of(task)? < attempt {
                tasks.push((task, attempt));
            }
        }

        let plan_file = File::open(&ledger.plan.path).at("open", &ledger.plan.path)?;
        let journal = File::open(directory.journal()).at("open", &directory.journal())?;
        let attempts = ledger.attempts(home, tasks.iter().map(|&(task, _)| task))?;
        let (streams, screens, secrets) = Default::default();
        let mut this = Self { directory, tasks: tasks.clone(), streams, screens, secrets };
        for ((task, number), attempt) in tasks.into_iter().zip(attempts) {
            let latest = attempt.started.map(|started| (number, started));
            for (number, started) in
                ledger.earlier_starts(&journal, task)?.into_iter().chain(latest)
            {
                let address = Address { attempt: number, ..attempt.address.clone() };
                this.note_streams(home, &address, &started)?;
                if attempt.request.stdin == Stdin::Pty {
                    this.screens.push(output::attempt_path(home, &address, "screen"));
                }
            }

            let own = plan::read_task(&plan_file, task, ledger.plan.line(task))?;
            this.secrets.extend(own.secrets.map(|secrets| (task, secrets.range())));
        }
        Ok(this)
    }

    fn note_streams(&mut self, home: &Home, address: &Address, started: &Started) -> Result<()> {
        for (stream, base) in started.output_at.into_iter().enumerate() {
            let path = output::stream_path(home, address, &started.seat, stream);
            let len = Stored::open(&path, base, address)?.extent.bytes_on_disk();
            if len > 0 {
                self.streams.entry(path).or_default().push(base..base + len);
            }
        }
        Ok(())
    }

    /// The caller holds the lock on the plan, so that no retry counts on what goes.
    pub fn carry_out(self) -> Result<()> {
        self.store_marks()?;
        for (path, ranges) in self.streams {
            let Some(opened) = if_present(file::private().open(&path)).at("open", &path)? else {
                continue;
            };
            // A runner writes only to its last stream, and these have all ended.
            let settled = ranges.iter().map(|range| range.end).max().unwrap_or(0);
            let withdrawn = ranges.iter().try_for_each(|it| output::withdraw(&opened, it.start));
            withdrawn
                .and_then(|()| forgotten::discard(&opened, ranges, settled))
                .at("free", &path)?;
        }
        for path in self.screens {
            if_present(fs::remove_file(&path)).at("remove", &path)?;
        }
        secrets::discard(&self.directory, self.secrets)
    }

    fn store_marks(&self) -> Result<()> {
        let path = self.directory.forgotten();
        let marks = file::private().create(true).open(&path).at("create", &path)?;
        // Nothing is stored this far on, so it only shows whether the filesystem can make holes.
        let far = u64::from(u32::MAX) / 2;
        file::punch_hole(&marks, far..far + 1).map_err(|cause| {
            let message =
                format!("the state directory's filesystem cannot free part of a file: {cause}");
            Error::new(Code::Unsupported, message, "Leave out forget, and prune finished batches.")
        })?;
        if self.tasks.is_empty() {
            return Ok(());
        }

        for &(task, attempt) in &self.tasks {
            forgotten::mark(&marks, task, attempt).at("write", &path)?;
        }
        // The journal too: a task whose result a power cut took would need its input again.
        durable::sync_with_names(&[self.directory.journal(), path])
    }
}
