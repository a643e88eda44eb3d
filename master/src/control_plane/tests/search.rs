//! Searching and paging through jobs.

use kaon_schema::message::{JobList, ListJobs};

use super::*;

fn list(master: &mut PlaneFixture, request: ListJobs) -> JobList {
    match master.request("ann", ControlRequest::Job(request.into())).to_clients.pop() {
        Some(MasterToClient::JobList(list)) => list,
        other => panic!("{other:?}"),
    }
}

#[test]
fn pages_in_either_direction_have_each_match_once() {
    let mut master = PlaneFixture::new();
    let names = ["Build-1", "test", "build-2", "other", "rebuild", "build-3", "lint"];
    let ids = names.map(|name| master.submit(1, Detach { name: name.into(), ..Detach::default() }));
    for (newest_first, expected) in [(false, [0, 2, 4, 5]), (true, [5, 4, 2, 0])] {
        let mut request = ListJobs { newest_first, limit: 3, search: "BUILD".into(), ..ListJobs::default() };
        let mut found = Vec::new();
        loop {
            let page = list(&mut master, request.clone());
            assert!(page.jobs.len() <= 3);
            found.extend(page.jobs.iter().map(|info| info.job));
            if page.last {
                break;
            }
            *(if newest_first { &mut request.before } else { &mut request.after }) = page.next;
        }
        assert_eq!(found, expected.map(|at| ids[at]));
    }
}

#[test]
fn bounds_that_cross_match_nothing() {
    let mut master = PlaneFixture::new();
    let job = master.submit(1, Detach::default());
    for (after, before) in [(job, job), (JobId(9), job), (JobId(u64::MAX), JobId(0))] {
        let page = list(&mut master, ListJobs { after, before, ..ListJobs::default() });
        assert!(page.jobs.is_empty() && page.last);
    }
}
