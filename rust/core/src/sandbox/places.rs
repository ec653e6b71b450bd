//! Where the home directories are, and where in them a user's tools keep things.
//!
//! Only the caller's environment is believed. A run's own `env` could name any directory a cache.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::links::{Resolved, Resolver};
use crate::inherited;
use crate::sys::search_path;

/// These stay hidden inside a directory that is readable, and wherever a link leads them.
const CREDENTIAL_STORES: &[&str] = &[
    "~/.aws",
    "~/.azure",
    "~/.claude/.credentials.json",
    "~/.claude.json",
    "~/.codex/auth.json",
    "~/.docker/config.json",
    "~/.gem/credentials",
    "~/.gemini/oauth_creds.json",
    "~/.git-credentials",
    "~/.kube",
    "~/.local/state/runward",
    "~/.mozilla",
    "~/.my.cnf",
    "~/.netrc",
    "~/.npmrc",
    "~/.password-store",
    "~/.pgpass",
    "~/.pypirc",
    "~/.ssh",
    "~/.terraform.d",
    "~/.vault-token",
    "$CARGO_HOME/credentials",
    "$CARGO_HOME/credentials.toml",
    "$GNUPGHOME",
    "$HF_HOME/stored_tokens",
    "$HF_HOME/token",
    "$XDG_CONFIG_HOME/chromium",
    "$XDG_CONFIG_HOME/gcloud",
    "$XDG_CONFIG_HOME/gh",
    "$XDG_CONFIG_HOME/git/credentials",
    "$XDG_CONFIG_HOME/glab-cli",
    "$XDG_CONFIG_HOME/google-chrome",
    "$XDG_CONFIG_HOME/op",
    "$XDG_CONFIG_HOME/rclone",
    "$XDG_DATA_HOME/keyrings",
    "$XDG_DATA_HOME/uv/credentials",
];

/// Where home directories are kept, and a user's sockets and passing credentials.
const PRIVATE: &[&str] = &["/home", "/root", "/run/user"];
/// A container or a service's account may have one of these as its home. It is nobody's own.
const OF_THE_SYSTEM: &[&str] = &[
    "/",
    "/bin",
    "/dev",
    "/etc",
    "/opt",
    "/run",
    "/sbin",
    "/srv",
    "/tmp",
    "/usr",
    "/usr/bin",
    "/usr/local",
    "/usr/sbin",
    "/var",
    "/var/tmp",
];
/// The accounts of people begin here. Those below belong to services.
const FIRST_PERSON: u32 = 1000;

/// What a variable stands for when it is not set.
const DEFAULTS: &[(&str, &str)] = &[
    ("ASDF_DATA_DIR", "~/.asdf"),
    ("CARGO_HOME", "~/.cargo"),
    ("FNM_DIR", "$XDG_DATA_HOME/fnm"),
    ("GNUPGHOME", "~/.gnupg"),
    ("GOCACHE", "$XDG_CACHE_HOME/go-build"),
    ("GOMODCACHE", "$GOPATH/pkg/mod"),
    ("GOPATH", "~/go"),
    ("HF_HOME", "$XDG_CACHE_HOME/huggingface"),
    ("MISE_DATA_DIR", "$XDG_DATA_HOME/mise"),
    ("NVM_DIR", "~/.nvm"),
    ("PIP_CACHE_DIR", "$XDG_CACHE_HOME/pip"),
    ("PLAYWRIGHT_BROWSERS_PATH", "$XDG_CACHE_HOME/ms-playwright"),
    ("PYENV_ROOT", "~/.pyenv"),
    ("RBENV_ROOT", "~/.rbenv"),
    ("RUSTUP_HOME", "~/.rustup"),
    ("SDKMAN_DIR", "~/.sdkman"),
    ("UV_CACHE_DIR", "$XDG_CACHE_HOME/uv"),
    ("UV_PYTHON_INSTALL_DIR", "$XDG_DATA_HOME/uv/python"),
    ("VOLTA_HOME", "~/.volta"),
    ("XDG_CACHE_HOME", "~/.cache"),
    ("XDG_CONFIG_HOME", "~/.config"),
    ("XDG_DATA_HOME", "~/.local/share"),
    ("npm_config_cache", "~/.npm"),
];

/// In a block of entries that each end in NUL, of which the last of a name holds.
pub fn variable<'a>(environment: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let mut entries = environment.rsplit(|&byte| byte == 0);
    entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}

fn absolute(bytes: &[u8]) -> Option<PathBuf> {
    bytes.starts_with(b"/").then(|| OsStr::from_bytes(bytes).into())
}

/// Each account's id and home. The executable is static, so it cannot ask the C library, which would
/// load modules.
fn accounts() -> Vec<(u32, PathBuf)> {
    let account = |line: &[u8]| {
        let mut columns = line.split(|&byte| byte == b':');
        let id = str::from_utf8(columns.nth(2)?).ok()?.parse().ok()?;
        Some((id, absolute(columns.nth(2)?)?))
    };
    let text = std::fs::read("/etc/passwd").unwrap_or_default();
    text.split(|&byte| byte == b'\n').filter_map(account).collect()
}

pub struct Places<'a> {
    variables: HashMap<&'a [u8], &'a [u8]>,
    resolver: Resolver,
    /// `$HOME`, and then the account's own if that is another: `ssh` goes by the latter.
    pub homes: Vec<PathBuf>,
    /// Other people's homes that are not in `/home`.
    further_homes: Vec<PathBuf>,
}

impl<'a> Places<'a> {
    pub fn new(environment: &'a [u8]) -> Self {
        let (accounts, own_id) = (accounts(), rustix::process::geteuid().as_raw());
        let named = variable(environment, "HOME").and_then(absolute);
        let own = accounts.iter().find(|(id, _)| *id == own_id).map(|(_, home)| home.clone());
        let mut homes: Vec<_> = named.into_iter().chain(own).collect();
        homes.dedup();

        let of_people = accounts.into_iter().filter(|(id, _)| *id >= FIRST_PERSON);
        let further = of_people.map(|(_, home)| home).filter(|home| !home.starts_with("/home"));
        let (variables, resolver) = (inherited::values(environment), Resolver::default());
        Self { variables, resolver, homes, further_homes: further.collect() }
    }

    pub fn resolve(&self, path: &Path) -> Resolved {
        self.resolver.resolve(path)
    }

    fn variable(&self, name: &str) -> Option<&'a [u8]> {
        self.variables.get(name.as_bytes()).copied()
    }

    /// The real paths of the directories in which a run may read only what it is granted.
    pub fn private(&self) -> Vec<PathBuf> {
        let homes = self.homes.iter().chain(&self.further_homes).map(PathBuf::as_path);
        let all = PRIVATE.iter().map(Path::new).chain(homes).map(|path| self.resolve(path).real);
        all.filter(|real| !OF_THE_SYSTEM.iter().any(|it| real == Path::new(it))).collect()
    }

    /// Every place that the pattern may mean, the one in use first.
    pub fn expand(&self, pattern: &str) -> Vec<PathBuf> {
        let (head, rest) = pattern.split_once('/').unwrap_or((pattern, ""));
        let bases = match head.strip_prefix('$') {
            None => self.homes.clone(),
            Some(name) => {
                let set = self.variable(name).and_then(absolute);
                let default = DEFAULTS.iter().filter(|(known, _)| *known == name);
                set.into_iter().chain(default.flat_map(|(_, it)| self.expand(it))).collect()
            }
        };
        bases.iter().map(|base| base.join(rest).components().collect()).collect()
    }

    pub fn credential_stores(&self) -> impl Iterator<Item = PathBuf> {
        CREDENTIAL_STORES.iter().flat_map(|pattern| self.expand(pattern))
    }

    /// The place that a tool would take the pattern to mean.
    pub fn in_use(&self, pattern: &str) -> Option<PathBuf> {
        self.expand(pattern).into_iter().next()
    }

    pub fn is_data(&self, directory: &Path) -> bool {
        self.expand("$XDG_DATA_HOME").iter().any(|data| data == directory)
    }

    fn path_variable(&self) -> &'a [u8] {
        self.variable("PATH").unwrap_or(search_path::DEFAULT.as_bytes())
    }

    /// The absolute directories on the caller's `PATH`.
    pub fn search_path(&self) -> impl Iterator<Item = &'a Path> + use<'a> {
        let all = self.path_variable().split(|&byte| byte == b':');
        all.map(|bytes| Path::new(OsStr::from_bytes(bytes))).filter(|path| path.is_absolute())
    }

    pub fn has_program(&self, name: &str) -> bool {
        search_path::programs(name.as_bytes(), self.path_variable(), Path::new("/"))
            .next()
            .is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_store_has_a_default() {
        let places = Places::new(b"HOME=/h\0");
        for pattern in CREDENTIAL_STORES {
            assert!(places.expand(pattern)[0].starts_with("/h"), "{pattern}");
        }
    }

    #[test]
    fn a_moved_store_is_hidden_in_both_places() {
        let places = Places::new(b"HOME=/h\0CARGO_HOME=/c\0");
        let stores: Vec<_> = places.credential_stores().collect();
        assert!(stores.contains(&"/c/credentials.toml".into()));
        assert!(stores.contains(&"/h/.cargo/credentials.toml".into()));
    }

    #[test]
    fn a_home_that_is_part_of_the_system_is_not_private() {
        assert!(Places::new(b"HOME=/h\0").private().contains(&"/h".into()));
        assert!(!Places::new(b"HOME=/\0").private().contains(&"/".into()));
    }
}
