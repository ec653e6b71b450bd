//! From rules about system calls to a program for seccomp.
//!
//! Each time a program is installed, the kernel runs it once for every call that exists, to learn
//! which are always allowed. So the program finds a call by bisection, and not by going down a list.

use std::collections::BTreeMap;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, c_int,
    c_long,
};

pub const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
/// Programs take it for an older kernel, and do the same in another way.
pub const ABSENT: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;

const AUDIT_ARCH: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };
const X32_CALLS: u32 = 0x4000_0000;

const LOAD: u32 = BPF_LD | BPF_W | BPF_ABS;
const MASK: u32 = BPF_ALU | BPF_AND;
const SKIP: u32 = BPF_JMP | BPF_JA;
const IF_EQUAL: u32 = BPF_JMP | BPF_JEQ;
const IF_AT_LEAST: u32 = BPF_JMP | BPF_JGE;
/// Where the kernel puts the call's number, its processor and its arguments.
const CALL: u32 = 0;
const PROCESSOR: u32 = 4;
const ARGUMENTS: u32 = 16;

/// Of the low 32 bits of the argument at a position.
#[derive(Clone, Copy, Debug)]
pub enum Test<'a> {
    Is(u32, c_int),
    IsNot(u32, c_int),
    /// These two compare without a sign.
    Below(u32, c_int),
    NotBelow(u32, c_int),
    Masked {
        position: u32,
        mask: c_int,
        value: c_int,
    },
    OneOf {
        position: u32,
        mask: c_int,
        values: &'a [c_int],
    },
}

/// The kernel's `sock_filter`. A jump counts the steps to skip.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Step {
    code: u16,
    if_true: u8,
    if_false: u8,
    operand: u32,
}

fn step(code: u32, operand: u32) -> Step {
    branch(code, operand, 0, 0)
}

fn branch(code: u32, operand: u32, if_true: usize, if_false: usize) -> Step {
    let near = |count| u8::try_from(count).expect("a rule is short");
    Step { code: code as u16, if_true: near(if_true), if_false: near(if_false), operand }
}

/// The first rule that matches a call decides it. A call that matches none is allowed.
#[derive(Default)]
pub struct Rules {
    /// For each call, the steps of its rules.
    steps: BTreeMap<u32, Vec<Step>>,
    /// The calls whose last rule always matches.
    decided: Vec<u32>,
    first_absent: Option<u32>,
}

impl Rules {
    /// A rule matches if all its tests hold.
    pub fn add(&mut self, call: c_long, tests: &[Test], verdict: u32) {
        let call = call as u32;
        if self.decided.contains(&call) {
            return;
        }
        if tests.is_empty() {
            self.decided.push(call);
        }

        // Laid down from its end, since a test that fails must know how much follows it.
        let mut rule = vec![step(BPF_RET, verdict)];
        for test in tests.iter().rev() {
            rule = [test.steps(rule.len()), rule].concat();
        }
        self.steps.entry(call).or_default().extend(rule);
    }

    /// This call and all later ones fail, whatever rules they have.
    pub fn end_at(&mut self, call: u32) {
        self.first_absent = Some(call);
    }

    /// The calls of another processor, or of x32, fail too.
    pub fn compile(mut self) -> Vec<Step> {
        let (end, allow) = (self.first_absent.unwrap_or(X32_CALLS), step(BPF_RET, ALLOW));
        self.steps.retain(|&call, _| call < end);

        // Each entry holds for the calls from its own up to the next.
        let mut ranges = BTreeMap::from([(0, vec![allow])]);
        for (call, mut steps) in self.steps {
            steps.extend((!self.decided.contains(&call)).then_some(allow));
            ranges.extend([(call, steps), (call + 1, vec![allow])]);
        }
        ranges.insert(end, vec![step(BPF_RET, ABSENT)]);
        let mut ranges = Vec::from_iter(ranges);
        ranges.dedup_by(|later, earlier| later.1 == earlier.1);

        let start = [
            step(LOAD, PROCESSOR),
            branch(IF_EQUAL, AUDIT_ARCH, 1, 0),
            step(BPF_RET, ABSENT),
            step(LOAD, CALL),
        ];
        [start.to_vec(), bisect(&ranges)].concat()
    }
}

fn bisect(ranges: &[(u32, Vec<Step>)]) -> Vec<Step> {
    if let [(_, steps)] = ranges {
        return steps.clone();
    }
    let (lower, upper) = ranges.split_at(ranges.len() / 2);
    let (middle, lower, upper) = (upper[0].0, bisect(lower), bisect(upper));
    let choice = match lower.len() {
        len @ ..=255 => vec![branch(IF_AT_LEAST, middle, len, 0)],
        len => vec![branch(IF_AT_LEAST, middle, 0, 1), step(SKIP, len as u32)],
    };
    [choice, lower, upper].concat()
}

impl Test<'_> {
    /// If the test fails, they skip the `rest` of the rule.
    fn steps(self, rest: usize) -> Vec<Step> {
        let load = |position| step(LOAD, ARGUMENTS + 8 * position);
        match self {
            Self::Is(position, value) => Self::Masked { position, mask: !0, value }.steps(rest),
            Self::IsNot(position, value) => {
                vec![load(position), branch(IF_EQUAL, value as u32, rest, 0)]
            }
            Self::Below(position, value) => {
                vec![load(position), branch(IF_AT_LEAST, value as u32, rest, 0)]
            }
            Self::NotBelow(position, value) => {
                vec![load(position), branch(IF_AT_LEAST, value as u32, 0, rest)]
            }
            Self::Masked { position, mask, value } => {
                Test::OneOf { position, mask, values: &[value] }.steps(rest)
            }
            Self::OneOf { position, mask, values } => {
                let mut steps = vec![load(position)];
                steps.extend((mask != !0).then(|| step(MASK, mask as u32)));
                for (later, &value) in values.iter().rev().enumerate().rev() {
                    let otherwise = if later == 0 { rest } else { 0 };
                    steps.push(branch(IF_EQUAL, value as u32, later, otherwise));
                }
                steps
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn run(program: &[Step], processor: u32, call: u32, arguments: [c_int; 2]) -> u32 {
        let (mut at, mut value) = (0, 0);
        loop {
            let Step { code, if_true, if_false, operand } = program[at];
            let skip_if = |holds| usize::from(if holds { if_true } else { if_false });
            at += 1;
            match (u32::from(code), operand) {
                (LOAD, CALL) => value = call,
                (LOAD, PROCESSOR) => value = processor,
                (LOAD, _) => value = arguments[(operand - ARGUMENTS) as usize / 8] as u32,
                (MASK, _) => value &= operand,
                (SKIP, _) => at += operand as usize,
                (IF_EQUAL, _) => at += skip_if(value == operand),
                (IF_AT_LEAST, _) => at += skip_if(value >= operand),
                _ => return operand,
            }
        }
    }

    fn holds(test: Test, arguments: [c_int; 2]) -> bool {
        let at = |position: u32| arguments[position as usize];
        match test {
            Test::Is(position, value) => at(position) == value,
            Test::IsNot(position, value) => at(position) != value,
            Test::Below(position, value) => at(position) < value,
            Test::NotBelow(position, value) => at(position) >= value,
            Test::Masked { position, mask, value } => at(position) & mask == value,
            Test::OneOf { position, mask, values } => values.contains(&(at(position) & mask)),
        }
    }

    fn any_test() -> impl Strategy<Value = Test<'static>> {
        (0..6, 0..2_u32, 0..4, 0..4).prop_map(|(kind, position, mask, value)| match kind {
            0 => Test::Is(position, value),
            1 => Test::IsNot(position, value),
            2 => Test::Masked { position, mask, value },
            3 => Test::Below(position, value),
            4 => Test::NotBelow(position, value),
            _ => Test::OneOf { position, mask, values: &[3, 0, 2] },
        })
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn a_program_decides_as_its_first_matching_rule_does(
            list in vec((0..60_u32, vec(any_test(), 0..3), 1..3_u32), 0..200),
            end in proptest::option::of(0..70_u32),
            arguments in [0..4, 0..4],
        ) {
            let mut rules = Rules::default();
            for (call, tests, verdict) in &list {
                rules.add((*call).into(), tests, *verdict);
            }
            end.into_iter().for_each(|call| rules.end_at(call));
            let program = rules.compile();

            for call in (0..75).chain([X32_CALLS - 1, X32_CALLS, u32::MAX]) {
                let first = list.iter().find(|(of, tests, _)| {
                    *of == call && tests.iter().all(|&test| holds(test, arguments))
                });
                let is_absent = call >= end.unwrap_or(X32_CALLS);
                let expected = if is_absent { ABSENT } else { first.map_or(ALLOW, |rule| rule.2) };
                prop_assert_eq!(run(&program, AUDIT_ARCH, call, arguments), expected);
                prop_assert_eq!(run(&program, !AUDIT_ARCH, call, arguments), ABSENT);
            }
        }
    }
}
