//! State that a process saves for the program that it executes next, as an agent does when it reloads.
//!
//! Such state derives serde's traits, and is written as MessagePack with the names of its fields. So a later version can
//! add a field with `#[serde(default)]`, or drop one. A field that serde can't write by itself names an adapter, as in
//! `#[serde(with = "As::<Option<Monotonic>>")]`.

mod descriptors;

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
pub use serde_with::{As, Same, Seq};
use serde_with::{DeserializeAs, SerializeAs};

pub use self::descriptors::{Descriptor, DescriptorsToPass, begin_trial, close_unclaimed, inherit, is_trial};
use crate::shm::monotonic_ns;

/// The bytes of a state.
#[cfg(feature = "shards")]
pub fn encode(state: &impl Serialize) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let serializer = rmp_serde::Serializer::new(&mut bytes).with_struct_map();
    let mut serializer = serializer.with_bytes(rmp_serde::config::BytesMode::ForceIterables);
    state.serialize(&mut serializer).map_err(std::io::Error::other)?;
    Ok(bytes)
}

/// Reads what [`encode`] wrote, in this version or an earlier one.
#[cfg(feature = "shards")]
pub fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> std::io::Result<T> {
    rmp_serde::from_slice(bytes).map_err(std::io::Error::other)
}

/// Saves an [`Instant`] as nanoseconds of `CLOCK_MONOTONIC`, which an exec leaves running.
pub struct Monotonic;

/// One moment, on both clocks. Of a few tries, it takes the one that was interrupted least.
static ANCHOR: LazyLock<(Instant, i128)> = LazyLock::new(|| {
    let read = |_| (monotonic_ns(), Instant::now(), monotonic_ns());
    let (before, instant, _) = (0..3).map(read).min_by_key(|it| it.2 - it.0).expect("there are tries");
    (instant, before.into())
});

impl SerializeAs<Instant> for Monotonic {
    fn serialize_as<S: Serializer>(instant: &Instant, out: S) -> Result<S::Ok, S::Error> {
        let (anchor, anchor_ns) = *ANCHOR;
        let after = instant.saturating_duration_since(anchor).as_nanos() as i128;
        let before = anchor.saturating_duration_since(*instant).as_nanos() as i128;
        ((anchor_ns + after - before).clamp(i64::MIN.into(), i64::MAX.into()) as i64).serialize(out)
    }
}

impl<'de> DeserializeAs<'de, Instant> for Monotonic {
    fn deserialize_as<D: Deserializer<'de>>(input: D) -> Result<Instant, D::Error> {
        let (anchor, anchor_ns) = *ANCHOR;
        let offset = i128::from(i64::deserialize(input)?) - anchor_ns;
        let distance = Duration::from_nanos(offset.unsigned_abs() as u64);
        let instant = if offset < 0 { anchor.checked_sub(distance) } else { anchor.checked_add(distance) };
        instant.ok_or_else(|| serde::de::Error::custom("a time is out of range"))
    }
}

/// For a list that is emptied in every turn. It can't be saved with anything in it, so nothing is lost unnoticed.
pub struct Drained;

impl<T> SerializeAs<Vec<T>> for Drained {
    fn serialize_as<S: Serializer>(list: &Vec<T>, out: S) -> Result<S::Ok, S::Error> {
        if list.is_empty() {
            out.serialize_unit()
        } else {
            Err(serde::ser::Error::custom(format!("a {} is still pending", std::any::type_name::<T>())))
        }
    }
}

impl<'de, T> DeserializeAs<'de, Vec<T>> for Drained {
    fn deserialize_as<D: Deserializer<'de>>(input: D) -> Result<Vec<T>, D::Error> {
        <()>::deserialize(input).map(|()| Vec::new())
    }
}

#[cfg(test)]
#[cfg(feature = "shards")]
mod tests {
    use std::collections::{BTreeMap, VecDeque};

    use super::*;

    #[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
    struct Earlier {
        #[serde(with = "As::<Vec<Monotonic>>")]
        times: Vec<Instant>,
        frames: VecDeque<Vec<u8>>,
        flags: Vec<bool>,
        by_pair: BTreeMap<(u64, String), u8>,
        #[serde(with = "As::<Drained>")]
        effects: Vec<u8>,
    }

    #[test]
    fn a_state_comes_back_as_it_was_and_its_bytes_take_one_byte_each() {
        let (now, hour) = (Instant::now(), Duration::from_secs(3600));
        let state = Earlier {
            times: vec![now - hour, now, now + hour],
            frames: [vec![], vec![255; 10_000]].into(),
            flags: vec![true, false],
            by_pair: [((1, "a".into()), 2)].into(),
            effects: Vec::new(),
        };
        let bytes = encode(&state).unwrap();
        assert!(bytes.len() < 10_200);
        assert_eq!(decode::<Earlier>(&bytes).unwrap(), state);
        assert!(encode(&Earlier { effects: vec![1], ..state }).is_err());
    }

    #[test]
    fn a_later_version_may_add_and_drop_fields() {
        #[derive(Debug, PartialEq, Deserialize)]
        struct Later {
            #[serde(default)]
            added: u32,
            flags: Vec<bool>,
        }
        let bytes = encode(&Earlier { flags: vec![true], ..Earlier::default() }).unwrap();
        assert_eq!(decode::<Later>(&bytes).unwrap(), Later { added: 0, flags: vec![true] });
    }
}
