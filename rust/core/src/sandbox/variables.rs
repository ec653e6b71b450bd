//! Which of the caller's variables a sandboxed run inherits.
//!
//! Any variable may hold a token, and no rule can tell which do. So this lists those that pass.

use crate::spec::RunSpec;

/// A sandbox sets this to 1.
pub const MARK: &str = "RUNWARD_SANDBOX";

const ORDINARY: &[&str] = &[
    "CLICOLOR",
    "CLICOLOR_FORCE",
    "COLORTERM",
    "COLUMNS",
    "FORCE_COLOR",
    "HOME",
    "LANG",
    "LANGUAGE",
    "LINES",
    "LOCALE_ARCHIVE",
    "LOCPATH",
    "LOGNAME",
    "NO_COLOR",
    "PATH",
    "PWD",
    "RUNWARD_HOME",
    "SHELL",
    "TERM",
    "TERMINFO",
    "TERMINFO_DIRS",
    "TZ",
    "TZDIR",
    "USER",
];

/// The categories of a locale. Other names that begin with `LC_` carry data through `ssh`.
const LOCALE: &[&str] = &[
    "LC_ADDRESS",
    "LC_ALL",
    "LC_COLLATE",
    "LC_CTYPE",
    "LC_IDENTIFICATION",
    "LC_MEASUREMENT",
    "LC_MESSAGES",
    "LC_MONETARY",
    "LC_NAME",
    "LC_NUMERIC",
    "LC_PAPER",
    "LC_TELEPHONE",
    "LC_TIME",
];

/// Each names the certificates to trust. The run may read what it names.
pub const CERTIFICATES: &[&str] = &[
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "GIT_SSL_CAPATH",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
];

/// Each names a directory that holds toolchains and nothing else. The run may read all of it.
pub const TOOLCHAIN_ROOTS: &[&str] = &[
    "ANDROID_HOME",
    "ASDF_DATA_DIR",
    "ASDF_DIR",
    "DOTNET_ROOT",
    "FNM_DIR",
    "GOROOT",
    "JAVA_HOME",
    "MISE_DATA_DIR",
    "NVM_DIR",
    "PLAYWRIGHT_BROWSERS_PATH",
    "PYENV_ROOT",
    "RBENV_ROOT",
    "RUSTUP_HOME",
    "SDKMAN_DIR",
    "UV_PYTHON_INSTALL_DIR",
    "VOLTA_HOME",
];

/// These choose among the toolchains, or among git's settings.
const CHOICES: &[&str] = &[
    "CONDA_DEFAULT_ENV",
    "CONDA_PREFIX",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_NOSYSTEM",
    "GOTOOLCHAIN",
    "LD_LIBRARY_PATH",
    "PYENV_VERSION",
    "RBENV_VERSION",
    "RUSTUP_TOOLCHAIN",
    "VIRTUAL_ENV",
    "XDG_CONFIG_HOME",
];

/// Whether the request or its server has asked for this variable by name.
pub fn is_named(spec: &RunSpec, name: &[u8]) -> bool {
    let mut named = spec.pass_env.iter().chain(&spec.env_default_names).flatten();
    named.any(|each| each.as_bytes() == name)
}

/// Whether a sandboxed run gets the caller's value.
pub fn passes(spec: &RunSpec, name: &[u8]) -> bool {
    let lists = [ORDINARY, LOCALE, CERTIFICATES, TOOLCHAIN_ROOTS, CHOICES];
    let is_usual = lists.into_iter().flatten().any(|each| each.as_bytes() == name);
    !spec.clear_env() && (is_usual || is_named(spec, name))
}

/// What a sandboxed run inherits: those of `caller` that pass, and the sandbox's `own`.
///
/// All three are blocks of entries that each end in NUL. The sandbox's value of a variable outranks
/// the caller's, except where the request has named that variable.
pub fn inherited(spec: &RunSpec, caller: &[u8], own: &[u8]) -> Vec<u8> {
    let mut own: Vec<_> = entries(own).collect();
    let mut block = Vec::new();
    for (name, entry) in entries(caller).filter(|(name, _)| passes(spec, name)) {
        if is_named(spec, name) {
            own.retain(|(other, _)| *other != name);
        }
        if own.iter().all(|(other, _)| *other != name) {
            block.extend_from_slice(entry);
        }
    }
    own.iter().for_each(|(_, entry)| block.extend_from_slice(entry));
    block
}

/// Each variable's name, with its whole entry.
fn entries(block: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let all = block.split_inclusive(|&byte| byte == 0);
    all.filter_map(|entry| Some((&entry[..memchr::memchr(b'=', entry)?], entry)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALLER: &[u8] = b"PATH=/bin\0TOKEN=t\0LC_TOKEN=t\0XDG_CONFIG_HOME=/c\0TMPDIR=/t\0";
    const OWN: &[u8] = b"XDG_CONFIG_HOME=/own\0TMPDIR=/own\0";

    #[test]
    fn only_listed_and_named_variables_pass() {
        let usual = inherited(&RunSpec::default(), CALLER, OWN);
        assert_eq!(usual, b"PATH=/bin\0XDG_CONFIG_HOME=/own\0TMPDIR=/own\0");

        let pass_env = Some(vec!["TOKEN".to_owned(), "TMPDIR".to_owned()]);
        let wider = RunSpec { pass_env, ..RunSpec::default() };
        let expected = b"PATH=/bin\0TOKEN=t\0TMPDIR=/t\0XDG_CONFIG_HOME=/own\0";
        assert_eq!(inherited(&wider, CALLER, OWN), expected);

        assert_eq!(inherited(&RunSpec { clear_env: Some(true), ..wider }, CALLER, OWN), OWN);
    }
}
