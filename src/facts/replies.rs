//! What devices answer to commands, as opposed to what the kernel shows in files. A capture or a copied tree holds such
//! answers under `replies/`.

use std::io::{self, ErrorKind};
use std::time::Duration;

use super::Root;

/// How long a device may take. The kernel itself waits a minute for one that has hung.
const REPLY_TIME: Duration = Duration::from_secs(10);

fn path(name: &str) -> String {
    format!("replies/{name}")
}

impl Root {
    pub(super) fn stored_reply(&self, name: &str) -> Option<Vec<u8>> {
        self.bytes(path(name))
    }

    /// Puts a reply into the capture that is being made.
    pub(super) fn keep_reply(&self, name: &str, reply: &[u8]) {
        self.keep(&path(name), reply);
    }

    /// The reply of this name. On the live machine `ask` gets it, on a thread that is left behind if the device hangs.
    pub(super) fn reply(
        &self,
        name: &str,
        ask: impl FnOnce() -> io::Result<Vec<u8>> + Send + 'static,
    ) -> io::Result<Vec<u8>> {
        if !self.is_live() {
            return self.stored_reply(name).ok_or(io::Error::new(ErrorKind::NotFound, "the copy of the node lacks it"));
        }
        let (sender, answer) = std::sync::mpsc::channel();
        std::thread::Builder::new().spawn(move || sender.send(ask()))?;
        let silence =
            || io::Error::new(ErrorKind::TimedOut, format!("it did not answer in {} s", REPLY_TIME.as_secs()));
        answer.recv_timeout(REPLY_TIME).map_err(|_| silence())?.inspect(|reply| self.keep_reply(name, reply))
    }
}
