//! `qualify verify`. It reads only the files that it is given, so it works on any machine, even an empty one.

use std::path::{Path, PathBuf};

use clap::Args;

use super::run::seconds;
use super::text::{eprint_line, print_causes, print_line, serde_name};
use super::{Exit, Failure};
use crate::escape::line;
use crate::image::sha512_of_file;
use crate::model::Suite;
use crate::profile::Profile;
use crate::report::keys::{fingerprint, trusted_keys};
use crate::report::policy::AcceptancePolicy;
use crate::report::search::{FLEET_JSON, ReportSearch};
use crate::report::signed::{self, Listing};
use crate::report::{Named, folder};

const UNCHECKED_SIGNER: &str = "  Whose key that is was not checked; give --signers for that.";

#[derive(Args)]
pub struct Options {
    /// Reports, folders that hold them at any depth, or the folder that `fleet` has signed
    #[arg(required = true, value_name = "DIR")]
    folders: Vec<PathBuf>,
    #[command(flatten)]
    policy: PolicyOptions,
}

#[derive(Args)]
pub struct PolicyOptions {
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

impl PolicyOptions {
    pub fn read(&self) -> Result<(AcceptancePolicy, Option<Profile>), Failure> {
        let profile = self.profile.as_deref().map(Profile::load).transpose()?;
        let policy = AcceptancePolicy {
            signers: self.signers.as_deref().map(trusted_keys).transpose()?,
            challenge: self.challenge.clone(),
            suite: self.suite,
            least_load_seconds: self.min_duration,
            profile: profile.as_ref().map(Profile::digests),
            image_sha512: self
                .image
                .as_deref()
                .map(|path| sha512_of_file(path).map_err(Failure::at(path)))
                .transpose()?,
        };
        Ok((policy, profile))
    }
}

fn verify(path: &Path, policy: &AcceptancePolicy) -> Result<Exit, Failure> {
    let (report, key) = folder::open(path)?;
    let run = &report.run;
    if let Some(error) = policy.auth_error(run.challenge.as_ref(), &key) {
        return Err(Failure::new(Exit::Unverified, error));
    }
    print_line(&line(&format!("{}: unchanged since it was signed by {}", path.display(), fingerprint(&key))));
    match (&policy.signers, run.one_off_key) {
        (Some(_), _) => print_line("  That key is among the signers."),
        (None, true) => print_line("  That is a one-off key: it shows integrity, not identity."),
        (None, false) => print_line(UNCHECKED_SIGNER),
    }
    print_causes(&report);
    for departure in &run.departures {
        print_line(&line(&format!("  Departure from the suite: {departure}.")));
    }
    print_line(&line(&format!("  {} on {}: {}", serde_name(report.verdict).to_uppercase(), run.node, report.headline)));
    let shortcomings = [policy.disqualifiers(run), policy.unmet(run, report.verdict)].concat();
    shortcomings.iter().for_each(|shortcoming| print_line(&line(&format!("  NOT ACCEPTED: {shortcoming}."))));
    Ok(if shortcomings.is_empty() { Exit::of_verdict(report.verdict) } else { Exit::Incomplete })
}

/// The fields of fleet.json that say what was decided, and on what terms.
#[derive(serde::Deserialize)]
struct Decision {
    accepted: bool,
    headline: String,
    date: String,
    terms: DecisionTerms,
    nodes: Vec<DecidedNode>,
    fabric_faults: Vec<serde::de::IgnoredAny>,
}

#[derive(serde::Deserialize)]
struct DecisionTerms {
    order: Option<Named>,
    challenge: Option<String>,
    suite: Option<String>,
    least_load_seconds: Option<f64>,
    image_sha512: Option<String>,
}

#[derive(serde::Deserialize)]
struct DecidedNode {
    standing: String,
    expected: bool,
}

fn is_signed(path: &Path) -> bool {
    Listing::of(path)
        .is_ok_and(|listing| [signed::SUMS, signed::SIGNATURE].iter().any(|name| listing.path(name).is_some()))
}

/// Verifies the folder of a decision. The terms are held against those that it was made on.
fn verify_decision(path: &Path, policy: &AcceptancePolicy) -> Result<Exit, Failure> {
    let unverified = |problem: String| Failure::new(Exit::Unverified, problem);
    if !is_signed(path) {
        return Err(unverified("this decision is not signed; `qualify fleet --key` signs one".into()));
    }
    let signed::Verified { contents, key, .. } = signed::verify(path, FLEET_JSON)?;
    let Decision { accepted, headline, date, terms, nodes, fabric_faults } = serde_json::from_slice(&contents)
        .map_err(|error| unverified(format!("{FLEET_JSON} is no decision: {error}")))?;
    if let Some(error) = policy.auth_error(terms.challenge.as_ref(), &key) {
        return Err(unverified(error));
    }
    print_line(&line(&format!("{}: unchanged since it was signed by {}", path.display(), fingerprint(&key))));
    print_line(if policy.signers.is_some() { "  That key is among the signers." } else { UNCHECKED_SIGNER });
    print_line(&line(&format!("  {} on {date}: {headline}", if accepted { "ACCEPTED" } else { "NOT ACCEPTED" })));
    let other_terms = [
        (
            "profile",
            policy
                .profile
                .as_ref()
                .is_some_and(|asked| !terms.order.is_some_and(|order| asked.matches(&order.sha512, None))),
        ),
        ("suite", policy.suite.is_some_and(|asked| Some(asked.name()) != terms.suite.as_deref())),
        ("least duration", policy.least_load_seconds > terms.least_load_seconds),
        ("image", policy.image_sha512.is_some() && policy.image_sha512 != terms.image_sha512),
    ];
    let other_terms = Vec::from_iter(other_terms.into_iter().filter(|(_, differs)| *differs));
    other_terms
        .iter()
        .for_each(|(term, _)| print_line(&format!("  NOT ACCEPTED: it was not decided with that {term}.")));
    let has_failure =
        !fabric_faults.is_empty() || nodes.iter().any(|node| node.expected && node.standing == "rejected");
    Ok(match (accepted && other_terms.is_empty(), has_failure) {
        (true, _) => Exit::Pass,
        (false, true) => Exit::Fail,
        (false, false) => Exit::Incomplete,
    })
}

fn refuse(path: &Path, failure: Failure) -> Exit {
    eprint_line(&line(&format!("{}: NOT VERIFIED: {}", path.display(), failure.message)));
    failure.exit
}

/// Verifies all that lies in one folder that was given.
fn verify_all(given: &PathBuf, policy: &AcceptancePolicy) -> Exit {
    let mut found = ReportSearch::of(std::slice::from_ref(given)).unwrap_or_default();
    // A stick also holds the decisions that were made on the way. Only reports say how its nodes stand now.
    if !found.folders.is_empty() {
        found.decisions.retain(|decision| decision == given);
    }
    if found.folders.is_empty() && found.decisions.is_empty() && found.unreadable.is_empty() {
        found.folders.push(given.clone());
    }
    let reports = found.folders.iter().map(|path| (path, verify(path, policy)));
    let decisions = found.decisions.iter().map(|path| (path, verify_decision(path, policy)));
    let unreadable = found.unreadable.iter().map(|(path, cause)| (path, Err(Failure::new(Exit::Unverified, cause))));
    let exits = reports
        .chain(decisions)
        .chain(unreadable)
        .map(|(path, exit)| exit.unwrap_or_else(|failure| refuse(path, failure)));
    exits.fold(Exit::Pass, Exit::worse)
}

pub fn run(options: &Options) -> Result<Exit, Failure> {
    let (policy, _) = options.policy.read()?;
    Ok(options.folders.iter().map(|given| verify_all(given, &policy)).fold(Exit::Pass, Exit::worse))
}
