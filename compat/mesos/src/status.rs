//! A task's status, as Mesos reports it to a framework.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{MesosId, Raw};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum MesosTaskState {
    #[serde(rename = "TASK_STAGING")]
    Staging,
    #[serde(rename = "TASK_STARTING")]
    Starting,
    #[serde(rename = "TASK_RUNNING")]
    Running,
    #[serde(rename = "TASK_KILLING")]
    Killing,
    #[serde(rename = "TASK_UNREACHABLE")]
    Unreachable,
    #[serde(rename = "TASK_UNKNOWN")]
    Unknown,
    #[serde(rename = "TASK_FINISHED")]
    Finished,
    #[serde(rename = "TASK_FAILED")]
    Failed,
    #[serde(rename = "TASK_KILLED")]
    Killed,
    #[serde(rename = "TASK_ERROR")]
    Error,
    #[serde(rename = "TASK_LOST")]
    Lost,
    #[serde(rename = "TASK_DROPPED")]
    Dropped,
    #[serde(rename = "TASK_GONE")]
    Gone,
    #[serde(rename = "TASK_GONE_BY_OPERATOR")]
    GoneByOperator,
}

impl MesosTaskState {
    /// The states that the metrics count, each with its word in a metric's name.
    pub const COUNTED: [(Self, &str); 11] = [
        (Self::Staging, "staging"),
        (Self::Starting, "starting"),
        (Self::Running, "running"),
        (Self::Killing, "killing"),
        (Self::Finished, "finished"),
        (Self::Failed, "failed"),
        (Self::Killed, "killed"),
        (Self::Error, "error"),
        (Self::Lost, "lost"),
        (Self::Dropped, "dropped"),
        (Self::Gone, "gone"),
    ];

    pub fn is_final(self) -> bool {
        self >= Self::Finished
    }

    /// The state to report. A framework that is not partition-aware knows every kind of loss as `TASK_LOST`.
    pub fn for_framework(self, is_partition_aware: bool) -> Self {
        let is_a_loss = matches!(self, Self::Unreachable | Self::Unknown) || self > Self::Lost;
        if is_a_loss && !is_partition_aware { Self::Lost } else { self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum StatusSource {
    #[serde(rename = "SOURCE_MASTER")]
    Master,
    #[serde(rename = "SOURCE_AGENT")]
    Agent,
    #[serde(rename = "SOURCE_EXECUTOR")]
    Executor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StatusReason {
    #[serde(rename = "REASON_AGENT_REMOVED")]
    AgentRemoved,
    #[serde(rename = "REASON_AGENT_REREGISTERED")]
    AgentReregistered,
    #[serde(rename = "REASON_AGENT_RESTARTED")]
    AgentRestarted,
    #[serde(rename = "REASON_CONTAINER_LAUNCH_FAILED")]
    ContainerLaunchFailed,
    #[serde(rename = "REASON_CONTAINER_LIMITATION_MEMORY")]
    ContainerLimitationMemory,
    #[serde(rename = "REASON_CONTAINER_PREEMPTED")]
    ContainerPreempted,
    #[serde(rename = "REASON_EXECUTOR_REGISTRATION_TIMEOUT")]
    ExecutorRegistrationTimeout,
    #[serde(rename = "REASON_EXECUTOR_REREGISTRATION_TIMEOUT")]
    ExecutorReregistrationTimeout,
    #[serde(rename = "REASON_EXECUTOR_TERMINATED")]
    ExecutorTerminated,
    #[serde(rename = "REASON_INVALID_OFFERS")]
    InvalidOffers,
    #[serde(rename = "REASON_MAX_COMPLETION_TIME_REACHED")]
    MaxCompletionTimeReached,
    #[serde(rename = "REASON_RECONCILIATION")]
    Reconciliation,
    #[serde(rename = "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED")]
    TaskHealthCheckStatusUpdated,
    #[serde(rename = "REASON_TASK_INVALID")]
    TaskInvalid,
    #[serde(rename = "REASON_TASK_KILLED_DURING_LAUNCH")]
    TaskKilledDuringLaunch,
    #[serde(rename = "REASON_TASK_UNAUTHORIZED")]
    TaskUnauthorized,
}

/// A status that kaon makes. An executor's own status is passed on unchanged.
#[derive(Serialize)]
pub struct MesosTaskStatus<'a> {
    pub task_id: &'a MesosId,
    pub state: MesosTaskState,
    pub source: StatusSource,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<StatusReason>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub message: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_id: Option<&'a MesosId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub executor_id: Option<&'a MesosId>,
    /// A status with a uuid must be acknowledged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<&'a str>,
    /// Seconds since 1970.
    pub timestamp: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub healthy: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container_status: Option<&'a RawValue>,
}

#[derive(Serialize)]
struct ContainerStatus {
    container_id: MesosId,
    executor_pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    network_infos: Option<[NetworkStatus; 1]>,
}

#[derive(Serialize)]
struct NetworkStatus {
    ip_addresses: [AddressStatus; 1],
}

#[derive(Serialize)]
struct AddressStatus {
    protocol: &'static str,
    ip_address: IpAddr,
}

/// The `container_status` of a process that has started, and that others reach at `ip`.
pub fn container_status(container_id: MesosId, executor_pid: u32, ip: Option<IpAddr>) -> Raw {
    let network_infos = ip.map(|ip_address| {
        let protocol = if ip_address.is_ipv4() { "IPv4" } else { "IPv6" };
        [NetworkStatus { ip_addresses: [AddressStatus { protocol, ip_address }] }]
    });
    crate::raw(&ContainerStatus { container_id, executor_pid, network_infos })
}
