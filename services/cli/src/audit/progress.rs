//! Shows how far a verification has come.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// It is drawn only on a terminal, and cleared when it is dropped.
pub fn bar(total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("[{bar:25}] {percent}%");
    ProgressBar::new(total)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear)
}
