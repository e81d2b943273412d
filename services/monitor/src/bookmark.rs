//! A reader's place in the ledger.

use std::path::PathBuf;

use redoubt_chassis::{
    feed::{Feed, RETRY_PAUSE},
    files,
};

/// Indexes that outlast a restart.
pub struct Bookmark<const N: usize> {
    path: PathBuf,
    pub saved: [u64; N],
}

impl<const N: usize> Bookmark<N> {
    /// One that is new, or lost, starts at the ledger's end. Waits for the ledger if need be.
    pub async fn open(path: PathBuf, feed: &Feed) -> Self {
        let text = files::read(&path).unwrap_or_default();
        if let Ok(saved) = Vec::from_iter(text.split_whitespace().flat_map(str::parse)).try_into() {
            return Self { path, saved };
        }
        let mut bookmark = Self { path, saved: [u64::MAX; N] };
        loop {
            if let Ok(page) = feed.page(None, &[]).await {
                bookmark.save([page.size; N]).await;
                return bookmark;
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// If it cannot be saved, some records are only read again after a restart.
    pub async fn save(&mut self, places: [u64; N]) {
        if std::mem::replace(&mut self.saved, places) == places {
            return;
        }
        let (path, text) = (self.path.clone(), places.map(|it| it.to_string()).join(" "));
        if let Ok(Err(error)) =
            tokio::task::spawn_blocking(move || files::replace(&path, text)).await
        {
            tracing::error!("{error:#}");
        }
    }
}
