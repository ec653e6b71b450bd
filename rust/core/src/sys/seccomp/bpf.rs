//! From rules about system calls to a program for seccomp.
//!
//! Each time a program is installed, the kernel compiles it, at a cost for each step. So each verdict
//! is written once. The kernel also runs it for every call that exists, to learn which are always
//! allowed. So the program finds a call by bisection, and not by going down a list.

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
/// The bisection ends at a list of this many calls.
const MAX_LISTED: usize = 6;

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

/// A test, in the terms of the steps that make it.
struct Check {
    /// The argument's position, and the bits of it that count.
    subject: (u32, c_int),
    comparison: u32,
    /// The comparison has to hold for one of these, or with `is_negated` for none.
    values: Vec<c_int>,
    is_negated: bool,
}

impl From<Test<'_>> for Check {
    fn from(test: Test) -> Self {
        let (subject, comparison, values) = match test {
            Test::Is(at, value) | Test::IsNot(at, value) => ((at, !0), IF_EQUAL, vec![value]),
            Test::Below(at, value) | Test::NotBelow(at, value) => {
                ((at, !0), IF_AT_LEAST, vec![value])
            }
            Test::Masked { position, mask, value } => ((position, mask), IF_EQUAL, vec![value]),
            Test::OneOf { position, mask, values } => ((position, mask), IF_EQUAL, values.to_vec()),
        };
        let is_negated = matches!(test, Test::IsNot(..) | Test::Below(..));
        Self { subject, comparison, values, is_negated }
    }
}

struct Rule {
    checks: Vec<Check>,
    verdict: u32,
}

/// The first rule that matches a call decides it. A call that matches none is allowed.
#[derive(Default)]
pub struct Rules {
    by_call: BTreeMap<u32, Vec<Rule>>,
    first_absent: Option<u32>,
}

impl Rules {
    /// A rule matches if all its tests hold.
    pub fn add(&mut self, call: c_long, tests: &[Test], verdict: u32) {
        let rules = self.by_call.entry(call as u32).or_default();
        // No call gets past a rule that has no tests.
        if rules.last().is_none_or(|last| !last.checks.is_empty()) {
            rules.push(Rule { checks: tests.iter().map(|&test| test.into()).collect(), verdict });
        }
    }

    /// This call and all later ones fail, whatever rules they have.
    pub fn end_at(&mut self, call: u32) {
        self.first_absent = Some(call);
    }

    /// The calls of another processor, or of x32, fail too.
    pub fn compile(self) -> Vec<Step> {
        let mut program = Program::default();
        let (allow, absent) = (program.verdict(ALLOW), program.verdict(ABSENT));
        let end = self.first_absent.unwrap_or(X32_CALLS);

        // Each entry holds for the calls from its own up to the next.
        let mut starts = BTreeMap::from([(0, allow)]);
        for (&call, rules) in self.by_call.range(..end) {
            starts.extend([(call, program.rules(rules)), (call + 1, allow)]);
        }
        starts.insert(end, absent);
        let mut starts = Vec::from_iter(starts);
        starts.dedup_by_key(|(_, label)| *label);
        let lasts = starts.iter().skip(1).map(|(next, _)| next - 1).chain([u32::MAX]);
        let spans = starts.iter().zip(lasts).map(|(&(first, to), last)| Span { first, last, to });

        let selection = program.select(&Vec::from_iter(spans));
        let by_call = program.before(selection, LOAD, CALL);
        let by_processor = program.branch(IF_EQUAL, AUDIT_ARCH, by_call, absent);
        program.before(by_processor, LOAD, PROCESSOR);
        program.reversed.into_iter().rev().collect()
    }
}

/// Calls with consecutive numbers, which are decided in the same place.
struct Span {
    first: u32,
    last: u32,
    to: Label,
}

/// A step's place, counted from the end of the program.
#[derive(Clone, Copy, PartialEq)]
struct Label(usize);

/// It is laid down from its end, since jumps go forwards and have to know how far.
/// Each method returns the label at which its steps begin.
#[derive(Default)]
struct Program {
    reversed: Vec<Step>,
    verdicts: BTreeMap<u32, Label>,
}

impl Program {
    fn push(&mut self, code: u32, operand: u32, [if_true, if_false]: [u8; 2]) -> Label {
        self.reversed.push(Step { code: code as u16, if_true, if_false, operand });
        Label(self.reversed.len() - 1)
    }

    /// How many steps the next one has to skip to get there.
    fn distance(&self, Label(place): Label) -> usize {
        self.reversed.len() - 1 - place
    }

    /// A label for the same steps that is at most `most` away.
    fn within(&mut self, most: usize, label: Label) -> Label {
        match self.distance(label) {
            far if far > most => self.push(SKIP, far as u32, [0, 0]),
            _ => label,
        }
    }

    fn verdict(&mut self, verdict: u32) -> Label {
        let known = self.verdicts.get(&verdict).copied();
        let label = known.unwrap_or_else(|| self.push(BPF_RET, verdict, [0, 0]));
        *self.verdicts.entry(verdict).or_insert(label)
    }

    fn before(&mut self, next: Label, code: u32, operand: u32) -> Label {
        self.within(0, next);
        self.push(code, operand, [0, 0])
    }

    fn branch(&mut self, code: u32, operand: u32, if_true: Label, if_false: Label) -> Label {
        // A branch skips at most 255 steps, and the second label may add one to the first's way.
        let near = [if_true, if_false].map(|label| self.within(254, label));
        self.push(code, operand, near.map(|label| self.distance(label) as u8))
    }

    fn rules(&mut self, rules: &[Rule]) -> Label {
        let mut next_rule = self.verdict(ALLOW);
        for (number, rule) in rules.iter().enumerate().rev() {
            let mut next = self.verdict(rule.verdict);
            for (at, check) in rule.checks.iter().enumerate().rev() {
                // A rule is reached from any check of the one before it.
                let earlier = match at {
                    0 => rules[..number].last().map_or(&[][..], |rule| &rule.checks),
                    _ => &rule.checks[at - 1..at],
                };
                let is_loaded =
                    !earlier.is_empty() && earlier.iter().all(|it| it.subject == check.subject);
                next = self.check(check, is_loaded, next, next_rule);
            }
            next_rule = next;
        }
        next_rule
    }

    fn check(&mut self, check: &Check, is_loaded: bool, holds: Label, fails: Label) -> Label {
        let (found, mut start) = if check.is_negated { (fails, holds) } else { (holds, fails) };
        for &value in check.values.iter().rev() {
            start = self.branch(check.comparison, value as u32, found, start);
        }
        if is_loaded {
            return start;
        }

        let (position, mask) = check.subject;
        if mask != !0 {
            start = self.before(start, MASK, mask as u32);
        }
        self.before(start, LOAD, ARGUMENTS + 8 * position)
    }

    /// Leads a call, which is in one of the `spans`, to that span's label.
    fn select(&mut self, spans: &[Span]) -> Label {
        // To name a single call takes one step, and to bisect around it takes two.
        let usual = spans.iter().find(|span| span.first < span.last).unwrap_or(&spans[0]).to;
        let others = Vec::from_iter(spans.iter().filter(|span| span.to != usual));
        if others.len() <= MAX_LISTED && others.iter().all(|span| span.first == span.last) {
            let name = |rest, span: &Span| self.branch(IF_EQUAL, span.first, span.to, rest);
            return others.into_iter().fold(usual, name);
        }

        let (lower, upper) = spans.split_at(spans.len() / 2);
        let (above, below) = (self.select(upper), self.select(lower));
        self.branch(IF_AT_LEAST, upper[0].first, above, below)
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
            // The kernel insists on this.
            prop_assert_eq!(u32::from(program[program.len() - 1].code), BPF_RET);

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
