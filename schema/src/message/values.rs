//! The messages of a direct client's session, and of the agents' stores of values.

use crate::LeaseId;
use crate::pack::table;

table! {
    /// Opens a session, once the client has had a lease. The agent answers with [`Received`] if it can be resumed.
    OpenSession, OpenSessionArgs {
        /// The token with which the client may dial again, if its connection breaks. Empty if it never will.
        resume_secret: String,
        /// The token for the session's part of the agent's store, which is emptied when the session ends.
        store_secret: String,
    }
}

table! {
    /// Either side of a session has had this many frames, other than these. It is the first message after a resumption.
    Received, ReceivedArgs {
        frames: u64,
        /// The client is leaving, and will not resume.
        is_last: bool,
    }
}

table! {
    /// A client has no more use for the values of these keys.
    FreeValues, FreeValuesArgs {
        keys: Vec<u64>,
    }
}

table! {
    /// Asks a store for values. Answered by [`ValueFiles`].
    ReadValues, ReadValuesArgs {
        keys: Vec<u64>,
    }
}

table! {
    /// Asks a store, on its Unix socket, for files to write values into. Answered by [`ValueFiles`].
    CreateValues, CreateValuesArgs {
        keys: Vec<u64>,
        sizes: Vec<u64>,
    }
}

table! {
    /// The values that this connection has created are written, or never will be.
    SealValues, SealValuesArgs {
        is_abandoned: bool,
    }
}

table! {
    /// One value in [`ValueFiles`].
    #[derive(Copy)]
    ValueFile, ValueFileArgs {
        /// 0 if the value is absent, or for [`CreateValues`], if it is there already.
        size: u64,
        is_in_memory: bool,
    }
}

table! {
    /// One for each key. On a Unix socket, each that has a size comes with a descriptor. Over TLS, their bytes follow.
    ValueFiles, ValueFilesArgs {
        files: Vec<ValueFile>,
        /// If the store could not do what was asked: why.
        failure: String,
    }
}

table! {
    /// Between a client and a call that makes calls, on the executor's second connection. The agent only passes it on.
    Nested, NestedArgs {
        lease: LeaseId,
        executor: u64,
        /// It is empty once that connection has closed.
        body: Vec<u8>,
    }
}
