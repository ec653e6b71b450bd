//! The tasks of a request, which are copied to a plan as text.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};

use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::error::Context;
use crate::spec::{Lifetime, RequestedSpec, RunSpec};
use crate::store::record::clip;
use crate::{Error, Result};

/// Each is a run's fields on one line.
#[derive(Clone, Copy)]
pub enum Tasks<'a> {
    Listed(&'a [&'a RawValue]),
    /// Read from its start each time, so that a million need no memory.
    Filed(&'a File),
}

#[derive(Default)]
pub struct Survey {
    pub count: u32,
    pub digest: String,
    /// The start of the first task's command, as it was written.
    pub command: String,
    pub has_detached: bool,
}

impl Tasks<'_> {
    pub fn visit(self, mut visit: impl FnMut(&str) -> Result<()>) -> Result<()> {
        let mut file = match self {
            Self::Listed(tasks) => return tasks.iter().try_for_each(|task| visit(task.get())),
            Self::Filed(file) => file,
        };
        file.rewind().doing("read the tasks")?;

        let (mut reader, mut line) = (BufReader::with_capacity(1 << 16, file), String::new());
        while reader.read_line(&mut line).doing("read the tasks")? > 0 {
            visit(line.trim_end())?;
            line.clear();
        }
        Ok(())
    }

    /// Refuses a field that we do not know, since nothing else would look at them in time.
    pub fn survey(self) -> Result<Survey> {
        let (mut survey, mut hasher) = (Survey::default(), Sha256::new());
        self.visit(|task| {
            let spec = RequestedSpec::deserialize(&mut serde_json::Deserializer::from_str(task));
            let spec = spec.map_err(|cause| {
                Error::invalid(format!("task {} is malformed: {cause}", survey.count), "")
            })?;

            survey.has_detached |= spec.lifetime == Some(Lifetime::Detached);
            if survey.count == 0 {
                survey.command = as_written(spec);
            }
            survey.count += 1;
            hasher.update(task);
            Ok(())
        })?;
        Ok(Survey { digest: format!("{:x}", hasher.finalize()), ..survey })
    }
}

fn as_written(task: RunSpec) -> String {
    let words = match task.title {
        Some(title) => vec![title],
        None => task.argv.into_iter().flatten().chain(task.command).collect(),
    };
    let words: Vec<_> = words.iter().map(|word| String::from_utf8_lossy(&word.0)).collect();
    clip(&words.join(" "))
}
