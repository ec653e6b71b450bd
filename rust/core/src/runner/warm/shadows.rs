//! Finding a task's own file that Python would import in place of a preloaded module.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::status::now_us;

/// A directory's time may stand still for a tick of the kernel's clock, and so miss a change.
const TICK_US: i64 = 20_000;

#[derive(Default)]
pub struct Shadows {
    /// The top-level modules that a template has imported and a new Python would not have.
    modules: HashSet<Vec<u8>>,
    /// The last directory that had no entry of such a name: its device, inode and time of change.
    /// A batch's scripts are often all in one large directory.
    clear: Option<(u64, u64, i64)>,
}

impl Shadows {
    pub fn of<'a>(modules: impl Iterator<Item = &'a [u8]>) -> Self {
        let modules = modules.filter(|name| !name.is_empty()).map(<[u8]>::to_vec).collect();
        Self { modules, clear: None }
    }

    /// The name of an entry of `directory` that shadows one of the modules.
    pub fn find(&mut self, directory: &Path) -> Option<String> {
        let found = directory.metadata().ok()?;
        let changed_us = found.ctime() * 1_000_000 + found.ctime_nsec() / 1000;
        let stamp = Some((found.dev(), found.ino(), changed_us));
        if self.clear == stamp {
            return None;
        }

        let mut may_remember = now_us() as i64 - changed_us > TICK_US;
        for entry in directory.read_dir().ok()?.flatten() {
            let name = entry.file_name();
            let stem = name.as_bytes().split(|&byte| byte == b'.').next().unwrap_or_default();
            if !self.modules.contains(stem) {
                continue;
            }
            let is_module = match &name.as_bytes()[stem.len()..] {
                b"" => {
                    // It can become a package with no change to `directory`.
                    may_remember = false;
                    entry.path().join("__init__.py").exists()
                }
                suffix => matches!(suffix, b".py" | b".pyc") || suffix.ends_with(b".so"),
            };
            if is_module {
                return Some(name.to_string_lossy().into_owned());
            }
        }
        self.clear = stamp.filter(|_| may_remember);
        None
    }
}
