//! Bytes to text: escape codes removed, redrawn lines collapsed, bad UTF-8 replaced.
//!
//! This is not a terminal parser, because every character must keep its position in the stream
//! for cursors to work, and because an unterminated code must not swallow the rest of a log.

/// How far back a carriage return or a backspace can erase. Being a distance in the stream, it
/// gives the same text from whichever character a reader resumes, and it bounds the look-ahead.
const REACH: u64 = 16 << 10;
/// The longest escape code. Anything longer is taken for text.
pub const LONGEST_CODE: usize = 4096;
const ESC: u8 = 0x1b;

#[derive(Debug, Default)]
pub struct Renderer {
    pub text: String,
    /// The stream position of the next byte to feed.
    pub position: u64,
    /// Where each stretch that was copied verbatim begins, in the text and in the stream.
    stretches: Vec<(usize, u64)>,
    line_start: usize,
    /// Neither erases anything until a character follows.
    returned: bool,
    backspaces: usize,
    /// The last line has been drawn over, and so may be again.
    redrawn: bool,
}

enum Code {
    Ignored,
    Return,
    EraseRight,
    EraseLine,
}

/// Also true for 0xc2, which begins the C1 controls.
fn needs_care(byte: u8) -> bool {
    is_control(byte) | (byte == 0xc2)
}

pub fn is_control(byte: u8) -> bool {
    (byte < 0x20) & (byte != b'\n') & (byte != b'\t') | (byte == 0x7f)
}

/// The length of the escape code at the start of `bytes`, or None if more must be read to tell.
fn escape_code(bytes: &[u8], last: bool) -> Option<(usize, Code)> {
    let window = &bytes[..bytes.len().min(LONGEST_CODE)];
    let undecided = |len| (last || bytes.len() >= LONGEST_CODE).then_some((len, Code::Ignored));
    let (from, inside) = match window.get(1) {
        None => return undecided(1),
        Some(b']' | b'P' | b'X' | b'^' | b'_') => {
            return match memchr::memchr3(0x07, ESC, b'\n', &window[2..])
                .map(|at| (at + 2, window[at + 2]))
            {
                Some((at, 0x07)) => Some((at + 1, Code::Ignored)),
                // The terminator `ESC \` is a code of its own.
                Some((at, ESC)) => Some((at, Code::Ignored)),
                Some(_) => Some((2, Code::Ignored)),
                None => undecided(2),
            };
        }
        Some(b'[') => (2, 0x20..0x40),
        Some(_) => (1, 0x20..0x30),
    };
    let Some(end) = (from..window.len()).find(|&at| !inside.contains(&window[at])) else {
        return undecided(window.len());
    };
    if !(inside.end..0x7f).contains(&window[end]) {
        return Some((end, Code::Ignored));
    }
    let code = match &window[1..=end] {
        b"[G" | b"[0G" | b"[1G" => Code::Return,
        b"[K" | b"[0K" => Code::EraseRight,
        b"[2K" => Code::EraseLine,
        _ => Code::Ignored,
    };
    Some((end + 1, code))
}

impl Renderer {
    pub fn at(position: u64) -> Self {
        Self { position, ..Self::default() }
    }

    /// Takes the bytes from `self.position` on. Unless they are the `last`, a character or a code
    /// that is cut off is left for the next call, and `position` stops short of it.
    pub fn feed(&mut self, mut bytes: &[u8], last: bool) {
        while let Some(len) = self.step(bytes, last) {
            self.position += len as u64;
            bytes = &bytes[len..];
        }
    }

    fn step(&mut self, bytes: &[u8], last: bool) -> Option<usize> {
        let (len, code) = match *bytes {
            [] => return None,
            [ESC, ..] => escape_code(bytes, last)?,
            [b'\r', ..] => (1, Code::Return),
            [0x08, ..] => {
                self.backspaces += 1;
                (1, Code::Ignored)
            }
            [0xc2, 0x80..=0x9f, ..] => (2, Code::Ignored),
            [byte, ..] if is_control(byte) => (1, Code::Ignored),
            _ => return self.copy(bytes, last),
        };
        match code {
            Code::Ignored => {}
            Code::Return => (self.returned, self.redrawn) = (true, true),
            Code::EraseRight => self.erase(),
            Code::EraseLine => {
                (self.returned, self.redrawn) = (true, true);
                self.erase();
            }
        }
        Some(len)
    }

    fn copy(&mut self, bytes: &[u8], last: bool) -> Option<usize> {
        // In bounded steps, or binary data would be scanned again after every bad byte.
        let window = &bytes[..bytes.len().min(512)];
        let len =
            window[1..].iter().position(|&byte| needs_care(byte)).map_or(window.len(), |at| at + 1);
        let (text, len) = match str::from_utf8(&bytes[..len]) {
            Ok(text) => (text, len),
            Err(bad) if bad.valid_up_to() > 0 => {
                (str::from_utf8(&bytes[..bad.valid_up_to()]).ok()?, bad.valid_up_to())
            }
            Err(bad) if bad.error_len().is_none() && len == bytes.len() && !last => return None,
            Err(bad) => ("\u{fffd}", bad.error_len().unwrap_or(len)),
        };
        if !text.starts_with('\n') {
            self.erase();
        }
        (self.returned, self.backspaces) = (false, 0);
        self.stretches.push((self.text.len(), self.position));
        if let Some(at) = memchr::memrchr(b'\n', text.as_bytes()) {
            (self.line_start, self.redrawn) = (self.text.len() + at + 1, false);
        }
        self.text.push_str(text);
        Some(len)
    }

    /// Carries out the returns and backspaces that are pending.
    fn erase(&mut self) {
        if !self.returned && self.backspaces == 0 {
            return;
        }
        let floor = self.settled();
        let erased =
            self.text[floor..].char_indices().rev().take(std::mem::take(&mut self.backspaces));
        let len = if self.returned {
            floor
        } else {
            erased.last().map_or(self.text.len(), |(at, _)| floor + at)
        };
        self.text.truncate(len);
        self.stretches.truncate(self.stretches.partition_point(|&(offset, _)| offset < len));
    }

    /// How much of the text no later byte can change.
    pub fn settled(&self) -> usize {
        let horizon = self.position.saturating_sub(REACH);
        let next = self.stretches.partition_point(|&(_, position)| position < horizon);
        let limit = self.stretches.get(next).map_or(self.text.len(), |&(offset, _)| offset);
        let within =
            |&(offset, position): &(usize, u64)| limit.min(offset + (horizon - position) as usize);
        let beyond_reach = self.stretches[..next].last().map_or(0, within);
        (beyond_reach.max(self.line_start)..)
            .find(|&at| self.text.is_char_boundary(at))
            .unwrap_or(limit)
    }

    /// The text without a last line that looks like a progress bar.
    pub fn without_redrawn_line(&self) -> usize {
        if self.redrawn { self.settled() } else { self.text.len() }
    }

    /// The stream position from which to resume after the first `len` bytes of the text.
    pub fn position_after(&self, len: usize) -> u64 {
        match self.stretches[..self.stretches.partition_point(|&(offset, _)| offset <= len)].last()
        {
            Some(&(offset, position)) if len < self.text.len() => position + (len - offset) as u64,
            _ => self.position,
        }
    }

    /// Drops the first `len` bytes of the text, which must be settled.
    pub fn forget(&mut self, len: usize) {
        let first = (0, self.position_after(len));
        let rest = self.stretches.iter().filter(|&&(offset, _)| offset > len);
        self.stretches = [first]
            .into_iter()
            .chain(rest.map(|&(offset, position)| (offset - len, position)))
            .collect();
        self.text.drain(..len);
        self.line_start = self.line_start.saturating_sub(len);
    }
}

pub fn render(bytes: &[u8]) -> String {
    let mut renderer = Renderer::at(0);
    renderer.feed(bytes, true);
    renderer.text
}

/// The last character boundary at or before `at`.
pub fn floor_boundary(text: &str, at: usize) -> usize {
    (0..=at.min(text.len())).rev().find(|&at| text.is_char_boundary(at)).unwrap_or(0)
}

/// How many bytes at the start are the remains of a character that began earlier.
pub fn continuation_len(bytes: &[u8]) -> usize {
    bytes.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count()
}
