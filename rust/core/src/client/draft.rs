//! From a request for a batch to the draft of its plan, which a keeper or a cluster's head opens.

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::error::{Code, Context};
use crate::ids::{self, Place};
use crate::protocol::Opening;
use crate::spec::{self, BatchOptions, Lifetime, MAX_TASKS};
use crate::store::home::Home;
use crate::store::plan::{self, Header};
use crate::sys::file;
use crate::{Error, Result};

#[derive(Deserialize)]
pub(crate) struct BatchRequest<'a> {
    id: String,
    key: Option<String>,
    #[serde(with = "spec::RequestedOptions")]
    options: BatchOptions,
    /// Each a run's fields on one line. They are copied to the plan unparsed.
    #[serde(borrow)]
    tasks: Vec<&'a RawValue>,
    /// For this round alone.
    lifetime: Option<Lifetime>,
    /// Keep an uncapped copy of output that outgrows its cap, for a foreground reader.
    #[serde(default)]
    spool: bool,
}

pub(super) fn check_id(kind: char, id: &str) -> Result<()> {
    match ids::is_id(kind, id) {
        true => Ok(()),
        false => Err(Error::invalid(format!("{id:?} is not a new id"), "")),
    }
}

impl BatchRequest<'_> {
    pub fn check(&self) -> Result<()> {
        check_id('b', &self.id)?;
        if self.tasks.len() > MAX_TASKS {
            let message = format!("a batch has at most {MAX_TASKS} tasks");
            return Err(Error::new(Code::LimitExceeded, message, "Split it."));
        }
        spec::check_tasks(&self.tasks)
    }

    /// For a request that has been checked. `cpus` replaces this machine's own as the concurrency
    /// of a batch that gives none.
    pub fn write_draft(self, home: &Home, place: &Place, cpus: Option<u32>) -> Result<Opening> {
        let Self { id, key, options, tasks, lifetime, spool } = self;
        let mut header = Header::describe(place.clone(), options, &tasks);
        header.concurrency =
            header.options.concurrency.or(cpus).unwrap_or(header.concurrency).max(1);

        let directory = home.batch(&id).0;
        let draft = format!("plan.{}", ids::random_hex()?);
        file::make_directory(&directory).at("create", &directory)?;
        if let Err(error) = plan::write(&directory.join(&draft), &header, &tasks) {
            let _ = std::fs::remove_file(directory.join(&draft));
            let _ = std::fs::remove_dir(&directory);
            return Err(error);
        }
        Ok(Opening { batch_id: id, draft: Some(draft), place: header.place, key, lifetime, spool })
    }
}
