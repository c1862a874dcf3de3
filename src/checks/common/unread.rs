//! What it means that the BMC, a drive or a transceiver could not be read.

use std::io;

use crate::model::{Code, Finding, NODE, serde_name};
use crate::profile::{Profile, Readout};

/// The end of a sentence that says why a device could not be read.
pub fn cause(error: &io::Error) -> String {
    if error.kind() == io::ErrorKind::PermissionDenied { "that takes root".into() } else { error.to_string() }
}

/// A note, unless the profile requires the readout.
pub fn finding(readout: Readout, profile: &Profile, message: String) -> Finding {
    let code = if profile.must_read.contains(&readout) { Code::Unreadable } else { Code::NotRead };
    Finding::new(code, NODE, &message).about(format!("{}: {message}", serde_name(readout)))
}

/// One finding for all the devices that have the same cause. `what` is like `The health of`.
pub fn findings(readout: Readout, profile: &Profile, what: &str, unread: &[(String, String)]) -> Vec<Finding> {
    let causes = std::collections::BTreeSet::from_iter(unread.iter().map(|(_, cause)| cause));
    let of_cause = |cause: &String| {
        let names = Vec::from_iter(unread.iter().filter(|(_, own)| own == cause).map(|(name, _)| name.as_str()));
        finding(readout, profile, format!("{what} {} went unread: {cause}.", names.join(", ")))
    };
    causes.into_iter().map(of_cause).collect()
}
