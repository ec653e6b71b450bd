//! A batch's plan: a header line, then one line for each task. It never changes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::error::{Context, if_present};
use crate::ids::Place;
use crate::spec::{BatchOptions, RunSpec, fingerprint};
use crate::sys::file;
use crate::{Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub created_us: u64,
    pub place: Place,
    pub total: u32,
    pub concurrency: u32,
    /// The start of the first task's command.
    pub command: String,
    /// The fingerprint that idempotency keys compare.
    pub request: String,
    pub options: BatchOptions,
}

impl Header {
    pub fn describe(place: Place, options: BatchOptions, tasks: &[&RawValue]) -> Self {
        let mut hasher = Sha256::new();
        tasks.iter().for_each(|task| hasher.update(task.get()));
        let canonical = BatchOptions { defaults: options.defaults.canonical(), ..options.clone() };
        let first: RunSpec = tasks
            .first()
            .and_then(|task| serde_json::from_str(task.get()).ok())
            .unwrap_or_default();
        let words = first.argv.into_iter().flatten().chain(first.command);
        let words: Vec<_> =
            words.map(|word| String::from_utf8_lossy(&word.0).into_owned()).collect();
        let usable_cpus =
            || std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
        Self {
            created_us: crate::status::now_us(),
            place,
            total: tasks.len() as u32,
            concurrency: options.concurrency.unwrap_or_else(usable_cpus).max(1),
            command: super::record::clip(&words.join(" ")),
            request: fingerprint(&(canonical, format!("{:x}", hasher.finalize()))),
            options,
        }
    }

    pub fn read(path: &Path) -> Result<Option<Self>> {
        let Some(opened) = if_present(File::open(path)).at("open", path)? else { return Ok(None) };
        let mut line = Vec::new();
        BufReader::with_capacity(1024, opened).read_until(b'\n', &mut line).at("read", path)?;
        serde_json::from_slice(&line).map(Some).map_err(|_| Error::damaged(path))
    }
}

pub fn write(path: &Path, header: &Header, tasks: &[&RawValue]) -> Result<()> {
    let write = || {
        let mut out =
            BufWriter::with_capacity(1 << 16, file::private().create_new(true).open(path)?);
        serde_json::to_writer(&mut out, header)?;
        for task in tasks {
            out.write_all(b"\n")?;
            out.write_all(task.get().as_bytes())?;
        }
        out.write_all(b"\n")?;
        out.flush()
    };
    write().at("write", path)
}

/// Where each task's line is. The tasks themselves stay on disk.
pub struct Plan {
    pub header: Header,
    /// The offset of each line, and then of the end.
    offsets: Vec<u64>,
    names: HashMap<Box<str>, u32>,
    /// Names that were given, to tell a task called "7" from the unnamed task 7.
    named: Vec<bool>,
    /// The tasks that have `depends_on`.
    dependants: Vec<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Links {
    name: Option<Box<str>>,
    depends_on: Vec<serde::de::IgnoredAny>,
}

impl Plan {
    pub fn load(path: &Path) -> Result<Self> {
        let mut reader = BufReader::with_capacity(1 << 16, File::open(path).at("open", path)?);
        let mut line = Vec::new();
        let mut offset = reader.read_until(b'\n', &mut line).at("read", path)? as u64;
        let header: Header = serde_json::from_slice(&line).map_err(|_| Error::damaged(path))?;
        let (names, named, dependants) = Default::default();
        let mut plan = Self { offsets: vec![offset], header, names, named, dependants };
        let markers = [&b"\"name\""[..], b"\"depends_on\""].map(memchr::memmem::Finder::new);
        for task in 0..plan.header.total {
            line.clear();
            offset += reader.read_until(b'\n', &mut line).at("read", path)? as u64;
            if line.last() != Some(&b'\n') {
                return Err(Error::damaged(path));
            }
            plan.offsets.push(offset);
            let links: Links = match markers.iter().any(|marker| marker.find(&line).is_some()) {
                true => serde_json::from_slice(&line).map_err(|_| Error::damaged(path))?,
                false => Links::default(),
            };
            plan.named.push(links.name.is_some());
            if !links.depends_on.is_empty() {
                plan.dependants.push(task);
            }
            if let Some(name) = links.name
                && let Some(first) = plan.names.insert(name.clone(), task)
            {
                return Err(duplicate(&name, first, task));
            }
        }
        for (name, &task) in &plan.names {
            if let Some(unnamed) = plan.by_default_name(name) {
                return Err(duplicate(name, unnamed.min(task), unnamed.max(task)));
            }
        }
        Ok(plan)
    }

    fn by_default_name(&self, name: &str) -> Option<u32> {
        let task: u32 = name.parse().ok()?;
        (self.named.get(task as usize) == Some(&false) && task.to_string() == name).then_some(task)
    }

    pub fn find(&self, name: &str) -> Option<u32> {
        self.names.get(name).copied().or_else(|| self.by_default_name(name))
    }

    pub fn line(&self, task: u32) -> (u64, u64) {
        (self.offsets[task as usize], self.offsets[task as usize + 1])
    }

    /// A task whose line cannot be read is called by its index.
    pub fn name(&self, plan: &File, task: u32) -> String {
        let name = read_task(plan, task, self.line(task)).ok().and_then(|spec| spec.name);
        name.unwrap_or_else(|| task.to_string())
    }

    /// Pairs of a task and one that must wait for it.
    pub fn edges(&self, path: &Path) -> Result<Vec<(u32, u32)>> {
        let opened = File::open(path).at("open", path)?;
        let mut edges = Vec::new();
        for &task in &self.dependants {
            let spec = read_task(&opened, task, self.line(task))?;
            for needed in spec.depends_on.iter().flatten() {
                let dependency = self.find(needed).ok_or_else(|| {
                    let name = spec.name.as_deref().unwrap_or_default();
                    Error::invalid(
                        format!("task {name:?} depends on {needed:?}, which is not in the batch"),
                        "`depends_on` takes task names; an unnamed task is called by its index.",
                    )
                })?;
                edges.push((dependency, task));
            }
        }
        Ok(edges)
    }

    /// For a keeper, which has no use for names once it has the edges.
    pub fn forget_names(&mut self) {
        (self.names, self.named, self.dependants) = Default::default();
    }
}

/// One task with its name filled in, and the batch's defaults not yet applied.
pub fn read_task(plan: &File, task: u32, (start, end): (u64, u64)) -> Result<RunSpec> {
    let line =
        file::read_range(plan, start, (end - start) as usize).doing("read a batch's plan")?;
    let mut spec: RunSpec =
        serde_json::from_slice(&line).map_err(|_| Error::damaged(Path::new("a plan")))?;
    spec.name.get_or_insert_with(|| task.to_string());
    Ok(spec)
}

fn duplicate(name: &str, first: u32, second: u32) -> Error {
    Error::invalid(
        format!("tasks {first} and {second} are both named {name:?}"),
        "Give each task its own name; an unnamed task is called by its index.",
    )
}
