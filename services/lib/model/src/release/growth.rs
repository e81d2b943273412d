//! What one profile permits that another did not. A change that cannot be shown to narrow counts as
//! growth.

use serde_json::{Value, json};
use wildmatch::WildMatch;

use crate::profile::{Limits, Oversight, Profile};

/// A grant with one of these can hold back what another grant permits, so taking it away is growth.
const OBLIGATIONS: [&str; 10] = [
    "rung",
    "approval",
    "effect",
    "redact",
    "verify",
    "price",
    "meter",
    "capture",
    "classification",
    "jurisdiction",
];

/// One name or port of a grant, with all the rest of that grant.
#[derive(PartialEq)]
struct Atom {
    what: String,
    pattern: String,
    terms: Value,
}

impl Atom {
    fn covers(&self, other: &Self) -> bool {
        let is_narrower = self.pattern == other.pattern
            || !self.pattern.contains('?') && WildMatch::new(&self.pattern).matches(&other.pattern);
        (&self.what, &self.terms) == (&other.what, &other.terms) && is_narrower
    }

    fn obliges(&self) -> bool {
        OBLIGATIONS
            .iter()
            .any(|key| ![Value::Null, json!(false), json!("read")].contains(&self.terms[key]))
    }

    fn obliges_like(&self, other: &Self) -> bool {
        OBLIGATIONS.iter().all(|key| self.terms[key] == other.terms[key])
    }

    fn words(&self) -> String {
        format!("{} {}", self.what, self.pattern)
    }
}

fn atoms(profile: &Profile) -> Vec<Atom> {
    let mut all = Vec::new();
    let mut split = |what: String, mut terms: Value, lists: &[&str]| {
        let taken = Vec::from_iter(
            lists.iter().map(|key| (key, terms.as_object_mut().and_then(|it| it.remove(*key)))),
        );
        for (key, list) in taken {
            for one in list.iter().filter_map(Value::as_array).flatten() {
                let pattern = one.as_str().map_or_else(|| one.to_string(), str::to_owned);
                all.push(Atom { what: format!("{what}: {key}"), pattern, terms: terms.clone() });
            }
        }
    };
    for grant in &profile.tools {
        split(
            format!("tools of {}", grant.server),
            json!(grant),
            &["names", "resources", "prompts"],
        );
    }
    let theirs = profile
        .tool_servers
        .iter()
        .flat_map(|(name, it)| it.egress.iter().map(move |grant| (format!(" from {name}"), grant)));
    for (whose, grant) in profile.egress.iter().map(|it| (String::new(), it)).chain(theirs) {
        split(format!("egress to {}{whose}", grant.host), json!(grant), &["ports"]);
    }
    all
}

/// Its key, and its amount if it has one.
type Limit = (&'static str, Option<u128>);

fn limits(it: &Limits) -> [Limit; 13] {
    let [wall, cpu, gpu] =
        [it.wall_time, it.cpu_time, it.gpu_time].map(|span| span.map(|it| it.0.as_nanos()));
    let [memory, disk, vram, bytes] =
        [it.memory, it.disk, it.vram, it.egress_bytes].map(|size| size.map(|it| it.0.into()));
    let [calls, requests, tokens] =
        [it.tool_calls, it.requests, it.tokens].map(|count| count.map(|it| it.0.into()));
    [
        ("memory", memory),
        ("processes", it.processes.map(|it| it.get().into())),
        ("wall_time", wall),
        ("cpus", it.cpus.map(|it| it.0.into())),
        ("cpu_time", cpu),
        ("disk", disk),
        ("gpu_time", gpu),
        ("vram", vram),
        ("tool_calls", calls),
        ("requests", requests),
        ("egress_bytes", bytes),
        ("tokens", tokens),
        ("spend", it.spend.map(|it| it.0.into())),
    ]
}

/// Each in words.
pub fn growth(old: &Profile, new: &Profile) -> Vec<String> {
    let (before, after) = (atoms(old), atoms(new));
    let mut grown = Vec::from_iter(
        after.iter().filter(|it| !before.iter().any(|own| own.covers(it))).map(Atom::words),
    );
    let may_go_on = |gone: &Atom| {
        after.iter().any(|it| it.terms["server"] == gone.terms["server"] && !it.obliges_like(gone))
    };
    // A host's grant that names no effect can make a write of what another calls a read.
    let made_it_a_write = |gone: &Atom| {
        gone.terms["effect"].is_null()
            && after.iter().any(|it| it.terms["server"].is_null() && it.terms["effect"] == "read")
    };
    let dropped = before.iter().filter(|it| {
        (it.obliges() || made_it_a_write(it))
            && !after.iter().any(|own| own.covers(it))
            && may_go_on(it)
    });
    grown.extend(dropped.map(|it| format!("the obligations of {} are gone", it.words())));

    let (was, is) = (&old.filesystem, &new.filesystem);
    let written = |it: &crate::profile::Filesystem| it.write.clone().unwrap_or_default();
    grown.extend(
        is.read
            .iter()
            .filter(|it| !was.read.contains(it) && !written(was).contains(it))
            .map(|it| format!("read {it}")),
    );
    grown.extend(
        written(is).iter().filter(|it| !written(was).contains(it)).map(|it| format!("write {it}")),
    );
    // Below a write grant, a read grant takes away.
    let unshielded = was.read.iter().filter(|it| !is.read.contains(it) && !written(is).is_empty());
    grown.extend(unshielded.map(|it| format!("{it} is no longer kept read-only")));
    grown.extend(
        was.no_execute
            .iter()
            .filter(|it| !is.no_execute.contains(it))
            .map(|it| format!("execute in {it}")),
    );
    for (was, is, word) in
        [(&was.protect, &is.protect, "protected"), (&was.hide, &is.hide, "hidden")]
    {
        let dropped = was.iter().filter(|it| !is.contains(it));
        grown.extend(dropped.map(|it| format!("{it} is no longer {word}")));
    }
    grown.extend(new.gpus.iter().filter(|it| !old.gpus.contains(it)).map(|it| format!("GPU {it}")));

    let source = |profile: &Profile, name: &str| {
        profile.tool_servers.get(name).map(|it| {
            json!([
                it.command,
                it.env,
                it.url,
                it.device,
                it.secret,
                it.headers,
                it.address,
                it.private,
                it.read,
                it.client_requests
            ])
        })
    };
    grown.extend(
        new.tool_servers
            .keys()
            .filter(|it| source(old, it) != source(new, it))
            .map(|it| format!("the tool server {it}")),
    );
    // With none written, memory and processes have defaults, which a written one can pass.
    let is_higher = |((key, was), (_, is)): &(Limit, Limit)| match was {
        Some(_) => is.is_none() || is > was,
        None => is.is_some() && matches!(*key, "memory" | "processes"),
    };
    grown.extend(
        limits(&old.limits)
            .into_iter()
            .zip(limits(&new.limits))
            .filter(is_higher)
            .map(|it| format!("limits.{}", it.0.0)),
    );

    let freedom = |it: &Profile| {
        [Oversight::InTheLoop, Oversight::OnTheLoop, Oversight::OverTheLoop]
            .iter()
            .position(|own| *own == it.oversight)
    };
    let others = [
        // A tool server's program comes from the image too.
        (
            "image",
            old.image != new.image
                && (new.image.is_none() || new.tool_servers.values().any(|it| it.is_program())),
        ),
        ("ingress", new.ingress.is_some() && old.ingress.is_none()),
        ("oversight", freedom(new) > freedom(old)),
        ("risk", new.risk != old.risk && new.risk == crate::profile::Risk::Low),
        ("home", new.home.is_some() && new.home != old.home),
        ("require_monitor", old.require_monitor && !new.require_monitor),
        ("filesystem.review", was.review && !is.review),
        ("filesystem.user_tools", is.user_tools && !was.user_tools),
        ("filesystem.repository", is.repository && !was.repository),
        ("filesystem.labels", json!(was.labels) != json!(is.labels)),
        ("jurisdictions", old.jurisdictions != new.jurisdictions),
        ("approvals", old.approvals != new.approvals),
        ("prices", json!(old.prices) != json!(new.prices)),
    ];
    grown.extend(others.iter().filter(|it| it.1).map(|it| it.0.to_owned()));
    grown.dedup();
    grown
}
