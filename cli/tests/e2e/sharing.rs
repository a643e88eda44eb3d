//! Weights, quotas, priorities and preemption, and `explain`.
