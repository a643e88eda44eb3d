//! What a token lets its bearer do.

use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

/// The cluster's tokens.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tokens {
    /// May do anything.
    pub admin: String,
    /// May only join agents.
    pub agent: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Admin,
    Agent,
}

impl Tokens {
    /// New, unguessable ones.
    pub fn generate() -> Self {
        Self { admin: kaon_runtime::tls::new_token(), agent: kaon_runtime::tls::new_token() }
    }

    /// What lets an agent know the tokens that may read its endpoints, and not use them.
    pub(crate) fn readers(&self) -> Vec<String> {
        vec![kaon_runtime::tls::fingerprint(&self.admin)]
    }

    pub(crate) fn role_of(&self, shown: &str) -> Option<Role> {
        let matches = |token: &str| !token.is_empty() && bool::from(token.as_bytes().ct_eq(shown.as_bytes()));
        [(&self.admin, Role::Admin), (&self.agent, Role::Agent)]
            .into_iter()
            .find_map(|(token, role)| matches(token).then_some(role))
    }
}
