//! What went wrong in keepers, runners and pruners, which have no terminal to say it on.
//!
//! The log is two files of JSON Lines. When the newer is full, it replaces the older.

use std::fmt::Display;
use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};

use serde::{Deserialize, Serialize};

use super::home::Home;
use crate::status::now_us;
use crate::sys::file;

const FILE_BYTES: u64 = 32 << 10;
const MESSAGE_CHARS: usize = 500;

#[derive(Debug, Serialize, Deserialize)]
pub struct Trouble {
    pub at_us: u64,
    /// `keeper`, `runner` or `pruner`.
    pub role: String,
    pub pid: u32,
    pub message: String,
}

struct Log {
    home: Home,
    role: &'static str,
    last_message: Mutex<String>,
}

static LOG: OnceLock<Log> = OnceLock::new();

/// From here on, this process's notes and panics go to the log of `home`.
pub(crate) fn begin(home: &Home, role: &'static str) {
    LOG.get_or_init(|| Log { home: home.clone(), role, last_message: Mutex::default() });
    std::panic::set_hook(Box::new(|panic| note(panic.to_string())));
}

/// Logs a failure that no caller and no status will hear of. It never fails, and in the host it
/// does nothing. A repeat of the last message is dropped, so a loop cannot flush out the rest.
pub fn note(message: impl Display) {
    let Some(log) = LOG.get() else { return };
    // It is held only if writing a note has panicked.
    let Ok(mut last_message) = log.last_message.try_lock() else { return };
    let message = message.to_string();
    if *last_message == message {
        return;
    }

    // With the disk full or the directory gone, there is nowhere left to say so.
    let _ = append(&log.home, log.role, &message);
    *last_message = message;
}

/// The older file and the newer.
fn paths(home: &Home) -> [PathBuf; 2] {
    ["troubles.old.jsonl", "troubles.jsonl"].map(|name| home.root().join(name))
}

fn append(home: &Home, role: &str, message: &str) -> io::Result<()> {
    let [older, newer] = paths(home);
    if newer.metadata().is_ok_and(|found| found.len() >= FILE_BYTES) {
        fs::rename(&newer, older)?;
    }

    let trouble = Trouble {
        at_us: now_us(),
        role: role.to_owned(),
        pid: std::process::id(),
        message: message.chars().take(MESSAGE_CHARS).collect(),
    };
    let line = format!("\n{}\n", serde_json::to_string(&trouble)?);
    file::private().append(true).create(true).open(newer)?.write_all(line.as_bytes())
}

/// Oldest first.
pub(crate) fn read(home: &Home) -> Vec<Trouble> {
    let bytes = paths(home).map(|path| fs::read(path).unwrap_or_default()).concat();
    let lines = bytes.split(|&byte| byte == b'\n');
    lines.filter_map(|line| serde_json::from_slice(line).ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_stays_small_and_keeps_the_newest_in_order() {
        let directory = tempfile::tempdir().unwrap();
        let home = Home::new(directory.path());
        for number in 0..1000 {
            append(&home, "keeper", &format!("{number} {}", "x".repeat(5000))).unwrap();
        }

        let bytes: u64 = paths(&home).iter().map(|path| path.metadata().unwrap().len()).sum();
        assert!(bytes < 2 * FILE_BYTES + 2048);
        let number = |trouble: &Trouble| trouble.message.split(' ').next()?.parse().ok();
        let numbers: Vec<usize> = read(&home).iter().filter_map(number).collect();
        assert!(numbers.len() > 50);
        assert_eq!(numbers, (1000 - numbers.len()..1000).collect::<Vec<_>>());
    }
}
