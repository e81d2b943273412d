//! What this kernel's Landlock can do.

use landlock::{AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr};

use crate::protocol::Confinement;

pub fn confinement() -> Confinement {
    let handles = |access| {
        Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(access)
            .is_ok()
    };
    // The first ABI refuses every move between folders, even within a grant, so it is not used.
    Confinement {
        landlock: handles(AccessFs::Refer),
        host_sockets_denied: handles(AccessFs::ResolveUnix),
    }
}
