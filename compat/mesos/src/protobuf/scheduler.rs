//! The calls and events of the scheduler API. Those that kaon doesn't support have only their types.

use super::FieldKind::{self, *};
use super::common::*;
use super::{Definition, optional, repeated, required};

const CALL_TYPE: FieldKind = Enum(&[
    (0, "UNKNOWN"),
    (1, "SUBSCRIBE"),
    (2, "TEARDOWN"),
    (3, "ACCEPT"),
    (4, "DECLINE"),
    (5, "REVIVE"),
    (6, "KILL"),
    (7, "SHUTDOWN"),
    (8, "ACKNOWLEDGE"),
    (9, "RECONCILE"),
    (10, "MESSAGE"),
    (11, "REQUEST"),
    (12, "SUPPRESS"),
    (13, "ACCEPT_INVERSE_OFFERS"),
    (14, "DECLINE_INVERSE_OFFERS"),
    (15, "ACKNOWLEDGE_OPERATION_STATUS"),
    (16, "RECONCILE_OPERATIONS"),
    (17, "UPDATE_FRAMEWORK"),
]);

const SUBSCRIBE: FieldKind =
    Message(&[required(1, "framework_info", FRAMEWORK_INFO), repeated(2, "suppressed_roles", Text)]);

const OPERATION_TYPE: FieldKind = Enum(&[
    (0, "UNKNOWN"),
    (1, "LAUNCH"),
    (2, "RESERVE"),
    (3, "UNRESERVE"),
    (4, "CREATE"),
    (5, "DESTROY"),
    (6, "LAUNCH_GROUP"),
    (11, "GROW_VOLUME"),
    (12, "SHRINK_VOLUME"),
    (13, "CREATE_DISK"),
    (14, "DESTROY_DISK"),
]);

const OPERATION: FieldKind = Message(&[
    optional(1, "type", OPERATION_TYPE),
    optional(2, "launch", Message(&[repeated(1, "task_infos", TASK_INFO)])),
]);

const FILTERS: FieldKind = Message(&[optional(1, "refuse_seconds", Double)]);

const ROLES: FieldKind = Message(&[repeated(1, "roles", Text)]);

const RECONCILED_TASK: FieldKind = Message(&[required(1, "task_id", ID), optional(2, "agent_id", ID)]);

const MESSAGE: FieldKind =
    Message(&[required(1, "agent_id", ID), required(2, "executor_id", ID), required(3, "data", Bytes)]);

pub const CALL: Definition = &[
    optional(1, "framework_id", ID),
    optional(2, "type", CALL_TYPE),
    optional(3, "subscribe", SUBSCRIBE),
    optional(
        4,
        "accept",
        Message(&[
            repeated(1, "offer_ids", ID),
            repeated(2, "operations", OPERATION),
            optional(3, "filters", FILTERS),
        ]),
    ),
    optional(5, "decline", Message(&[repeated(1, "offer_ids", ID), optional(2, "filters", FILTERS)])),
    optional(
        6,
        "kill",
        Message(&[
            required(1, "task_id", ID),
            optional(2, "agent_id", ID),
            optional(3, "kill_policy", KILL_POLICY),
        ]),
    ),
    optional(7, "shutdown", Message(&[required(1, "executor_id", ID), required(2, "agent_id", ID)])),
    optional(
        8,
        "acknowledge",
        Message(&[required(1, "agent_id", ID), required(2, "task_id", ID), required(3, "uuid", Bytes)]),
    ),
    optional(9, "reconcile", Message(&[repeated(1, "tasks", RECONCILED_TASK)])),
    optional(10, "message", MESSAGE),
    optional(15, "revive", ROLES),
    optional(16, "suppress", ROLES),
    optional(19, "update_framework", SUBSCRIBE),
];

const EVENT_TYPE: FieldKind = Enum(&[
    (1, "SUBSCRIBED"),
    (2, "OFFERS"),
    (3, "RESCIND"),
    (4, "UPDATE"),
    (5, "MESSAGE"),
    (6, "FAILURE"),
    (7, "ERROR"),
    (8, "HEARTBEAT"),
]);

const MASTER_INFO: FieldKind = Message(&[
    required(1, "id", Text),
    required(2, "ip", Uint32),
    required(3, "port", Uint32),
    optional(4, "pid", Text),
    optional(5, "hostname", Text),
    optional(6, "version", Text),
    optional(7, "address", ADDRESS),
]);

const ATTRIBUTE: FieldKind = Message(&[
    required(1, "name", Text),
    required(2, "type", VALUE_TYPE),
    optional(5, "text", Message(&[required(1, "value", Text)])),
]);

const OFFER: FieldKind = Message(&[
    required(1, "id", ID),
    required(2, "framework_id", ID),
    required(3, "agent_id", ID),
    required(4, "hostname", Text),
    repeated(5, "resources", RESOURCE),
    repeated(6, "executor_ids", ID),
    repeated(7, "attributes", ATTRIBUTE),
    optional(
        8,
        "url",
        Message(&[required(1, "scheme", Text), required(2, "address", ADDRESS), optional(3, "path", Text)]),
    ),
    optional(10, "allocation_info", ALLOCATION_INFO),
]);

pub const EVENT: Definition = &[
    optional(1, "type", EVENT_TYPE),
    optional(
        2,
        "subscribed",
        Message(&[
            required(1, "framework_id", ID),
            optional(2, "heartbeat_interval_seconds", Double),
            optional(3, "master_info", MASTER_INFO),
        ]),
    ),
    optional(3, "offers", Message(&[repeated(1, "offers", OFFER)])),
    optional(4, "rescind", Message(&[required(1, "offer_id", ID)])),
    optional(5, "update", UPDATE),
    optional(6, "message", MESSAGE),
    optional(
        7,
        "failure",
        Message(&[optional(1, "agent_id", ID), optional(2, "executor_id", ID), optional(3, "status", Int32)]),
    ),
    optional(8, "error", Message(&[required(1, "message", Text)])),
];
