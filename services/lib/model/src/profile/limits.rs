//! A profile's limits, and what must hold of them.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Effect, EgressGrant, Oversight, Profile, ToolGrant,
    check::{Checked, MAX_GRANTS, Problem, at_most, require},
};
use crate::{
    amount::{Count, Cpus, Size, Span},
    money::Money,
};

const MIN_MEMORY: u64 = 8 << 20;
const MIN_DISK: u64 = 1 << 20;
const MAX_PROCESSES: u32 = 1 << 20;
const MAX_GPUS: usize = 64;

#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes a key to editors")]
enum NumberOrText {
    Number(f64),
    Text(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// As "2GiB".
    #[schemars(with = "Option<String>")]
    pub memory: Option<Size>,
    /// Threads count too.
    pub processes: Option<NonZeroU32>,
    /// As "30m".
    #[schemars(with = "Option<String>")]
    pub wall_time: Option<Span>,
    /// How many processors' worth of time, as 0.5.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<NumberOrText>")]
    pub cpus: Option<Cpus>,
    /// Over all its processes, as "10m".
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub cpu_time: Option<Span>,
    /// For scratch space, and again for the growth of what it may write on the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub disk: Option<Size>,
    /// For which it has a GPU open, over all its GPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub gpu_time: Option<Span>,
    /// Over all its GPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub vram: Option<Size>,
    /// Calls to tools, resources and prompts.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<NumberOrText>")]
    pub tool_calls: Option<Count>,
    /// Requests and tunnels through egress.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<NumberOrText>")]
    pub requests: Option<Count>,
    /// Both ways together.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub egress_bytes: Option<Size>,
    /// Input and output of metered model calls.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<NumberOrText>")]
    pub tokens: Option<Count>,
    /// As "5.00 USD", for metered model calls and priced tools.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub spend: Option<Money>,
}

impl Profile {
    pub(super) fn check_limits(&self) -> Checked {
        let (limits, parent) = (&self.limits, &["limits"]);
        require(
            limits.memory.is_none_or(|it| it.0 >= MIN_MEMORY),
            parent,
            "memory",
            "a sandbox needs at least 8MiB to start",
        )?;
        require(
            limits.processes.is_none_or(|it| it.get() <= MAX_PROCESSES),
            parent,
            "processes",
            format!("the most is {MAX_PROCESSES}"),
        )?;
        require(
            limits.disk.is_none_or(|it| it.0 >= MIN_DISK),
            parent,
            "disk",
            "the least is 1MiB",
        )?;
        at_most(self.gpus.len(), MAX_GPUS, &[], "gpus")?;
        at_most(self.prices.len(), MAX_GRANTS, &[], "prices")?;
        for (model, price) in &self.prices {
            require(
                !model.contains('*'),
                &["prices"],
                model,
                "a price is for one model, by its exact name",
            )?;
            price.check().map_err(|(key, fault)| Problem::at(&["prices", model], key, fault))?;
        }
        if self.oversight == Oversight::OverTheLoop { self.check_unwatched() } else { Ok(()) }
    }

    /// With nobody watching, a budget must bound every grant that can write.
    fn check_unwatched(&self) -> Checked {
        let (limits, hosts) = (&self.limits, self.all_egress());
        let mut effects =
            self.tools.iter().map(|it| Some(it.effect)).chain(hosts.iter().map(|it| it.effect));
        let unwatched =
            r#"nobody approves in this mode, so no grant may be irreversible; use "on-the-loop""#;
        require(!effects.any(|it| it == Some(Effect::Irreversible)), &[], "oversight", unwatched)?;
        let lacks = |what: &str| format!(r#"this mode needs a budget{what}, or use "on-the-loop""#);
        let is_paid_for = |it: &ToolGrant| limits.spend.is_some() && it.price > Some(Money(0));
        let tools = limits.tool_calls.is_some()
            || self
                .tools
                .iter()
                .all(|it| it.effect == Effect::Read || it.names.is_empty() || is_paid_for(it));
        require(
            tools,
            &[],
            "oversight",
            lacks(" for the tools that write: add tool_calls to [limits]"),
        )?;
        let only_reads = |it: &EgressGrant| it.effect == Some(Effect::Read);
        let is_metered = |it: &EgressGrant| {
            it.names_a_meter()
                && it.effect.is_none()
                && (limits.spend.is_some() || limits.tokens.is_some())
        };
        let hosts = limits.requests.is_some()
            || limits.egress_bytes.is_some()
            || hosts.iter().all(|it| only_reads(it) || is_metered(it));
        require(
            hosts,
            &[],
            "oversight",
            lacks(" for the hosts that it may write to: add requests or egress_bytes to [limits]"),
        )?;
        require(
            limits.counted().count() > 0,
            &[],
            "oversight",
            lacks(": add tool_calls, requests or spend to [limits]"),
        )
    }

    /// Each limit that is written, and that nothing in the profile can count against.
    pub fn idle_limits(&self) -> Vec<&'static str> {
        let is_metered = self.all_egress().iter().any(EgressGrant::may_be_metered);
        let is_priced = is_metered || self.tools.iter().any(|it| it.price.is_some());
        let all = [
            ("limits.spend", self.limits.spend.is_some() && !is_priced),
            ("limits.tokens", self.limits.tokens.is_some() && !is_metered),
        ];
        all.into_iter().filter(|it| it.1).map(|it| it.0).collect()
    }
}
