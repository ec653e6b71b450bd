//! The uncapped copies of output that a foreground reader has not taken when its batch ends.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// A reader on another host outlives the process that served it, and comes back through a new one.
const RETURN_WITHIN: Duration = Duration::from_secs(600);
const LOOK_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct UnreadSpools {
    paths: Vec<PathBuf>,
    /// When they are given up, unless the reader shows itself again.
    expiry: Option<Instant>,
    patience: Duration,
}

impl UnreadSpools {
    /// Listed once, since any that appear later are those of another round.
    pub fn list(directory: &Path, reader_may_return: bool) -> Self {
        let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
        let is_spool = |path: &PathBuf| path.to_string_lossy().ends_with("-spool");
        Self {
            paths: entries.map(|entry| entry.path()).filter(is_spool).collect(),
            expiry: None,
            patience: if reader_may_return { RETURN_WITHIN } else { Duration::ZERO },
        }
    }

    /// None once there are none left.
    pub fn next_look(&self) -> Option<Instant> {
        (!self.paths.is_empty()).then(|| Instant::now() + LOOK_EVERY)
    }

    /// Forgets those that have been taken, and removes the rest if nobody will come for them.
    pub fn look(&mut self, owner_is_gone: bool, now: Instant) {
        let before = self.paths.len();
        self.paths.retain(|path| path.exists());
        if self.paths.len() < before {
            self.expiry = None;
        }

        if owner_is_gone && now >= *self.expiry.get_or_insert(now + self.patience) {
            for path in self.paths.drain(..) {
                let _ = std::fs::remove_file(path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_may_return_has_time_from_its_last_read() {
        let directory = tempfile::tempdir().unwrap();
        let [taken, left, capped] = ["0.1.stdout-spool", "1.1.stdout-spool", "k.1.stdout"]
            .map(|n| directory.path().join(n));
        for path in [&taken, &left, &capped] {
            std::fs::write(path, "x").unwrap();
        }
        let mut spools = UnreadSpools::list(directory.path(), true);
        let start = Instant::now();

        spools.look(true, start);
        std::fs::remove_file(taken).unwrap();
        spools.look(true, start + RETURN_WITHIN);
        assert!(left.exists());

        spools.look(true, start + 2 * RETURN_WITHIN);
        assert!(!left.exists() && capped.exists());
        assert_eq!(spools.next_look(), None);
    }
}
