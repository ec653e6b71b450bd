//! Reading git's settings as git does, and telling a harmless change from one that runs a program.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::iter::Peekable;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

pub const MAX_BYTES: u64 = 1 << 20;

/// Keys that name no program, no other settings and no file to write. `*` is any one part.
const HARMLESS: &[&str] = &[
    "advice.*",
    "branch.*.description",
    "branch.*.merge",
    "branch.*.rebase",
    "branch.autosetupmerge",
    "branch.autosetuprebase",
    "color.*",
    "commit.gpgsign",
    "core.autocrlf",
    "core.eol",
    "core.filemode",
    "core.quotepath",
    "core.safecrlf",
    "core.sparsecheckout",
    "core.sparsecheckoutcone",
    "diff.renames",
    "extensions.worktreeconfig",
    "fetch.prune",
    "gc.auto",
    "index.sparse",
    "init.defaultbranch",
    "lfs.repositoryformatversion",
    "merge.conflictstyle",
    "merge.ff",
    "pull.ff",
    "pull.rebase",
    "push.autosetupremote",
    "push.default",
    "rebase.autosquash",
    "rebase.autostash",
    "remote.*.fetch",
    "remote.*.prune",
    "remote.*.tagopt",
    "rerere.enabled",
    "submodule.*.active",
    "tag.gpgsign",
    "user.email",
    "user.name",
];
/// Keys that say where a remote is. A push to one on this machine runs that repository's hooks.
const REMOTE_ADDRESSES: &[&str] = &["remote.*.pushurl", "remote.*.url"];
/// Keys that name a remote. Git takes a name that no remote has for an address.
const REMOTE_NAMES: &[&str] = &["branch.*.pushremote", "branch.*.remote", "remote.pushdefault"];
/// Git only fetches from these.
const SOURCES: &[&str] = &["submodule.*.url"];

#[derive(Debug, PartialEq)]
pub struct Entry {
    /// As `git config --list` gives it.
    pub name: Vec<u8>,
    value: Option<Vec<u8>>,
}

/// The section, the subsection and the key.
type Parts<'a> = (&'a [u8], Option<&'a [u8]>, &'a [u8]);

fn split(name: &[u8]) -> Parts<'_> {
    match (memchr::memchr(b'.', name), memchr::memrchr(b'.', name)) {
        (Some(first), Some(last)) => (&name[..first], name.get(first + 1..last), &name[last + 1..]),
        _ => (b"", None, name),
    }
}

impl Entry {
    pub fn parts(&self) -> Parts<'_> {
        split(&self.name)
    }

    pub fn text(&self) -> &[u8] {
        self.value.as_deref().unwrap_or_default()
    }

    /// Its value as a path, in which `~` stands for `home`.
    pub fn path(&self, home: &Path) -> PathBuf {
        match self.text().strip_prefix(b"~/") {
            Some(rest) => home.join(OsStr::from_bytes(rest)),
            None => OsStr::from_bytes(self.text()).into(),
        }
    }

    fn is_among(&self, patterns: &[&str]) -> bool {
        let (section, subsection, key) = self.parts();
        let fits = |pattern: &&str| {
            let (its_section, its_subsection, its_key) = split(pattern.as_bytes());
            its_section == section
                && its_subsection.is_some() == subsection.is_some()
                && (its_key == key || its_key == b"*")
        };
        patterns.iter().any(fits)
    }

    fn is_harmless(&self) -> bool {
        let is_address =
            [REMOTE_ADDRESSES, REMOTE_NAMES, SOURCES].iter().any(|it| self.is_among(it));
        self.is_among(HARMLESS) || is_address && is_ordinary_address(self.text())
    }
}

/// `NAME::` and an unknown `NAME://` each have git run the program `git-remote-NAME`.
fn is_ordinary_address(address: &[u8]) -> bool {
    let before = |mark: &[u8]| memchr::memmem::find(address, mark).map(|at| &address[..at]);
    let is_helper = |name: &[u8]| !name.contains(&b'/') && !name.contains(&b'[');
    !address.starts_with(b"-")
        && !address.iter().any(u8::is_ascii_control)
        && !before(b"::").is_some_and(is_helper)
        && matches!(before(b"://"), None | Some(b"file" | b"git" | b"http" | b"https" | b"ssh"))
}

/// Whether all that is not harmless stays the same and in the same order, and no push is led to a
/// repository that the run could have made. `is_owners` judges the absolute path of a repository.
pub fn is_harmless_change(old: &[u8], new: &[u8], is_owners: impl Fn(&Path) -> bool) -> bool {
    // Git cuts a name short at a NUL, and would then see another key than we do.
    let (Some(old), Some(new)) = (parse(old), parse(new).filter(|_| !new.contains(&0))) else {
        return false;
    };
    let is_weighty = |entry: &&Entry| !entry.is_harmless();
    old.iter().filter(is_weighty).eq(new.iter().filter(is_weighty))
        && keeps_pushes_safe(&old, &new, is_owners)
}

fn keeps_pushes_safe(old: &[Entry], new: &[Entry], is_owners: impl Fn(&Path) -> bool) -> bool {
    let remotes = remotes_in(new);
    let (old_addresses, old_names) = (values(old, REMOTE_ADDRESSES), values(old, REMOTE_NAMES));
    let is_safe = |address: &[u8]| match local_path(address) {
        None => true,
        // Git gives brackets a meaning even in a path, and decodes `%` in a URL.
        Some(path) if path.iter().any(|byte| b"[%".contains(byte)) => false,
        Some(path) => path.starts_with(b"/") && is_owners(Path::new(OsStr::from_bytes(path))),
    };

    // Once a remote has gone, `git push origin` pushes to whatever is named `origin` in the project.
    remotes_in(old).is_subset(&remotes)
        && values(new, REMOTE_ADDRESSES).difference(&old_addresses).all(|it| is_safe(it))
        && values(new, REMOTE_NAMES)
            .difference(&old_names)
            .all(|name| *name == b"." || remotes.contains(name) || is_safe(name))
}

/// The names of the remotes that have an address.
fn remotes_in(entries: &[Entry]) -> BTreeSet<&[u8]> {
    entries
        .iter()
        .filter(|it| it.is_among(&["remote.*.url"]))
        .filter_map(|it| it.parts().1)
        .collect()
}

fn values<'a>(entries: &'a [Entry], patterns: &[&str]) -> BTreeSet<&'a [u8]> {
    entries.iter().filter(|it| it.is_among(patterns)).map(Entry::text).collect()
}

/// None for an address that names a host, which has a colon before its first slash.
fn local_path(address: &[u8]) -> Option<&[u8]> {
    let has_host = address.split(|&byte| byte == b'/').next().is_some_and(|it| it.contains(&b':'));
    address.strip_prefix(b"file://").or((!has_host).then_some(address))
}

/// All of a regular file that is shorter than `limit`.
pub fn contents(file: &File, limit: u64) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    if file.metadata()?.is_file() && file.take(limit).read_to_end(&mut text)? < limit as _ {
        return Ok(text);
    }
    Err(io::Error::from_raw_os_error(libc::EACCES))
}

/// Nothing for a file that is absent, or that git would refuse.
pub fn read(path: &Path) -> Vec<Entry> {
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = rustix::fs::open(path, flags, Mode::empty()).map(File::from);
    file.ok().and_then(|file| parse(&contents(&file, MAX_BYTES).ok()?)).unwrap_or_default()
}

type Bytes = Peekable<std::vec::IntoIter<u8>>;

fn is_blank(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r')
}

fn is_in_name(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || *byte == b'-'
}

fn take_while(bytes: &mut Bytes, test: impl Fn(&u8) -> bool) -> Vec<u8> {
    std::iter::from_fn(|| bytes.next_if(&test)).collect()
}

/// None where git would report an error.
fn parse(text: &[u8]) -> Option<Vec<Entry>> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let kept = (0..text.len()).filter(|&at| !text[at..].starts_with(b"\r\n"));
    let mut bytes = kept.map(|at| text[at]).collect::<Vec<_>>().into_iter().peekable();

    let (mut section, mut entries) = (Vec::new(), Vec::new());
    while let Some(&byte) = bytes.peek() {
        match byte {
            b'\n' | b' ' | b'\t' | b'\r' => _ = bytes.next(),
            b'#' | b';' => _ = take_while(&mut bytes, |&it| it != b'\n'),
            b'[' => section = parse_section(&mut bytes)?,
            _ if byte.is_ascii_alphabetic() => {
                let key = take_while(&mut bytes, is_in_name).to_ascii_lowercase();
                take_while(&mut bytes, |it| matches!(it, b' ' | b'\t'));
                let value = match bytes.next() {
                    None | Some(b'\n') => None,
                    Some(b'=') => Some(parse_value(&mut bytes)?),
                    Some(_) => return None,
                };
                entries.push(Entry { name: [section.clone(), key].concat(), value });
            }
            _ => return None,
        }
    }
    Some(entries)
}

/// Returns what the section's keys begin with.
fn parse_section(bytes: &mut Bytes) -> Option<Vec<u8>> {
    bytes.next();
    let mut name = take_while(bytes, |it| is_in_name(it) || *it == b'.').to_ascii_lowercase();
    if !take_while(bytes, is_blank).is_empty() {
        bytes.next_if_eq(&b'"')?;
        name.push(b'.');
        while bytes.next_if_eq(&b'"').is_none() {
            bytes.next_if_eq(&b'\\');
            name.push(bytes.next_if(|&it| it != b'\n')?);
        }
    }
    bytes.next_if(|&it| it == b']' && !name.is_empty())?;
    name.push(b'.');
    Some(name)
}

fn parse_value(bytes: &mut Bytes) -> Option<Vec<u8>> {
    let (mut value, mut blanks, mut is_quoted) = (Vec::new(), Vec::new(), false);
    while let Some(byte) = bytes.next_if(|&it| it != b'\n') {
        if !is_quoted && is_blank(&byte) {
            blanks.extend((!value.is_empty()).then_some(byte));
            continue;
        }
        if !is_quoted && matches!(byte, b'#' | b';') {
            take_while(bytes, |&it| it != b'\n');
            continue;
        }

        value.append(&mut blanks);
        match byte {
            b'"' => is_quoted = !is_quoted,
            b'\\' => match bytes.next() {
                None | Some(b'\n') => {}
                Some(b'b') => value.push(8),
                Some(b'n') => value.push(b'\n'),
                Some(b't') => value.push(b'\t'),
                Some(same @ (b'\\' | b'"')) => value.push(same),
                Some(_) => return None,
            },
            _ => value.push(byte),
        }
    }
    (!is_quoted).then_some(value)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const OLD: &str = "[core]\n\tbare = false\n\teditor = vi\n[user]\n\tname = A\n";

    fn allows(old: &str, new: &str) -> bool {
        is_harmless_change(old.as_bytes(), new.as_bytes(), |path| path == "/owners")
    }

    #[test]
    fn a_push_is_led_to_no_path_but_the_owners() {
        let old = "[remote \"a\"]\nurl = ../old\n[branch \"main\"]\nremote = a\n";
        let adding = |key: &str, value: &str| allows(old, &format!("{old}{key} = {value}\n"));
        for key in ["[remote.b] url", "[remote.a] pushurl", "[remote] pushdefault", "remote"] {
            for value in ["/owners", "file:///owners", "host:a/b", "https://host/a"] {
                assert!(adding(key, value), "{key} {value}");
            }
            for value in ["/other", "file:///other", "owners", "./a:b", "~/a", "file://a/b", ""] {
                assert!(!adding(key, value), "{key} {value}");
            }
        }
        assert!(adding("[branch.b] remote", "a") && adding("[branch.b] remote", "."));
        assert!(adding("[remote.b] url", "../old") && !adding("[remote.b] url", "a"));
        assert!(!allows(old, &old.replace("url", "pushurl")) && !allows(old, ""));
    }

    #[test]
    fn only_harmless_keys_may_change() {
        let adding = |text: &str| allows(OLD, &[OLD, text].concat());
        assert!(adding("[remote \"a.b\"]\nurl = git@host:a\nfetch = +refs/*:refs/*\n"));
        assert!(adding("[remote \"a\"]\nurl = ssh://[::1]/a\n[Branch.x]\nremote=a\n"));
        for text in [
            "[core]\nfsmonitor = x\n",
            "[CORE] hooksPath=x",
            "[include]\npath = x\n",
            "[remote \"a\"]\nurl = ext::sh\n",
            "[remote \"a\"]\nurl = own://x\n",
            "[remote \"a\"]\nuploadpack = x\n",
            "[remote \"a.uploadpack\0\"]\nfetch = x\n",
            "email = a # \\\n[core]\npager = x\n",
            "[user",
        ] {
            assert!(!adding(text), "{text}");
        }
        assert!(!allows(OLD, &OLD.replace("vi", "x")) && !allows(OLD, ""));
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn it_reads_what_git_reads(
            pieces in prop::collection::vec(
                prop::sample::select(&[
                    "\n[a]", "\n[A.b]", "\n[a \"B\\\"\\c\"]", "\nk = ", "\nK-2", "\nk=", "\n", "\r\n",
                    "\\\n", "\\\r\n", "\\n", "\\\\", "\"x; y\"", "\"", " ", "#", ";", "v", "[b]",
                ][..]),
                0..10,
            )
        ) {
            let (file, text) = (tempfile::NamedTempFile::new()?, format!("[s]\n{}", pieces.concat()));
            std::fs::write(&file, &text)?;
            let mut git = std::process::Command::new("git");
            let listed = git.args(["config", "-z", "--list", "--file"]).arg(file.path()).output()?;

            let as_listed = |Entry { name, value }| match value {
                Some(value) => [name, vec![b'\n'], value, vec![0]].concat(),
                None => [name, vec![0]].concat(),
            };
            let ours = parse(text.as_bytes()).map(|all| all.into_iter().flat_map(as_listed).collect());
            prop_assert_eq!(ours, listed.status.success().then_some(listed.stdout));
        }
    }
}
