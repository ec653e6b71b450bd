//! The HTTP proxy of one sandbox. A runner starts it; it is not a command for people.
//!
//! It is an executable of its own, so that a run which reaches no host never loads hyper or tokio.
//! `docs/design/network.md` explains the choices.

mod dialling;
mod relaying;

use std::io;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use runward_core::sandbox::network::{self, Post};
use tokio::net::TcpListener;

use self::dialling::Dialler;

/// How long to wait after `accept` has failed, as it does when we are out of descriptors.
const BREATHER: Duration = Duration::from_millis(50);
/// These threads look names up.
const MAX_THREADS: usize = 16;

pub fn main() -> ExitCode {
    match Post::take().and_then(serve) {
        Ok(()) => ExitCode::SUCCESS,
        Err(cause) => {
            eprintln!("runward-proxy is started by the runward library ({cause})");
            ExitCode::from(2)
        }
    }
}

fn serve(Post { charter, listener, link }: Post) -> io::Result<()> {
    let mut from_runner = link.try_clone()?;
    std::thread::Builder::new().spawn(move || {
        let _ = io::copy(&mut from_runner, &mut io::sink());
        std::process::exit(0)
    })?;

    let dialler = Arc::new(Dialler::new(charter, link));
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    listener.set_nonblocking(true)?;
    runtime
        .enable_all()
        .max_blocking_threads(MAX_THREADS)
        .build()?
        .block_on(async { accept_all(TcpListener::from_std(listener)?, dialler).await })
}

async fn accept_all(listener: TcpListener, dialler: Arc<Dialler>) -> io::Result<()> {
    let address = listener.local_addr()?;
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            tokio::time::sleep(BREATHER).await;
            continue;
        };
        // The port is open to every user of the machine. Other sandboxes are kept from it by
        // their brokers.
        if !network::is_from_this_user(peer, address) {
            continue;
        }

        let _ = stream.set_nodelay(true);
        let dialler = dialler.clone();
        let service = service_fn(move |request| relaying::answer(request, dialler.clone()));
        let mut server = http1::Builder::new();
        server.half_close(true).preserve_header_case(true).auto_date_header(false);
        tokio::spawn(server.serve_connection(TokioIo::new(stream), service).with_upgrades());
    }
}
