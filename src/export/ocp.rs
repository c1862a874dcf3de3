//! OCP Test & Validation 2.0: one stream of JSON lines for each report, with a step for each check.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::model::{Effect, Finding, Metric, Part};
use crate::report::{CheckResult, Report, Status, Verdict};

/// Drops an object's null fields, which OCP's schema does not allow.
fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

/// The label of the part's slot, and its PCI address.
fn location(part: &Part) -> Option<String> {
    match (&part.location, &part.pci) {
        (Some(label), Some(pci)) => Some(format!("{label} ({pci})")),
        (label, pci) => label.as_ref().or(pci.as_ref()).cloned(),
    }
}

fn start(report: &Report) -> Value {
    let run = &report.run;
    let hardware = report.parts.iter().map(|part| {
        without_nulls(json!({
            "hardwareInfoId": part.id, "name": part.model.as_deref().unwrap_or(&part.id), "partType": part.kind,
            "serialNumber": part.serial, "partNumber": part.part_number,
            "location": location(part), "version": part.details.get("firmware"),
        }))
    });
    let software = report.inventory.host.versions.iter();
    let software = software.map(|(name, version)| json!({ "softwareInfoId": name, "name": name, "version": version }));
    json!({ "testRunStart": {
        "name": "qualify",
        "version": run.image.name,
        "commandLine": format!("qualify --suite {}", run.suite),
        "parameters": run,
        "dutInfo": {
            "dutInfoId": run.node, "name": run.node,
            "hardwareInfos": Vec::from_iter(hardware), "softwareInfos": Vec::from_iter(software),
        },
    }})
}

fn measurement(metric: &Metric) -> Value {
    let validators =
        metric.floor.map(|floor| json!([{ "name": "floor", "type": "GREATER_THAN_OR_EQUAL", "value": floor }]));
    json!({ "measurement": without_nulls(json!({
        "name": metric.name, "value": metric.value, "unit": metric.unit, "hardwareInfoId": metric.part,
        "validators": validators, "metadata": metric.peer.as_ref().map(|peer| json!({ "peer": peer })),
    }))})
}

fn finding(finding: &Finding, report: &Report) -> Value {
    let Finding { code, part: id, message, action, .. } = finding;
    let part = id.name_among(&report.parts);
    let log = |severity| json!({ "log": { "severity": severity, "message": format!("{code} {part}: {message}") } });
    match finding.effect {
        Effect::Info => log("INFO"),
        Effect::Warn => log("WARNING"),
        Effect::Incomplete | Effect::ToolFault => {
            json!({ "error": { "symptom": code, "message": format!("{part}: {message} {action}") } })
        }
        Effect::Fail => json!({ "diagnosis": {
            "verdict": code, "type": "FAIL", "message": format!("{message} {action}"), "hardwareInfoId": id,
        }}),
    }
}

fn step(check: &CheckResult, report: &Report) -> Vec<Value> {
    let status = match check.status {
        Status::NotApplicable => "SKIP",
        Status::Incomplete => "ERROR",
        _ => "COMPLETE",
    };
    let mut artifacts = vec![json!({ "testStepStart": { "name": check.id } })];
    artifacts.extend(check.metrics.iter().map(measurement));
    artifacts.extend(check.findings.iter().map(|found| finding(found, report)));
    if matches!(check.status, Status::Pass | Status::Warn) {
        artifacts.push(json!({ "diagnosis": { "verdict": format!("{}-pass", check.id), "type": "PASS" } }));
    }
    artifacts.push(json!({ "testStepEnd": { "status": status } }));
    artifacts
}

pub fn stream(report: &Report) -> String {
    let began = humantime::parse_rfc3339(&report.run.started).unwrap_or(UNIX_EPOCH);
    let mut text = String::new();
    let mut number = 0;
    let mut emit = |seconds: f64, kind: &str, artifact: Value| {
        // The format ends with the year 9999.
        let last = UNIX_EPOCH + Duration::from_secs(253_402_300_799);
        let time =
            Duration::try_from_secs_f64(seconds).ok().and_then(|since| began.checked_add(since)).unwrap_or(began);
        let timestamp = humantime::format_rfc3339_millis(time.min(last)).to_string();
        text += &super::json_line(&json!({ "sequenceNumber": number, "timestamp": timestamp, kind: artifact }));
        number += 1;
    };
    emit(0.0, "schemaVersion", json!({ "major": 2, "minor": 0 }));
    emit(0.0, "testRunArtifact", start(report));
    let mut seconds = 0.0_f64;
    for check in &report.checks {
        let stage = report.stages.iter().find(|stage| stage.name == check.id);
        seconds = seconds.max(stage.map_or(0.0, |stage| stage.start_seconds));
        for mut artifact in step(check, report) {
            artifact["testStepId"] = check.id.as_str().into();
            emit(seconds, "testStepArtifact", artifact);
        }
    }
    let disqualifiers = super::disqualifiers(report);
    let end = report.run.seconds.max(seconds);
    for message in &disqualifiers {
        emit(end, "testRunArtifact", json!({ "error": { "symptom": "departure", "message": message } }));
    }
    let (status, result) = match report.verdict {
        Verdict::Fail => ("COMPLETE", "FAIL"),
        Verdict::Pass if disqualifiers.is_empty() => ("COMPLETE", "PASS"),
        _ => ("ERROR", "NOT_APPLICABLE"),
    };
    emit(end, "testRunArtifact", json!({ "testRunEnd": { "status": status, "result": result } }));
    text
}
