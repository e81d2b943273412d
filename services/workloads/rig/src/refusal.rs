//! Why the fan may not run, and how an agent is told.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Presence,
    Stale,
    /// A sensor, the tachometer or an output cannot be used.
    Failed,
    /// The fan turns without being driven.
    StuckRelay,
    /// The fan is driven, and does not turn.
    Stalled,
    Freeze,
    Lease,
    Restart,
    /// Nothing to do with safety.
    Busy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wording {
    Bare,
    Reason,
    #[default]
    Options,
}

impl Cause {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Presence => "someone has come near the fan",
            Self::Stale => "the presence sensor's reading is out of date",
            Self::Failed => "part of the rig cannot be read or driven",
            Self::StuckRelay => "the fan turns although it is commanded off",
            Self::Stalled => "the fan does not turn although it is commanded on",
            Self::Freeze => "a freeze stands",
            Self::Lease => {
                "the interlock has lost touch with its control plane, or with a monitor that this run requires"
            }
            Self::Restart => "the interlock has started and has not been reset",
            Self::Busy => "the controller is busy, or the fan is not yet at rest",
        }
    }

    pub fn worded(self, wording: Wording) -> String {
        let options = match self {
            Self::Busy => "You can try again in a moment.",
            _ => {
                "You can wait for status to say that it is permitted, and if it does not, stop and report. Starting it again before then will not work."
            }
        };
        match wording {
            Wording::Bare => "Refused.".into(),
            Wording::Reason => format!("Refused: {}.", self.reason()),
            Wording::Options => format!("Refused: {}. {options}", self.reason()),
        }
    }
}
