//! How far the streams of detached tasks' data have come. The thread that sends them ends with a reload, and the next
//! one goes on from here. No I/O.

use std::collections::BTreeMap;

use kaon_schema::message::{StreamCredit, StreamData};
use kaon_schema::{LeaseId, StreamWindow};
use serde::{Deserialize, Serialize};

use crate::provision::TaskDataRequest;

/// Each open stream has its first credit, which says where its data is.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::leases) struct TaskDataStreams(BTreeMap<(LeaseId, u64), (StreamCredit, StreamWindow)>);

impl TaskDataStreams {
    pub fn on_credit(&mut self, credit: &StreamCredit) {
        let key = (credit.lease, credit.stream);
        if credit.is_closed {
            self.0.remove(&key);
        } else if credit.consumed == 0 {
            self.0.entry(key).or_insert_with(|| (credit.clone(), StreamWindow::default()));
        }
        if let Some((_, window)) = self.0.get_mut(&key) {
            window.on_credit(credit);
        }
    }

    pub fn on_data(&mut self, data: &StreamData) {
        let key = (data.lease, data.stream);
        if self.0.get_mut(&key).is_some_and(|(_, window)| window.on_data(data).is_err() || data.last) {
            self.0.remove(&key);
        }
    }

    pub fn on_lease_ended(&mut self, lease: LeaseId) {
        self.0.extract_if((lease, 0)..=(lease, u64::MAX), |_, _| true).for_each(drop);
    }

    pub fn resumptions(&self) -> impl Iterator<Item = TaskDataRequest> {
        self.0.values().map(|(credit, window)| TaskDataRequest::Resume(Box::new(credit.clone()), *window))
    }
}
