//! A batch's `env`, `input` and `files`, which are stored apart so that one unlink erases them.
//!
//! The plan has a [`Concealed`] in their place. Like the plan, the file is only appended to, and
//! it is written before the plan's lines that point into it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{Code, Context, if_present};
use crate::os_text::OsText;
use crate::spec::RunSpec;
use crate::store::forgotten::{self, Marks};
use crate::store::home::{BatchDirectory, names_in};
use crate::store::record::clip;
use crate::sys::file;
use crate::{Error, Result};

/// A draft plan's secrets have its name, and then this.
pub const DRAFT_SUFFIX: &str = ".secrets";

/// Enough to find the values while they are stored, and to recognise them afterwards.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Concealed {
    /// Where their line begins and ends.
    at: (u64, u64),
    /// `NAME=digest` entries.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<OsText>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    input: Option<String>,
    /// Each file's digest, by its name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    files: Option<BTreeMap<String, String>>,
}

#[derive(Serialize, Deserialize)]
struct Values {
    /// None for the batch's defaults. A file that was begun anew may have another's line here.
    task: Option<u32>,
    env: Vec<OsText>,
    input: Option<OsText>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    files: Option<BTreeMap<String, OsText>>,
}

/// `runward._targets.local.matching` makes the same.
pub fn digest(salt: &str, value: &[u8]) -> String {
    format!("{:.32x}", Sha256::new().chain_update(salt).chain_update(value).finalize())
}

fn split_entry(entry: &OsText) -> (&[u8], &[u8]) {
    entry.0.split_at(memchr::memchr(b'=', &entry.0).map_or(0, |at| at + 1))
}

impl Concealed {
    pub fn range(&self) -> Range<u64> {
        self.at.0..self.at.1
    }

    /// Refuses a task that would need these defaults, once they have been erased.
    pub fn require_replaced_by(&self, task: &RunSpec) -> Result<()> {
        let own = task.secrets.as_deref();
        let own_env = || task.env.iter().chain(own.into_iter().flat_map(|own| &own.env));
        let mut lacking: Vec<_> = (self.env.iter().map(|entry| split_entry(entry).0))
            .filter(|name| !own_env().any(|entry| entry.0.starts_with(name)))
            .map(|name| format!("env {}", String::from_utf8_lossy(name).trim_end_matches('=')))
            .collect();
        let has_input = task.input.is_some() || own.is_some_and(|own| own.input.is_some());
        lacking.extend((self.input.is_some() && !has_input).then(|| "input".to_owned()));
        let has_file = |name: &String| {
            task.files.as_ref().is_some_and(|files| files.contains_key(name))
                || own.and_then(|own| own.files.as_ref()).is_some_and(|it| it.contains_key(name))
        };
        let files = self.files.iter().flat_map(BTreeMap::keys).filter(|name| !has_file(name));
        lacking.extend(files.map(|name| format!("files {name}")));
        if lacking.is_empty() {
            return Ok(());
        }

        let lacking = clip(&lacking.join(", "));
        let message =
            format!("this was erased when all the batch's tasks had succeeded: {lacking}");
        let hint = "Give it again with each new task, or start another batch.";
        Err(Error::new(Code::Conflict, message, hint))
    }
}

/// Moves values out of specs. It makes no file until there is one.
pub struct Writer<'a> {
    batch_id: &'a str,
    path: PathBuf,
    out: Option<(BufWriter<File>, u64)>,
}

impl<'a> Writer<'a> {
    pub fn new(batch_id: &'a str, path: PathBuf) -> Self {
        Self { batch_id, path, out: None }
    }

    pub fn conceal(&mut self, task: Option<u32>, spec: &mut RunSpec) -> Result<()> {
        if spec.env.is_empty() && spec.input.is_none() && spec.files.is_none() {
            return Ok(());
        }

        let (input, files) = (spec.input.take(), spec.files.take());
        let values = Values { task, env: std::mem::take(&mut spec.env), input, files };
        let line = serde_json::to_string(&values).expect("values serialize") + "\n";
        let at = self.append(line.as_bytes()).at("write", &self.path)?;

        let hide = |entry| {
            let (name, value) = split_entry(entry);
            OsText([name, digest(self.batch_id, value).as_bytes()].concat())
        };
        let env = values.env.iter().map(hide).collect();
        let input = values.input.as_ref().map(|input| digest(self.batch_id, &input.0));
        let hide_file =
            |(name, content): (String, OsText)| (name, digest(self.batch_id, &content.0));
        let files = values.files.map(|files| files.into_iter().map(hide_file).collect());
        spec.secrets = Some(Box::new(Concealed { at, env, input, files }));
        Ok(())
    }

    /// The same for a task's line.
    pub fn conceal_line<'l>(&mut self, task: u32, line: &'l str) -> Result<Cow<'l, str>> {
        let markers = ["\"env\"", "\"input\"", "\"files\""];
        super::edit_line(line, &markers, |spec| self.conceal(Some(task), spec))
    }

    fn append(&mut self, line: &[u8]) -> std::io::Result<(u64, u64)> {
        let (out, end) = match &mut self.out {
            Some(opened) => opened,
            absent => {
                let opened = file::private().append(true).create(true).open(&self.path)?;
                let end = opened.metadata()?.len();
                absent.insert((BufWriter::new(opened), end))
            }
        };
        out.write_all(line)?;

        let start = *end;
        *end += line.len() as u64;
        Ok((start, *end))
    }

    pub fn finish(self) -> Result<()> {
        self.out.map_or(Ok(()), |(mut out, _)| out.flush()).at("write", &self.path)
    }
}

/// Puts the values back. If they have been erased, the spec keeps its `secrets`.
pub fn try_reveal(directory: &BatchDirectory, task: Option<u32>, spec: &mut RunSpec) -> Result<()> {
    let Some((start, end)) = spec.secrets.as_ref().map(|secrets| secrets.at) else { return Ok(()) };
    let path = directory.secrets();
    let read = |opened| file::read_range(&opened, start, end.saturating_sub(start) as usize);
    let line = if_present(File::open(&path).and_then(read)).at("read", &path)?;

    let values = line.and_then(|line| serde_json::from_slice::<Values>(&line).ok());
    if let Some(Values { env, input, files, .. }) = values.filter(|values| values.task == task) {
        (spec.env, spec.input, spec.files, spec.secrets) = (env, input, files, None);
    }
    Ok(())
}

/// For a task that is to run, which it must not without them.
pub fn reveal(directory: &BatchDirectory, task: u32, spec: &mut RunSpec) -> Result<()> {
    try_reveal(directory, Some(task), spec)?;
    if spec.secrets.is_none() {
        return Ok(());
    }
    if Marks::open(directory)?.of(task)? > 0 {
        let message = format!("task {task} has been forgotten, with its env, input and files");
        let hint = "Name only the others in the retry's tasks, and add that one as a new task.";
        return Err(Error::new(Code::Conflict, message, hint));
    }

    let path = directory.secrets();
    let message =
        format!("the env, input and files of task {task} are gone from {}", path.display());
    Err(Error::new(Code::Storage, message, "Start the task again in another batch."))
}

/// Frees the lines of these tasks, each given with its [`Concealed::range`].
pub fn discard(directory: &BatchDirectory, lines: Vec<(u32, Range<u64>)>) -> Result<()> {
    let path = directory.secrets();
    let free = |opened: File| {
        let mut ranges = Vec::new();
        for (task, range) in lines {
            // A file that was begun anew may have another task's line there.
            let start = format!("{{\"task\":{task},");
            if file::read_range(&opened, range.start, start.len())? == start.as_bytes() {
                ranges.push(range);
            }
        }
        forgotten::discard(&opened, ranges, opened.metadata()?.len())
    };
    if_present(file::private().open(&path).and_then(free)).at("free", &path).map(drop)
}

/// For a batch with nothing left to retry, under the lock on its plan.
pub fn erase(directory: &BatchDirectory) -> Result<()> {
    for name in names_in(&directory.0)? {
        let path = directory.0.join(&name);
        // A caller that was killed leaves its draft or its change behind.
        let erased = if path == directory.secrets() || name.ends_with(DRAFT_SUFFIX) {
            fs::remove_file(&path)
        } else if name.starts_with("change.") {
            // To a caller that still waits, a removal would mean that the keeper has answered.
            file::private().truncate(true).open(&path).map(drop)
        } else {
            continue;
        };
        if_present(erased).at("erase", &path)?;
    }
    Ok(())
}
