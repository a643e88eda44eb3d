//! A queue and an executor that work on one pair of rings, while a hostile peer writes any words into them.

#![no_main]

use std::time::{Duration, Instant};

use kaon_calls::{CallQueue, QueueEffect};
use kaon_runtime::shm::{CalleeEnd, RingMonitor, SharedMemory, Words};
use kaon_schema::message::Task;
use kaon_schema::{ClaimId, LeaseId, Report};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = SharedMemory::new_file().unwrap();
    let map = || SharedMemory::map(&file).unwrap();
    let (mut callee, monitor, hostile) = (CalleeEnd::new(map()), RingMonitor::new(map()), map());
    let (mut queue, mut now, mut calls) = (CallQueue::new(LeaseId(0), ClaimId(0), 1), Instant::now(), 0);
    queue.add_rings(0, map(), now);
    for &[action, low, high, shift] in bytes.as_chunks().0 {
        let (size, word) = (usize::from(low) << (shift % 8), u64::from(high).rotate_left(shift.into()));
        match action % 10 {
            0 => {
                queue.on_calls(vec![Task { index: calls, attempt: 1, input: vec![low; size], slot: 0 }]);
                calls += 1;
            }
            1 | 2 => {
                if let Ok(Some(_)) = callee.claim(&mut Vec::new()) {
                    callee.answer(low, word, &vec![high; size]);
                }
            }
            3 | 4 => {
                now += Duration::from_millis(low.into());
                queue.collect(now);
                queue.feed(now);
                queue.arm(now);
            }
            5 => queue.take_back(low.into()),
            6 => _ = (callee.park(), monitor.running().map(|call| monitor.close_if_running(call))),
            // The header and the first calls, and then the first answers.
            7 => _ = hostile.swap(low.into(), word),
            8 => _ = hostile.swap(low.into(), !word),
            _ => _ = hostile.swap(hostile.count() / 2 + usize::from(low), word),
        }
    }
    queue.on_executor_end(0, Report::default(), now);
    queue.close(now);
    queue.report_answers();
    let mut ended = Vec::new();
    for effect in queue.effects {
        match effect {
            QueueEffect::Report(reports) => ended.extend(reports.reports.iter().map(|report| report.index)),
            QueueEffect::Return(returned) => ended.extend(returned.indexes),
            _ => {}
        }
    }
    ended.sort_unstable();
    assert!(ended.into_iter().eq(0..calls), "each call ends once");
});
