//! What the API server says, as a node receives it. The client that asks is outside this crate.

use std::time::Duration;

use podpath_model::{ApiChange, Record};
use tokio::{sync::mpsc, time::timeout};

/// The API server is often the very thing that cannot be reached, so nothing waits for it for longer.
const LISTING_TIMEOUT: Duration = Duration::from_secs(3);

pub struct ApiUpdates {
    changes: mpsc::UnboundedReceiver<ApiChange>,
    /// Whether the first lists have arrived, or have been waited for in vain.
    has_waited: bool,
}

impl ApiUpdates {
    pub fn new(changes: mpsc::UnboundedReceiver<ApiChange>) -> Self {
        Self { changes, has_waited: false }
    }

    /// Gives these changes and no more. With none, it stands for a node that does not ask the API server.
    pub fn fixed(changes: &[ApiChange]) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        for change in changes {
            sender.send(change.clone()).expect("the receiver is still here");
        }
        Self::new(receiver)
    }

    /// Returns the changes that have arrived since the last call.
    pub(super) fn take(&mut self) -> Option<Record> {
        let changes: Vec<_> = std::iter::from_fn(|| self.changes.try_recv().ok()).collect();
        (!changes.is_empty()).then(|| Record::Api(changes.into()))
    }

    /// Like [`Self::take`], but the first call waits until every kind of object has been listed.
    pub(super) async fn take_listed(&mut self) -> Option<Record> {
        if std::mem::replace(&mut self.has_waited, true) {
            return self.take();
        }
        let mut changes = Vec::new();
        let listing = async {
            while let Some(change) = self.changes.recv().await {
                if *changes.push_mut(change) == ApiChange::Settled {
                    break;
                }
            }
        };
        let _ = timeout(LISTING_TIMEOUT, listing).await;
        (!changes.is_empty()).then(|| Record::Api(changes.into()))
    }
}
