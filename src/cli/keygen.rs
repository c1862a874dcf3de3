//! `qualify keygen`.

use std::path::PathBuf;

use clap::Args;

use super::text::say;
use super::{Exit, Failure};
use crate::report::keys::{Signer, fingerprint};

#[derive(Args)]
pub struct Options {
    /// Where the private key goes; the public key goes to FILE.pub
    #[arg(value_name = "FILE")]
    path: PathBuf,
}

pub fn run(options: &Options) -> Result<Exit, Failure> {
    let signer = Signer::generate();
    let public = signer.save(&options.path)?;
    say(&format!("Made the key {}.", fingerprint(&signer.public())));
    say(&format!("Sign with:   qualify --key {}", options.path.display()));
    say(&format!("Verify with: qualify verify DIR --signers {}", public.display()));
    Ok(Exit::Pass)
}
