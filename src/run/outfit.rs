//! The software that teams work with, and the means to form a team and to run one outside any suite.

use super::shift::Shift;
use super::site::TICK;
use super::{Error, Request, Site};
use crate::checks::detect::Sighting;
use crate::checks::team::{Crewing, Lineup, Stock};
use crate::checks::{Check, Judgement, Settings};
use crate::net::Stack;
use crate::profile::KnownHang;

#[derive(Default)]
pub struct Outfit {
    pub stack: Stack,
    provider: String,
    variables: Vec<[String; 3]>,
    hangs: Vec<KnownHang>,
}

impl Site {
    /// Finds the software that the request's checks use.
    pub fn equip(&mut self, request: &Request) -> Result<(), Error> {
        let Self { payload, root, inventory, .. } = self;
        let uses = |what: fn(&Crewing) -> bool| request.measured().filter_map(|check| check.needs.crewing()).any(what);
        // EFA is not IP, so nothing listens on a network. With verbs, rdma_cm would.
        let has_efa = root.is_live()
            && inventory.ports().any(|(card, _)| card.id.as_ref().is_some_and(|id| id.starts_with("1d0f:efa")));
        let provider = request.provider.clone().unwrap_or(if has_efa { "efa" } else { "tcp" }.into());
        let mut stack = Stack::default();
        if uses(|crewing| crewing.uses_nccl) {
            stack.find_nccl(payload, root.is_live())?;
        }
        if uses(|crewing| crewing.uses_plugin) {
            stack.find_plugin(payload, root.is_live(), request.own_plugin, !provider.starts_with("tcp"))?;
        }
        self.outfit =
            Outfit { stack, provider, variables: root.nccl_variables(), hangs: KnownHang::load(&payload.topology)? };
        Ok(())
    }

    pub fn lineup(&self, crewing: &Crewing, settings: &Settings, gpus: &[&Sighting]) -> Lineup {
        let Outfit { stack, provider, variables, hangs } = &self.outfit;
        (crewing.form)(&Stock {
            settings,
            gpus,
            stack,
            agreed: &self.profile.software,
            driver: self.inventory.host.versions.get("nvidia").map(String::as_str),
            provider,
            variables,
            hangs,
            patience_seconds: self.patience.as_secs_f64(),
        })
    }

    /// Runs the teams of a check. Returns all judgements, and whether any team ran.
    pub fn measure_in_teams(
        &mut self,
        (check, crewing): (&Check, &Crewing),
        settings: &Settings,
        gpus: &[&Sighting],
    ) -> (Vec<Judgement>, bool) {
        let Lineup { teams, known } = self.lineup(crewing, settings, gpus);
        let mut judgements = vec![known];
        for team in &teams {
            let mut shift = Shift::start(self, check, settings, team, gpus);
            while !shift.is_over() {
                let event = self.crew.next(TICK);
                judgements
                    .extend(shift.take(self, event).map(|(reading, subject)| check.judge_reading(reading, subject)));
            }
            let blame = shift.blame(crewing);
            let is_last = blame.is_some() && team.is_vital;
            judgements.extend(blame);
            if is_last {
                break;
            }
        }
        (judgements, !teams.is_empty())
    }
}
