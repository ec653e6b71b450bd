//! The family of System V's shared memory, semaphores and message queues, which Landlock does not
//! know. A tree may use the objects that it has made, and no others.
//!
//! The broker makes each object, to learn its id. Every other call has that id in a register, which
//! the caller cannot change while it waits, so the kernel can make the call.

use std::collections::HashSet;

use libc::{IPC_CREAT, IPC_EXCL, IPC_PRIVATE, IPC_RMID};
use rustix::io::{Errno, Result};

use super::serving::{Answer, Caller};
use crate::sys::system_v::{self, Kind};

/// How many segments are made before those that have gone are forgotten.
const SEGMENTS_BETWEEN_SWEEPS: usize = 1024;

#[derive(Default)]
pub struct Objects {
    own: HashSet<(Kind, i32)>,
    segments_made: usize,
}

impl Objects {
    /// None for a call of another family.
    pub fn answer(&mut self, caller: &Caller) -> Option<Answer> {
        let call = caller.call;
        let (first, size) = (call.int(0), call.arguments[1]);
        let answer = match call.number {
            libc::SYS_shmget => self.get(Kind::Memory, first, size, call.int(2)),
            libc::SYS_semget => self.get(Kind::Semaphores, first, size, call.int(2)),
            libc::SYS_msgget => self.get(Kind::Queue, first, 0, call.int(1)),
            // A segment that has been removed can be attached for as long as anyone uses it.
            libc::SYS_shmat | libc::SYS_shmctl => self.reach(Kind::Memory, first, false),
            libc::SYS_semop | libc::SYS_semtimedop => self.reach(Kind::Semaphores, first, false),
            libc::SYS_semctl => self.reach(Kind::Semaphores, first, call.int(2) == IPC_RMID),
            libc::SYS_msgsnd | libc::SYS_msgrcv => self.reach(Kind::Queue, first, false),
            libc::SYS_msgctl => self.reach(Kind::Queue, first, call.int(1) == IPC_RMID),
            _ => return None,
        };
        Some(answer.unwrap_or_else(|cause| Answer::Done(Err(cause))))
    }

    fn get(&mut self, kind: Kind, key: i32, size: u64, flags: i32) -> Result<Answer> {
        if key == IPC_PRIVATE || flags & IPC_CREAT != 0 {
            match system_v::get(kind, key, size, flags | IPC_EXCL) {
                Err(Errno::EXIST) if flags & IPC_EXCL == 0 => {}
                made => return Ok(self.adopt(kind, made?)),
            }
        }
        let id = system_v::get(kind, key, size, flags & !IPC_CREAT)?;
        self.check(kind, id).map(|()| Answer::Done(Ok(id.into())))
    }

    fn adopt(&mut self, kind: Kind, id: i32) -> Answer {
        self.own.insert((kind, id));
        self.segments_made += usize::from(kind == Kind::Memory);
        if self.segments_made == SEGMENTS_BETWEEN_SWEEPS {
            self.segments_made = 0;
            self.own.retain(|&(kind, id)| kind != Kind::Memory || is_our_segment(id) == Ok(true));
        }
        Answer::Done(Ok(id.into()))
    }

    /// An id is forgotten with its object, since the kernel may give it to a stranger's later.
    fn reach(&mut self, kind: Kind, id: i32, removes: bool) -> Result<Answer> {
        self.check(kind, id)?;
        if !removes {
            return Ok(Answer::LetThrough);
        }
        self.own.remove(&(kind, id));
        system_v::remove(kind, id).map(|()| Answer::Done(Ok(0)))
    }

    fn check(&self, kind: Kind, id: i32) -> Result<()> {
        let is_own =
            self.own.contains(&(kind, id)) && (kind != Kind::Memory || is_our_segment(id)?);
        if is_own { Ok(()) } else { Err(Errno::ACCESS) }
    }
}

fn is_our_segment(id: i32) -> Result<bool> {
    Ok(system_v::maker_of_segment(id)? == std::process::id() as i32)
}
