//! What a rollout makes of its evidence, and of people's commands.

#![cfg(test)]

use jiff::Timestamp;
use redoubt_model::{
    profile::Profile,
    record::{Record, kind},
    release::{Alias, Arm, Change, Context, Entry, Evidence, Plan, Stage, Verdict, growth},
    scope::Scope,
};
use serde_json::{Value, json};

fn plan(text: &str) -> Plan {
    toml::from_str(text).unwrap()
}

fn quick(metric: &str) -> Plan {
    plan(&format!(
        "steps = [{{ weight = 50 }}, {{ weight = 50, approval = true }}]\ngates = [{{ tolerance = 0.5, metric = {metric} }}]"
    ))
}

struct Ledger(Evidence, usize);

impl Ledger {
    fn new() -> Self {
        Self(Evidence::new("now", "digest"), 0)
    }

    fn add(&mut self, kind: &str, run: &str, of: Option<&Record>, detail: Value) -> Record {
        self.1 += 1;
        let record = Record::new(self.1.to_string(), Timestamp::now(), kind, "x");
        let record = if kind == kind::TOOL {
            record.denied("default-deny", "")
        } else {
            record.allowed("x")
        };
        let record = Record {
            run: Some(run.into()),
            of: of.map(|it| it.id.clone()),
            opens: [kind::SANDBOX, kind::INGRESS].contains(&kind),
            detail: detail.as_object().unwrap().clone(),
            ..record
        };
        self.0.see(&record);
        record
    }

    /// A null `outcome` leaves them running.
    fn tasks(&mut self, count: usize, (trial, arm): (&str, &str), outcome: Value) -> &mut Self {
        for _ in 0..count {
            let run = format!("run-{}", self.1);
            self.add(kind::RUN, &run, None, json!({ "trial": trial, "arm": arm }));
            let sandbox = self.add(kind::SANDBOX, &run, None, json!({}));
            if !outcome.is_null() {
                self.add(kind::OUTCOME, &run, Some(&sandbox), outcome.clone());
            }
        }
        self
    }

    fn verdict(&self, plan: &Plan) -> Verdict {
        self.0.report(plan, 0, true).verdict
    }
}

fn exited(code: i32, ms: u32) -> Value {
    json!({ "result": "exited", "exit_code": code, "duration_ms": ms })
}

const STABLE: (&str, &str) = ("now", "stable");
const CANARY: (&str, &str) = ("now", "canary");

#[test]
fn r1_no_samples_two_samples_and_those_of_an_earlier_step_are_inconclusive() {
    let (mut ledger, plan) = (Ledger::new(), quick("'failure'"));
    assert_eq!(ledger.verdict(&plan), Verdict::Inconclusive);
    assert_eq!(ledger.tasks(40, STABLE, exited(0, 1)).verdict(&plan), Verdict::Inconclusive);
    assert_eq!(
        ledger.tasks(40, ("earlier", "canary"), exited(0, 1)).verdict(&plan),
        Verdict::Inconclusive
    );
    assert_eq!(ledger.tasks(2, CANARY, exited(0, 1)).verdict(&plan), Verdict::Inconclusive);
    assert_eq!(ledger.tasks(40, CANARY, exited(0, 1)).verdict(&plan), Verdict::Pass);
    let mut patient = plan.clone();
    patient.steps[0].min_tasks = 43;
    assert_eq!(ledger.verdict(&patient), Verdict::Inconclusive);
}

#[test]
fn r3_a_task_that_is_interrupted_hangs_or_has_no_duration_is_never_a_pass() {
    for outcome in [
        Value::Null,
        json!({ "result": "stopped", "exit_code": 0, "duration_ms": 1 }),
        json!({ "result": "exited", "exit_code": 0, "duration_ms": f64::NAN }),
    ] {
        let mut ledger = Ledger::new();
        ledger.tasks(40, STABLE, exited(0, 1)).tasks(40, CANARY, exited(0, 1));
        assert_eq!(ledger.verdict(&quick("'failure'")), Verdict::Pass);
        assert_eq!(
            ledger.tasks(40, CANARY, outcome).verdict(&quick("'failure'")),
            Verdict::Inconclusive
        );
    }
}

#[test]
fn a_release_that_cannot_start_or_that_callers_give_up_on_fails() {
    for (result, code) in [("not_started", 127), ("disconnected", 137)] {
        let mut ledger = Ledger::new();
        ledger.tasks(20, STABLE, exited(0, 1)).tasks(
            20,
            CANARY,
            json!({ "result": result, "exit_code": code, "duration_ms": 1 }),
        );
        assert_eq!(ledger.verdict(&quick("'failure'")), Verdict::Fail, "{result}");
    }
}

#[test]
fn one_denial_is_one_bad_request_however_many_are_open_and_no_monitor_is_no_pass() {
    let mut ledger = Ledger::new();
    ledger.tasks(40, STABLE, exited(0, 1));
    let open = Vec::from_iter((0..40).map(|_| {
        ledger.add(kind::INGRESS, "run-long", None, json!({ "trial": "now", "arm": "canary" }))
    }));
    ledger.add(kind::TOOL, "run-long", None, json!({}));
    for request in open {
        ledger.add(
            kind::OUTCOME,
            "run-long",
            Some(&request),
            json!({ "result": "completed", "status": 200, "duration_ms": 1 }),
        );
    }
    assert_eq!(ledger.0.report(&quick("'denial'"), 0, true).gates[0].canary.bad, 1);
    assert_eq!(
        [true, false].map(|is_live| ledger.0.report(&quick("'tripwire'"), 0, is_live).verdict),
        [Verdict::Pass, Verdict::Inconclusive]
    );
}

#[test]
fn each_metric_fails_by_its_own_measure_alone() {
    let mut ledger = Ledger::new();
    ledger.tasks(40, STABLE, exited(0, 10)).tasks(40, CANARY, exited(0, 5000));
    assert_eq!(ledger.verdict(&quick("'latency', slower_than = '1s'")), Verdict::Fail);
    assert_eq!(ledger.verdict(&quick("'latency', slower_than = '6s'")), Verdict::Pass);
    for (kind, detail, failing) in [
        (kind::TOOL, json!({}), "'denial'"),
        (kind::ALERT, json!({ "observe": false }), "'tripwire'"),
        (kind::OUTCOME, json!({ "cost_nano_usd": 2_000_000_000 }), "'cost', dearer_than = '1 USD'"),
        (kind::OUTCOME, json!({ "tokens": 5 }), "'cost', dearer_than = '1 USD'"),
    ] {
        let mut ledger = Ledger::new();
        ledger.tasks(40, STABLE, exited(0, 1));
        // One long-running agent, whose requests are the tasks.
        for _ in 0..40 {
            let request = ledger.add(
                kind::INGRESS,
                "run-long",
                None,
                json!({ "trial": "now", "arm": "canary" }),
            );
            ledger.add(kind, "run-long", None, detail.clone());
            ledger.add(
                kind::OUTCOME,
                "run-long",
                Some(&request),
                json!({ "result": "completed", "status": 200, "duration_ms": 1 }),
            );
        }
        for metric in ["'failure'", "'denial'", "'tripwire'", "'cost', dearer_than = '1 USD'"] {
            assert_eq!(
                ledger.verdict(&quick(metric)),
                if metric == failing { Verdict::Fail } else { Verdict::Pass },
                "{metric} after {kind}"
            );
        }
    }
}

#[test]
fn r3_a_gate_that_cannot_fail_or_cannot_pass_is_refused_by_name() {
    Plan::default().check().unwrap();
    for (text, words) in [
        ("gates = [{ metric = 'failure', tolerance = 1.0 }]", "gates[0]: `tolerance`"),
        ("gates = [{ metric = 'failure', tolerance = nan }]", "gates[0]: `tolerance`"),
        (
            "gates = [{ metric = 'failure' }, { metric = 'evaluation', evaluator = 'e', checks = 3, allowance = 3 }]",
            "gates[1]: this gate cannot fail",
        ),
        ("gates = []", "no step could fail"),
        ("gates = [{ metric = 'latency' }]", "needs `slower_than`"),
        (
            "steps = [{ weight = 50 }]\ngates = [{ metric = 'failure' }, { metric = 'mismatch' }]",
            "cannot fail without",
        ),
        ("steps = [{ weight = 100 }]", "from 1 to 99"),
        ("steps = [{ weight = 100, shadow = true }]", "at least one canary"),
        ("cap = 10", "could not pass"),
    ] {
        let fault = plan(text).check().unwrap_err();
        assert!(fault.contains(words), "{text}: {fault}");
    }
}

fn apply(alias: &mut Alias, change: Change) -> Result<String, String> {
    let context = Context {
        by: "someone".into(),
        now: Timestamp::now(),
        ledger_size: 0,
        freezes: Default::default(),
        nonce: rand::random::<u64>().to_string(),
    };
    let mut changed = alias.clone();
    changed.apply(change, context).inspect(|_| *alias = changed)
}

fn promote(alias: &mut Alias, version: &str) -> Result<String, String> {
    let entry = Entry {
        digest: version.into(),
        stage: Stage::Research,
        signed_by: Some("owner".into()),
        lineage: None,
        growth: Vec::new(),
        approved_by: None,
        since: 0,
        reason: None,
    };
    let _ = apply(alias, Change::Submit(version.into(), entry));
    apply(
        alias,
        Change::Promote { version: version.into(), plan: quick("'failure'"), is_unattended: false },
    )
}

fn trial(alias: &Alias) -> String {
    alias.rollout.as_ref().unwrap().trial.clone()
}

#[test]
fn r2_r4_r5_a_rollback_voids_a_pending_approval_is_final_and_the_next_version_starts_from_nothing()
{
    let mut alias = Alias::new(Scope::local());
    promote(&mut alias, "1").unwrap();
    promote(&mut alias, "2").unwrap();
    let first = trial(&alias);
    apply(&mut alias, Change::Pass(first.clone())).unwrap();
    assert!(
        apply(&mut alias, Change::Pass(first.clone())).is_err(),
        "a second replica passed the same step"
    );
    let waiting = trial(&alias);
    assert!(
        apply(&mut alias, Change::Pass(waiting.clone()))
            .unwrap_err()
            .contains("waits for a person")
    );
    let roll_back = || Change::RollBack { version: None, reason: String::new() };
    apply(&mut alias, roll_back()).unwrap();
    assert!(
        apply(&mut alias, roll_back()).is_err()
            && apply(&mut alias, Change::Advance(waiting.clone())).is_err()
    );
    assert!(promote(&mut alias, "2").unwrap_err().contains("never is"));
    promote(&mut alias, "3").unwrap();
    assert!(
        alias.rollout.as_ref().unwrap().step == 0 && ![first, waiting].contains(&trial(&alias))
    );
    assert_eq!(alias.stables, ["1"]);
}

#[test]
fn a_routing_key_stays_with_the_canary_as_its_weight_rises() {
    let mut alias = Alias::new(Scope::local());
    ["1", "2"].iter().for_each(|it| drop(promote(&mut alias, it)));
    let mut rollout = alias.rollout.unwrap();
    let mut on_canary = |weight| {
        rollout.plan.steps[0].weight = weight;
        Vec::from_iter((0..2000).filter(|key| rollout.arm_of(&key.to_string()) == Arm::Canary))
    };
    let (few, many) = (on_canary(10), on_canary(50));
    assert!(
        (150..250).contains(&few.len())
            && (900..1100).contains(&many.len())
            && few.iter().all(|it| many.contains(it))
    );
}

#[test]
fn what_widens_a_profile_is_growth_and_what_narrows_it_is_not() {
    let read = |text: &str| {
        Profile::from_toml("x", format!("tool_servers.s.command = ['s']\n{text}").as_bytes())
            .unwrap()
    };
    for (narrow, wide) in [
        ("", "egress = [{ host = 'a.test' }]"),
        ("egress = [{ host = 'a.test', ports = [443] }]", "egress = [{ host = 'a.test' }]"),
        (
            "tools = [{ server = 's', names = ['get_a'] }]",
            "tools = [{ server = 's', names = ['get_*'] }]",
        ),
        ("limits.spend = '1 USD'", "limits.spend = '2 USD'"),
        ("limits.tool_calls = 5", ""),
        ("oversight = 'in-the-loop'", ""),
        ("", "ingress.port = 8000"),
        ("", "filesystem.user_tools = true"),
        ("", "filesystem.repository = true"),
        ("", "filesystem.read = ['/srv']"),
    ] {
        assert!(!growth(&read(narrow), &read(wide)).is_empty(), "{wide}");
        assert_eq!(growth(&read(wide), &read(narrow)), [""; 0], "{narrow}");
    }
    let (hosts, pay) =
        ("{ host = 'a.test', effect = 'read' }", "{ host = 'a.test', paths = ['/pay'] }");
    for (old, new) in [
        (format!("egress = [{hosts}, {pay}]"), format!("egress = [{hosts}]")),
        (String::new(), "tool_servers.s.env.LD_PRELOAD = 'x'".into()),
    ] {
        assert!(!growth(&read(&old), &read(&new)).is_empty(), "{new}");
    }
    for held in ["approval = true", "rung = 'edit'", "effect = 'irreversible'"] {
        let both = format!(
            "tools = [{{ server = 's', names = ['*'], effect = 'read' }}, {{ server = 's', names = ['pay'], {held} }}]"
        );
        assert!(
            !growth(
                &read(&both),
                &read("tools = [{ server = 's', names = ['*'], effect = 'read' }]")
            )
            .is_empty(),
            "{held}"
        );
    }
}
