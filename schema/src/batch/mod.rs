//! A fast path for the three messages that every task passes through: `Tasks`, `Reports` and `Results`.
//!
//! The generated code verifies a table in one pass and reads it in another, with a call for each field. That was half of
//! a busy master's time. This reads and writes the same FlatBuffers in one pass, with every access checked. It reads
//! only frames that the verifier accepts, and leaves all others to it, so the verifier still words every error.

mod reader;
mod writer;

use self::reader::{Reader, TableReader};
use self::writer::{TableWriter, Writer};
use crate::generated as raw;
use crate::message::{Reports, Results, Task, Tasks};
use crate::pack::Unpack;
use crate::{ClaimId, JobId, LeaseId, Message, Report};

/// Reads a frame's body, if it is one of these messages and has nothing unusual.
pub(crate) fn decode(body: &[u8]) -> Option<Message> {
    let reader = Reader::new(body);
    let frame = reader.root()?;
    let kind = raw::Body(frame.u8(raw::Frame::VT_BODY_TYPE)??);
    let message = match kind {
        raw::Body::Tasks => {
            let table = frame.table(raw::Frame::VT_BODY)?;
            Message::Tasks(Tasks {
                lease: LeaseId(table.u64(raw::Tasks::VT_LEASE)?),
                claim: ClaimId(table.u64(raw::Tasks::VT_CLAIM)?),
                tasks: table.tables(raw::Tasks::VT_TASKS, read_task)?,
            })
        }
        raw::Body::Reports => {
            let table = frame.table(raw::Frame::VT_BODY)?;
            Message::Reports(Reports {
                lease: LeaseId(table.u64(raw::Reports::VT_LEASE)?),
                claim: ClaimId(table.u64(raw::Reports::VT_CLAIM)?),
                reports: table.tables(raw::Reports::VT_REPORTS, read_report)?,
                durable: table.bool(raw::Reports::VT_DURABLE)?,
            })
        }
        raw::Body::Results => {
            let table = frame.table(raw::Frame::VT_BODY)?;
            Message::Results(Results {
                job: JobId(table.u64(raw::Results::VT_JOB)?),
                agent: table.string(raw::Results::VT_AGENT)?,
                reports: table.tables(raw::Results::VT_REPORTS, read_report)?,
            })
        }
        _ => return None,
    };
    Some(message)
}

/// Appends a frame's body. Returns false, with nothing written, for any other message.
pub(crate) fn encode(message: &Message, out: &mut Vec<u8>) -> bool {
    let mut table = TableWriter::new();
    match message {
        Message::Tasks(Tasks { lease, claim, tasks }) => {
            table.u64(raw::Tasks::VT_LEASE, lease.0);
            table.u64(raw::Tasks::VT_CLAIM, claim.0);
            let tasks_field = table.offset(raw::Tasks::VT_TASKS, !tasks.is_empty());
            let (mut writer, at) = begin_frame(raw::Body::Tasks, &table, out);
            writer.tables(at + tasks_field, tasks, write_task);
        }
        Message::Reports(Reports { lease, claim, reports, durable }) => {
            table.u64(raw::Reports::VT_LEASE, lease.0);
            table.u64(raw::Reports::VT_CLAIM, claim.0);
            let reports_field = table.offset(raw::Reports::VT_REPORTS, !reports.is_empty());
            table.u8(raw::Reports::VT_DURABLE, durable.then_some(1));
            let (mut writer, at) = begin_frame(raw::Body::Reports, &table, out);
            writer.tables(at + reports_field, reports, write_report);
        }
        Message::Results(Results { job, agent, reports }) => {
            table.u64(raw::Results::VT_JOB, job.0);
            let agent_field = table.offset(raw::Results::VT_AGENT, !agent.is_empty());
            let reports_field = table.offset(raw::Results::VT_REPORTS, !reports.is_empty());
            let (mut writer, at) = begin_frame(raw::Body::Results, &table, out);
            writer.string(at + agent_field, agent);
            writer.tables(at + reports_field, reports, write_report);
        }
        _ => return false,
    }
    true
}

/// Writes the root and its message's table, and returns where that is.
fn begin_frame<'a>(kind: raw::Body, body: &TableWriter, out: &'a mut Vec<u8>) -> (Writer<'a>, usize) {
    let (mut writer, mut frame) = (Writer::new(out), TableWriter::new());
    let body_field = frame.offset(raw::Frame::VT_BODY, true);
    frame.u8(raw::Frame::VT_BODY_TYPE, Some(kind.0));
    let frame_at = writer.table(Writer::ROOT, &frame);
    let body_at = writer.table(frame_at + body_field, body);
    (writer, body_at)
}

#[inline(always)]
fn read_task(table: &TableReader<'_>) -> Option<Task> {
    Some(Task {
        index: table.u64(raw::Task::VT_INDEX)?,
        attempt: table.u32(raw::Task::VT_ATTEMPT)?,
        input: table.bytes(raw::Task::VT_INPUT)?,
        slot: table.u32(raw::Task::VT_SLOT)?,
    })
}

fn write_task(writer: &mut Writer<'_>, from: usize, Task { index, attempt, input, slot }: &Task) {
    let mut table = TableWriter::new();
    table.u64(raw::Task::VT_INDEX, *index);
    table.u32(raw::Task::VT_ATTEMPT, *attempt);
    table.u32(raw::Task::VT_SLOT, *slot);
    let input_field = table.offset(raw::Task::VT_INPUT, !input.is_empty());
    let at = writer.table(from, &table);
    writer.bytes(at + input_field, input);
}

#[inline(always)]
fn read_report(table: &TableReader<'_>) -> Option<Report> {
    use raw::Report as Slots;
    Some(Report {
        index: table.u64(Slots::VT_INDEX)?,
        attempt: table.u32(Slots::VT_ATTEMPT)?,
        outcome: Unpack::unpack(raw::Outcome(table.u8(Slots::VT_OUTCOME)?.unwrap_or(0))).ok()?,
        exit_code: table.u8(Slots::VT_EXIT_CODE)?,
        signal: table.u8(Slots::VT_SIGNAL)?,
        queued_us: table.u64(Slots::VT_QUEUED_US)?,
        spawned_ns: table.u64(Slots::VT_SPAWNED_NS)?,
        run_us: table.u64(Slots::VT_RUN_US)?,
        cpu_us: table.u64(Slots::VT_CPU_US)?,
        max_rss_bytes: table.u64(Slots::VT_MAX_RSS_BYTES)?,
        stdout_offset: table.u64(Slots::VT_STDOUT_OFFSET)?,
        stderr_offset: table.u64(Slots::VT_STDERR_OFFSET)?,
        submitted_us: table.u64(Slots::VT_SUBMITTED_US)?,
        leased_us: table.u64(Slots::VT_LEASED_US)?,
        sent_us: table.u64(Slots::VT_SENT_US)?,
        received_us: table.u64(Slots::VT_RECEIVED_US)?,
        spawned_us: table.u64(Slots::VT_SPAWNED_US)?,
        reported_us: table.u64(Slots::VT_REPORTED_US)?,
        is_blameless: table.bool(Slots::VT_IS_BLAMELESS)?,
        item: table.u32(Slots::VT_ITEM)?,
        message: table.string(Slots::VT_MESSAGE)?,
        stdout: table.bytes(Slots::VT_STDOUT)?,
        stderr: table.bytes(Slots::VT_STDERR)?,
        value: table.bytes(Slots::VT_VALUE)?,
    })
}

fn write_report(writer: &mut Writer<'_>, from: usize, report: &Report) {
    use raw::Report as Slots;
    // Every field is named, so that a new one doesn't compile until it is written.
    let Report {
        index,
        attempt,
        outcome,
        exit_code,
        signal,
        ref message,
        queued_us,
        spawned_ns,
        run_us,
        cpu_us,
        max_rss_bytes,
        ref stdout,
        ref stderr,
        ref value,
        stdout_offset,
        stderr_offset,
        submitted_us,
        leased_us,
        sent_us,
        received_us,
        spawned_us,
        reported_us,
        is_blameless,
        item,
    } = *report;
    let mut table = TableWriter::new();
    table.u64(Slots::VT_INDEX, index);
    table.u64(Slots::VT_QUEUED_US, queued_us);
    table.u64(Slots::VT_SPAWNED_NS, spawned_ns);
    table.u64(Slots::VT_RUN_US, run_us);
    table.u64(Slots::VT_CPU_US, cpu_us);
    table.u64(Slots::VT_MAX_RSS_BYTES, max_rss_bytes);
    table.u64(Slots::VT_STDOUT_OFFSET, stdout_offset);
    table.u64(Slots::VT_STDERR_OFFSET, stderr_offset);
    table.u64(Slots::VT_SUBMITTED_US, submitted_us);
    table.u64(Slots::VT_LEASED_US, leased_us);
    table.u64(Slots::VT_SENT_US, sent_us);
    table.u64(Slots::VT_RECEIVED_US, received_us);
    table.u64(Slots::VT_SPAWNED_US, spawned_us);
    table.u64(Slots::VT_REPORTED_US, reported_us);
    table.u32(Slots::VT_ATTEMPT, attempt);
    table.u32(Slots::VT_ITEM, item);
    let message_field = table.offset(Slots::VT_MESSAGE, !message.is_empty());
    let stdout_field = table.offset(Slots::VT_STDOUT, !stdout.is_empty());
    let stderr_field = table.offset(Slots::VT_STDERR, !stderr.is_empty());
    let value_field = table.offset(Slots::VT_VALUE, !value.is_empty());
    table.u8(Slots::VT_OUTCOME, Some(outcome as u8).filter(|&number| number > 0));
    table.u8(Slots::VT_EXIT_CODE, exit_code);
    table.u8(Slots::VT_SIGNAL, signal);
    table.u8(Slots::VT_IS_BLAMELESS, is_blameless.then_some(1));
    let at = writer.table(from, &table);
    writer.string(at + message_field, message);
    writer.bytes(at + stdout_field, stdout);
    writer.bytes(at + stderr_field, stderr);
    writer.bytes(at + value_field, value);
}

#[cfg(test)]
mod tests {
    use flatbuffers::FlatBufferBuilder;
    use proptest::prelude::*;

    use super::*;
    use crate::Outcome;
    use crate::frame::verify_and_read;

    fn bytes() -> impl Strategy<Value = Vec<u8>> {
        prop_oneof![Just(Vec::new()), prop::collection::vec(any::<u8>(), 0..20)]
    }

    fn number() -> impl Strategy<Value = u64> {
        prop_oneof![Just(0), any::<u64>()]
    }

    fn report() -> impl Strategy<Value = Report> {
        let small = (prop::sample::select(Outcome::ALL), any::<[Option<u8>; 2]>(), any::<bool>());
        (prop::array::uniform16(number()), small, prop::array::uniform3(bytes()), ".{0,3}").prop_map(
            |(numbers, (outcome, [exit_code, signal], is_blameless), [stdout, stderr, value], message)| {
                Report {
                    index: numbers[0],
                    attempt: numbers[1] as u32,
                    queued_us: numbers[2],
                    spawned_ns: numbers[3],
                    run_us: numbers[4],
                    cpu_us: numbers[5],
                    max_rss_bytes: numbers[6],
                    stdout_offset: numbers[7],
                    stderr_offset: numbers[8],
                    submitted_us: numbers[9],
                    leased_us: numbers[10],
                    sent_us: numbers[11],
                    received_us: numbers[12],
                    spawned_us: numbers[13],
                    reported_us: numbers[14],
                    item: numbers[15] as u32,
                    outcome,
                    exit_code,
                    signal,
                    is_blameless,
                    stdout,
                    stderr,
                    value,
                    message,
                }
            },
        )
    }

    fn message() -> impl Strategy<Value = Message> {
        let ids = || (number().prop_map(LeaseId), number().prop_map(ClaimId));
        let reports = || prop::collection::vec(report(), 0..7);
        let task = (number(), 0..3u32, bytes()).prop_map(|(index, attempt, input)| Task {
            index,
            attempt,
            input,
            slot: attempt / 2,
        });
        prop_oneof![
            (ids(), prop::collection::vec(task, 0..9)).prop_map(|((lease, claim), tasks)| Tasks {
                lease,
                claim,
                tasks
            }
            .into()),
            (ids(), reports(), any::<bool>()).prop_map(|((lease, claim), reports, durable)| Reports {
                lease,
                claim,
                reports,
                durable
            }
            .into()),
            (number(), ".{0,5}", reports()).prop_map(|(job, agent, reports)| Results {
                job: JobId(job),
                agent,
                reports
            }
            .into()),
        ]
    }

    /// From this module, behind other bytes, and from the generated code.
    fn bodies(message: &Message) -> [Vec<u8>; 2] {
        let (mut out, mut builder) = (vec![7; 3], FlatBufferBuilder::new());
        assert!(encode(message, &mut out));
        let frame = message.build(&mut builder);
        builder.finish_minimal(frame);
        [out.split_off(3), builder.finished_data().to_vec()]
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(2000))]

        #[test]
        fn it_and_the_generated_code_read_each_others_frames(message in message()) {
            for body in bodies(&message) {
                prop_assert_eq!(&decode(&body).unwrap(), &message);
                prop_assert_eq!(&verify_and_read(&body).unwrap(), &message);
            }
        }

        #[test]
        fn a_damaged_frame_is_read_only_as_the_verifier_reads_it(message in message(), damage: [(usize, u8); 2], cut in 0..9usize) {
            for mut body in bodies(&message) {
                for (at, byte) in damage {
                    let at = at % body.len();
                    body[at] = byte >> (at % 8);
                    for body in [&body[..], &body[..body.len() - cut]] {
                        if let Some(read) = decode(body) {
                            prop_assert_eq!(read, verify_and_read(body).unwrap());
                        }
                    }
                }
            }
        }
    }

    #[test]
    fn a_frame_that_points_to_one_value_many_times_is_refused() {
        let mut builder = FlatBufferBuilder::new();
        let input = Some(builder.create_vector(&[0u8; 10_000]));
        let task = raw::Task::create(&mut builder, &raw::TaskArgs { input, ..Default::default() });
        let tasks = Some(builder.create_vector(&[task; 1000]));
        let body = raw::Tasks::create(&mut builder, &raw::TasksArgs { tasks, ..Default::default() });
        let args = raw::FrameArgs { body_type: raw::Body::Tasks, body: Some(body.as_union_value()) };
        let frame = raw::Frame::create(&mut builder, &args);
        builder.finish_minimal(frame);
        assert!(
            decode(builder.finished_data()).is_none() && verify_and_read(builder.finished_data()).is_err()
        );
    }
}
