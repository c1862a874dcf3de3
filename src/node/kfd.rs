//! AMD GPUs as their compute driver lists them. A KFD node is a partition, and a card may have eight.

use std::collections::{BTreeMap, BTreeSet};

use super::root::numbered;
use super::{Card, PciAddress, Root};

const PLACES: [&str; 2] = ["sys/class/kfd/kfd/topology/nodes", "sys/devices/virtual/kfd/kfd/topology/nodes"];
const XGMI: u64 = 11;
/// From gfx908 on. A processor's own graphics has a version outside these.
const INSTINCT: [u64; 6] = [90_008, 90_010, 90_400, 90_401, 90_402, 90_500];

impl Root {
    fn properties(&self, folder: &str) -> BTreeMap<String, u64> {
        let text = self.text(format!("{folder}/properties")).unwrap_or_default();
        let pairs = text.lines().filter_map(|line| line.split_once(' '));
        pairs.filter_map(|(name, value)| Some((name.to_owned(), value.trim().parse().ok()?))).collect()
    }

    /// Adds what KFD knows to `cards`, and the GPUs that only it has.
    pub(super) fn add_kfd_gpus(&self, cards: &mut Vec<Card>) {
        let Some((place, names)) = PLACES.iter().find_map(|place| Some((place, self.try_list(place)?))) else { return };
        let partition = |node: u32| {
            let properties = self.properties(&format!("{place}/{node}"));
            let get = |name: &str| properties.get(name).copied().unwrap_or(0);
            // The function numbers the partitions.
            let pci = PciAddress::from_location(get("domain") as u32, get("location_id") as u32).card();
            (get("simd_count") > 0 && INSTINCT.contains(&get("gfx_target_version")))
                .then(|| (u64::from(node), (pci, get("device_id"), get("unique_id"))))
        };
        let partitions: BTreeMap<_, _> = numbered(names, "").into_iter().filter_map(partition).collect();

        for (pci, (device, unique)) in
            BTreeMap::from_iter(partitions.values().map(|&(pci, device, unique)| (pci, (device, unique))))
        {
            let own: Vec<u64> = partitions.iter().filter(|(_, card)| card.0 == pci).map(|(&node, _)| node).collect();
            let links = own.iter().flat_map(|node| {
                let folder = format!("{place}/{node}/io_links");
                self.list(&folder).into_iter().map(move |link| self.properties(&format!("{folder}/{link}")))
            });
            let peers = links.filter(|link| link.get("type") == Some(&XGMI));
            let peers: BTreeSet<_> = peers.filter_map(|link| Some(partitions.get(link.get("node_to")?)?.0)).collect();

            let card = match cards.iter().position(|card| card.pci == Some(pci)) {
                Some(index) => &mut cards[index],
                None => cards.push_mut(Card {
                    name: pci.to_string(),
                    pci: Some(pci),
                    vendor: Some("amd".into()),
                    id: Some(format!("1002:{device:04x}")),
                    ..Card::default()
                }),
            };
            card.partitions = Some(own.len() as u32);
            card.peer_links = Some(peers.iter().filter(|&&peer| peer != pci).count() as u32);
            card.uuid = card.uuid.take().or((unique != 0).then(|| format!("{unique:x}")));
        }
    }
}
