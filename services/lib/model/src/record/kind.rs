//! The kinds of record. A reader meets them as text, so that it can show kinds newer than itself.

/// A run was admitted, or refused.
pub const RUN: &str = "run";
/// A sandbox is about to start its workload, with these protections.
pub const SANDBOX: &str = "sandbox";
pub const TOOL: &str = "tool";
pub const RESOURCE: &str = "resource";
pub const PROMPT: &str = "prompt";
/// A tool server asked something of the agent's client.
pub const CLIENT_REQUEST: &str = "client_request";
/// A run's changes are about to be applied or undone, or were discarded.
pub const WORKSPACE: &str = "workspace";
/// The files that a run changed, with their digests.
pub const FILES: &str = "files";
/// A held crossing was approved or denied, or its approval lapsed.
pub const APPROVAL: &str = "approval";
/// A secret was set or removed.
pub const SECRET: &str = "secret";
/// A tool's definition was pinned, found changed, or accepted.
pub const PIN: &str = "pin";
/// Guardrails were set or lifted.
pub const GUARDRAIL: &str = "guardrail";
/// A tool server is about to be started, or has failed.
pub const TOOL_SERVER: &str = "tool_server";
pub const EGRESS: &str = "egress";
/// What came of the record that `of` names.
pub const OUTCOME: &str = "outcome";
pub const EMERGENCY_FREEZE: &str = "emergency_freeze";
pub const THAW: &str = "thaw";
pub const RESUME: &str = "resume";
pub const STOP: &str = "stop";
/// A token was issued to an agent outside any sandbox, or revoked; or a run's was renewed.
pub const TOKEN: &str = "token";
/// A person's key was trusted, replaced or revoked.
pub const KEY: &str = "key";
/// A service loaded a trust file with other keys than before.
pub const TRUST: &str = "trust";
/// The files of releases that will not run again were removed, or old orders were pruned.
pub const PRUNE: &str = "prune";
/// A local service, or Postgres, had died and was started again.
pub const RESTART: &str = "restart";
/// A service's certificate was issued, or its certificates were revoked.
pub const CERTIFICATE: &str = "certificate";
/// An enforcer was taken out of the deployment.
pub const RETIRE: &str = "retire";
pub const DRILL: &str = "drill";
/// Someone decided to go on from a restored database.
pub const RESTORE: &str = "restore";
/// A scope's budget was set or removed, or a hold expired.
pub const QUOTA: &str = "quota";
/// A scope's tripwires were set or removed.
pub const TRIPWIRE: &str = "tripwire";
/// A tripwire was tripped, or a person reviewed that.
pub const ALERT: &str = "alert";
/// What an outside judge said of a result.
pub const VERDICT: &str = "verdict";
/// An enforcer lost its lease or the monitor, or has it again.
pub const HOLD: &str = "hold";
/// A release was submitted, approved, promoted, rolled back or revoked.
pub const RELEASE: &str = "release";
/// An outside evaluator's signed result for a release.
pub const EVALUATION: &str = "evaluation";
/// A request that the router carried in to a sandbox.
pub const INGRESS: &str = "ingress";
/// A scope's rung, its list of models or its delegation was set.
pub const AUTONOMY: &str = "autonomy";
/// A folder was marked as holdout, or no longer is.
pub const HOLDOUT: &str = "holdout";
/// Records' content was erased.
pub const ERASURE: &str = "erasure";
/// An outside witness began to cosign checkpoints, or stopped.
pub const WITNESS: &str = "witness";
/// What an interlock sensed, commanded, observed, permitted or was asked.
pub const DEVICE: &str = "device";
/// How a live episode of the simulator ended.
pub const EPISODE: &str = "episode";
/// A call to a service was refused.
pub const RPC: &str = "rpc";
/// Records were lost before they reached the ledger.
pub const GAP: &str = "gap";

/// All that the ledger takes from a device, which stands where others can reach it.
pub const OF_A_DEVICE: [&str; 5] = [DEVICE, HOLD, RPC, GAP, TRUST];

pub const ALL: [&str; 44] = [
    RUN,
    SANDBOX,
    TOOL,
    RESOURCE,
    PROMPT,
    CLIENT_REQUEST,
    WORKSPACE,
    FILES,
    APPROVAL,
    SECRET,
    PIN,
    GUARDRAIL,
    TOOL_SERVER,
    EGRESS,
    OUTCOME,
    EMERGENCY_FREEZE,
    THAW,
    RESUME,
    STOP,
    TOKEN,
    KEY,
    TRUST,
    RESTART,
    PRUNE,
    CERTIFICATE,
    RETIRE,
    DRILL,
    RESTORE,
    QUOTA,
    TRIPWIRE,
    ALERT,
    VERDICT,
    HOLD,
    RELEASE,
    EVALUATION,
    INGRESS,
    AUTONOMY,
    HOLDOUT,
    ERASURE,
    WITNESS,
    DEVICE,
    EPISODE,
    RPC,
    GAP,
];
