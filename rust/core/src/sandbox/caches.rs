//! Where a sandboxed run's tools keep what they download and build.
//!
//! The owner's tools run what they find in their caches, so a run that could write there could run
//! code unconfined. Each project therefore has caches of its own, which variables lead the tools to.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::places::Places;

/// Each variable with its value, in which `{own}` is the project's cache directory. Most tools
/// follow the XDG variables, such as pip, uv, pre-commit, Poetry, pnpm, Deno, ccache and Chromium.
const OWN: &[(&str, &str)] = &[
    ("BUN_INSTALL_CACHE_DIR", "{own}/bun"),
    // `cargo new` would fail as it makes a `.git`, which is a protected name.
    ("CARGO_CARGO_NEW_VCS", "none"),
    ("CARGO_HOME", "{own}/cargo"),
    ("GOPATH", "{own}/go"),
    ("GRADLE_USER_HOME", "{own}/gradle"),
    // Maven stops if it cannot read the settings in its user's home, which hold passwords.
    ("MAVEN_OPTS", "-Duser.home={own}/maven"),
    ("NUGET_PACKAGES", "{own}/nuget"),
    ("UV_PYTHON_BIN_DIR", "{own}/bin"),
    ("UV_TOOL_BIN_DIR", "{own}/bin"),
    ("XDG_CACHE_HOME", "{own}/cache"),
    (SETTINGS, "{own}/config"),
    ("XDG_DATA_HOME", "{own}/data"),
    ("XDG_STATE_HOME", "{own}/state"),
    ("YARN_GLOBAL_FOLDER", "{own}/yarn"),
    ("npm_config_cache", "{own}/npm"),
];
const SETTINGS: &str = "XDG_CONFIG_HOME";

/// Toolchains that their tools would no longer find, once the XDG variables have moved.
const LEFT_IN_PLACE: &[&str] =
    &["MISE_DATA_DIR", "PLAYWRIGHT_BROWSERS_PATH", "UV_PYTHON_INSTALL_DIR"];

/// A name and a value.
type Variable = (&'static str, &'static str);

/// What `@caches` stands for: a program, its cache, and the variable and value that lead it there.
///
/// A path that ends in `/` is a directory. In a value, `{shared}` is the path and `{parent}` is the
/// directory above it. None of these paths holds settings, or programs that are on `PATH`.
const SHARED: &[(&str, &str, Option<Variable>)] = &[
    ("python3", "$PIP_CACHE_DIR/", Some(("PIP_CACHE_DIR", "{shared}"))),
    ("uv", "$UV_CACHE_DIR/", Some(("UV_CACHE_DIR", "{shared}"))),
    ("poetry", "$XDG_CACHE_HOME/pypoetry/", Some(("POETRY_CACHE_DIR", "{shared}"))),
    ("npm", "$npm_config_cache/", Some(("npm_config_cache", "{shared}"))),
    ("yarn", "$XDG_CACHE_HOME/yarn/", Some(("YARN_CACHE_FOLDER", "{shared}"))),
    ("pnpm", "$XDG_DATA_HOME/pnpm/store/", Some(("PNPM_HOME", "{parent}"))),
    ("bun", "~/.bun/install/cache/", Some(("BUN_INSTALL_CACHE_DIR", "{shared}"))),
    ("deno", "$XDG_CACHE_HOME/deno/", Some(("DENO_DIR", "{shared}"))),
    ("cargo", "$CARGO_HOME/registry/", Some(("CARGO_HOME", "{parent}"))),
    ("cargo", "$CARGO_HOME/git/", None),
    ("cargo", "$CARGO_HOME/.package-cache", None),
    ("cargo", "$CARGO_HOME/.package-cache-mutate", None),
    ("go", "$GOCACHE/", Some(("GOCACHE", "{shared}"))),
    ("go", "$GOMODCACHE/", Some(("GOMODCACHE", "{shared}"))),
    (
        "mvn",
        "~/.m2/repository/",
        Some(("MAVEN_OPTS", "-Duser.home={own}/maven -Dmaven.repo.local={shared}")),
    ),
    ("ccache", "$XDG_CACHE_HOME/ccache/", Some(("CCACHE_DIR", "{shared}"))),
];

/// One of the owner's caches.
pub struct Cache {
    /// Its real path, once a layout has admitted it.
    pub path: PathBuf,
    pub is_directory: bool,
    pub program: &'static str,
    /// The path by which its tool knows it.
    usual: PathBuf,
    variable: Option<(&'static str, &'static str)>,
}

pub fn shared(places: &Places) -> impl Iterator<Item = Cache> {
    SHARED.iter().filter_map(|&(program, pattern, variable)| {
        let usual = places.in_use(pattern)?;
        let is_directory = pattern.ends_with('/');
        Some(Cache { path: usual.clone(), is_directory, program, usual, variable })
    })
}

/// How a run's tools are led to their caches.
#[derive(Default)]
pub struct Routes {
    /// Each variable's name, its value with the blanks still in it, and the path for `{shared}`.
    variables: Vec<(&'static str, &'static str, PathBuf)>,
    /// Links to make in the project's cache directory, to settings that the run may read.
    pub links: Vec<(&'static str, PathBuf)>,
}

impl Routes {
    /// `shared` are the owner's caches that the run may write. `readable` is what it has named.
    pub fn new<'a>(
        places: &Places,
        project: &Path,
        shared: impl Iterator<Item = &'a Cache>,
        readable: &[PathBuf],
    ) -> Self {
        let mut variables: Vec<_> =
            OWN.iter().map(|&(name, value)| (name, value, PathBuf::new())).collect();
        for cache in shared {
            if let Some((name, value)) = cache.variable {
                variables.retain(|(other, ..)| *other != name);
                variables.push((name, value, cache.usual.clone()));
            }
        }
        for name in LEFT_IN_PLACE {
            let found = places.in_use(&format!("${name}")).filter(|path| path.is_dir());
            variables.extend(found.map(|path| (*name, "{shared}", path)));
        }

        // A request that names one of the owner's settings wants its tool to find them.
        let settings = places.in_use(&format!("${SETTINGS}")).unwrap_or_default();
        let real = settings.canonicalize().unwrap_or_else(|_| settings.clone());
        if readable.iter().any(|path| path.starts_with(&real) || real.starts_with(path)) {
            variables.retain(|(name, ..)| *name != SETTINGS);
        }

        let mut links = vec![("config/git", settings.join("git"))];
        // Cargo reads the `.cargo` of each directory above the project, and would read it twice.
        let cargo = places.in_use("$CARGO_HOME").unwrap_or_default();
        if !project.ancestors().any(|above| above.join(".cargo") == cargo) {
            links.push(("cargo/config.toml", cargo.join("config.toml")));
        }
        links.retain(|(_, target)| target.exists());
        Self { variables, links }
    }

    /// As entries that each end in NUL.
    pub fn variables(&self, own: &Path) -> Vec<u8> {
        let mut block = Vec::new();
        for (name, value, shared) in &self.variables {
            block.extend([name.as_bytes(), b"="].concat());
            for part in value.split(['{', '}']) {
                let filled = match part {
                    "own" => own.as_os_str(),
                    "shared" => shared.as_os_str(),
                    "parent" => shared.parent().unwrap_or(shared).as_os_str(),
                    text => OsStr::new(text),
                };
                block.extend(filled.as_bytes());
            }
            block.push(0);
        }
        block
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sandbox::places::variable;

    #[test]
    fn every_shared_cache_has_a_default() {
        let places = Places::new(b"HOME=/h\0");
        assert_eq!(shared(&places).filter(|it| it.path.starts_with("/h")).count(), SHARED.len());
    }

    #[test]
    fn a_shared_cache_takes_the_place_of_the_projects_own() {
        let places = Places::new(b"HOME=/h\0CARGO_HOME=/c\0GOPATH=relative\0");
        let caches: Vec<_> = shared(&places).filter(|cache| cache.program != "npm").collect();
        let routes = Routes::new(&places, Path::new("/p"), caches.iter(), &[]);
        let block = routes.variables(Path::new("/own"));

        assert_eq!(variable(&block, "CARGO_HOME").unwrap(), b"/c");
        assert_eq!(variable(&block, "GOMODCACHE").unwrap(), b"/h/go/pkg/mod");
        assert_eq!(variable(&block, "npm_config_cache").unwrap(), b"/own/npm");
    }
}
