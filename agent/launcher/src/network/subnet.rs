//! Ranges of IPv4 addresses, and handing out those of one.

use std::collections::BTreeSet;
use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The addresses that share a prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Subnet {
    pub base: Ipv4Addr,
    pub prefix: u8,
}

impl Subnet {
    pub const LOOPBACK: Self = Self { base: Ipv4Addr::new(127, 0, 0, 0), prefix: 8 };

    pub fn mask(self) -> u32 {
        u32::MAX.checked_shl(32u32.saturating_sub(self.prefix.into())).unwrap_or(0)
    }

    pub fn contains(self, address: Ipv4Addr) -> bool {
        address.to_bits() & self.mask() == self.base.to_bits()
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.contains(other.base) || other.contains(self.base)
    }

    /// The host's address in it.
    pub fn gateway(self) -> Ipv4Addr {
        self.nth(1)
    }

    fn nth(self, offset: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.base.to_bits() + offset)
    }
}

/// The addresses from which each bridge on a host takes a subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BridgeRange(Subnet);

impl BridgeRange {
    const SUBNET_PREFIX: u8 = 20;

    pub(super) fn subnets(self) -> impl Iterator<Item = Subnet> {
        let prefix = Self::SUBNET_PREFIX;
        (0..1 << (prefix - self.0.prefix))
            .map(move |n| Subnet { base: self.0.nth(n << (32 - prefix)), prefix })
    }
}

impl Default for BridgeRange {
    fn default() -> Self {
        Self(Subnet { base: Ipv4Addr::new(172, 28, 0, 0), prefix: 14 })
    }
}

impl FromStr for BridgeRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(base, prefix): (&str, &str)| {
            Some(Subnet { base: base.parse().ok()?, prefix: prefix.parse().ok()? })
        };
        // A reload needs a second subnet.
        let is_sound = |it: &Subnet| {
            (8..Self::SUBNET_PREFIX).contains(&it.prefix)
                && it.contains(it.base)
                && matches!(it.base.octets()[0], 1..=126 | 128..=223)
        };
        let range = text.split_once('/').and_then(parse).filter(is_sound);
        range.map(Self).ok_or("give the first address of a private IPv4 range, and a prefix from /8 to /19, such as 10.200.0.0/16")
    }
}

impl fmt::Display for BridgeRange {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.0.base, self.0.prefix)
    }
}

/// Hands out addresses in turn, so that one is reused as late as possible.
pub(super) struct AddressPool {
    subnet: Subnet,
    taken: BTreeSet<Ipv4Addr>,
    next: u32,
}

impl AddressPool {
    pub fn new(subnet: Subnet) -> Self {
        Self { subnet, taken: BTreeSet::new(), next: 0 }
    }

    /// All addresses but the first, the gateway's and the last.
    pub fn capacity(&self) -> u32 {
        !self.subnet.mask() - 2
    }

    pub fn take(&mut self) -> Option<Ipv4Addr> {
        for _ in 0..self.capacity() {
            let address = self.subnet.nth(2 + self.next);
            self.next = (self.next + 1) % self.capacity();
            if self.taken.insert(address) {
                return Some(address);
            }
        }
        None
    }

    pub fn put_back(&mut self, address: Ipv4Addr) {
        self.taken.remove(&address);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_range_is_cut_into_subnets_that_dont_overlap() {
        let range: BridgeRange = "10.200.0.0/18".parse().unwrap();
        let subnets = Vec::from_iter(range.subnets());
        assert_eq!(Vec::from_iter(subnets.iter().map(|it| it.base.octets()[2])), [0, 16, 32, 48]);
        assert!(subnets[1].overlaps(range.0) && !subnets[1].overlaps(subnets[2]));
        assert_eq!(BridgeRange::default().to_string().parse(), Ok(BridgeRange::default()));
        for bad in [
            "",
            "10.0.0.0",
            "10.0.0.0/20",
            "10.0.0.0/0",
            "10.0.0.0/200",
            "10.0.0.1/16",
            "127.0.0.0/16",
            "fd00::/16",
        ] {
            assert!(bad.parse::<BridgeRange>().is_err(), "{bad}");
        }
    }

    proptest! {
        #[test]
        fn no_address_is_out_twice_and_none_is_lost(steps in prop::collection::vec(prop::option::weighted(0.3, 0..13usize), 0..200)) {
            let subnet = Subnet { base: Ipv4Addr::new(10, 0, 0, 16), prefix: 28 };
            let (mut pool, mut out) = (AddressPool::new(subnet), Vec::new());
            for step in steps {
                match step {
                    Some(at) if at < out.len() => pool.put_back(out.swap_remove(at)),
                    _ => match pool.take() {
                        Some(address) => {
                            prop_assert!((18..31).contains(&address.octets()[3]) && !out.contains(&address));
                            out.push(address);
                        }
                        None => prop_assert_eq!(out.len(), 13),
                    },
                }
            }
        }
    }
}
