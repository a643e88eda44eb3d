//! Files sent to agents, and output written there.
