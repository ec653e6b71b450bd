//! The little of bash's syntax that a session has to read.

use std::collections::BTreeMap;

pub type Variables = BTreeMap<Vec<u8>, Vec<u8>>;

/// The name of the last command, if that is a plain one and is not an alternative after `||`.
/// None is always a safe answer.
pub fn last_command(line: &[u8]) -> Option<&str> {
    let (mut words, mut word_start) = (Vec::<&[u8]>::new(), None);
    let (mut at, mut depth, mut is_over, mut is_background) = (0, 0_u32, false, false);
    while at <= line.len() {
        let rest = &line[at..];
        let (len, ends_command) = match rest {
            [b'<', b'<', ..] => return None,
            [b'#', ..] if word_start.is_none() => {
                (rest.iter().take_while(|&&byte| byte != b'\n').count(), false)
            }
            [] => (1, false),
            [b'&', b'&', ..] if depth == 0 => (2, true),
            [b'&', after @ ..] if depth == 0 && !is_redirection(&line[..at], after) => {
                is_background = true;
                (1, true)
            }
            [b';' | b'\n', ..] if depth == 0 => (1, true),
            [b' ' | b'\t', ..] if depth == 0 => (1, false),
            [b'\\', b'\n', ..] if depth == 0 => (2, false),
            [first, ..] => {
                if std::mem::take(&mut is_over) {
                    words.clear();
                    is_background = false;
                }
                word_start.get_or_insert(at);
                depth = (depth + u32::from(*first == b'(')).checked_sub((*first == b')').into())?;
                at += unit_len(rest)?;
                continue;
            }
        };
        words.extend(word_start.take().map(|start| &line[start..at]));
        is_over |= ends_command;
        at += len;
    }

    let has_alternative = |word: &&[u8]| word.windows(2).any(|pair| pair == b"||");
    if is_background || words.iter().any(has_alternative) {
        return None;
    }
    let name = words.into_iter().find(|word| !word.contains(&b'='))?;
    if name.contains(&b'/') && !name.contains(&b'>') && !name.contains(&b'(') {
        return Some("/");
    }
    let is_plain = name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_.+-".contains(byte));
    str::from_utf8(name).ok().filter(|_| is_plain)
}

/// Whether an `&` between these is part of `>&`, `<&`, `|&` or `&>`.
fn is_redirection(before: &[u8], after: &[u8]) -> bool {
    matches!(before.last(), Some(b'>' | b'<' | b'|')) || after.starts_with(b">")
}

/// The length of the byte, escape or quotation at the start. None if it is not closed.
fn unit_len(text: &[u8]) -> Option<usize> {
    let (quote, mut at) = match text {
        [b'\\', _, ..] => return Some(2),
        [b'\'', rest @ ..] => return Some(memchr::memchr(b'\'', rest)? + 2),
        [b'$', b'\'', ..] => (b'\'', 2),
        [quote @ (b'"' | b'`'), ..] => (*quote, 1),
        _ => return Some(1),
    };
    while *text.get(at)? != quote {
        at += if text[at] == b'\\' { 2 } else { 1 };
    }
    Some(at + 1)
}

/// Reads what `declare -px` printed. Arrays and unset names never reach a program, and are left out.
pub fn exported(mut text: &[u8]) -> Option<Variables> {
    let mut variables = Variables::new();
    while !text.is_empty() {
        let mut end = 0;
        while *text.get(end)? != b'\n' {
            end += unit_len(&text[end..])?;
        }
        let mut words = text[..end].splitn(3, |&byte| byte == b' ').skip(1);
        let (flags, assignment) = (words.next()?, words.next()?);
        text = &text[end + 1..];

        let is_array = flags.contains(&b'a') || flags.contains(&b'A');
        if let Some(equals) = memchr::memchr(b'=', assignment).filter(|_| !is_array) {
            variables.insert(assignment[..equals].to_vec(), unquote(&assignment[equals + 1..])?);
        }
    }
    Some(variables)
}

fn unquote(quoted: &[u8]) -> Option<Vec<u8>> {
    let (mut rest, is_ansi) = match quoted {
        [b'"', inner @ .., b'"'] => (inner, false),
        [b'$', b'\'', inner @ .., b'\''] => (inner, true),
        _ => return None,
    };
    let mut value = Vec::with_capacity(rest.len());
    while let [first, ..] = rest {
        let (byte, len) = match rest {
            [b'\\', b'0'..=b'3', _, _, ..] if is_ansi => {
                (u8::from_str_radix(str::from_utf8(&rest[1..4]).ok()?, 8).ok()?, 4)
            }
            [b'\\', letter, ..] if is_ansi => {
                let control = memchr::memchr(*letter, b"abEfnrtv");
                (control.map_or(*letter, |at| b"\x07\x08\x1b\x0c\n\r\t\x0b"[at]), 2)
            }
            [b'\\', escaped, ..] => (*escaped, 2),
            _ => (*first, 1),
        };
        value.push(byte);
        rest = &rest[len..];
    }
    Some(value)
}
