//! The directory that an attempt with `scratch` starts in, from its making to its removal.
//!
//! Each attempt's directory is made in a *parent* that the runner keeps from task to task. A
//! sandbox's rules name that parent, so they serve many tasks. `docs/design/scratch.md` has more.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Component, Path};

use crate::os_text::OsText;
use crate::runner::context::RunnerContext;
use crate::runner::work::Work;
use crate::sandbox::Confinement;
use crate::store::record::{Ended, clip};
use crate::store::scratch::{self, Scratch};
use crate::sys::memory;

/// Reading a request with this much in `files` has raised the runner's peak memory.
const LARGE_BYTES: usize = 64 << 10;

fn parent_of(runner: &RunnerContext) -> Option<&Scratch> {
    let of_sandbox = runner.confinement.as_ref().and_then(Confinement::scratch_parent);
    of_sandbox.or(runner.scratch.parent.as_ref())
}

/// Makes the work's directory with its files, if it has `scratch`. Its confinement must be ready.
/// The error says why the work cannot be started.
pub fn prepare(runner: &mut RunnerContext, work: &Work) -> Result<(), String> {
    if !work.spec.scratch() {
        return Ok(());
    }
    // Whatever a power cut has left goes before its space is needed. One runner is enough for that.
    if runner.scratch.made == 0 && runner.seat.number == 1 {
        scratch::remove_abandoned_temporaries(&runner.home);
    }
    let failed = |cause: String| format!("cannot make its scratch directory: {cause}");
    if parent_of(runner).is_none() {
        let parent = Scratch::create(&runner.home).map_err(|error| failed(error.message))?;
        runner.scratch.parent = Some(parent);
    }

    runner.scratch.made += 1;
    let name = runner.scratch.made.to_string();
    let parent = parent_of(runner).expect("there is one by now");
    let directory = parent.make_inside(&name, work.spec.is_sandboxed());
    let directory = directory.map_err(|cause| failed(cause.to_string()))?;
    let seeded = work.spec.files.as_ref().map_or(Ok(()), |files| seed(&directory, files));

    runner.scratch.directory = Some(directory);
    if let Some(confinement) = &mut runner.confinement {
        confinement.lead_tools_to(&name);
    }
    seeded.inspect_err(|_| _ = remove(runner))
}

/// No process has been in the directory yet, so it holds no link that a name could go through.
fn seed(directory: &Path, files: &BTreeMap<String, OsText>) -> Result<(), String> {
    for (name, content) in files {
        write_file(directory, Path::new(name), &content.0)
            .map_err(|cause| format!("cannot write {} of its files: {cause}", clip(name)))?;
    }
    if files.values().map(|content| content.0.len()).sum::<usize>() > LARGE_BYTES {
        memory::note_growth();
    }
    Ok(())
}

fn write_file(directory: &Path, name: &Path, content: &[u8]) -> io::Result<()> {
    // Python has checked this too, but a remote client may not have.
    if !name.components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(io::Error::other("it would be outside the scratch directory"));
    }
    if let Some(folder) = name.parent().filter(|folder| !folder.as_os_str().is_empty()) {
        DirBuilder::new().recursive(true).mode(0o700).create(directory.join(folder))?;
    }

    let mode = if content.starts_with(b"#!") { 0o700 } else { 0o600 };
    let mut options = OpenOptions::new();
    options.write(true).create_new(true).mode(mode).open(directory.join(name))?.write_all(content)
}

/// Removes the directory of an attempt that has ended, unless its leftovers were kept.
pub fn conclude(runner: &mut RunnerContext, work: &Work, ended: &mut Ended) {
    if ended.leftovers_run_id.is_some() {
        return;
    }
    ended.warnings.extend(remove(runner));
    if work.row.address.task.is_none() {
        runner.scratch.parent = None;
    }
}

/// Returns a warning if some of the directory remains.
pub fn remove(runner: &mut RunnerContext) -> Option<String> {
    let directory = runner.scratch.directory.take()?;
    let removed = parent_of(runner)?.remove_inside(directory.file_name()?);

    // A task with no sandbox may have written beside its directory, or moved it there.
    runner.scratch.parent.take_if(|parent| !parent.is_unused());
    let cause = removed.err().filter(|_| directory.symlink_metadata().is_ok())?;
    let path = clip(&directory.to_string_lossy());
    Some(format!("Its scratch directory {path} could not be removed: {cause}."))
}
