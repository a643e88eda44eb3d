#!/usr/bin/env bash
# Lends a Slurm allocation to a kaon cluster: one agent on each node, with that node's share of it.
#
#   sbatch --nodes 4 --cpus-per-task 16 --mem 32G --time 2:00:00 slurm.sh agent.toml [AGENT FLAGS]
#
#SBATCH --job-name=kaon
#SBATCH --ntasks-per-node=1
set -euo pipefail

KAON_ACCESS=$(realpath --canonicalize-existing "${1:?name a copy of agent.toml that every node can read}")
shift
export KAON_ACCESS IDLE_TIMEOUT=${IDLE_TIMEOUT:-5m}

# Agents take no task in the allocation's last seconds, so that those that run can end.
LONGEST_TASK_SECONDS=${LONGEST_TASK_SECONDS:-300}
end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs "$SLURM_JOB_ID" --format %e)
if [[ $end =~ ^[0-9]+$ ]]; then
    lifetime=$((end - $(date +%s) - LONGEST_TASK_SECONDS))
    if ((lifetime <= 0)); then
        echo "error: the allocation ends within $LONGEST_TASK_SECONDS s; raise --time, or lower LONGEST_TASK_SECONDS" >&2
        exit 2
    fi
    set -- --lifetime "$lifetime" "$@"
fi

agent() {
    local mem_mib=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_ON_NODE))}
    ((mem_mib == 0)) || set -- --mem "${mem_mib}MiB" "$@"
    state=$(mktemp -d) || return
    trap 'rm -r "$state"' EXIT
    # With no cgroups of its own, every task stays in Slurm's.
    kaon agent --name "$SLURMD_NODENAME-$SLURM_JOB_ID" --label "slurm=$SLURM_JOB_ID" --cpus "$SLURM_CPUS_ON_NODE" \
        --isolation none --state-dir "$state" --idle-timeout "$IDLE_TIMEOUT" "$@"
}

# An agent that leaves must not end the others.
srun --ntasks "$SLURM_JOB_NUM_NODES" --ntasks-per-node 1 --whole --wait 0 --kill-on-bad-exit=0 \
    bash -c "$(declare -f agent)"'; agent "$@"' - "$@"
