//! How long a lease that is out can still last. After `lease` is shortened and this service
//! restarted, a silent door may hold one of the old length.

use std::time::{Duration, Instant};

use anyhow::Result;
use redoubt_chassis::{Node, files};

pub struct Term {
    pub granted: Duration,
    earlier: Duration,
    started: Instant,
}

impl Term {
    /// The longest term that may be out is on disk before any lease of it is granted.
    pub fn open(node: &Node) -> Result<Self> {
        let (path, granted) = (node.state().join("lease_ms"), node.config.lease.0);
        let earlier = files::read_if_present(&path)?.and_then(|ms| ms.trim().parse().ok());
        let earlier = Duration::from_millis(earlier.unwrap_or(0));
        let save = move || files::replace(&path, granted.as_millis().to_string());
        if granted > earlier {
            save()?;
        } else if granted < earlier {
            tokio::spawn(async move {
                tokio::time::sleep(earlier).await;
                save()
            });
        }
        Ok(Self { granted, earlier, started: Instant::now() })
    }

    pub fn longest_out(&self) -> Duration {
        self.granted.max(self.earlier.saturating_sub(self.started.elapsed()))
    }
}
