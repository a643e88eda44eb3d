//! The named resources that an agent offers: those that are only counted, and those whose items have names.

use std::collections::BTreeSet;
use std::path::Path;
use std::str::FromStr;

use kaon_schema::{Kind, Named};
use serde::{Deserialize, Serialize};

use super::nvidia;

const GPU: &str = "gpu";
const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
/// Those that list GPUs. The numbers in the first two count among the GPUs that the third leaves.
const GPU_LISTS: [&str; 3] = [CUDA, HIP, "ROCR_VISIBLE_DEVICES"];
const GPU_ORDER: &str = "CUDA_DEVICE_ORDER";
pub(super) const MAX_ITEMS: usize = 256;
const ITEM_BYTES: usize = 128;

/// One `--resource` of an agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResourceOffer {
    kind: Kind,
    count: u32,
    items: Option<Vec<String>>,
}

impl ResourceOffer {
    fn of_items(kind: Kind, items: Vec<String>) -> Result<Self, &'static str> {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_-./:".contains(letter);
        let is_item = |item: &String| (1..=ITEM_BYTES).contains(&item.len()) && item.chars().all(is_allowed);
        if items.len() > MAX_ITEMS || !items.iter().all(is_item) {
            return Err("give up to 256 items, each of up to 128 letters, digits and the signs _-./:");
        }
        if BTreeSet::from_iter(&items).len() < items.len() {
            return Err("give each item once");
        }
        Ok(Self { kind, count: items.len() as u32, items: Some(items) })
    }
}

/// A number alone is a count, but for GPUs, which always have names.
impl FromStr for ResourceOffer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, value) = text.split_once('=').ok_or("write a number as seats=4, and items as gpu=0,1")?;
        let (kind, value): (Kind, _) = (name.trim().parse()?, value.trim());
        if value == "none" {
            return Self::of_items(kind, Vec::new());
        }
        if kind.name() == GPU || value.parse::<f64>().is_err() {
            let items = value.strip_suffix(',').unwrap_or(value).split(',');
            return Self::of_items(kind, items.map(|item| item.trim().into()).collect());
        }
        let count = value.parse().ok().filter(|count| (1..=Named::MOST).contains(count));
        let count =
            count.ok_or("give a whole number from 1 to 1000000, or end a single item with a comma")?;
        Ok(Self { kind, count, items: None })
    }
}

/// The devices of one resource, which the manual calls its items.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceList {
    /// The name of the resource, such as `gpu`.
    pub kind: String,
    /// The name of each device.
    pub names: Vec<String>,
    /// The variables that tell a task which are its own.
    pub variables: Vec<String>,
    /// The agent's own variables that give the names their meaning.
    pub inherited: Vec<(String, String)>,
    /// Whether the agent serves only the caller that started it. A task that asks for none then sees what that does.
    pub is_callers: bool,
}

impl DeviceList {
    /// Whether the resource is `gpu`.
    pub fn are_gpus(&self) -> bool {
        self.kind == GPU
    }
}

/// All of an agent's named resources.
pub struct Inventory {
    /// What the master is told.
    pub named: Named,
    /// Those that tasks are told of by name.
    pub items: Vec<DeviceList>,
}

impl Inventory {
    /// Adds the host's GPUs, unless an offer names GPUs. The error says what to do.
    pub fn with_detected(mut offers: Vec<ResourceOffer>) -> Result<Self, &'static str> {
        let (gpu, mut visible) = (GPU.parse()?, VisibleGpus::of_process());
        let on_host = nvidia::count_at_boot(Path::new("/"));
        if offers.iter().any(|offer| offer.kind == gpu) {
            visible.variables = vec![CUDA.into()];
            visible.inherited.retain(|(name, _)| name != HIP);
        } else if let Some(names) = visible.names.take().or(on_host.map(numbers)) {
            let bad = "CUDA_VISIBLE_DEVICES, HIP_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES is no list of distinct GPUs; correct or unset it";
            offers.push(ResourceOffer::of_items(gpu, names).map_err(|_| bad)?);
        }
        Self::new(offers, &visible, false)
    }

    /// The GPUs that the caller of an embedded cluster sees. As to CUDA, a list with a fault has none.
    pub fn of_caller() -> Result<Self, &'static str> {
        let (gpu, mut visible) = (GPU.parse()?, VisibleGpus::of_process());
        let names = visible.names.take().or_else(|| nvidia::count(Path::new("/")).map(numbers));
        let offer = names.map(|names| {
            ResourceOffer::of_items(gpu, names).or_else(|_| ResourceOffer::of_items(gpu, Vec::new()))
        });
        Self::new(Vec::from_iter(offer.transpose()?), &visible, true)
    }

    fn new(
        offers: Vec<ResourceOffer>,
        visible: &VisibleGpus,
        is_callers: bool,
    ) -> Result<Self, &'static str> {
        let named = Named::new(offers.iter().map(|offer| (offer.kind, offer.count)))?;
        let items = |offer: ResourceOffer| {
            let kind = offer.kind.name().to_owned();
            let (variables, inherited) = match &*kind {
                GPU => (visible.variables.clone(), visible.inherited.clone()),
                _ => (vec![format!("KAON_RESOURCE_{}", kind.to_uppercase())], Vec::new()),
            };
            Some(DeviceList { kind, names: offer.items?, variables, inherited, is_callers })
        };
        Ok(Self { named, items: offers.into_iter().filter_map(items).collect() })
    }
}

/// What a process's variables say of GPUs.
struct VisibleGpus {
    /// Absent if they say nothing. An empty list is for GPUs that are hidden from it, and so have to be from its tasks.
    names: Option<Vec<String>>,
    /// As in [`DeviceList`].
    variables: Vec<String>,
    inherited: Vec<(String, String)>,
}

impl VisibleGpus {
    fn of_process() -> Self {
        Self::read(|name| std::env::var(name).ok())
    }

    fn read(value_of: impl Fn(&str) -> Option<String>) -> Self {
        let entry = |name: &str| Some((name.to_owned(), value_of(name)?));
        let inherited = Vec::from_iter(GPU_LISTS.into_iter().chain([GPU_ORDER]).filter_map(entry));
        // HIP reads CUDA's variable only if it lacks its own.
        let Some((variable, list)) = [HIP].into_iter().chain(GPU_LISTS).find_map(entry) else {
            return Self { names: None, variables: vec![CUDA.into()], inherited };
        };
        let also_cuda = (variable == HIP && value_of(CUDA).is_some()).then(|| CUDA.to_owned());
        // A runtime ignores an entry that names no GPU, such as -1, and all that follows it.
        let is_gpu =
            |it: &&str| it.parse::<u32>().is_ok() || it.starts_with("GPU-") || it.starts_with("MIG-");
        let names = list.split(',').map(str::trim).take_while(is_gpu).map(String::from).collect();
        Self { names: Some(names), variables: [variable].into_iter().chain(also_cuda).collect(), inherited }
    }
}

fn numbers(count: usize) -> Vec<String> {
    (0..count).map(|number| number.to_string()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_alone_is_a_count_but_for_gpus() {
        let read =
            |text: &str| text.parse::<ResourceOffer>().map(|it| (it.count, it.items.map(|it| it.join(" "))));
        assert_eq!(read("seats=4"), Ok((4, None)));
        assert_eq!(read("gpu=4"), Ok((1, Some("4".into()))));
        assert_eq!(read("fpga=4,"), Ok((1, Some("4".into()))));
        assert_eq!(read("disk=/mnt/a, /mnt/b"), Ok((2, Some("/mnt/a /mnt/b".into()))));
        for bad in ["gpu", "gpu=", "gpu=0,0", "gpu=0,,1", "seats=0", "seats=1.5", "seats=-1", "cpus=2"] {
            assert!(read(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn gpus_are_those_of_the_innermost_list() {
        let found = |entries: &[(&str, &str)]| {
            let visible = VisibleGpus::read(|name| Some(entries.iter().find(|it| it.0 == name)?.1.into()));
            visible.names.map(|names| format!("{}={}", visible.variables.join("="), names.join(" ")))
        };
        let rocr = (GPU_LISTS[2], "2,3");
        assert_eq!(found(&[(GPU_ORDER, "PCI_BUS_ID")]), None);
        assert_eq!(found(&[(CUDA, "3,GPU-8932f937,-1,0")]).unwrap(), "CUDA_VISIBLE_DEVICES=3 GPU-8932f937");
        assert_eq!(found(&[(CUDA, "")]).unwrap(), "CUDA_VISIBLE_DEVICES=");
        assert_eq!(found(&[rocr]).unwrap(), "ROCR_VISIBLE_DEVICES=2 3");
        assert_eq!(
            found(&[rocr, (HIP, "1"), (CUDA, "1")]).unwrap(),
            "HIP_VISIBLE_DEVICES=CUDA_VISIBLE_DEVICES=1"
        );
    }
}
