//! Adds the frameworks to a list of all work, and tears down those that are canceled.

use kaon_master::WorkQuery;
use kaon_schema::message::{WorkInfo, WorkKind};

use crate::context::FrameworkContext;
use crate::framework::FrameworkLifecycle;
use crate::frameworks::Frameworks;

pub(crate) fn add(frameworks: &mut Frameworks, query: &mut WorkQuery, cx: &mut FrameworkContext<'_>) {
    let mut canceled = Vec::new();
    for (key, framework) in &frameworks.all {
        if !query.wants(framework.work_id, WorkKind::Framework, &key.0) {
            continue;
        }
        let running = match query.agent() {
            Some(agent) => cx.agents.all.get(&agent).map_or(0, |it| framework.task_count_on(agent, &it.id)),
            None => framework.task_count(),
        };
        let mut info = WorkInfo {
            id: framework.work_id,
            kind: WorkKind::Framework,
            user: key.0.to_string(),
            name: format!("{:.128}", framework.description.info.fields.name),
            running: running as u64,
            since_us: (framework.registered * 1e6) as u64,
            is_canceled: framework.lifecycle == FrameworkLifecycle::TornDown,
            ..WorkInfo::default()
        };
        if let Some(why) = query.cancel_message(&info) {
            info.is_canceled = true;
            canceled.push((key.clone(), why));
        }
        query.add_bulk(info, &framework.offers.claims);
    }
    for (key, why) in canceled {
        frameworks.tear_down(&key, Some(&why), cx);
    }
}
