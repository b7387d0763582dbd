//! Judges podpath's answers, and adds them up against the goals.

use std::{collections::BTreeMap, fmt};

use serde_json::Value;

use super::{case::Answers, repair::Repair};

const RIGHT_PERCENT: usize = 95;
const DOCTOR_PERCENT: usize = 75;
const CHECK_PERCENT: usize = 90;
/// These culprits put the fault between the nodes, where the sweep changes nothing.
const NETWORK_KINDS: [&str; 4] = ["network", "path-mtu", "source-check", "ena-allowance"];
/// These say where the packet ended, and blame no piece.
const UNNAMED_KINDS: [&str; 5] = ["unknown", "dnat-elsewhere", "drop-site", "socket-error", "failed-read"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Grade {
    Right,
    Unnamed,
    Wrong,
    /// Nothing broke, and `why` found nothing.
    Quiet,
    FalseAlarm,
}

impl Answers {
    fn names_the_piece(&self, finding: &Value) -> bool {
        self.case.change.piece.is_named_by(finding, &self.case.place, &self.case.node)
    }

    fn is_harmless(&self) -> bool {
        self.case.broken.is_empty()
    }

    fn grade(&self) -> Grade {
        let Some(finding) = &self.traffic else { return if self.is_harmless() { Grade::Quiet } else { Grade::Wrong } };
        let kind = finding["culprit"]["kind"].as_str().unwrap_or_default();
        if self.is_harmless() {
            Grade::FalseAlarm
        } else if finding["verdict"] == "unknown" {
            Grade::Unnamed
        } else if self.names_the_piece(finding) {
            Grade::Right
        } else if NETWORK_KINDS.contains(&kind) {
            Grade::Wrong
        } else if UNNAMED_KINDS.contains(&kind) || finding["confidence"] == "suspected" {
            Grade::Unnamed
        } else {
            Grade::Wrong
        }
    }

    fn repair(&self) -> Repair {
        match self.commands() {
            [] => Repair::NoCommands,
            commands if commands == self.case.commands => self.case.repair,
            _ => Repair::NotTried,
        }
    }

    fn has_bad_commands(&self) -> bool {
        matches!(self.repair(), Repair::CommandFailed | Repair::StillBroken | Repair::BrokeAnotherFlow)
    }

    fn doctor_names_it(&self) -> bool {
        self.doctor.iter().any(|finding| self.names_the_piece(finding))
    }

    /// Where nothing broke, the changed piece is the only latent fault that there can be.
    fn doctor_false_alarm(&self) -> Option<&Value> {
        self.doctor.iter().find(|finding| self.is_harmless() && !self.names_the_piece(finding))
    }

    fn check_names_it(&self) -> bool {
        self.check.iter().any(|finding| self.names_the_piece(finding))
    }

    fn check_false_alarm(&self) -> Option<&Value> {
        self.check.iter().find(|finding| self.is_harmless() && !self.names_the_piece(finding))
    }

    /// A line for each thing that is not right.
    pub fn complaints(&self, with_doctor_misses: bool) -> Vec<String> {
        let line = |label: &str, finding: Option<&Value>| {
            let answer = finding.map_or("no failure".to_owned(), |finding| {
                let text = |field: &str| finding[field].as_str().unwrap_or_default();
                format!("{} | {} | {}", text("cause"), text("confidence"), finding["culprit"])
            });
            let Self { folder, case, .. } = self;
            format!("{label} | {} | {} | {} | {answer}", folder.display(), case.change.command, case.asked)
        };
        let mut lines = Vec::new();
        if !matches!(self.grade(), Grade::Right | Grade::Quiet) {
            lines.push(line(&format!("{:?}", self.grade()), self.traffic.as_ref()));
        }
        if self.has_bad_commands() {
            let label = format!("{:?}", self.repair());
            lines.push(format!("{} | {}", line(&label, self.traffic.as_ref()), Value::from(self.commands())));
        }
        if let Some(finding) = self.doctor_false_alarm() {
            lines.push(line("DoctorFalseAlarm", Some(finding)));
        }
        if with_doctor_misses && !self.is_harmless() && !self.doctor_names_it() {
            lines.push(line("DoctorMissed", self.doctor.first()));
        }
        lines.extend(self.check_false_alarm().map(|finding| line("CheckFalseAlarm", Some(finding))));
        if with_doctor_misses && !self.is_harmless() && !self.check_names_it() {
            lines.push(line("CheckMissed", self.check.first()));
        }
        lines
    }
}

#[derive(Default)]
pub struct Counts {
    pub broken: usize,
    pub right: usize,
    pub wrong: usize,
    doctor_right: usize,
    restored: usize,
    bad_commands: usize,
    untried_commands: usize,
    harmless: usize,
    pub false_alarms: usize,
    doctor_false_alarms: usize,
    check_right: usize,
    check_false_alarms: usize,
}

impl Counts {
    fn add(&mut self, answers: &Answers) {
        self.broken += usize::from(!answers.is_harmless());
        self.harmless += usize::from(answers.is_harmless());
        self.right += usize::from(answers.grade() == Grade::Right);
        self.wrong += usize::from(answers.grade() == Grade::Wrong);
        self.false_alarms += usize::from(answers.grade() == Grade::FalseAlarm);
        self.doctor_right += usize::from(!answers.is_harmless() && answers.doctor_names_it());
        self.doctor_false_alarms += usize::from(answers.doctor_false_alarm().is_some());
        self.check_right += usize::from(!answers.is_harmless() && answers.check_names_it());
        self.check_false_alarms += usize::from(answers.check_false_alarm().is_some());
        self.restored += usize::from(matches!(answers.repair(), Repair::Restored | Repair::RestoredOneFlow));
        self.bad_commands += usize::from(answers.has_bad_commands());
        self.untried_commands += usize::from(answers.repair() == Repair::NotTried);
    }

    fn percent(&self, count: usize) -> usize {
        (count * 100).checked_div(self.broken).unwrap_or(100)
    }
}

#[derive(Default)]
pub struct Score {
    pub total: Counts,
    by_lab: BTreeMap<String, Counts>,
    by_kind: BTreeMap<String, Counts>,
    /// Cases that could not be run or read.
    pub errors: usize,
    /// They need a VM.
    pub skipped_labs: Vec<String>,
}

struct Goal {
    name: &'static str,
    result: String,
    goal: String,
    is_met: bool,
}

impl Score {
    pub fn add(&mut self, answers: &Answers) {
        self.total.add(answers);
        self.by_lab.entry(answers.case.lab.clone()).or_default().add(answers);
        self.by_kind.entry(answers.case.change.piece.kind().to_owned()).or_default().add(answers);
    }

    pub fn meets_goals(&self) -> bool {
        self.goals().iter().all(|goal| goal.is_met)
    }

    fn goals(&self) -> [Goal; 9] {
        let total = &self.total;
        let share = |name, count, least| Goal {
            name,
            result: format!("{count} of {} ({}%)", total.broken, total.percent(count)),
            goal: format!("{least}% or more"),
            is_met: total.percent(count) >= least,
        };
        let none = |name, count: usize, of: usize| Goal {
            name,
            result: format!("{count} of {of}"),
            goal: "none".to_owned(),
            is_met: count == 0,
        };
        [
            share("The changed piece is the culprit", total.right, RIGHT_PERCENT),
            none("Wrong answers", total.wrong, total.broken),
            none("Commands that fail or do harm", total.bad_commands, total.bad_commands + total.restored),
            share("doctor alone names it", total.doctor_right, DOCTOR_PERCENT),
            share("check on that node names it", total.check_right, CHECK_PERCENT),
            none("False alarms of check", total.check_false_alarms, total.harmless),
            none("False alarms of why", total.false_alarms, total.harmless),
            none("False alarms of doctor", total.doctor_false_alarms, total.harmless),
            none("Cases that could not run", self.errors, total.broken + total.harmless + self.errors),
        ]
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for rows in [&self.by_kind, &self.by_lab] {
            writeln!(f, "\n{:22}  broken   right unnamed   wrong  doctor restored harmless", "")?;
            for (name, Counts { broken, right, wrong, doctor_right, restored, harmless, .. }) in rows {
                let unnamed = broken - right - wrong;
                writeln!(
                    f,
                    "{name:22}{broken:8}{right:8}{unnamed:8}{wrong:8}{doctor_right:8}{restored:9}{harmless:9}"
                )?;
            }
        }
        for lab in &self.skipped_labs {
            writeln!(f, "{lab:22}  skipped: it needs a VM")?;
        }
        writeln!(f)?;
        for Goal { name, result, goal, is_met } in self.goals() {
            writeln!(f, "{name:34}{result:20}goal: {goal:13}{}", if is_met { "met" } else { "MISSED" })?;
        }
        write!(f, "The commands of {} more findings were not tried.", self.total.untried_commands)
    }
}
