//! A program's standard input, output and error, moved without ever blocking the runner.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Instant;

use super::inlet::Inlet;
use super::outlet::{Outlet, Tee, WIDE_PIPE_BYTES};
use super::terminal::Terminal;
use crate::runner::context::RunnerContext;
use crate::runner::work::Work;
use crate::spec::{Route, Stdin};
use crate::store::control::{Action, Fifo, Mailbox};
use crate::store::home::Home;
use crate::store::output;
use crate::store::record::Event;
use crate::sys::channel::Channel;
use crate::sys::poll::{self, Poll};
use crate::sys::process_details::{PipeId, pipe_id};
use crate::sys::{fifo, file, pty};

const DEFAULT_PIPE_BYTES: usize = 1 << 16;
/// Past this much unread input, senders are made to wait.
const BACKLOG_BYTES: usize = 1 << 20;
/// More than a pipe holds. The last drain stops here, in case an outside process keeps writing.
const DRAIN_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Output(usize),
    Tee(usize),
    ReaderGone(usize),
    Input,
    Senders,
}

/// Returns our end, which never blocks, and the program's end.
pub fn output_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (ours, theirs) = fifo::pipe()?;
    fifo::set_nonblocking(&ours)?;
    Ok((ours, theirs))
}

pub struct Streams {
    /// With `merge_output` or a terminal there is one, for both streams.
    outlets: Vec<Outlet>,
    inlet: Option<Inlet>,
    /// Held only until the program has its own copy.
    far_input: Option<File>,
    senders: Option<Mailbox>,
    pub terminal: Option<Box<Terminal>>,
    /// The program's standard input, if that is a pipe.
    pub input_pipe: Option<PipeId>,
    buffer: Vec<u8>,
}

impl Streams {
    pub fn open(runner: &mut RunnerContext, work: &mut Work) -> io::Result<Self> {
        let (spec, address) = (work.spec, &work.row.address);
        let [given_input, out, err] = match &work.foreground {
            // If we kept a copy, the caller would not see the program close its end.
            Some(_) if spec.routes.is_some() => {
                work.foreground.take().map_or([None, None, None], |all| all.map(Some))
            }
            // The program gets copies, since another attempt may follow.
            Some([input, out, err]) => {
                [input.try_clone()?, out.try_clone()?, err.try_clone()?].map(Some)
            }
            None => [None, None, None],
        };
        let mode = spec.stdin.unwrap_or_default();
        let (outlets, input, far_input, terminal) = if mode == Stdin::Pty {
            let (ours, theirs) = pty::open(spec.size())?;
            fifo::set_nonblocking(&ours)?;
            let mut terminal =
                Terminal::new(spec.size(), output::attempt_path(&runner.home, address, "screen"));
            if address.task.is_none() {
                terminal.position = work.outputs[0].extent.produced;
            }
            let (input, far_input) = (ours.try_clone()?, theirs.try_clone()?);
            let outlets = vec![Outlet::new((ours, theirs), out)?];
            (outlets, Some(input), Some(far_input), Some(Box::new(terminal)))
        } else {
            let mut pipe = || runner.spare_pipes.pop().map_or_else(fifo::pipe, Ok);
            let mut outlet =
                |stream: usize, given| match (spec.routes.map(|all| all[stream]), given) {
                    (Some(Route::Direct), Some(given)) => Ok(Outlet::direct(given)),
                    (Some(Route::Recorded), Some(given)) => Outlet::transparent(pipe()?, given),
                    (_, given) => Outlet::new(pipe()?, given),
                };
            let mut outlets = vec![outlet(0, out)?];
            if spec.merge_output != Some(true) {
                outlets.push(outlet(1, err)?);
            }
            if mode == Stdin::Pipe || spec.input.is_some() {
                let (theirs, ours) = fifo::pipe()?;
                fifo::set_nonblocking(&ours)?;
                (outlets, Some(ours), Some(theirs), None)
            } else {
                (outlets, None, given_input, None)
            }
        };
        let mut inlet =
            input.map(|pipe| Inlet::new(pipe, terminal.is_some(), mode == Stdin::Closed));
        match (&mut inlet, &work.attachments.input, &spec.input) {
            (Some(inlet), Some(staged), _) => inlet.begin_with(staged.try_clone()?)?,
            (Some(inlet), None, Some(first)) => inlet.add(&first.0),
            _ => {}
        }
        let senders = (mode != Stdin::Closed)
            .then(|| Mailbox::create(&Fifo::Input.path(&runner.home, &runner.seat)))
            .transpose()
            .map_err(|_| io::Error::from_raw_os_error(libc::EIO))?;
        work.outputs.iter_mut().for_each(|output_file| output_file.begin_for(address, spec));
        let far_input = far_input.map(File::from);
        let input_pipe = far_input.as_ref().and_then(|input| pipe_id(&input.metadata().ok()?));
        Ok(Self { outlets, inlet, far_input, senders, terminal, input_pipe, buffer: Vec::new() })
    }

    pub fn far_ends<'a>(&'a self, null: &'a File) -> [BorrowedFd<'a>; 3] {
        let input = self.far_input.as_ref().map_or(null.as_fd(), AsFd::as_fd);
        let [out, err] = [0, self.outlets.len() - 1]
            .map(|stream| self.outlets[stream].far_end.as_ref().map_or(null.as_fd(), AsFd::as_fd));
        [input, out, err]
    }

    pub fn program_started(&mut self, work: &mut Work) {
        self.far_input = None;
        self.outlets.iter_mut().for_each(Outlet::program_started);
        self.feed(work);
    }

    pub fn has_unsent(&self) -> bool {
        self.outlets.iter().flat_map(|outlet| &outlet.tee).any(|tee| !tee.unsent.is_empty())
    }

    /// Keeps the link open until the caller has been sent all that is owed to it at present.
    pub fn hold_until_sent(&mut self, link: Channel) {
        let link = Rc::new(link);
        let tees = self.outlets.iter_mut().flat_map(|outlet| &mut outlet.tee);
        for tee in tees.filter(|tee| !tee.unsent.is_empty()) {
            tee.held_link = Some(link.clone());
        }
    }

    /// Whether the program has printed something that we have not got to yet.
    pub fn has_unread(&self) -> bool {
        self.outlets.iter().flat_map(|outlet| &outlet.pipe).any(poll::is_readable)
    }

    /// The group that a terminal's keys would signal.
    pub fn foreground_group(&self) -> Option<i32> {
        self.terminal.as_ref()?;
        rustix::termios::tcgetpgrp(self.outlets[0].pipe.as_ref()?)
            .ok()
            .map(|group| group.as_raw_nonzero().get())
    }

    pub fn watch<Label: Copy>(&self, poll: &mut Poll<Label>, label: fn(Flow) -> Label) {
        for (stream, outlet) in self.outlets.iter().enumerate() {
            match (&outlet.tee, &outlet.pipe) {
                // A slow foreground reader slows the program, as it would through a pipe.
                (Some(tee), _) if !tee.unsent.is_empty() => {
                    poll.writable(label(Flow::Tee(stream)), &tee.pipe)
                }
                (_, Some(pipe)) => poll.readable(label(Flow::Output(stream)), pipe),
                (_, None) => {}
            }
            if let Some(tee) = outlet.tee.as_ref().filter(|_| outlet.is_transparent) {
                poll.broken(label(Flow::ReaderGone(stream)), &tee.pipe);
            }
        }
        let backlog = self.inlet.as_ref().map_or(0, |inlet| inlet.backlog.len());
        if let Some(inlet) = self.inlet.as_ref().filter(|inlet| inlet.has_unwritten()) {
            poll.writable(label(Flow::Input), &inlet.pipe);
        }
        if let Some(senders) = self.senders.as_ref().filter(|_| backlog < BACKLOG_BYTES) {
            poll.readable(label(Flow::Senders), senders);
        }
    }

    /// Returns whether the program has printed something.
    pub fn serve(&mut self, flow: Flow, home: &Home, work: &mut Work) -> bool {
        match flow {
            Flow::Output(stream) => return self.read(stream, home, work) > 0,
            Flow::Tee(stream) => self.outlets[stream].copy_to_tee(&[]),
            Flow::ReaderGone(stream) => self.outlets[stream].lose_reader(),
            Flow::Input => self.feed(work),
            Flow::Senders => {
                let messages = self.senders.as_mut().map(Mailbox::collect).unwrap_or_default();
                let ours = messages.into_iter().filter(|message| message.to == work.row.address);
                ours.for_each(|message| self.accept(message.action));
                self.feed(work);
            }
        }
        false
    }

    pub fn accept(&mut self, action: Action) {
        let Some(inlet) = self.inlet.as_mut().filter(|inlet| !inlet.closing) else { return };
        match (action, &mut self.terminal) {
            (Action::Input(text), _) => inlet.add(&text.0),
            (Action::Eof, Some(_)) => inlet
                .backlog
                .extend(pty::end_of_file(&inlet.pipe, std::mem::take(&mut inlet.mid_line))),
            (Action::Eof, None) => inlet.closing = true,
            (Action::Resize { rows, cols }, Some(terminal))
                if rows.max(cols) <= crate::spec::MAX_TERMINAL_CELLS =>
            {
                terminal.resize((rows, cols));
                // It fails only for a terminal that has been hung up.
                let _ = pty::resize(&inlet.pipe, (rows, cols));
            }
            _ => {}
        }
    }

    fn feed(&mut self, work: &mut Work) {
        if self.inlet.as_mut().is_none_or(Inlet::feed) {
            return;
        }
        self.inlet = None;
        if self.senders.is_some() {
            // This line only makes a later sender's error clearer, so a failure is harmless.
            let _ = work.record(Event::InputClosed);
        }
    }

    fn read(&mut self, stream: usize, home: &Home, work: &mut Work) -> usize {
        let outlet = &mut self.outlets[stream];
        let Some(pipe) = &outlet.pipe else { return 0 };
        if !outlet.has_been_read && fifo::set_nonblocking(pipe).is_err() {
            return 0;
        }
        outlet.has_been_read = true;

        self.buffer.clear();
        // The buffer is reserved and not filled, so that a quiet run touches none of its pages.
        self.buffer.reserve(if outlet.widened { WIDE_PIPE_BYTES } else { DEFAULT_PIPE_BYTES });
        let len = match rustix::io::read(pipe, rustix::buffer::spare_capacity(&mut self.buffer)) {
            // Even while we hold the far end: macOS revokes a terminal when its program exits.
            Ok(0) => {
                outlet.close();
                return 0;
            }
            Err(_) => return 0,
            Ok(len) => len,
        };
        if len >= DEFAULT_PIPE_BYTES && !std::mem::replace(&mut outlet.widened, true) {
            fifo::widen(pipe, WIDE_PIPE_BYTES);
        }
        let (bytes, output_file) = (&self.buffer[..], &mut work.outputs[stream]);
        if work.spool && output_file.would_drop(len) {
            let path = output::spool_path(home, &work.row.address, stream);
            if !output_file.would_drop(0) {
                let created = file::private().create(true).open(&path).ok();
                outlet.spool = created.filter(|spool| output_file.copy_to(spool).is_ok());
            }
            // Without a whole spool, the reader falls back on the capped copy and says so.
            if outlet.spool.as_ref().is_none_or(|mut spool| spool.write_all(bytes).is_err()) {
                outlet.spool = None;
                let _ = std::fs::remove_file(path);
            }
        }
        output_file.write(bytes);
        outlet.copy_to_tee(bytes);
        if let (Some(terminal), Some(inlet)) = (&mut self.terminal, &mut self.inlet) {
            let reply = terminal.show(bytes);
            if inlet.backlog.len() < BACKLOG_BYTES {
                inlet.backlog.extend(reply);
            }
        }
        len
    }

    /// Stores what has been written so far.
    pub fn drain(&mut self, runner: &RunnerContext, work: &mut Work) {
        // One call shows that both pipes are empty, as they nearly always are.
        let mut poll = Poll::new();
        for (stream, outlet) in self.outlets.iter().enumerate() {
            outlet.pipe.iter().for_each(|pipe| poll.readable(stream, pipe));
        }
        let unread = match self.terminal {
            Some(_) => vec![0],
            None => poll.wait(Some(Instant::now())).collect(),
        };

        for stream in unread {
            let mut drained = 0;
            while let len @ 1.. = self.read(stream, &runner.home, work)
                && drained + len < DRAIN_BYTES
            {
                drained += len;
            }
        }
        self.terminal.iter_mut().for_each(|terminal| terminal.store());
    }

    /// Sends all further output to `work`, the run that has taken over the leftovers.
    pub fn redirect(&mut self, runner: &RunnerContext, work: &mut Work) {
        let address = &work.row.address;
        for output in work.outputs.iter_mut() {
            output.begin_for(address, work.spec);
        }
        self.outlets.iter_mut().for_each(Outlet::hand_to_leftovers);
        if let Some(terminal) = &mut self.terminal {
            let path = output::attempt_path(&runner.home, address, "screen");
            **terminal = Terminal::new(work.spec.size(), path);
        }
    }

    /// Stores the last output and stops taking input, once the tree has ended.
    pub fn finish(&mut self, runner: &RunnerContext, work: &mut Work) {
        self.drain(runner, work);
        if self.senders.is_some() {
            let _ = std::fs::remove_file(Fifo::Input.path(&runner.home, &runner.seat));
        }
    }

    /// Closes everything but the copies that are still owed to a foreground caller.
    pub fn into_unsent(self) -> Vec<Tee> {
        let tees = self.outlets.into_iter().filter_map(|outlet| outlet.tee);
        tees.filter(|tee| !tee.unsent.is_empty()).collect()
    }
}
