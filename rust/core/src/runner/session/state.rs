//! What a session keeps between commands: a directory, and how its variables differ from inherited ones.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::if_present;
use crate::os_text::OsText;
use crate::sys::file::{self, Exclusive};

/// No variable has this name.
pub const DIRECTORY: &[u8] = b"";

#[derive(Default, PartialEq, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub cwd: Option<OsText>,
    /// For sandboxed commands: the `cwd` beneath which they may write, wherever they have moved to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root: Option<OsText>,
    /// `NAME=value`, or just `NAME` for an inherited variable that was unset.
    env: Vec<OsText>,
    /// When the command began that last changed each variable, or the [`DIRECTORY`].
    changed_by: BTreeMap<String, u64>,
}

pub fn entries(block: &[u8]) -> impl Iterator<Item = &[u8]> {
    block.split(|&byte| byte == 0).filter(|entry| !entry.is_empty())
}

pub fn name_of(entry: &[u8]) -> &[u8] {
    &entry[..memchr::memchr(b'=', entry).unwrap_or(entry.len())]
}

impl State {
    pub fn read(path: &Path) -> io::Result<Self> {
        let Some(bytes) = if_present(std::fs::read(path))? else { return Ok(Self::default()) };
        Ok(serde_json::from_slice(&bytes)?)
    }

    /// Changes the stored state, which commands that end at the same moment do in turn.
    pub fn update(path: &Path, change: impl FnOnce(&mut Self)) -> io::Result<()> {
        file::make_directory(path.parent().unwrap_or(path))?;
        let _turn =
            Exclusive::wait_for(file::private().create(true).open(path.with_file_name("lock"))?)?;
        let mut state = Self::read(path)?;
        let before = state.clone();
        change(&mut state);
        if state == before {
            return Ok(());
        }

        let draft = path.with_file_name("draft");
        let mut file = file::private().create(true).truncate(true).open(&draft)?;
        file.write_all(&serde_json::to_vec(&state)?)?;
        std::fs::rename(draft, path)
    }

    /// Whether a command that `found` the session so, at `began_us`, may change `name`. It may not
    /// undo one that began later. `found` keeps a clock that is set back from barring it.
    pub fn claim(&mut self, name: &[u8], found: &Self, began_us: u64) -> bool {
        let name = String::from_utf8_lossy(name);
        let last = self.changed_by.get(&*name);
        let may = last == found.changed_by.get(&*name) || last <= Some(&began_us);
        if may {
            self.changed_by.insert(name.into_owned(), began_us);
        }
        may
    }

    pub fn set(&mut self, name: &[u8], value: Option<&[u8]>, inherited: &[u8]) {
        let entry = value.map(|value| [name, b"=", value].concat());
        self.env.retain(|other| name_of(&other.0) != name);
        if entries(inherited).find(|other| name_of(other) == name) != entry.as_deref() {
            self.env.push(OsText(entry.unwrap_or_else(|| name.to_vec())));
        }
    }

    /// The inherited block of entries, with the session's differences.
    pub fn laid_over(&self, inherited: &[u8]) -> Vec<u8> {
        let own = || self.env.iter().map(|entry| entry.0.as_slice());
        let kept = entries(inherited).filter(|entry| own().all(|it| name_of(it) != name_of(entry)));
        let set = own().filter(|entry| entry.contains(&b'='));
        kept.chain(set).flat_map(|entry| entry.iter().copied().chain([0])).collect()
    }
}
