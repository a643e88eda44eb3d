//! Real clients of Mesos and Marathon.
