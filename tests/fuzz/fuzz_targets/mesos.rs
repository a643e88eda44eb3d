//! Fuzzes scheduler calls, executor calls and tunnel messages, both as raw bytes and spliced into valid ones.
//! Calls come in JSON and in protobuf.

#![no_main]

use kaon_mesos::transport::{Encoding, Encodings};
use kaon_mesos::tunnel::{GatewayCommand, MesosAgentEvent, Unpacker};
use kaon_mesos::{executor, protobuf, scheduler};
use kaon_schema::message::Tunnel;

const SOUND: [&str; 3] = [
    r#"{"type":"SUBSCRIBE","subscribe":{"framework_info":{"name":"n","user":"u","failover_timeout":1}}}"#,
    r#"{"type":"ACCEPT","accept":{"offer_ids":[],"filters":{"refuse_seconds":1},"operations":[{"type":"LAUNCH","launch":
    {"task_infos":[{"name":"n","task_id":{"value":"t"},"agent_id":{"value":"a"},"max_completion_time":{"nanoseconds":1},
    "resources":[{"name":"cpus","scalar":{"value":1}},{"name":"ports","ranges":{"range":[{"begin":1,"end":2}]}}],
    "command":{"value":"x","uris":[{"value":"file:///a.tar"}]},"container":{"type":"DOCKER","docker":{"image":"i"}}}]}}]}}"#,
    r#"{"type":"UPDATE","framework_id":{"value":"f"},"executor_id":{"value":"e"},
    "update":{"status":{"task_id":{"value":"t"},"state":"TASK_RUNNING","uuid":"AA=="}}}"#,
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&[which, high, low, cut], bytes)) = bytes.split_first_chunk() else { return };
    let sound = SOUND.get(usize::from(which % 4)).map_or(&[][..], |it| it.as_bytes());
    let (mut encodings, mut transcoded) = (Encodings::default(), Vec::new());
    let definition = if which % 4 == 2 { protobuf::executor::CALL } else { protobuf::scheduler::CALL };
    protobuf::from_json(definition, sound, &mut transcoded);
    let sound = if which & 4 == 0 {
        sound
    } else {
        encodings.call = Encoding::Protobuf;
        &transcoded
    };
    let (before, after) = sound.split_at(usize::from(u16::from_be_bytes([high, low])) % (sound.len() + 1));
    let body = [before, bytes, after.get(cut.into()..).unwrap_or_default()].concat();
    match scheduler::SchedulerCall::parse(&body, encodings).map(|call| call.body) {
        Ok(scheduler::SchedulerCallBody::Subscribe(it)) => _ = it.framework_info.fields.failover_timeout(),
        Ok(scheduler::SchedulerCallBody::Accept { tasks, .. }) => {
            tasks
                .iter()
                .for_each(|task| _ = (task.fields.needs(), task.fields.process(), task.fields.grace()));
        }
        _ => _ = executor::MesosExecutorCall::parse(&body, encodings),
    }
    transcoded.clear();
    protobuf::from_json(definition, &body, &mut transcoded);
    assert!(protobuf::to_json(definition, &transcoded, usize::MAX).is_ok());
    let _ = Unpacker::default().take::<GatewayCommand>(Tunnel { bytes: body.clone(), last: true });
    let _ = Unpacker::default().take::<MesosAgentEvent>(Tunnel { bytes: body, last: true });
});
