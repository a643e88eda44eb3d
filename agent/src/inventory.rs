//! The named resources that an agent offers: those that are only counted, and those whose items have names.

use std::collections::BTreeSet;
use std::path::Path;
use std::str::FromStr;

use kaon_schema::{Kind, Named};
use serde::{Deserialize, Serialize};

const GPU: &str = "gpu";
const GPU_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";
/// A task holds a descriptor for each of its items.
const MOST_ITEMS: usize = 256;
const ITEM_BYTES: usize = 128;

/// One `--resource` of an agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    kind: Kind,
    count: u32,
    items: Option<Vec<String>>,
}

impl Offer {
    fn of_items(kind: Kind, items: Vec<String>) -> Result<Self, &'static str> {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_-./:".contains(letter);
        let is_item = |item: &String| (1..=ITEM_BYTES).contains(&item.len()) && item.chars().all(is_allowed);
        if items.len() > MOST_ITEMS || !items.iter().all(is_item) {
            return Err("give up to 256 items, each of up to 128 letters, digits and the signs _-./:");
        }
        if BTreeSet::from_iter(&items).len() < items.len() {
            return Err("give each item once");
        }
        Ok(Self { kind, count: items.len() as u32, items: Some(items) })
    }
}

/// A number alone is a count, but for GPUs, which always have names.
impl FromStr for Offer {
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

/// The items of one resource.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Items {
    pub(crate) kind: String,
    pub(crate) names: Vec<String>,
}

impl Items {
    /// The variable that tells a task which are its own.
    pub(crate) fn variable(&self) -> String {
        if self.are_gpus() {
            GPU_VARIABLE.into()
        } else {
            format!("KAON_RESOURCE_{}", self.kind.to_uppercase())
        }
    }

    pub(crate) fn are_gpus(&self) -> bool {
        self.kind == GPU
    }
}

/// All of an agent's named resources.
pub struct Inventory {
    /// What the master is told.
    pub named: Named,
    /// Those that tasks are told of by name.
    pub items: Vec<Items>,
}

impl Inventory {
    /// Adds the host's GPUs, unless the offers have any word on them. The error is the cure.
    pub fn with_detected(mut offers: Vec<Offer>) -> Result<Self, &'static str> {
        let gpu = GPU.parse()?;
        if offers.iter().all(|offer| offer.kind != gpu) {
            let found = detect_gpus(std::env::var(GPU_VARIABLE).ok().as_deref(), Path::new("/dev"));
            let offer = found.map(|names| Offer::of_items(gpu, names)).transpose();
            offers.extend(
                offer.map_err(|_| "CUDA_VISIBLE_DEVICES is no list of distinct GPUs; correct or unset it")?,
            );
        }
        let named = Named::new(offers.iter().map(|offer| (offer.kind, offer.count)))?;
        let items = |offer: Offer| Some(Items { kind: offer.kind.name().into(), names: offer.items? });
        Ok(Self { named, items: offers.into_iter().filter_map(items).collect() })
    }
}

/// As CUDA names them. An empty list is for GPUs that are hidden from the agent, and so have to be from its tasks.
fn detect_gpus(visible: Option<&str>, devices: &Path) -> Option<Vec<String>> {
    if let Some(visible) = visible {
        // CUDA ignores an entry that names no GPU, such as -1, and all that follows it.
        let is_gpu =
            |it: &&str| it.parse::<u32>().is_ok() || it.starts_with("GPU-") || it.starts_with("MIG-");
        return Some(visible.split(',').map(str::trim).take_while(is_gpu).map(String::from).collect());
    }
    // CUDA counts from 0 the devices that there are, whatever their own numbers.
    let entries = devices.join("nvidiactl").exists().then(|| devices.read_dir().ok())??.flatten();
    let numbered =
        entries.filter_map(|it| it.file_name().to_str()?.strip_prefix("nvidia")?.parse::<u32>().ok());
    Some((0..numbered.count()).map(|number| number.to_string()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_alone_is_a_count_but_for_gpus() {
        let read = |text: &str| text.parse::<Offer>().map(|it| (it.count, it.items.map(|it| it.join(" "))));
        assert_eq!(read("seats=4"), Ok((4, None)));
        assert_eq!(read("gpu=4"), Ok((1, Some("4".into()))));
        assert_eq!(read("fpga=4,"), Ok((1, Some("4".into()))));
        assert_eq!(read("disk=/mnt/a, /mnt/b"), Ok((2, Some("/mnt/a /mnt/b".into()))));
        for bad in ["gpu", "gpu=", "gpu=0,0", "gpu=0,,1", "seats=0", "seats=1.5", "seats=-1", "cpus=2"] {
            assert!(read(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn gpus_are_the_visible_ones_or_else_the_device_nodes() {
        let dir = tempfile::tempdir().unwrap();
        let found = |visible| detect_gpus(visible, dir.path()).map(|names| names.join(" "));
        assert_eq!(found(None), None);
        for name in ["nvidiactl", "nvidia2", "nvidia5", "nvidia-uvm"] {
            std::fs::write(dir.path().join(name), "").unwrap();
        }
        assert_eq!(found(None).unwrap(), "0 1");
        assert_eq!(found(Some("3,GPU-8932f937,-1,0")).unwrap(), "3 GPU-8932f937");
        assert_eq!(found(Some("")).unwrap(), "");
    }
}
