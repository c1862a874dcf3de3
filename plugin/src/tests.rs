//! What only the inside shows, over real providers on loopback. The check `net.plugin` tests it from the outside.

use std::time::{Duration, Instant};

use crate::fabric::{Memory, Offer, Purpose, Reach};
use crate::port::{Buffer, Id, Port, Terms};
use crate::{Result, nics, tuner};

const TICK: Duration = Duration::from_millis(50);
const BYTES: usize = 1 << 20;

/// Two ports with a connection from the first to the second, and memory at each end.
struct Pair {
    ports: [Port; 2],
    ends: [Id; 2],
    regions: [Id; 2],
    memory: [Vec<u8>; 2],
}

impl Pair {
    fn new(provider: &str) -> Self {
        Self::with_porters(provider, 0)
    }

    fn with_porters(provider: &str, porters: usize) -> Self {
        let port = |index| {
            let is_wanted = |offer: &Offer| offer.provider == provider && offer.name == "lo" && !offer.is_ipv6;
            let offer = Offer::all(Purpose::Nccl, false).into_iter().find(is_wanted).expect("the provider on loopback");
            Port::new(offer, index, Terms { eager_bytes: 8192, timeout: Duration::from_secs(4), porters })
        };
        let memory = [(0..BYTES).map(|index| (index % 251) as u8).collect(), vec![0; BYTES]];
        let mut pair = Self { ports: [0, 1].map(port), ends: [0; 2], regions: [0; 2], memory };
        pair.connect();
        pair
    }

    fn connect(&mut self) {
        let handle = self.ports[1].listen().unwrap();
        self.ends[0] = self.until(0, |port| port.connect(&handle)).unwrap();
        self.ends[1] = self.until(1, |port| port.accept(handle.listener)).unwrap();
        self.ports[1].close_listener(handle.listener).unwrap();
        self.regions = [0, 1].map(|side| {
            let place = [self.memory[side].as_mut_ptr() as usize, BYTES];
            self.ports[side].register_as(self.ends[side], place, Memory::Host, Reach::Readable).unwrap()
        });
    }

    /// Drives the other port meanwhile.
    fn until<T>(&mut self, side: usize, mut call: impl FnMut(&mut Port) -> Result<Option<T>>) -> Result<T> {
        let started = Instant::now();
        loop {
            assert!(started.elapsed() < Duration::from_secs(60), "it hangs");
            if let Some(value) = call(&mut self.ports[side])? {
                return Ok(value);
            }
            self.ports[1 - side].tick(Duration::ZERO);
        }
    }

    fn buffer(&self, side: usize, bytes: usize) -> Buffer {
        Buffer { start: self.memory[side].as_ptr() as usize, bytes, tag: 7, region: self.regions[side] }
    }

    fn send(&mut self, bytes: usize) -> Result<Vec<usize>> {
        let (end, buffer) = (self.ends[0], self.buffer(0, bytes));
        let request = self.until(0, |port| port.send(end, buffer))?;
        self.until(0, |port| port.test(request))
    }

    fn post(&mut self, bytes: usize) -> Id {
        let (end, buffer) = (self.ends[1], self.buffer(1, bytes));
        self.until(1, |port| port.receive(end, &[buffer])).unwrap()
    }

    fn arrival(&mut self, request: Id) -> Result<Vec<usize>> {
        self.until(1, |port| port.test(request))
    }
}

#[test]
fn a_small_message_goes_at_once_and_a_large_one_waits_for_its_receive() {
    // The second is the layer that verbs is used through.
    for provider in ["tcp", "tcp;ofi_rxm"] {
        let mut pair = Pair::new(provider);
        assert_eq!(pair.send(8192).unwrap(), [8192]);
        assert_eq!(pair.ports[0].send(pair.ends[0], pair.buffer(0, 8193)).unwrap(), None);
        let requests = [pair.post(BYTES), pair.post(BYTES)];
        pair.send(BYTES).unwrap();
        assert_eq!(requests.map(|request| pair.arrival(request).unwrap()), [[8192], [BYTES]]);
        assert!(pair.memory[0] == pair.memory[1]);
        let [sent, received] = [0, 1].map(|side| pair.ports[side].counters());
        assert_eq!((sent.sent_bytes, sent.eager_sends), (received.received_bytes, 1));
    }
}

#[test]
fn sends_made_by_threads_keep_their_order_and_outlive_their_sender() {
    let mut pair = Pair::with_porters("tcp", 2);
    let sizes = [BYTES, 200_000, 9000, 300_000, 5, BYTES - 1];
    let requests = sizes.map(|_| pair.post(BYTES));
    sizes.iter().for_each(|&bytes| _ = pair.send(bytes).unwrap());
    pair.ports[0].close(pair.ends[0]).unwrap();
    pair.ports[0].finalize();
    assert_eq!(requests.map(|request| pair.arrival(request).unwrap()[0]), sizes);
    assert!(pair.memory[0] == pair.memory[1]);
}

#[test]
fn a_thread_lets_go_of_memory_that_is_deregistered() {
    let mut pair = Pair::with_porters("tcp", 2);
    pair.post(BYTES);
    let (end, buffer) = (pair.ends[0], pair.buffer(0, BYTES));
    // The receiver is not driven from here on, so the thread never gets its connection.
    let request = pair.until(0, |port| port.send(end, buffer)).unwrap();
    pair.ports[0].deregister(pair.regions[0]).unwrap();
    assert!(pair.ports[0].test(request).unwrap_err().message.contains("cancelled"));
}

#[test]
fn a_message_outlives_its_sender_and_the_next_receive_fails() {
    let mut pair = Pair::new("tcp");
    pair.send(100).unwrap();
    pair.ports[0].close(pair.ends[0]).unwrap();
    let requests = [pair.post(100), pair.post(100)];
    assert_eq!(pair.arrival(requests[0]).unwrap(), [100]);
    let message = pair.arrival(requests[1]).unwrap_err().message;
    assert!(message.contains("127.0.0.1") && message.contains("closed the connection"), "{message}");
}

#[test]
fn messages_that_were_never_received_do_not_block_later_connections() {
    let mut pair = Pair::new("tcp");
    for round in 0..6 {
        (0..40).for_each(|_| _ = pair.send(1000).unwrap());
        [round % 2, 1 - round % 2].into_iter().for_each(|side| pair.ports[side].close(pair.ends[side]).unwrap());
        assert_eq!([0, 1].map(|side| pair.ports[side].counters().open_objects), [0, 0]);
        pair.connect();
    }
    let request = pair.post(BYTES);
    pair.send(BYTES).unwrap();
    assert_eq!(pair.arrival(request).unwrap(), [BYTES]);
}

#[test]
fn a_peer_that_stalls_is_given_up_and_one_that_only_idles_is_not() {
    let mut pair = Pair::new("tcp");
    let request = pair.post(BYTES);
    (0..400).for_each(|_| pair.ports.iter_mut().for_each(|port| port.tick(TICK)));
    assert_eq!(pair.ports[1].test(request).unwrap(), None);
    (0..90).for_each(|_| pair.ports[1].tick(TICK));
    assert!(pair.ports[1].test(request).unwrap_err().message.contains("has not answered for 4 s"));
}

#[test]
fn misuse_and_cancellation_end_in_errors() {
    let mut pair = Pair::new("tcp");
    assert!(pair.send(BYTES + 1).unwrap_err().message.contains("outside their registration"));
    let request = pair.post(10);
    pair.send(9000).unwrap();
    assert!(pair.arrival(request).unwrap_err().message.contains("Trunc"));

    let request = pair.post(BYTES);
    pair.ports[1].deregister(pair.regions[1]).unwrap();
    assert!(pair.arrival(request).unwrap_err().message.contains("Operation canceled"));
    assert!(pair.ports[1].register(pair.ends[1], [4096, 4096], Memory::Gpu).unwrap_err().message.contains("staged"));
    pair.ports[1].close(pair.ends[1]).unwrap();
    assert!(pair.ports[1].close(pair.ends[1]).is_err() && pair.ports[1].test(request).is_err());
}

#[test]
fn a_flush_reads_back_through_the_nic() {
    let mut pair = Pair::new("tcp");
    let (end, buffer) = (pair.ends[1], pair.buffer(1, 100));
    assert_eq!(pair.ports[1].flush(end, &[buffer]).unwrap(), None);
    let request = pair.ports[1].read_back(end, buffer).unwrap().unwrap();
    assert_eq!(pair.arrival(request).unwrap(), [0; 0]);
}

#[test]
fn a_nic_is_placed_at_its_pci_function() {
    let sys = std::env::temp_dir().canonicalize().unwrap().join(format!("ofi-sys-{}", std::process::id()));
    let function = sys.join("devices/pci0000:10/0000:10:01.0/0000:12:00.0");
    for (link, target) in [("class/infiniband/rdmap18s0", ""), ("class/net/eth0", "virtio1")] {
        [function.join(target), sys.join(link)].iter().for_each(|folder| std::fs::create_dir_all(folder).unwrap());
        std::os::unix::fs::symlink(function.join(target), sys.join(link).join("device")).unwrap();
    }
    let found = ["rdmap18s0-rdm", "eth0", "lo"].map(|name| nics::pci_path(&sys, name, None));
    std::fs::remove_dir_all(&sys).unwrap();
    assert_eq!(found, [Some(function.clone()), Some(function), None]);
}

#[test]
fn the_tuner_picks_a_ring_only_for_large_messages_and_only_if_it_is_allowed() {
    let tuned = |mut costs: [[f32; 3]; 2], bytes| {
        tuner::adjust(&mut costs, bytes);
        costs
    };
    assert_eq!(tuned([[5.0; 3]; 2], 1024), [[5.0, -1.0, 5.0]; 2]);
    assert_eq!(tuned([[5.0; 3]; 2], 1 << 30)[1], [5.0, -1.0, 0.0]);
    assert_eq!(tuned([[5.0; 3], [-1.0; 3]], 1 << 30)[1], [-1.0; 3]);
}
