//! Reading a Python's command line, as far as a warm start needs to.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::store::record::clip;

/// The flags that only set the interpreter up. A template is started with the same ones.
const PLAIN_FLAGS: &[u8] = b"bBEIOPqRsSu";
const FLAGS_WITH_A_VALUE: &[u8] = b"WX";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Script,
    Command,
    Module,
    Stdin,
}

impl Source {
    /// What `template.py` calls it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Script => "script",
            Self::Command => "c",
            Self::Module => "m",
            Self::Stdin => "stdin",
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct Invocation {
    /// The interpreter's own flags, one to a word.
    pub flags: Vec<Vec<u8>>,
    pub source: Source,
    /// The position in `argv` of the script, or of the word that has `-c`, `-m` or `-`.
    pub position: usize,
}

impl Invocation {
    /// The error says why the program cannot be started warm.
    pub fn of(program: &Path, argv: &[CString]) -> Result<Self, String> {
        let name = program.file_name().unwrap_or_default();
        if !is_python(name.as_bytes()) {
            return Err(format!("its program is {}, not python", clip(&name.to_string_lossy())));
        }

        let (mut flags, mut position) = (Vec::new(), 1);
        let source = 'words: loop {
            let letters = match argv.get(position).map(|word| word.as_bytes()) {
                None | Some(b"-") => break Source::Stdin,
                Some([b'-', letters @ ..]) => letters,
                Some(_) => break Source::Script,
            };

            for (at, &letter) in letters.iter().enumerate() {
                let joined = &letters[at + 1..];
                let next = argv.get(position + 1).map(|word| word.as_bytes());
                match (letter, if joined.is_empty() { next } else { Some(joined) }) {
                    (b'c', Some(_)) => break 'words Source::Command,
                    (b'm', Some(_)) => break 'words Source::Module,
                    _ if PLAIN_FLAGS.contains(&letter) => flags.push(vec![b'-', letter]),
                    (_, Some(value)) if FLAGS_WITH_A_VALUE.contains(&letter) => {
                        flags.extend([vec![b'-', letter], value.to_vec()]);
                        position += usize::from(joined.is_empty());
                        break;
                    }
                    _ => {
                        let word = clip(&argv[position].to_string_lossy());
                        return Err(format!("python is given the flag {word}"));
                    }
                }
            }
            position += 1;
        };
        Ok(Self { flags, source, position })
    }

    /// The real path of the directory that Python searches first for modules.
    pub fn first_directory(&self, argv: &[CString], cwd: &Path) -> Result<PathBuf, String> {
        if self.source != Source::Script {
            return cwd.canonicalize().map_err(|_| "its directory cannot be entered".to_owned());
        }
        let script = cwd.join(std::ffi::OsStr::from_bytes(argv[self.position].as_bytes()));
        let real = script.canonicalize().ok().filter(|real| real.is_file());
        // Such a path names one thing in the runner, and another in the task.
        let real = real.filter(|_| !script.starts_with("/dev/fd") && !script.starts_with("/proc"));
        let directory = real.and_then(|real| real.parent().map(Path::to_owned));
        directory.ok_or_else(|| "its script is not an ordinary file".to_owned())
    }
}

/// As in `python`, `python3.12` and `python3.13t`.
fn is_python(name: &[u8]) -> bool {
    let is_of_version = |byte: &u8| byte.is_ascii_digit() || b".dt".contains(byte);
    name.strip_prefix(b"python").is_some_and(|version| version.iter().all(is_of_version))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<(String, Source, usize), String> {
        let argv: Vec<_> = line.split(' ').map(|word| CString::new(word).unwrap()).collect();
        let found = Invocation::of(line.split(' ').next().unwrap().as_ref(), &argv)?;
        Ok((String::from_utf8(found.flags.join(&b' ')).unwrap(), found.source, found.position))
    }

    #[test]
    fn flags_are_told_from_the_program_as_python_does() {
        for (line, flags, source, position) in [
            ("python a.py -c", "", Source::Script, 1),
            ("/bin/python3.12 -uB -W error -Xdev a.py", "-u -B -W error -X dev", Source::Script, 5),
            ("python -Ic pass", "-I", Source::Command, 1),
            ("python -Wc -mpytest", "-W c", Source::Module, 2),
            ("python -u - a", "-u", Source::Stdin, 2),
            ("python", "", Source::Stdin, 1),
        ] {
            assert_eq!(read(line), Ok((flags.to_owned(), source, position)), "{line}");
        }
        for line in ["pytest", "python-config", "python -i a.py", "python --version", "python -c"] {
            assert!(read(line).is_err(), "{line}");
        }
    }
}
