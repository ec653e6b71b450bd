//! Where a user's credentials and package caches are.
//!
//! Only the caller's environment is believed. A run's own `env` could name any directory a cache.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::sys::search_path;

const CREDENTIAL_STORES: &[&str] = &[
    "~/.aws",
    "~/.azure",
    "~/.claude/.credentials.json",
    "~/.codex/auth.json",
    "~/.docker/config.json",
    "~/.gem/credentials",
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

/// Each with the program that uses it. A name that ends in `/` is a directory, which is made if
/// that program is installed: the run could not make it. None holds settings or programs on `PATH`.
const CACHES: &[(&str, &str)] = &[
    ("python3", "$PIP_CACHE_DIR/"),
    ("uv", "$UV_CACHE_DIR/"),
    ("poetry", "$XDG_CACHE_HOME/pypoetry/"),
    ("npm", "$npm_config_cache/"),
    ("npm", "$XDG_CACHE_HOME/node-gyp/"),
    ("yarn", "$XDG_CACHE_HOME/yarn/"),
    ("pnpm", "$XDG_CACHE_HOME/pnpm/"),
    ("pnpm", "$XDG_DATA_HOME/pnpm/store/"),
    ("bun", "~/.bun/install/cache/"),
    ("deno", "$XDG_CACHE_HOME/deno/"),
    ("cargo", "$CARGO_HOME/registry/"),
    ("cargo", "$CARGO_HOME/git/"),
    ("cargo", "$CARGO_HOME/.package-cache"),
    ("cargo", "$CARGO_HOME/.package-cache-mutate"),
    ("go", "$GOCACHE/"),
    ("go", "$GOMODCACHE/"),
    ("go", "$GOPATH/pkg/sumdb/"),
    ("mvn", "~/.m2/repository/"),
    ("ccache", "$XDG_CACHE_HOME/ccache/"),
];

/// What a variable stands for when it is not set.
const DEFAULTS: &[(&str, &str)] = &[
    ("CARGO_HOME", "~/.cargo"),
    ("GNUPGHOME", "~/.gnupg"),
    ("GOCACHE", "$XDG_CACHE_HOME/go-build"),
    ("GOMODCACHE", "$GOPATH/pkg/mod"),
    ("GOPATH", "~/go"),
    ("HF_HOME", "$XDG_CACHE_HOME/huggingface"),
    ("PIP_CACHE_DIR", "$XDG_CACHE_HOME/pip"),
    ("UV_CACHE_DIR", "$XDG_CACHE_HOME/uv"),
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

/// The executable is static, so it cannot ask the C library, which would load modules.
fn account_home() -> Option<PathBuf> {
    let (accounts, uid) = (std::fs::read("/etc/passwd").ok()?, rustix::process::geteuid().as_raw());
    let uid = uid.to_string();
    accounts.split(|&byte| byte == b'\n').find_map(|line| {
        let mut columns = line.split(|&byte| byte == b':');
        columns.nth(2).filter(|&found| found == uid.as_bytes())?;
        absolute(columns.nth(2)?)
    })
}

pub struct Cache {
    pub path: PathBuf,
    pub is_directory: bool,
    program: &'static str,
}

pub struct Places<'a> {
    environment: &'a [u8],
    /// `$HOME`, and then the account's own if that is another: `ssh` goes by the latter.
    pub homes: Vec<PathBuf>,
}

impl<'a> Places<'a> {
    pub fn new(environment: &'a [u8]) -> Self {
        let named = variable(environment, "HOME").and_then(absolute);
        let mut homes: Vec<_> = named.into_iter().chain(account_home()).collect();
        homes.dedup();
        Self { environment, homes }
    }

    /// Every place that the pattern may mean, the one in use first.
    fn expand(&self, pattern: &str) -> Vec<PathBuf> {
        let (head, rest) = pattern.split_once('/').unwrap_or((pattern, ""));
        let bases = match head.strip_prefix('$') {
            None => self.homes.clone(),
            Some(name) => {
                let set = variable(self.environment, name).and_then(absolute);
                let default = DEFAULTS.iter().filter(|(known, _)| *known == name);
                set.into_iter().chain(default.flat_map(|(_, it)| self.expand(it))).collect()
            }
        };
        bases.iter().map(|base| base.join(rest).components().collect()).collect()
    }

    pub fn credential_stores(&self) -> impl Iterator<Item = PathBuf> {
        CREDENTIAL_STORES.iter().flat_map(|pattern| self.expand(pattern))
    }

    pub fn caches(&self) -> impl Iterator<Item = Cache> {
        CACHES.iter().filter_map(|&(program, pattern)| {
            let path = self.expand(pattern).into_iter().next()?;
            Some(Cache { path, is_directory: pattern.ends_with('/'), program })
        })
    }

    pub fn is_in_use(&self, cache: &Cache) -> bool {
        let path = variable(self.environment, "PATH").unwrap_or(search_path::DEFAULT.as_bytes());
        search_path::programs(cache.program.as_bytes(), path, Path::new("/")).next().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_has_a_default() {
        let places = Places::new(b"HOME=/h\0");
        for pattern in CREDENTIAL_STORES.iter().chain(CACHES.iter().map(|(_, it)| it)) {
            assert!(places.expand(pattern)[0].starts_with("/h"), "{pattern}");
        }
    }

    #[test]
    fn a_moved_store_is_hidden_in_both_places_and_a_moved_cache_is_writable_in_one() {
        let places = Places::new(b"HOME=/h\0CARGO_HOME=/c\0GOPATH=relative\0");
        let stores: Vec<_> = places.credential_stores().collect();
        assert!(stores.contains(&"/c/credentials.toml".into()));
        assert!(stores.contains(&"/h/.cargo/credentials.toml".into()));

        let caches: Vec<_> = places.caches().map(|cache| cache.path).collect();
        assert!(caches.contains(&"/c/registry".into()) && caches.contains(&"/h/go/pkg/mod".into()));
        assert!(!caches.contains(&"/h/.cargo/registry".into()));
    }
}
