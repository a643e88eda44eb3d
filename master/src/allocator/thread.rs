//! The allocator's thread. It has no sockets, so it simply blocks on its mailbox.

use std::sync::Arc;
use std::sync::mpsc::Receiver;

use kaon_dispatch::Request;
use kaon_runtime::Post;
use kaon_schema::message::{Freed, Installed};
use kaon_schema::{AgentId, ClaimId};
use rustc_hash::FxHashMap;

use super::{Allocator, Terms, Waiting};
use crate::ids::owner;
use crate::roster::Member;
use crate::shard;

/// What shards tell the allocator.
pub(crate) enum Mail {
    AgentJoined(Arc<Member>),
    /// Each shard that had a connection to it may say so, and why.
    AgentLost(AgentId, String),
    Freed(AgentId, Freed),
    ClaimOpened(ClaimId, Terms),
    Installed(AgentId, Installed),
    ClaimEmptied(ClaimId),
    ClaimClosed(ClaimId),
    Request(ClaimId, Request),
}

/// The most batches that are heard before the allocator acts.
const BATCHES_PER_PASS: usize = 256;

/// Runs until every shard has stopped.
pub(crate) fn run(epoch: u32, mailbox: &Receiver<Vec<Mail>>, mut shards: Post<shard::Mail>) {
    let mut allocator = Allocator::new(epoch);
    let (mut waiting, mut members) = (Waiting::None, FxHashMap::default());
    while let Ok(first) = mailbox.recv() {
        for mail in first.into_iter().chain(mailbox.try_iter().take(BATCHES_PER_PASS).flatten()) {
            match mail {
                // Membership reaches the shards from here, so each knows of an agent before any lease on it.
                Mail::AgentJoined(member) => {
                    allocator.on_agent_joined(member.id, member.incarnation, member.info.resources);
                    shards.broadcast(|| shard::Mail::AgentJoined(member.clone()));
                    members.insert(member.id, member);
                }
                Mail::AgentLost(agent, why) => {
                    let Some(member) = members.remove(&agent) else { continue };
                    tracing::warn!("agent {} is lost: {why}", member.info.name);
                    allocator.on_agent_lost(agent);
                    shards.broadcast(|| shard::Mail::AgentLost(agent));
                }
                Mail::Freed(agent, freed) => allocator.on_freed(agent, &freed),
                Mail::ClaimOpened(claim, terms) => allocator.on_claim_opened(claim, terms),
                Mail::Installed(agent, installed) => {
                    if let Some(claim) = allocator.claim_of(installed.lease, agent) {
                        let holder = shards.to(owner(claim.0, shards.shards()));
                        holder.push(shard::Mail::Installed(claim, agent, installed));
                    }
                }
                Mail::ClaimEmptied(claim) => allocator.on_claim_emptied(claim),
                Mail::ClaimClosed(claim) => allocator.on_claim_closed(claim),
                Mail::Request(claim, request) => allocator.on_request(claim, request),
            }
        }
        shards.flush_blocking();
        for (agent, resize) in allocator.allocate() {
            if resize.direct {
                shards.to(resize.holder).push(shard::Mail::Resized(resize.claim, resize.lease));
            }
            shards.to(owner(agent.0, shards.shards())).push(shard::Mail::Resize(agent, resize));
        }
        if std::mem::replace(&mut waiting, allocator.waiting()) != waiting {
            shards.broadcast(|| shard::Mail::Waiting(waiting));
        }
        shards.flush_blocking();
    }
}
