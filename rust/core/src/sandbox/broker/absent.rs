//! Stands in for the broker on systems that can have no sandbox.

use std::os::fd::{BorrowedFd, OwnedFd};

use super::Setting;
use super::denials::Denials;
use crate::sys::landlock::Rules;
use crate::sys::signal::Child;
use crate::sys::spawn::{Failure, Launch};

pub fn obstacle() -> Option<&'static str> {
    None
}

pub fn knows_unix_listeners() -> bool {
    false
}

pub enum Broker {}

impl Broker {
    pub fn new(_: &Setting, _: &mut Rules) -> Result<Self, String> {
        Err("this system has no seccomp notification".to_owned())
    }

    pub fn spawn(&self, _: &Launch) -> Result<Child, Failure> {
        match *self {}
    }

    pub fn copy_listener(&self) -> std::io::Result<OwnedFd> {
        match *self {}
    }

    pub fn serve_anew(&self, _: &OwnedFd) -> bool {
        match *self {}
    }

    pub fn is_unused(&self) -> bool {
        match *self {}
    }

    pub fn denials(&self) -> &Denials {
        match *self {}
    }

    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        match *self {}
    }
}
