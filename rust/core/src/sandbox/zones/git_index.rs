//! Reading git's index, to tell whether each path in it stays inside the worktree.
//!
//! Git checks a path as it adds one, and trusts those that it reads. With a submodule at `../a`,
//! the owner's `git status` would obey the settings of the repository there. The format is that of
//! gitformat-index(5). Whatever git might read in another way than this module does is refused.

const HEADER_BYTES: usize = 12;
/// An entry begins with ten numbers from `stat`.
const STAT_BYTES: usize = 40;
const MODE_AT: usize = 24;
const DIRECTORY_MODE: usize = 0o040_000;
const HAS_MORE_FLAGS: usize = 0x4000;
/// The bits of an entry's flags that give the length of its path. All are set for a longer path.
const LENGTH: usize = 0xfff;

/// `hash_bytes` is the length of the repository's object names.
pub fn stays_inside(bytes: &[u8], hash_bytes: usize) -> bool {
    let before_checksum = bytes.get(..bytes.len().saturating_sub(hash_bytes)).unwrap_or_default();
    Index { bytes: before_checksum, hash_bytes }.check().is_some()
}

struct Index<'a> {
    bytes: &'a [u8],
    hash_bytes: usize,
}

impl Index<'_> {
    fn check(&self) -> Option<()> {
        let (version, count) = (self.number(4, 4)?, self.number(8, 4)?);
        require(self.bytes.starts_with(b"DIRC") && (2..=4).contains(&version))?;

        let (mut at, mut path, mut starts) = (HEADER_BYTES, Vec::new(), Vec::new());
        for _ in 0..count {
            let (end, kept) = self.read_entry(at, version == 4, &mut path)?;
            require(is_plain(&path, self.number(at + MODE_AT, 4)? == DIRECTORY_MODE))?;
            starts.push((kept == 0).then_some(at));
            at = end;
        }
        self.check_extensions(at, &starts)
    }

    /// Replaces the last entry's `path` with this one's. Returns where the entry ends, and how many
    /// bytes of the last path it has kept.
    fn read_entry(
        &self,
        start: usize,
        is_compressed: bool,
        path: &mut Vec<u8>,
    ) -> Option<(usize, usize)> {
        let mut at = start + STAT_BYTES + self.hash_bytes;
        let flags = self.number(at, 2)?;
        at += if flags & HAS_MORE_FLAGS == 0 { 2 } else { 4 };

        let kept = if is_compressed { path.len().checked_sub(self.varint(&mut at)?)? } else { 0 };
        let rest = std::ffi::CStr::from_bytes_until_nul(self.bytes.get(at..)?).ok()?.to_bytes();
        path.truncate(kept);
        path.extend(rest);
        require(path.len() == flags & LENGTH && path.len() < LENGTH)?;

        let len = at + rest.len() + 1 - start;
        Some((start + if is_compressed { len } else { len.next_multiple_of(8) }, kept))
    }

    /// Two extensions let git jump to where entries are said to be, so they must tell the truth.
    /// `starts` has the offset of each entry that can be read without the one before it.
    fn check_extensions(&self, first: usize, starts: &[Option<usize>]) -> Option<()> {
        // Git finds this one from the end, even inside another. Versions differ on its length.
        for len in [24, 4 + self.hash_bytes] {
            let at = self.bytes.len().saturating_sub(8 + len);
            if self.bytes[at..].starts_with(b"EOIE") && self.number(at + 4, 4) == Some(len) {
                require(self.number(at + 8, 4)? == first)?;
            }
        }

        let mut at = first;
        while at != self.bytes.len() {
            let end = at + 8 + self.number(at + 4, 4)?;
            if self.bytes.get(at..end)?.starts_with(b"IEOT") {
                let mut entries = 0;
                for block in (at + 12..end).step_by(8) {
                    require((*starts.get(entries)?)? == self.number(block, 4)?)?;
                    entries += self.number(block + 4, 4)?;
                }
                require(entries == starts.len())?;
            }
            at = end;
        }
        Some(())
    }

    fn number(&self, at: usize, len: usize) -> Option<usize> {
        let bytes = self.bytes.get(at..at + len)?;
        Some(bytes.iter().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// Two bytes are enough for the length of any path that is accepted.
    fn varint(&self, at: &mut usize) -> Option<usize> {
        let first = self.number(*at, 1)?;
        *at += 1;
        if first < 0x80 {
            return Some(first);
        }
        let second = self.number(*at, 1).filter(|&byte| byte < 0x80)?;
        *at += 1;
        Some((first - 0x80 + 1) << 7 | second)
    }
}

fn require(holds: bool) -> Option<()> {
    holds.then_some(())
}

/// A sparse index ends a directory with a slash. A split one leaves out the paths of its base.
fn is_plain(path: &[u8], is_directory: bool) -> bool {
    let is_name =
        |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.eq_ignore_ascii_case(b".git");
    let names = path.strip_suffix(b"/").filter(|_| is_directory).unwrap_or(path);
    path.is_empty() || names.split(|&byte| byte == b'/').all(is_name)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// An index of version 2 or 4, up to its extensions.
    fn entries(version: u8, paths: &[impl AsRef<str>]) -> Vec<u8> {
        let mut bytes = [&b"DIRC"[..], &[0, 0, 0, version, 0, 0, 0, paths.len() as u8]].concat();
        let mut last: &[u8] = b"";
        for path in paths.iter().map(|it| it.as_ref().as_bytes()) {
            let mut entry = [&[0; 61][..], &[path.len() as u8]].concat();
            if version == 4 {
                let kept = std::iter::zip(last, path).take_while(|(a, b)| a == b).count();
                entry.extend([&[(last.len() - kept) as u8], &path[kept..], b"\0"].concat());
            } else {
                entry.extend(path);
                entry.resize((entry.len() + 1).next_multiple_of(8), 0);
            }
            bytes.extend(entry);
            last = path;
        }
        bytes
    }

    fn extension(name: &str, numbers: &[u32]) -> Vec<u8> {
        let words = [numbers.len() as u32 * 4].into_iter().chain(numbers.iter().copied());
        name.bytes().chain(words.flat_map(u32::to_be_bytes)).collect()
    }

    fn accepts(parts: &[&[u8]]) -> bool {
        stays_inside(&[&parts.concat()[..], &[0; 20]].concat(), 20)
    }

    #[test]
    fn git_is_led_to_no_entry_that_was_not_checked() {
        let index = entries(2, &["a", "b"]);
        let end = |offset| extension("EOIE", &[offset, 0, 0, 0, 0, 0]);
        assert!(accepts(&[&index, &extension("IEOT", &[1, 12, 1, 76, 1]), &end(140)]));
        assert!(!accepts(&[&index, &extension("IEOT", &[1, 12, 1, 80, 1]), &end(140)]));
        assert!(!accepts(&[&index, &extension("IEOT", &[1, 12, 3]), &end(140)]));
        assert!(!accepts(&[&index, b"HIDE\0\0\0\x20", &end(148)]));

        // Read alone, the second entry would be `../b`.
        let shared = entries(4, &["a", "a../b"]);
        assert!(accepts(&[&shared]));
        assert!(!accepts(&[&shared, &extension("IEOT", &[1, 12, 1, 77, 1])]));
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn only_plain_paths_are_accepted(
            paths in prop::collection::vec("(a|\\.|\\.\\.|\\.Git|/){1,5}", 0..4),
            version in prop::sample::select(&[2, 4][..]),
        ) {
            let mut names = paths.iter().flat_map(|path| path.split('/'));
            let is_plain = !names.any(|name| ["", ".", "..", ".Git"].contains(&name));
            prop_assert_eq!(accepts(&[&entries(version, &paths)]), is_plain);
        }

        #[test]
        fn no_damage_causes_a_panic_and_a_cut_index_is_refused(at in 0..145_usize, byte: u8) {
            let mut index = entries(4, &["a/b", "a/cd"]);
            prop_assert!(accepts(&[&index]) && !accepts(&[&index[..at]]));
            index[at] = byte;
            accepts(&[&index]);
        }
    }
}
