//! Starting a template, and waiting for its imports.

use std::ffi::CString;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use super::needs::{Needs, Terms};
use super::shadows::Shadows;
use super::template::{Lines, Message, Process, Ties};
use super::templates::Template;
use crate::runner::context::{OrderSource, RunnerContext};
use crate::runner::start::{confining, program};
use crate::runner::work::Work;
use crate::sandbox::{self, Confinement};
use crate::store::control::Action;
use crate::sys::memory::Inheritance;
use crate::sys::poll::Poll;
use crate::sys::reap::{self, Exit};
use crate::sys::{aside, fence, process_details, signal};

/// The imports get the task's own `timeout_s`, and at least this long. A first import after an
/// installation compiles every file.
const MIN_TIME_LIMIT: Duration = Duration::from_secs(60);

/// Why there is no template.
pub enum Setback {
    /// No template with these terms would serve.
    Unfit(String),
    /// This one could not be started, and the next may be.
    Passing(String),
    ImportFailed(String),
    Stopped,
}

#[derive(Clone, Copy)]
enum Wake {
    Orders(OrderSource),
    Output,
    Message,
    Sandbox,
}

/// After a setback, the template has been ended. Processes that it started may remain.
pub fn start(
    runner: &mut RunnerContext,
    work: &mut Work,
    needs: &Needs,
    terms: &mut Terms,
) -> Result<Template, Setback> {
    let passing = |cause| Setback::Passing(format!("its template could not be started: {cause}"));
    let mut template = spawn(runner, work, needs, terms).map_err(passing)?;
    let (ties, modules) = await_imports(runner, work, &mut template)?;

    let pid = template.process.pid();
    let is_alone = aside::are_the_only_children()
        .map_err(|_| Setback::Unfit("this kernel does not list a process's children".to_owned()))?;
    if !is_alone || !process_details::children(pid).is_empty() {
        return Err(Setback::Unfit("the imports left a process running".to_owned()));
    }

    terms.first_directory = ties.has_module.then(|| needs.first_directory.clone());
    if ties.has_file {
        terms.directory = Some(needs.directory.clone());
    }
    template.shadows = Shadows::of(modules.split(|&byte| byte == b'/'));
    template.inheritance = Some(Inheritance::of(pid));
    template.lines.output = None;
    Ok(template)
}

/// The template is started as the task itself would be, with the same confinement and limits.
fn spawn(
    runner: &RunnerContext,
    work: &Work,
    needs: &Needs,
    terms: &Terms,
) -> io::Result<Template> {
    // A scratch directory is one task's own, so nothing is preloaded from it.
    let is_scratch = needs.scratch.as_ref().is_some_and(|scratch| {
        scratch.canonicalize().is_ok_and(|real| needs.first_directory.starts_with(real))
    });
    let directory = if is_scratch { Path::new("") } else { &needs.first_directory };
    let own = [&b"-"[..], b"runward-template", directory.as_os_str().as_encoded_bytes()];
    let preload = runner.templates.iter().flat_map(|it| &it.preload).map(String::as_bytes);
    let words = terms.interpreter.words.iter().map(Vec::as_slice).chain(own).chain(preload);
    let argv = words.map(CString::new).collect::<Result<Vec<_>, _>>()?;

    let abi = work.spec.is_sandboxed().then(|| sandbox::usable_abi(work.environment));
    let fence = abi.map(fence::ruleset).transpose()?;
    let (lines, far) = Lines::new()?;
    let command = program::Command {
        program: &terms.interpreter.program,
        argv: &argv,
        environment: &needs.environment_under(terms),
        directory: &CString::new(needs.directory.as_os_str().as_encoded_bytes())?,
    };
    let stdio = [0, 1, 1].map(|stream| far.stdio[stream].as_fd());
    let child = program::execute(&command, work.spec, stdio, &far.passed, runner)
        .map_err(|failure| io::Error::from_raw_os_error(failure.errno))?;

    let process = Process::set_aside(child);
    let broker = runner.confinement.as_ref().and_then(Confinement::broker);
    let listener = broker.map(|broker| broker.copy_listener()).transpose()?;
    Ok(Template { process, lines, shadows: Shadows::default(), inheritance: None, listener, fence })
}

/// Also returns the names of the modules that a task's own file could shadow.
fn await_imports(
    runner: &mut RunnerContext,
    work: &mut Work,
    template: &mut Template,
) -> Result<(Ties, Vec<u8>), Setback> {
    let limit = work.spec.timeout().map(|timeout| timeout.max(MIN_TIME_LIMIT));
    let until = limit.map(|limit| Instant::now() + limit);
    let mut is_importing = false;
    let ending = loop {
        let exit = reap::peek(template.process.pid());
        let mut learn =
            |names: &[u8]| runner.templates.iter_mut().for_each(|it| it.early.learn(names));
        match (template.lines.receive(), exit) {
            (Some(Message::Importing), _) if !is_importing => {
                is_importing = true;
                continue;
            }
            (Some(Message::Ready { ties, modules, variables }), _) => {
                learn(&variables);
                return Ok((ties, modules));
            }
            (Some(Message::Failed { reason, variables }), _) => {
                learn(&variables);
                return Err(Setback::ImportFailed(reason));
            }
            (Some(Message::Unfit(reason)), _) => return Err(Setback::Unfit(reason)),
            (_, Some(Exit::Code(code))) => break format!("exited with {code}"),
            // Somebody has ended it, which says nothing about the imports.
            (_, Some(Exit::Signal(number))) if !signal::is_crash(number) => {
                return Err(Setback::Passing(format!("its template got {}", signal::name(number))));
            }
            (_, Some(Exit::Signal(number))) => break format!("died of {}", signal::name(number)),
            (_, None) if until.is_some_and(|until| until <= Instant::now()) => {
                break format!("took more than {} s", limit.unwrap_or_default().as_secs());
            }
            // After silence the socket stays readable, and only the template's end is awaited.
            (message, None) => sleep(runner, work, &mut template.lines, message.is_none(), until)?,
        }
    };

    let said = template.lines.last_line().map(|line| format!(": {line}")).unwrap_or_default();
    let names = runner.templates.as_ref().map(|it| it.preload.join(", ")).unwrap_or_default();
    Err(match is_importing && !names.is_empty() {
        true => Setback::ImportFailed(format!("Python {ending} while it imported {names}{said}")),
        false => Setback::Unfit(format!("its Python {ending} as a template{said}")),
    })
}

fn sleep(
    runner: &mut RunnerContext,
    work: &mut Work,
    lines: &mut Lines,
    awaits_message: bool,
    until: Option<Instant>,
) -> Result<(), Setback> {
    let mut poll = Poll::new();
    runner.watch(&mut poll, Wake::Orders, work.spec.ends_with_owner());
    confining::watch(runner, &mut poll, Wake::Sandbox);
    lines.output.iter().for_each(|output| poll.readable(Wake::Output, output));
    if awaits_message {
        poll.readable(Wake::Message, &lines.messages);
    }

    for wake in poll.wait(until) {
        match wake {
            Wake::Message => {}
            Wake::Output => lines.read_output(),
            Wake::Sandbox => confining::attend(runner, work),
            Wake::Orders(source) => {
                let orders = runner.orders(source, &work.row.address);
                if orders.iter().any(|order| matches!(order, Action::Stop(_))) {
                    return Err(Setback::Stopped);
                }
            }
        }
    }
    Ok(())
}
