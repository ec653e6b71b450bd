//! Framed messages on a socket pair: a JSON head, a body of bytes, and up to three descriptors.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(3));

// macOS has neither flag. There, std gives each socket SO_NOSIGPIPE.
#[cfg(target_os = "linux")]
const FLAGS: (SendFlags, RecvFlags) = (SendFlags::NOSIGNAL, RecvFlags::CMSG_CLOEXEC);
#[cfg(not(target_os = "linux"))]
const FLAGS: (SendFlags, RecvFlags) = (SendFlags::empty(), RecvFlags::empty());

pub struct Channel(UnixStream);

pub struct Frame<T> {
    pub message: T,
    pub body: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

impl Channel {
    /// Our end, and the end to give to the peer.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        // A frozen peer must not freeze us once the socket is full.
        ours.set_write_timeout(Some(Duration::from_secs(5)))?;
        Ok((Self(ours), theirs.into()))
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.send_with(message, &[], &[])
    }

    pub fn send_with(
        &self,
        message: &impl Serialize,
        body: &[u8],
        descriptors: &[BorrowedFd],
    ) -> io::Result<()> {
        let mut frame = Vec::with_capacity(512 + body.len());
        frame.resize(8, 0);
        serde_json::to_writer(&mut frame, message)?;
        let head_len = u32::try_from(frame.len() - 8).map_err(io::Error::other)?;
        frame[..4].copy_from_slice(&head_len.to_le_bytes());
        frame[4..8].copy_from_slice(&(body.len() as u32).to_le_bytes());
        frame.extend_from_slice(body);

        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        let mut rest = &frame[..];
        while !rest.is_empty() {
            let sent = retry_on_intr(|| {
                rustix::net::sendmsg(&self.0, &[IoSlice::new(rest)], &mut control, FLAGS.0)
            })?;
            control.clear();
            rest = &rest[sent..];
        }
        Ok(())
    }

    /// Blocks for one frame. None means that the peer is gone or no longer makes sense.
    pub fn receive<T: DeserializeOwned>(&self) -> Option<Frame<T>> {
        let mut lengths = [0; 8];
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            let mut buffers = [IoSliceMut::new(&mut lengths)];
            rustix::net::recvmsg(&self.0, &mut buffers, &mut control, FLAGS.1)
        })
        .ok()?;
        let mut descriptors = Vec::new();
        for ancillary in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = ancillary {
                descriptors.extend(rights);
            }
        }
        #[cfg(not(target_os = "linux"))]
        for descriptor in &descriptors {
            rustix::io::fcntl_setfd(descriptor, rustix::io::FdFlags::CLOEXEC).ok()?;
        }
        (&self.0).read_exact(&mut lengths[received.bytes..]).ok()?;
        let both = u64::from_le_bytes(lengths);
        let (head_len, body_len) = (both as u32 as usize, (both >> 32) as usize);
        let mut bytes = vec![0; head_len + body_len];
        (&self.0).read_exact(&mut bytes).ok()?;
        let message = serde_json::from_slice(&bytes[..head_len]).ok()?;
        Some(Frame { message, body: bytes.split_off(head_len), descriptors })
    }

    /// Ends the conversation even if a forked child still holds a copy of the socket.
    pub fn hang_up(&self) {
        // It fails only if the peer has hung up first.
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
