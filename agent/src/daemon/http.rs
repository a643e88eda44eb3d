//! The thread that answers an agent's HTTP requests.
//!
//! It isn't pinned, so a scrape neither holds up a shard nor waits for a shard's cpu. Each connection passes through the
//! primary shard on its way here, so an answer to `/health` shows that this shard is running.

use std::time::Instant;

use kaon_runtime::http::{HttpConnection, HttpListener, HttpRoutes};
use kaon_runtime::{ConnId, Io, LinkError, Mailbox, Sender, Shard, ShardThread};
use kaon_schema::Message;

use crate::mailbox::AgentEvent;

struct HttpShard(HttpRoutes);

/// The thread starts with the first connection.
pub(crate) fn open(
    listener: HttpListener,
    routes: HttpRoutes,
    mailbox: Mailbox<HttpConnection>,
    mut primary_shard: Sender<AgentEvent>,
) -> std::io::Result<()> {
    let mut unstarted = Some((mailbox, HttpShard(routes)));
    listener.spawn(move |connection| {
        if let Some((mailbox, server)) = unstarted.take()
            && let Err(error) =
                ShardThread::spawn("http".into(), None, mailbox, server).and_then(|it| it.started())
        {
            tracing::error!(%error, "can't serve HTTP");
        }
        primary_shard.send_blocking(AgentEvent::Http(connection));
    })
}

impl Shard for HttpShard {
    type Mail = HttpConnection;

    fn on_mail(&mut self, connection: HttpConnection, _: &mut Io) {
        connection.serve(self.0.clone());
    }

    fn on_message(&mut self, _: ConnId, message: Message, _: &[u8], _: &mut Io) -> Result<(), LinkError> {
        Err(LinkError::Unexpected(message.name()))
    }

    fn on_closed(&mut self, _: ConnId, _: &str, _: LinkError, _: &mut Io) {}

    fn end_turn(&mut self, _: &mut Io) -> Option<Instant> {
        None
    }
}
