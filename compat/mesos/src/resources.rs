//! Mesos's lists of resources, and their sums in kaon's units.

use std::borrow::Cow;
use std::fmt;
use std::ops::{AddAssign, SubAssign};

use kaon_schema::{Kind, MilliCpus, MilliItems, Named, Resources};
use rangemap::RangeSet;
use serde::de::IgnoredAny;
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use crate::json::{Given, integer, nullable, refuse_any};

const MIB: u64 = 1 << 20;

/// One entry of a list of resources.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Resource {
    name: String,
    #[serde(rename = "type", skip_deserializing)]
    kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    scalar: Option<ScalarValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ranges: Option<ValueRanges>,
    role: Option<String>,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    allocation_info: Option<Allocation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    revocable: Option<Empty>,
    #[serde(default, skip_serializing)]
    reservation: Given,
    #[serde(default, skip_serializing)]
    reservations: Given,
    #[serde(default, skip_serializing)]
    disk: Given,
    #[serde(skip_serializing)]
    shared: Option<IgnoredAny>,
}

#[derive(Debug, Serialize)]
pub struct Allocation {
    pub role: String,
}

#[derive(Debug, Serialize, Deserialize)]
struct Empty {}

#[derive(Debug, Serialize, Deserialize)]
struct ScalarValue {
    value: f64,
}

#[derive(Debug, Serialize, Deserialize)]
struct ValueRanges {
    #[serde(default, deserialize_with = "nullable")]
    range: Vec<ValueRange>,
}

#[derive(Debug, Serialize, Deserialize)]
struct ValueRange {
    #[serde(deserialize_with = "integer")]
    begin: u64,
    #[serde(deserialize_with = "integer")]
    end: u64,
}

/// The resources of an offer, a task or an executor. `firm` and `revocable` are leased from the allocator. The gateway
/// itself keeps count of disk and ports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Vec<Resource>", try_from = "Vec<Resource>")]
pub struct ResourceSet {
    pub firm: Resources,
    pub revocable: Resources,
    /// In thousandths of a MiB, as Mesos counts it.
    pub disk: u64,
    pub ports: RangeSet<u32>,
}

impl ResourceSet {
    pub fn of(list: &[Resource]) -> Result<Self, String> {
        let mut set = Self::default();
        for resource in list {
            set.add(resource).map_err(|why| format!("the resource {:.40}: {why}", resource.name))?;
        }
        let Self { firm, revocable, .. } = set;
        if firm - (firm - revocable) != Resources::NONE {
            return Err("a resource is either revocable or not, within one task or executor".into());
        }
        Ok(set)
    }

    /// Its part of the firm lease, and of the revocable one.
    pub fn leased(&self) -> [Resources; 2] {
        [self.firm, self.revocable]
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.firm.covers(other.firm)
            && self.revocable.covers(other.revocable)
            && self.disk >= other.disk
            && other.ports.iter().all(|range| self.ports.gaps(range).next().is_none())
    }

    /// The list for an offer. Firm resources come first, since some frameworks read only the first entry of each name.
    pub fn list(&self, role: Option<&str>) -> Vec<Resource> {
        let entry = |name: &str, kind, is_revocable: bool| Resource {
            name: name.into(),
            kind,
            role: Some("*".into()),
            allocation_info: role.map(|role| Allocation { role: role.into() }),
            revocable: is_revocable.then_some(Empty {}),
            ..Resource::default()
        };
        let scalars = |(resources, disk, is_revocable)| {
            let scalar = move |(name, value): (Cow<'_, str>, f64)| Resource {
                scalar: Some(ScalarValue { value }),
                ..entry(&name, "SCALAR", is_revocable)
            };
            scalars(resources, disk).filter(|it| it.1 > 0.0).map(scalar)
        };
        let range =
            |it: &std::ops::Range<u32>| ValueRange { begin: it.start.into(), end: (it.end - 1).into() };
        let ports = (!self.ports.is_empty()).then(|| Resource {
            ranges: Some(ValueRanges { range: self.ports.iter().map(range).collect() }),
            ..entry("ports", "RANGES", false)
        });
        scalars((self.firm, self.disk, false))
            .chain(ports)
            .chain(scalars((self.revocable, 0, true)))
            .collect()
    }

    /// The form for the monitoring pages, in which revocable resources are added to the firm ones.
    pub fn summary(&self) -> ResourceSummary<'_> {
        ResourceSummary(self)
    }

    fn add(&mut self, resource: &Resource) -> Result<(), String> {
        const UNRESERVED: &str = "use what was offered, with the role *";
        let Resource { name, scalar, ranges, role, revocable, .. } = resource;
        refuse_any([
            (Given(role.as_deref().is_some_and(|role| role != "*")), "reserved resources", UNRESERVED),
            (resource.reservation, "reservations", UNRESERVED),
            (resource.reservations, "reservations", UNRESERVED),
            (resource.disk, "persistent volumes and disk sources", "mount a host path in a container"),
            (Given(resource.shared.is_some()), "shared resources", "leave `shared` out"),
        ])?;
        if let ("ports", Some(ValueRanges { range })) = (&**name, ranges) {
            for &ValueRange { begin, end } in range {
                if begin > end || end > u16::MAX.into() {
                    return Err(format!("{begin}-{end} is no range of ports"));
                }
                self.ports.insert(begin as u32..end as u32 + 1);
            }
            return Ok(());
        }
        let value = scalar.as_ref().map(|it| it.value).filter(|value| (0.0..1e12).contains(value));
        let milli = (value.ok_or("it must be a SCALAR that is not negative; only ports are RANGES")? * 1e3)
            .round() as u64;
        let sum = if revocable.is_some() { &mut self.revocable } else { &mut self.firm };
        match &**name {
            _ if milli == 0 => {}
            "cpus" => *sum += Resources::new(MilliCpus(milli), 0),
            "mem" => {
                *sum += Resources::new(MilliCpus(0), (u128::from(milli) * u128::from(MIB) / 1000) as u64)
            }
            "disk" => self.disk = self.disk.saturating_add(milli),
            _ if !milli.is_multiple_of(1000) => return Err("it is counted in whole units".into()),
            other => {
                let kind: Kind = if other == "gpus" { "gpu" } else { other }.parse()?;
                let count = MilliItems(sum.named.get(kind).0.saturating_add(milli));
                sum.named = Named::new(sum.named.iter().filter(|it| it.0 != kind).chain([(kind, count)]))?;
            }
        }
        Ok(())
    }
}

/// Resources as one flat JSON object.
#[derive(Clone, Copy)]
pub struct ResourceSummary<'a>(&'a ResourceSet);

impl ResourceSummary<'_> {
    /// `cpus`, `mem`, `disk` and `gpus` are always among them.
    pub fn scalars(self) -> impl Iterator<Item = (Cow<'static, str>, f64)> {
        let all = self.0.firm + self.0.revocable;
        let lacks_gpus = all.named.iter().all(|(kind, _)| kind.name() != "gpu");
        scalars(all, self.0.disk).chain(lacks_gpus.then(|| ("gpus".into(), 0.0)))
    }
}

impl Serialize for ResourceSummary<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut map = out.serialize_map(None)?;
        self.scalars().try_for_each(|(name, value)| map.serialize_entry(&name, &value))?;
        if !self.0.ports.is_empty() {
            let ports = Vec::from_iter(self.0.ports.iter().map(|it| format!("{}-{}", it.start, it.end - 1)));
            map.serialize_entry("ports", &format_args!("[{}]", ports.join(", ")))?;
        }
        map.end()
    }
}

impl fmt::Display for ResourceSummary<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        crate::raw(self).fmt(out)
    }
}

fn scalars(resources: Resources, disk: u64) -> impl Iterator<Item = (Cow<'static, str>, f64)> {
    // A whole number of thousandths may have been rounded down to bytes.
    let mem = ((u128::from(resources.mem_bytes) * 1000 + 999) / u128::from(MIB)) as u64;
    let usual = [("cpus", resources.milli_cpus.0), ("mem", mem), ("disk", disk)];
    let name = |kind: Kind| if kind.name() == "gpu" { "gpus" } else { kind.name() }.to_owned();
    let named =
        Vec::from_iter(resources.named.iter().map(|(kind, count)| (name(kind).into(), count.0 as f64 / 1e3)));
    usual.into_iter().map(|(name, milli)| (name.into(), milli as f64 / 1e3)).chain(named)
}

impl AddAssign<&Self> for ResourceSet {
    fn add_assign(&mut self, other: &Self) {
        self.firm += other.firm;
        self.revocable += other.revocable;
        self.disk = self.disk.saturating_add(other.disk);
        self.ports.extend(other.ports.iter().cloned());
    }
}

impl SubAssign<&Self> for ResourceSet {
    fn sub_assign(&mut self, other: &Self) {
        self.firm -= other.firm;
        self.revocable -= other.revocable;
        self.disk = self.disk.saturating_sub(other.disk);
        for range in other.ports.iter() {
            self.ports.remove(range.clone());
        }
    }
}

impl From<ResourceSet> for Vec<Resource> {
    fn from(set: ResourceSet) -> Self {
        set.list(None)
    }
}

impl TryFrom<Vec<Resource>> for ResourceSet {
    type Error = String;

    fn try_from(list: Vec<Resource>) -> Result<Self, String> {
        let mut set = Self::default();
        for resource in &list {
            set.add(resource)?;
        }
        Ok(set)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn read(list: serde_json::Value) -> Result<ResourceSet, String> {
        ResourceSet::of(&serde_json::from_value::<Vec<Resource>>(list).map_err(|error| error.to_string())?)
    }

    #[test]
    fn a_list_is_read_as_mesos_reads_it() {
        let set = read(json!([
            {"name": "cpus", "type": "SCALAR", "scalar": {"value": 0.1}, "role": null},
            {"name": "cpus", "scalar": {"value": 0.2}, "reservations": []},
            {"name": "fpgas", "scalar": {"value": 0}},
            {"name": "gpus", "scalar": {"value": 2}, "novelty": 1},
            {"name": "ports", "ranges": {"range": [{"begin": "31000", "end": 31001}]}},
        ]));
        let summary = json!({"cpus": 0.3, "mem": 0.0, "disk": 0.0, "gpus": 2.0, "ports": "[31000-31001]"});
        assert_eq!(json!(set.unwrap().summary()), summary);
    }

    #[test]
    fn what_is_not_honoured_is_refused_by_name() {
        let cpus = json!({"name": "cpus", "scalar": {"value": 1}});
        for (resource, cause) in [
            (json!({"name": "cpus", "scalar": {"value": -1}}), "not negative"),
            (json!({"name": "gpus", "scalar": {"value": 0.5}}), "whole units"),
            (json!({"name": "mem", "scalar": {"value": 1}, "role": "web"}), "reserved"),
            (json!({"name": "disk", "scalar": {"value": 1}, "disk": {"persistence": {}}}), "persistent"),
            (json!({"name": "ports", "ranges": {"range": [{"begin": 2, "end": 1}]}}), "2-1"),
            (json!({"name": "cpus", "scalar": {"value": 1}, "revocable": {}}), "either revocable or not"),
        ] {
            assert!(read(json!([cpus, resource])).unwrap_err().contains(cause), "{cause}");
        }
    }

    proptest! {
        #[test]
        fn all_that_is_offered_can_be_asked_for_and_then_reads_back(cpus in 0..1u64 << 30, bytes in 0..1u64 << 48) {
            let offered = ResourceSet { firm: Resources::new(MilliCpus(cpus), bytes), disk: cpus, ..ResourceSet::default() };
            let asked = read(json!(offered)).unwrap();
            prop_assert!(offered.covers(&asked) && bytes - asked.firm.mem_bytes < 1100);
            prop_assert_eq!((asked.firm.milli_cpus.0, read(json!(asked)).unwrap()), (cpus, asked));
        }
    }
}
