//! Finds the NICs, and describes them to NCCL, which gives each GPU the nearest by their places in the PCI tree.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use crate::abi::{DMA_BUF, GPU_MEMORY, HOST_MEMORY, MOST_GROUPED, Properties};
use crate::endpoint::Endpoint;
use crate::fabric::{Domain, Offer, Purpose};
use crate::port::{Port, Terms};
use crate::{Cause, Result, log};

/// In order of preference. FI_PROVIDER can name any other.
const PROVIDERS: [&str; 3] = ["efa", "verbs;ofi_rxm", "tcp"];
const EAGER_BYTES: usize = 8192;
const TIMEOUT_SECONDS: u32 = 4;
/// One message must take far less than the timeout, since heartbeats wait behind it.
const MOST_BYTES: usize = 1 << 30;
/// Two keep one receiver busy. They spin while they send, so each needs CPUs to spare.
const PORTERS: usize = 2;
const MOST_PORTERS: usize = 8;
const CPUS_FOR_PORTERS: usize = 8;
const UNKNOWN_MEGABITS: i32 = 10_000;

pub struct Nic {
    name: CString,
    pci_path: Option<CString>,
    facts: Properties,
    pub port: Mutex<Port>,
}

static NICS: OnceLock<Result<Vec<Nic>>> = OnceLock::new();

/// None before [`discover`].
pub fn all() -> &'static [Nic] {
    NICS.get().and_then(|nics| nics.as_deref().ok()).unwrap_or_default()
}

pub fn discover() -> Result<()> {
    NICS.get_or_init(find).as_ref().map(drop).map_err(Clone::clone)
}

fn setting<T: std::str::FromStr>(name: &str, default: T) -> Result<T> {
    let Ok(text) = std::env::var(name) else { return Ok(default) };
    text.parse().map_err(|_| Cause::Argument.error(format!("{name} is {text:?}, and must be a whole number")))
}

/// The first offer for each NIC of `provider`.
fn offers_of(provider: &str, offers: Vec<Offer>) -> Vec<Offer> {
    let mut offers: Vec<Offer> = offers.into_iter().filter(|offer| offer.provider == provider).collect();
    offers.retain(|offer| !offer.name.ends_with("-xrc"));
    let leaves_node = |offer: &Offer| offer.name != "lo" && !offer.name.starts_with("docker");
    if offers.iter().any(leaves_node) {
        offers.retain(leaves_node);
    }
    offers.sort_by_key(|offer| (offer.name.clone(), offer.is_ipv6));
    offers.dedup_by_key(|offer| offer.name.clone());
    offers
}

/// Where a NIC lies in the PCI tree under `sys`.
pub fn pci_path(sys: &Path, name: &str, pci: Option<&str>) -> Option<PathBuf> {
    let name = name.trim_end_matches("-rdm");
    let by_class = ["infiniband", "net"].map(|class| sys.join(format!("class/{class}/{name}/device")));
    let mut places = pci.map(|pci| sys.join("bus/pci/devices").join(pci)).into_iter().chain(by_class);
    let device = places.find_map(|place| place.canonicalize().ok())?;
    // A virtio NIC lies below its PCI function.
    let is_function =
        |path: &&Path| path.file_name().is_some_and(|name| name.to_string_lossy().matches(':').count() == 2);
    device.ancestors().find(is_function).map(Path::to_owned)
}

fn find() -> Result<Vec<Nic>> {
    let offers = Offer::all(Purpose::Nccl, false);
    let preferred = PROVIDERS.into_iter().find(|&name| offers.iter().any(|offer| offer.provider == name));
    let named = offers.first().filter(|_| std::env::var_os("FI_PROVIDER").is_some()).map(|offer| &offer.provider[..]);
    let none = || Cause::System.error("libfabric offers no efa, verbs or tcp endpoint; see FI_PROVIDER and fi_info");
    let provider = preferred.or(named).ok_or_else(none)?.to_owned();

    let works = |offer: &Offer| Domain::open(offer).and_then(|domain| Endpoint::<()>::open(&domain, offer)).is_ok();
    let mut direct = offers_of(&provider, Offer::all(Purpose::Nccl, true));
    let best = |plain: Offer| match direct.iter().position(|offer| offer.name == plain.name && works(offer)) {
        Some(index) => direct.swap_remove(index),
        None => plain,
    };
    let has_cpus = std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() >= CPUS_FOR_PORTERS);
    let porters = setting("QUALIFY_OFI_SEND_THREADS", if has_cpus { PORTERS } else { 0 })?.min(MOST_PORTERS);
    let terms = Terms {
        porters: if provider == "tcp" { porters } else { 0 },
        eager_bytes: setting("QUALIFY_OFI_EAGER_BYTES", EAGER_BYTES)?.min(EAGER_BYTES),
        timeout: Duration::from_secs(setting("QUALIFY_OFI_TIMEOUT_SECONDS", TIMEOUT_SECONDS)?.max(1).into()),
    };
    Ok(offers_of(&provider, offers)
        .into_iter()
        .map(best)
        .zip(0..)
        .map(|(offer, index)| Nic::new(offer, index, terms))
        .collect())
}

impl Nic {
    fn new(offer: Offer, index: u16, mut terms: Terms) -> Self {
        if !offer.keeps_early_messages {
            terms.eager_bytes = 0;
        }
        let path = pci_path("/sys".as_ref(), &offer.name, offer.pci.as_deref());
        let gpu_memory = if offer.has_gpu_memory { "is reached directly" } else { "is staged through the host" };
        let (name, provider, eager) = (&offer.name, &offer.provider, terms.eager_bytes);
        log::info(&format!("NIC {name} ({provider}): GPU memory {gpu_memory}; sends are eager up to {eager} bytes"));
        let megabits = (offer.bits_per_second / 1_000_000).try_into().ok().filter(|&megabits| megabits > 0);
        let facts = Properties {
            guid: index.into(),
            memory_kinds: HOST_MEMORY | if offer.has_gpu_memory { GPU_MEMORY | DMA_BUF } else { 0 },
            megabits: megabits.unwrap_or(UNKNOWN_MEGABITS),
            port: 1,
            most_connections: 1 << 16,
            most_grouped: MOST_GROUPED as i32,
            members: [1, index.into(), 0, 0, 0, 0, 0, 0, 0],
            most_bytes: [offer.most_bytes.min(MOST_BYTES); 2],
            most_in_request: 1,
            rail_and_plane: [-1; 2],
            ..Properties::default()
        };
        Self {
            name: CString::new(offer.name.clone()).unwrap_or_default(),
            pci_path: path.and_then(|path| CString::new(path.into_os_string().into_vec()).ok()),
            facts,
            port: Mutex::new(Port::new(offer, index, terms)),
        }
    }

    pub fn properties(&'static self) -> Properties {
        let pci_path = self.pci_path.as_ref().map_or(0, |path| path.as_ptr() as usize);
        Properties { name: self.name.as_ptr() as usize, pci_path, ..self.facts }
    }
}
