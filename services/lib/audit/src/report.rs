//! The witness report: thirteen questions about one run, each answered from its records.

use std::collections::{BTreeMap, HashMap};

use redoubt_model::{
    profile::Profile,
    record::{Decision, kind},
};
use serde_json::{Map, Value, json};

use crate::{Entry, MAX_CITED, files::Files};

/// Each key of the report, with its question.
pub const QUESTIONS: [(&str, &str); 13] = [
    ("environment", "Where did it run?"),
    ("identity", "As whom, and on whose authority?"),
    ("filesystems", "Which filesystems could it see?"),
    ("access", "What could it read, write and execute?"),
    ("tools", "Which tools could it call?"),
    ("destinations", "Where could it connect?"),
    ("credentials", "Which credentials were used for it?"),
    ("limits", "What were its limits?"),
    ("approval_gates", "What waited for a person?"),
    ("crossings", "What crossed the boundary?"),
    ("decisions", "What was decided, and by which rule?"),
    ("changes", "What did it change?"),
    ("verification", "How was that checked?"),
];

struct Run<'a> {
    entries: &'a [Entry],
    admission: &'a Entry,
    sandbox: Option<&'a Entry>,
    /// What the doors were given to go by, unless it is erased.
    profile: Option<Profile>,
    /// By the id of what each closes.
    outcomes: HashMap<&'a str, &'a Entry>,
}

fn answer<'a>(
    answer: Value,
    cited: impl IntoIterator<Item = &'a Entry>,
    unknown: &[(&str, bool)],
) -> Value {
    let unknown = Vec::from_iter(unknown.iter().filter(|it| it.1).map(|it| it.0));
    json!({ "answer": answer, "records": Vec::from_iter(cited.into_iter().take(MAX_CITED).map(|it| it.index)), "cannot_know": unknown })
}

/// One row for each distinct result of `row`, with its count and its first records.
fn tally<'a>(entries: impl Iterator<Item = &'a Entry>, row: impl Fn(&Entry) -> Value) -> Value {
    let mut groups: BTreeMap<String, (Value, Vec<&Entry>)> = BTreeMap::new();
    for entry in entries {
        let row = row(entry);
        groups.entry(row.to_string()).or_insert((row, Vec::new())).1.push(entry);
    }
    groups
        .into_values()
        .map(|(mut row, all)| {
            row["count"] = all.iter().map(|it| it.record.times()).sum::<u64>().into();
            row["records"] = all.iter().take(5).map(|it| it.index).collect();
            row
        })
        .collect()
}

impl<'a> Run<'a> {
    fn all(
        &self,
        is_wanted: impl Fn(&Entry) -> bool + Clone,
    ) -> impl Iterator<Item = &'a Entry> + Clone {
        self.entries.iter().filter(move |it| is_wanted(it))
    }

    fn enforced(&self, key: &str) -> &Value {
        self.sandbox.map_or(&Value::Null, |it| it.detail(key))
    }

    fn outcome(&self, entry: &Entry, key: &str) -> &Value {
        self.outcomes.get(&*entry.record.id).map_or(&Value::Null, |it| it.detail(key))
    }

    fn granted(&self, part: impl Fn(&Profile) -> Value) -> Value {
        self.profile.as_ref().map(part).unwrap_or_default()
    }

    fn of_the_sandbox(&self) -> [Value; 4] {
        let (measured, record) = (self.enforced("measured"), &self.admission.record);
        let unmeasured = [
            (
                "It had no sandbox: its files, processes and other connections are unknown.",
                self.sandbox.is_none(),
            ),
            (
                "Its sandbox was not measured from inside.",
                self.sandbox.is_some() && !measured["mounts"].is_array(),
            ),
        ];
        let with = |more: &'static str| [&unmeasured[..], &[(more, true)]].concat();
        let mounts = || measured["mounts"].as_array().into_iter().flatten();
        let having =
            |key: &str| Vec::from_iter(mounts().filter(|it| it[key] == true).map(|it| &it["path"]));
        let environment = json!({ "backend": self.enforced("backend"), "runner": self.enforced("runner"), "image": self.enforced("image_id"), "kernel": measured["kernel"], "landlock": self.enforced("confinement")["landlock"],
"seccomp": measured["seccomp"], "no_new_privileges": measured["no_new_privileges"], "interfaces": measured["interfaces"], "command": self.admission.content["command"], "started": record.time, "ended": self.sandbox.map(|it| self.outcome(it, "result")) });
        let identity = json!({ "scope": record.scope, "launched_by": record.actor, "signed_by": record.signed_by, "profile": self.admission.detail("profile"), "release": self.admission.detail("release"), "uid": measured["uid"], "capabilities": measured["capabilities"] });
        let access = json!({ "read": Vec::from_iter(mounts().map(|it| &it["path"])), "write": having("writable"), "execute": having("executable") });
        [
            answer(environment, [self.admission].into_iter().chain(self.sandbox), &unmeasured),
            answer(identity, [self.admission].into_iter().chain(self.sandbox), &unmeasured),
            answer(
                measured["mounts"].clone(),
                self.sandbox,
                &with("Each tool server has a sandbox of its own, which is not measured."),
            ),
            answer(
                access,
                self.sandbox,
                &with(
                    "These are the mounts' rights. Landlock and each file's mode can take more away, and which files were opened is not recorded.",
                ),
            ),
        ]
    }

    fn of_the_doors(&self) -> [Value; 5] {
        let erased = (
            "The profile is erased, so what was granted and never tried is unknown.",
            self.profile.is_none(),
        );
        let (calls, connections) = (
            self.all(|it| it.record.is_crossing() && it.record.kind != kind::EGRESS),
            self.all(|it| it.record.kind == kind::EGRESS),
        );
        let (sent, held) = (
            self.all(|it| it.is_allowed() && it.detail("secret").is_string()),
            self.all(|it| it.detail("approval").is_string()),
        );
        let tried =
            |it: &Entry| json!({ "target": it.record.target, "decision": it.record.decision });
        let tools = json!({ "granted": self.granted(|it| it.tools.iter().map(|it| json!({ "server": it.server, "names": it.names, "effect": it.effect })).collect()), "tried": tally(calls.clone(), tried) });
        let hosts = json!({ "granted": self.granted(|it| it.all_egress().iter().map(|it| json!({ "host": it.host, "ports": it.ports, "inspected": it.inspects() })).collect()),
"tried": tally(connections.clone(), |it| json!({ "target": it.record.target, "decision": it.record.decision, "address": self.outcome(it, "address") })) });
        let credentials = json!({ "held_by_the_workload": { "variables": self.enforced("passed_env"), "kept_home": self.enforced("home") },
"sent_by_egress": tally(sent.clone(), |it| json!({ "name": it.detail("secret"), "to": it.record.target, "for": it.detail("tool_server").as_str().unwrap_or("the workload") })) });
        let kernels = [
            "memory_bytes",
            "processes",
            "wall_time",
            "cpus",
            "cpu_time",
            "disk",
            "gpu_time",
            "vram",
        ]
        .into_iter()
        .filter(|it| !self.enforced(it).is_null());
        let reached = self.all(|it| matches!(it.record.rule.as_deref(), Some("budget" | "rate")));
        let limits = json!({ "enforced_by_the_runner": Map::from_iter(kernels.map(|key| (key.into(), self.enforced(key).clone()))), "written": self.granted(|it| json!(it.limits)), "peaks": self.sandbox.map(|it| self.outcome(it, "peaks")), "refusals": reached.clone().count() });
        let gates = json!({ "oversight": self.granted(|it| json!(it.oversight)), "held": tally(held.clone(), |it| json!({ "approval": it.detail("approval"), "kind": it.record.kind, "target": it.record.target, "state": it.detail("state").as_str().or(it.record.decision.map(Decision::name)), "by": it.record.approved_by.as_ref().unwrap_or(&it.record.actor) })) });
        let first = || [self.admission].into_iter();
        [
            answer(tools, first().chain(calls), &[erased]),
            answer(
                hosts,
                first().chain(connections.clone()),
                &[
                    erased,
                    (
                        "What passed through a tunnel was not seen.",
                        connections
                            .clone()
                            .any(|it| it.is_allowed() && it.detail("content_seen") == false),
                    ),
                ],
            ),
            answer(
                credentials,
                self.sandbox.into_iter().chain(sent),
                &[("A credential in a file that it could read.", true)],
            ),
            answer(
                limits,
                first().chain(self.sandbox).chain(reached),
                &[erased, ("Its scope's budgets show only where they refused something.", true)],
            ),
            answer(gates, first().chain(held), &[erased]),
        ]
    }

    fn of_its_acts(&self) -> [Value; 4] {
        let made = self.all(|it| {
            it.is_allowed() && (it.record.is_crossing() || it.record.kind == kind::INGRESS)
        });
        let decided = self.all(|it| it.record.decision.is_some() && it.record.kind != kind::FILES);
        let writes = made
            .clone()
            .filter(|it| it.detail("effect") != "read" && it.record.kind != kind::INGRESS);
        let result = |it: &Entry| self.outcome(it, "result").as_str().unwrap_or("open").to_owned();
        let sum = |key| {
            made.clone()
                .filter(|it| it.record.kind == kind::EGRESS)
                .filter_map(|it| self.outcome(it, key).as_u64())
                .fold(0, u64::saturating_add)
        };
        let crossings = json!({ "bytes_sent": sum("bytes_sent"), "bytes_received": sum("bytes_received"), "made": tally(made.clone(), |it| json!({ "kind": it.record.kind, "target": it.record.target, "result": result(it) })) });
        let decisions = tally(
            decided.clone(),
            |it| json!({ "kind": it.record.kind, "decision": it.record.decision, "rule": it.record.rule }),
        );
        let files = Files::of(self.entries);
        let mut changes = files.answer();
        changes["outside"] = tally(
            writes.clone(),
            |it| json!({ "target": it.record.target, "effect": it.detail("effect"), "result": result(it) }),
        );
        let verification = json!({ "writes": tally(writes.clone(), |it| json!({ "target": it.record.target, "verification": self.outcome(it, "verification").as_str().unwrap_or("none") })),
"alerts": tally(self.all(|it| it.record.kind == kind::ALERT), |it| json!({ "tripwire": it.record.target, "action": it.detail("action") })), "records": self.entries.len(), "erased": self.all(|it| it.erased_by.is_some()).count() });
        let may_write = self.enforced("write").as_array().is_none_or(|it| !it.is_empty());
        let mut unknown = files.unknown(self.enforced("reviewed") == true, may_write).to_vec();
        unknown.push((
            "What another system made of a write is that system's word.",
            writes.clone().next().is_some(),
        ));
        [
            answer(
                crossings,
                made.clone(),
                &[(
                    "Some outcomes are unknown, or yet to come.",
                    made.clone().any(|it| ["open", "unknown"].contains(&&*result(it))),
                )],
            ),
            answer(
                decisions,
                decided,
                &[(
                    "The kernel refuses files, system calls and direct connections without telling Redoubt.",
                    true,
                )],
            ),
            answer(
                changes,
                self.sandbox.into_iter().chain(files.cited()).chain(writes.clone()),
                &unknown,
            ),
            answer(
                verification,
                [self.admission].into_iter().chain(writes),
                &[(
                    "This report proves nothing by itself: `audit export --run` gives the records with their proofs.",
                    true,
                )],
            ),
        ]
    }
}

/// `None` if the records hold no admission.
pub fn witness(entries: &[Entry]) -> Option<Value> {
    let admission = entries.iter().find(|it| {
        it.is_allowed()
            && (it.record.kind == kind::RUN
                || it.record.kind == kind::TOKEN && it.record.target == "issue")
    })?;
    let run = Run {
        entries,
        admission,
        sandbox: entries.iter().find(|it| {
            it.is_allowed() && it.record.kind == kind::SANDBOX && it.detail("sandboxed") != false
        }),
        profile: admission.content["profile"].as_str().and_then(|it| Profile::from_json(it).ok()),
        outcomes: entries.iter().filter_map(|it| Some((it.record.of.as_deref()?, it))).collect(),
    };
    let answers =
        run.of_the_sandbox().into_iter().chain(run.of_the_doors()).chain(run.of_its_acts());
    Some(Map::from_iter(QUESTIONS.iter().map(|it| it.0.to_owned()).zip(answers)).into())
}
