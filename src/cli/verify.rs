//! `qualify verify`. It reads only the files that it is given, so it works on any machine, even an empty one.

use std::path::{Path, PathBuf};

use clap::Args;
use ssh_key::PublicKey;

use super::run::seconds;
use super::text::{say, say_causes, word};
use super::{Exit, Failure};
use crate::image::sha512;
use crate::profile::Profile;
use crate::report::keys::{fingerprint, trusted_keys};
use crate::report::{Run, folder, span};
use crate::run::Suite;

#[derive(Args)]
pub struct Options {
    /// Report folders
    #[arg(required = true, value_name = "DIR")]
    folders: Vec<PathBuf>,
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

struct Terms<'o> {
    options: &'o Options,
    signers: Option<Vec<PublicKey>>,
    profile_sha512: Option<String>,
    image_sha512: Option<String>,
}

impl Terms<'_> {
    /// Why a genuine report is still not the evidence that was asked for.
    fn shortcomings(&self, run: &Run) -> Vec<String> {
        let Options { suite, min_duration, .. } = *self.options;
        let differs =
            |asked: &Option<String>, had: Option<&String>| asked.as_ref().is_some_and(|asked| Some(asked) != had);
        let shortcomings = [
            run.partial.then(|| "it ran only part of its suite".to_owned()),
            run.replayed.then(|| "it read the node's facts from a copy (--root)".to_owned()),
            run.planted_faults.then(|| "it had planted faults".to_owned()),
            (run.resized && self.profile_sha512.is_none()).then(|| {
                "its profile changed the suite's sizes; give that profile with --profile to accept them".to_owned()
            }),
            suite
                .filter(|suite| suite.name() != run.suite)
                .map(|suite| format!("it ran the {} suite, not {}", run.suite, suite.name())),
            min_duration.filter(|&least| run.checked_load_seconds < least).map(|least| {
                format!("it had {} of checked load, less than {}", span(run.checked_load_seconds.floor()), span(least))
            }),
            differs(&self.profile_sha512, run.profile.as_ref().map(|profile| &profile.sha512))
                .then(|| "it did not have that profile".to_owned()),
            differs(&self.image_sha512, Some(&run.image.sha512)).then(|| "it was made by another image".to_owned()),
        ];
        shortcomings.into_iter().flatten().collect()
    }

    fn verify(&self, path: &Path) -> Result<Exit, Failure> {
        let (report, key) = folder::open(path)?;
        let (run, signer) = (&report.run, fingerprint(&key));
        if self.signers.as_ref().is_some_and(|signers| !signers.contains(&key)) {
            return Err(Failure::new(
                Exit::Unverified,
                format!("it was signed by {signer}, which is not among the signers"),
            ));
        }
        if self.options.challenge.is_some() && self.options.challenge != run.challenge {
            let had = run
                .challenge
                .as_ref()
                .map_or("no challenge".to_owned(), |challenge| format!("the challenge {challenge:?}"));
            return Err(Failure::new(Exit::Unverified, format!("it answers {had}, not the one given")));
        }

        say(&format!("{}: unchanged since it was signed by {signer}", path.display()));
        match (&self.signers, run.one_off_key) {
            (Some(_), _) => say("  That key is among the signers."),
            (None, true) => say("  That is a one-off key: it shows integrity, not identity."),
            (None, false) => say("  Whose key that is was not checked; give --signers for that."),
        }
        say_causes(&report);
        say(&format!("  {} on {}: {}", word(report.verdict).to_uppercase(), run.node, report.headline));
        let shortcomings = self.shortcomings(run);
        shortcomings.iter().for_each(|shortcoming| say(&format!("  NOT ACCEPTED: {shortcoming}.")));
        Ok(if shortcomings.is_empty() { Exit::of_verdict(report.verdict) } else { Exit::Incomplete })
    }
}

pub fn run(options: &Options) -> Result<Exit, Failure> {
    let digest = |path: &PathBuf| std::fs::read(path).map(|bytes| sha512(&bytes)).map_err(Failure::at(path));
    let terms = Terms {
        options,
        signers: options.signers.as_deref().map(trusted_keys).transpose()?,
        profile_sha512: options.profile.as_deref().map(Profile::load).transpose()?.map(|profile| profile.sha512),
        image_sha512: options.image.as_ref().map(digest).transpose()?,
    };
    let verify = |path: &PathBuf| {
        terms.verify(path).unwrap_or_else(|failure| {
            super::text::complain(&format!("{}: NOT VERIFIED: {}", path.display(), failure.message));
            failure.exit
        })
    };
    Ok(options.folders.iter().map(verify).fold(Exit::Pass, Exit::worse))
}
