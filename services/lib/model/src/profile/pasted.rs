//! A key that was pasted into a profile would be given to the workload, and recorded. Only files are
//! checked for this, since a stored profile must always open.

use super::{Profile, check::Problem};
use crate::secret::{FIX, looks_like_a_key};

impl Profile {
    pub(super) fn check_for_pasted_keys(&self) -> Result<(), Problem> {
        let mut tables = vec![(vec!["env"], &self.env)];
        for (name, server) in &self.tool_servers {
            tables.push((vec!["tool_servers", name, "env"], &server.env));
            tables.push((vec!["tool_servers", name, "headers"], &server.headers));
        }
        for (path, table) in tables {
            let is_pasted = |(name, value): &(&String, &String)| {
                looks_like_a_key(name, value.split("${secret:").next().unwrap_or_default())
            };
            let Some((name, _)) = table.iter().find(is_pasted) else { continue };
            let fix = match path[..] {
                [_] => format!("Remove it, export it, and run with --secret {name}@HOST. Or: {FIX}"),
                [.., "headers"] => {
                    "Store it with `redoubt secret set NAME --host HOST`, and write ${secret:NAME} here".into()
                }
                _ => FIX.into(),
            };
            return Err(Problem::at(
                &path,
                name,
                format!("this looks like a key, and a profile is recorded. {fix}"),
            ));
        }
        Ok(())
    }
}
