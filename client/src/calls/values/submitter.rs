//! Puts values into a pool, and makes calls and actors there.

use std::sync::Arc;
use std::time::Duration;

use kaon_schema::limits;
use kaon_values::wire::{CallTarget, NewCall, NewValue, PoolRequest};

use super::handles::{OwnBytes, ValueHandle};
use super::{Actor, CallOptions, PoolPort, Value};
use crate::CallError;

/// Puts values into a pool, and makes calls and actors there. A [`Pool`](crate::Pool) dereferences to one, and a call gets
/// one from its [`Executor`](crate::executor::Executor::submitter).
#[derive(Clone)]
pub struct Submitter {
    port: PoolPort,
    options: CallOptions,
}

impl Submitter {
    pub(crate) fn new(port: PoolPort) -> Self {
        Self { port, options: CallOptions::default() }
    }

    /// The same pool, with these options for the calls and actors that are made through it.
    pub fn options(&self, options: CallOptions) -> Self {
        Self { port: self.port.clone(), options }
    }

    /// Adds a value. It is stored once on each host that needs it.
    pub fn put(&self, bytes: impl AsRef<[u8]>) -> Result<Value, CallError> {
        self.put_parts(&[bytes.as_ref()])
    }

    /// As [`Self::put`], for the parts joined.
    pub fn put_parts(&self, parts: &[&[u8]]) -> Result<Value, CallError> {
        self.put_as(parts, false)
    }

    /// Makes a call that gets `input` and the `arguments`' bytes, once they have all ended. Gives its first value. If
    /// unfinished calls take much memory, it first waits for some of them.
    pub fn submit(&self, input: impl Into<Vec<u8>>, arguments: &[&Value]) -> Result<Value, CallError> {
        Ok(self.submit_many(input, arguments)?.remove(0))
    }

    /// As [`Self::submit`], and gives all the values that the options say it returns.
    pub fn submit_many(
        &self,
        input: impl Into<Vec<u8>>,
        arguments: &[&Value],
    ) -> Result<Vec<Value>, CallError> {
        self.wait_for_room(Duration::MAX);
        self.start_call(input.into(), arguments, &self.options)
    }

    /// Starts an actor. Its executor's first call gets `input` and the `arguments`, and sets up its state.
    pub fn actor(&self, input: impl Into<Vec<u8>>, arguments: &[&Value]) -> Result<Actor, CallError> {
        let call = new_call(&self.port, input.into(), arguments, &self.options, self.options.target())?;
        let index = self.port.add(1, |index| PoolRequest::StartActor(index, call, self.options.restarts))?;
        Ok(Actor(Value::new(self.port.clone(), index)))
    }

    /// Another handle to the actor of this [id](Actor::id).
    pub fn find_actor(&self, id: u64) -> Actor {
        self.port.tell(PoolRequest::Hold(id));
        Actor(Value::new(self.port.clone(), id))
    }
}

/// For a library that is built on this one, and that must not block for long.
impl Submitter {
    /// As [`Self::submit_many`] with these options, without waiting for room.
    #[inline]
    pub fn start_call(
        &self,
        input: Vec<u8>,
        arguments: &[&Value],
        options: &CallOptions,
    ) -> Result<Vec<Value>, CallError> {
        start_call(&self.port, input, arguments, options, options.target())
    }

    /// Waits while unfinished calls take too much memory. Returns whether there is room.
    #[inline]
    pub fn wait_for_room(&self, time: Duration) -> bool {
        match &self.port {
            PoolPort::Own(port) => port.wait_for_room(0, time),
            PoolPort::Nested(_) => true,
        }
    }

    /// As [`Self::put`], for an argument that the program passes as it is. Keep it until its call has ended. An equal one
    /// that is still kept is used again. Otherwise this waits while such arguments take too much memory, and gives none if
    /// the time is up first. With no time, it doesn't wait at all.
    pub fn put_argument(&self, bytes: &[u8], time: Option<Duration>) -> Result<Option<Value>, CallError> {
        if let Some(equal) = self.port.arguments().find(bytes) {
            return Ok(Some(equal));
        }
        match (&self.port, time) {
            (PoolPort::Own(port), Some(time)) if !port.wait_for_room(bytes.len() as u64, time) => Ok(None),
            _ => self.put_as(&[bytes], true).map(Some),
        }
    }

    /// In a call: has [`Self::next_ended`] report this value. The call counts as waiting until the value has ended.
    pub fn watch(&self, value: &Value) {
        if let PoolPort::Nested(port) = &self.port {
            port.watch(value.index());
        }
    }

    /// In a call: blocks until watched values have ended, and gives their indexes. It gives none once the pool is over.
    pub fn next_ended(&self) -> Vec<u64> {
        match &self.port {
            PoolPort::Nested(port) => port.next_ended(),
            PoolPort::Own(_) => Vec::new(),
        }
    }

    fn put_as(&self, parts: &[&[u8]], is_argument: bool) -> Result<Value, CallError> {
        let size = parts.iter().map(|part| part.len()).sum();
        if size > limits::PAYLOAD_BYTES {
            return Err(CallError::TooLarge(size));
        }
        if size <= limits::INLINE_BYTES {
            let index =
                self.port.add(1, |index| PoolRequest::Put(index, NewValue::Inline(parts.concat())))?;
            return Ok(Value::new(self.port.clone(), index));
        }
        let (index, bytes) = self.port.put_large(parts)?;
        let own = Some(OwnBytes { bytes: bytes.clone(), is_argument });
        let handle = Arc::new(ValueHandle { port: self.port.clone(), index, own });
        if is_argument {
            self.port.arguments().add(&bytes, Arc::downgrade(&handle));
        }
        Ok(Value(handle))
    }
}

#[inline]
pub(super) fn start_call(
    port: &PoolPort,
    input: Vec<u8>,
    arguments: &[&Value],
    options: &CallOptions,
    target: CallTarget,
) -> Result<Vec<Value>, CallError> {
    let call = new_call(port, input, arguments, options, target)?;
    let first = port.add(options.returns, |index| PoolRequest::Call(index, call))?;
    Ok((first..first + u64::from(options.returns)).map(|index| Value::new(port.clone(), index)).collect())
}

#[inline]
fn new_call(
    port: &PoolPort,
    input: Vec<u8>,
    arguments: &[&Value],
    options: &CallOptions,
    target: CallTarget,
) -> Result<NewCall, CallError> {
    if input.len() > limits::PAYLOAD_BYTES {
        return Err(CallError::TooLarge(input.len()));
    }
    if !arguments.iter().all(|argument| argument.0.port.is_same(port)) {
        return Err(CallError::ValueLost("it is another pool's; pass its bytes instead".into()));
    }
    let CallOptions { returns, may_recompute, context, .. } = *options;
    let arguments = arguments.iter().map(|argument| argument.index()).collect();
    Ok(NewCall { input, arguments, returns, target, may_recompute, context })
}
