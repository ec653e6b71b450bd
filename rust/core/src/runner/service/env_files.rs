//! Noticing that a watched run's env files have changed since its caller read them.
//!
//! Only a caller reads variables, because a policy may have to judge them. So a change to a watched
//! file cannot give the next attempt the new values, and it must not give it the old ones.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::spec::{RunSpec, fingerprint};

/// A caller refuses a longer file.
const MAX_BYTES: u64 = 1 << 20;

/// A digest of each file, as it was when the run began. It is only ever in memory.
pub struct EnvFiles(Vec<Option<String>>);

impl EnvFiles {
    pub fn of(spec: &RunSpec) -> Self {
        Self(paths(spec).iter().map(|path| digest(path)).collect())
    }

    /// Why no attempt may start, if a file has other variables. A file that is gone has no newer ones.
    pub fn objection(&self, spec: &RunSpec, run_id: &str) -> Option<String> {
        let (path, _) = paths(spec)
            .into_iter()
            .zip(&self.0)
            .find(|(path, first)| path.is_file() && digest(path) != **first)?;
        Some(format!(
            "{} has changed, and the next attempt would have had its old values. \
             `runward restart {}` starts it with the new ones.",
            path.display(),
            spec.name.as_deref().unwrap_or(run_id),
        ))
    }
}

fn paths(spec: &RunSpec) -> Vec<PathBuf> {
    if !spec.watches() {
        return Vec::new();
    }
    let linked = spec.linked_directory().filter(|_| !spec.stays_in_its_directory());
    let directory = linked.or(spec.directory().cloned()).unwrap_or_default();
    let own = spec.env_file_stamp.iter().map(|(name, _)| name);
    let names = own.chain(spec.stack_env_files.iter().flatten());
    names.map(|name| directory.as_path().join(name.as_path())).collect()
}

/// Comments and empty lines do not count. None if there is nothing else, or no file.
fn digest(path: &Path) -> Option<String> {
    path.metadata().ok().filter(std::fs::Metadata::is_file)?;
    // The run may be able to put a FIFO there meanwhile.
    let file =
        std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;

    let counts = |line: &&[u8]| line.trim_ascii().first().is_some_and(|&first| first != b'#');
    let lines: Vec<&[u8]> = bytes.split(|&byte| byte == b'\n').filter(counts).collect();
    (!lines.is_empty()).then(|| fingerprint(&lines))
}
