//! `qualify verify`. It reads only the files that it is given, so it works on any machine, even an empty one.

use std::path::{Path, PathBuf};

use clap::Args;

use super::run::seconds;
use super::text::{complain, say, say_causes, word};
use super::{Exit, Failure};
use crate::escape::line;
use crate::image::sha512_of_file;
use crate::profile::Profile;
use crate::report::folder;
use crate::report::keys::{fingerprint, trusted_keys};
use crate::report::terms::Terms;
use crate::run::Suite;

#[derive(Args)]
pub struct Options {
    /// Report folders
    #[arg(required = true, value_name = "DIR")]
    folders: Vec<PathBuf>,
    #[command(flatten)]
    terms: TermOptions,
}

#[derive(Args)]
pub struct TermOptions {
    /// The keys to accept: public keys, or OpenSSH's allowed_signers format
    #[arg(long, value_name = "FILE")]
    signers: Option<PathBuf>,
    /// The challenge that the run was given
    #[arg(long, value_name = "TEXT")]
    challenge: Option<String>,
    /// The suite that must have run
    #[arg(long, value_enum)]
    suite: Option<Suite>,
    /// The least checked load time of the burn, like 24h
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    min_duration: Option<f64>,
    /// The profile that the run must have had
    #[arg(long, value_name = "NAME|FILE")]
    profile: Option<PathBuf>,
    /// The image that must have made the run
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
}

impl TermOptions {
    pub fn read(&self) -> Result<(Terms, Option<Profile>), Failure> {
        let profile = self.profile.as_deref().map(Profile::load).transpose()?;
        let terms = Terms {
            signers: self.signers.as_deref().map(trusted_keys).transpose()?,
            challenge: self.challenge.clone(),
            suite: self.suite.map(Suite::name),
            least_load_seconds: self.min_duration,
            profile_sha512: profile.as_ref().map(|profile| profile.sha512.clone()),
            image_sha512: self
                .image
                .as_deref()
                .map(|path| sha512_of_file(path).map_err(Failure::at(path)))
                .transpose()?,
        };
        Ok((terms, profile))
    }
}

fn verify(path: &Path, terms: &Terms) -> Result<Exit, Failure> {
    let (report, key) = folder::open(path)?;
    let run = &report.run;
    if let Some(doubt) = terms.doubt(run, &key) {
        return Err(Failure::new(Exit::Unverified, doubt));
    }
    say(&line(&format!("{}: unchanged since it was signed by {}", path.display(), fingerprint(&key))));
    match (&terms.signers, run.one_off_key) {
        (Some(_), _) => say("  That key is among the signers."),
        (None, true) => say("  That is a one-off key: it shows integrity, not identity."),
        (None, false) => say("  Whose key that is was not checked; give --signers for that."),
    }
    say_causes(&report);
    say(&line(&format!("  {} on {}: {}", word(report.verdict).to_uppercase(), run.node, report.headline)));
    let shortcomings = [terms.flaws(run), terms.shortfalls(run)].concat();
    shortcomings.iter().for_each(|shortcoming| say(&line(&format!("  NOT ACCEPTED: {shortcoming}."))));
    Ok(if shortcomings.is_empty() { Exit::of_verdict(report.verdict) } else { Exit::Incomplete })
}

pub fn run(options: &Options) -> Result<Exit, Failure> {
    let (terms, _) = options.terms.read()?;
    let verify = |path: &PathBuf| {
        verify(path, &terms).unwrap_or_else(|failure| {
            complain(&line(&format!("{}: NOT VERIFIED: {}", path.display(), failure.message)));
            failure.exit
        })
    };
    Ok(options.folders.iter().map(verify).fold(Exit::Pass, Exit::worse))
}
