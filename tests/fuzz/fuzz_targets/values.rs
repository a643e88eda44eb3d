//! Fuzzes what executors send to a pool about values, and the order in which a table of values hears of things.

#![no_main]

use kaon_schema::AgentId;
use kaon_values::wire::{self, CallOutput, CallerMessage, MissingValue, NewCall, NewValue, StoreKey};
use kaon_values::{CallError, ValueEffect, ValueTable};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(message) = wire::decode::<CallerMessage>(bytes) {
        assert_eq!(wire::decode(&wire::encode(&message)), Some(message));
    }
    if let Some(output) = wire::decode::<CallOutput>(bytes) {
        assert_eq!(wire::decode(&wire::encode(&output)), Some(output));
    }
    let (mut table, mut handles, mut out, mut next_index) =
        (ValueTable::default(), Vec::new(), Vec::new(), 0);
    for (key, &[action, first, second]) in (0..).zip(bytes.as_chunks().0) {
        let (agent, place) = (AgentId((second % 3).into()), usize::from(first));
        let handle = |pick: u8| handles.get(usize::from(pick) % handles.len().max(1)).copied();
        let missing = MissingValue { key: second.into(), absent_at: vec![agent.0], why: String::new() };
        match (action % 8, handle(first)) {
            (0 | 1, _) => {
                let (returns, arguments) = (1 + u32::from(action / 8 % 2), [first, second].map(handle));
                let arguments = arguments.into_iter().flatten().take(usize::from(action / 16 % 3)).collect();
                let call = NewCall { arguments, returns, may_recompute: action < 200, ..NewCall::default() };
                table.add_call(next_index, call, None);
                handles.extend(next_index..next_index + u64::from(returns));
                next_index += u64::from(returns);
            }
            // An executor may answer with any number of values.
            (2, _) if place < out.len() => {
                let stored = |at| NewValue::Stored(StoreKey { key: key * 4 + at, size: 1 });
                let values = (0..u64::from(action / 8 % 3)).map(stored).collect();
                table.on_end(out.swap_remove(place), Some(agent), Ok(values));
            }
            (3, _) if place < out.len() => {
                table.on_argument_missing(out.swap_remove(place), (action / 8).into(), &missing)
            }
            (4, Some(_)) => table.release(handles.swap_remove(place % handles.len())),
            (5, Some(index)) => table.on_missing(index, &missing),
            (6, Some(index)) => _ = table.locate(index),
            _ => table.on_agent_lost(agent),
        }
        start_ready(&mut table, &mut out);
    }
    handles.into_iter().for_each(|index| table.release(index));
    start_ready(&mut table, &mut out);
    while let Some(index) = out.pop() {
        table.on_end(index, None, Err(CallError::Canceled));
        start_ready(&mut table, &mut out);
    }
    assert!(table.is_empty() && table.stored() == 0);
});

fn start_ready(table: &mut ValueTable, out: &mut Vec<u64>) {
    while let Some(effect) = table.effects.pop() {
        if let ValueEffect::Ready { index, .. } = effect {
            out.extend(table.start(index).map(|_| index));
        }
    }
}
