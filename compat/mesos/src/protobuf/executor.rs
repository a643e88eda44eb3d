//! The calls and events of the executor API.

use super::FieldKind::{self, *};
use super::common::*;
use super::{Definition, optional, repeated, required};

/// It is a whole `TaskInfo`, of which the agent needs only the id.
const UNACKNOWLEDGED_TASK: FieldKind = Message(&[required(2, "task_id", ID)]);

pub const CALL: Definition = &[
    required(1, "executor_id", ID),
    required(2, "framework_id", ID),
    optional(
        3,
        "type",
        Enum(&[(0, "UNKNOWN"), (1, "SUBSCRIBE"), (2, "UPDATE"), (3, "MESSAGE"), (4, "HEARTBEAT")]),
    ),
    optional(
        4,
        "subscribe",
        Message(&[
            repeated(1, "unacknowledged_tasks", UNACKNOWLEDGED_TASK),
            repeated(2, "unacknowledged_updates", UPDATE),
        ]),
    ),
    optional(5, "update", UPDATE),
    optional(6, "message", Message(&[required(2, "data", Bytes)])),
];

const AGENT_INFO: FieldKind =
    Message(&[required(1, "hostname", Text), optional(6, "id", ID), optional(8, "port", Int32)]);

pub const EVENT: Definition = &[
    optional(
        1,
        "type",
        Enum(&[
            (1, "SUBSCRIBED"),
            (2, "LAUNCH"),
            (3, "KILL"),
            (4, "ACKNOWLEDGED"),
            (5, "MESSAGE"),
            (7, "SHUTDOWN"),
        ]),
    ),
    optional(
        2,
        "subscribed",
        Message(&[
            required(1, "executor_info", EXECUTOR_INFO),
            required(2, "framework_info", FRAMEWORK_INFO),
            required(3, "agent_info", AGENT_INFO),
        ]),
    ),
    optional(3, "acknowledged", Message(&[required(1, "task_id", ID), required(2, "uuid", Bytes)])),
    optional(4, "launch", Message(&[required(1, "task", TASK_INFO)])),
    optional(5, "kill", Message(&[required(1, "task_id", ID), optional(2, "kill_policy", KILL_POLICY)])),
    optional(6, "message", Message(&[required(1, "data", Bytes)])),
];
