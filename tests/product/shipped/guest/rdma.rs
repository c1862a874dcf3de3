//! RDMA through a real kernel, with soft RoCE for NICs.

use super::{Guest, report_shown, shown};
use crate::outcome::{items, value_of};
use crate::shipped::node::{Node, OF_LIBRARIES};

/// The script that makes ports rxe0 to rxe3, or as many as `PORTS` lists, each cabled to one switch.
const FABRIC: &str = r#"
for setting in all default; do echo 1 > /proc/sys/net/ipv4/conf/$setting/accept_local; echo 1 > /proc/sys/net/ipv4/conf/$setting/arp_ignore; done
/bin/ip link add switch up type bridge
for n in ${PORTS-0 1 2 3}; do
  /bin/ip link add nic$n up mtu 4200 type veth peer name cable$n mtu 4200; /bin/ip link set cable$n up master switch
  /bin/ip address add 10.0.0.1$n/24 dev nic$n; rdma link add rxe$n type rxe netdev nic$n
done
"#;

#[test]
#[ignore = "needs the image and QEMU"]
fn verbs_traffic_goes_through_real_ports_and_each_fault_is_named() {
    let script = r#"
        printf 'format = 1\nrequired_ports = ["rxe0", "rxe1", "rxe2", "rxe3"]\nsizes.time_scale = 0.001\nsizes.peer_kib = 16' > ports.toml
        check() { name=$1; shift; qualify --suite quick --only node.ports,net.rdma --out /tmp/$name "$@" 2>&1 | cat; cat /tmp/$name/*/report.json | show $name; }
        LD_LIBRARY_PATH=/stand-in qualify bench rdma --port rxe0 --kib 4 --duration 1ms --json | show GPU
        qualify bench rdma --port rxe0 --provider 'verbs;ofi_rxd' --kib 4 --duration 1ms --json | show RELAY
        printf '10.0.0.1[0-1]' > hosts; echo a token that is long enough > token
        for n in 0 1; do
          LD_LIBRARY_PATH=/stand-in unshare -u sh -c "hostname 10.0.0.1$n; qualify fabric --hosts hosts --token-file token --interface nic$n --uncabled rxe2,rxe3 \
            --profile ports.toml --pattern all-pairs,one-to-many --only net.fabric --gpus 1 --out /tmp/node$n" 2>&1 | cat &
        done
        wait; cat /tmp/node1/*/report.json | show FABRIC
        /bin/ip link set cable2 nomaster
        check CUT --profile ports.toml
        for n in 1 2 3; do /bin/ip link set cable$n down; done
        check DOWN --profile ports.toml --uncabled rxe2,rxe3 --plant-faults"#;
    let mut node = Node::new(1);
    node.set(serde_json::json!({ "memory_kib": 51_200 }));
    let console = Guest::with(node, &format!("{FABRIC}{script}"), "", "").boot("Power down");
    let report = |name| report_shown(&console, name);
    let port = |number: usize| format!("nic:rxe{number}/rxe{number}:1");

    let with_gpu = shown(&console, "GPU");
    for verb in ["write", "read", "send"] {
        let names = ["latency", "cpu_to_cpu", "cpu_to_gpu", "gpu_to_cpu", "gpu_to_gpu"]
            .map(|name| format!("loopback_{verb}_{name}"));
        assert!(names.iter().all(|name| value_of(&with_gpu, name) > 0.0), "{with_gpu}");
    }
    assert!(
        with_gpu.to_string().contains("did not cross the wire") && with_gpu.to_string().contains("through peermem"),
        "{with_gpu}"
    );

    // This is the path that EFA takes. No guest has an EFA, but this provider too is reliable over datagrams.
    let through_libfabric = shown(&console, "RELAY");
    for name in ["write", "read", "send"].map(|verb| format!("loopback_{verb}_cpu_to_cpu")) {
        assert!(value_of(&through_libfabric, &name) > 0.0, "{through_libfabric}");
    }
    assert!(through_libfabric.to_string().contains("ofi_rxd of the libfabric"), "{through_libfabric}");

    // Both nodes have the same ports here, so each rail is a loopback.
    let is_expected = |blame: &String| blame.starts_with("port-uncabled") || blame == "bus-unreadable node";
    assert!(report("FABRIC").blames().iter().all(is_expected), "{console}");
    assert_eq!(
        report("FABRIC").measured("net.fabric", "received_best"),
        ["rail:rxe0:1", "rail:rxe1:1"].map(String::from).into()
    );

    assert_eq!(report("FABRIC").value("net.fabric", "from_gpu_memory"), 1.0, "{console}");

    let cut = report("CUT");
    assert_eq!(cut.json["verdict"], "incomplete", "{console}");
    assert_eq!(cut.blames(), [format!("port-unreachable {}", port(2))], "{console}");
    assert_eq!(cut.measured("net.rdma", "loopback_send_cpu_to_cpu"), [0, 1, 2, 3].map(port).into());
    assert_eq!(cut.measured("net.rdma", "wire_read_cpu_to_cpu"), [0, 1, 3].map(port).into());

    let expected = [("nic-corrupts", 0), ("port-down", 1), ("port-uncabled", 2), ("port-uncabled", 3)];
    assert_eq!(report("DOWN").blames(), expected.map(|(code, number)| format!("{code} {}", port(number))), "{console}");
}

#[test]
#[ignore = "needs the image and QEMU"]
fn verbs_work_under_a_low_soft_limit_and_a_port_with_no_address_blames_no_nic() {
    let script = r#"
        echo 1 > /proc/sys/net/ipv6/conf/nic2/disable_ipv6; /bin/ip address flush dev nic2
        printf 'format = 1\nsizes.time_scale = 0.001\nsizes.peer_kib = 16\nnetwork.variables.NCCL_IB_TC = 106' > small.toml
        ulimit -S -l 64; ulimit -H -l 8192
        qualify() { /bin/setpriv --bounding-set -ipc_lock /bin/qualify "$@" --profile small.toml 2>&1 | cat; }
        qualify --suite burn-in --duration 2s --only node.ports,net.rdma,net.burn --out /tmp/alone
        cat /tmp/alone/*/report.json | show ALONE
        qualify --suite burn-in --duration 1ms --only net.burn --uncabled rxe1,rxe2 --plant-faults --out /tmp/planted
        cat /tmp/planted/*/report.json | show PLANTED
        printf '10.0.0.1[0-1]' > hosts; echo a token that is long enough > token
        for n in 0 1; do
          unshare -u sh -c "hostname 10.0.0.1$n; /bin/setpriv --bounding-set -ipc_lock /bin/qualify fabric \
            --hosts hosts --token-file token --interface nic$n --profile small.toml --only net.fabric --out /tmp/node$n" 2>&1 | cat &
        done
        wait; cat /tmp/node1/*/report.json | show FABRIC"#;
    let guest = Guest::with(Node::new(0), &format!("PORTS='0 1 2'\n{FABRIC}{script}"), "setpriv", "");
    let console = guest.boot("Power down");
    let report = |name| report_shown(&console, name);
    let ports = [0, 1].map(|number| format!("nic:rxe{number}/rxe{number}:1"));

    let alone = report("ALONE");
    let mut blames = alone.blames();
    blames.retain(|blame| !blame.starts_with("journal-at-risk"));
    assert_eq!(blames, ["address-unresolved node"], "{console}");
    assert!(alone.message("address-unresolved").contains("rxe2:1"), "{console}");
    assert!(alone.json["checks"].to_string().contains("NCCL_IB_TC=106 from the profile"), "{console}");
    assert_eq!(alone.measured("net.rdma", "wire_write_cpu_to_cpu"), ports.clone().into());
    let burn = items(&alone.json["checks"]).find(|check| check["id"] == "net.burn").unwrap();
    let has_traffic = |port: &String| {
        items(&burn["metrics"]).any(|metric| metric["part"] == *port && metric["value"].as_f64() > Some(0.0))
    };
    assert!(ports.iter().all(has_traffic), "{burn}");

    assert_eq!(report("PLANTED").failures(), [format!("nic-corrupts {}", ports[0])], "{console}");

    let fabric = report("FABRIC");
    assert_eq!(fabric.blames(), [0, 1].map(|n| format!("address-unresolved host:10.0.0.1{n}")), "{console}");
    assert_eq!(fabric.measured("net.fabric", "received_best"), ["rail:rxe0:1", "rail:rxe1:1"].map(String::from).into());
}

#[test]
#[ignore = "needs the image and QEMU"]
fn eight_gpus_and_eight_nics_are_planned_for_ten_minutes_or_less() {
    let script = format!("PORTS=$(seq 0 7)\n{FABRIC}\nLD_LIBRARY_PATH=/stand-in qualify plan");
    let node = Node::new(8);
    node.install("libnccl.so.2");
    let console = Guest::with(node, &script, "", "").boot("Power down");
    let left_out =
        console.lines().filter(|line| line.contains("will not run")).filter_map(|line| line.split(' ').next());
    assert_eq!(Vec::from_iter(left_out), [&["host.drives"][..], &OF_LIBRARIES].concat(), "{console}");
    assert_eq!(console.matches("Stand-in GPU").count(), 8, "{console}");
    let time = console.split_once("would take about ").expect(&console).1.split_once('.').unwrap().0;
    println!("The plan comes to {time}.");
    assert!(humantime::parse_duration(time).unwrap().as_secs() <= 600, "{console}");
}

#[test]
#[ignore = "a benchmark: `cargo xtask test benchmark_`"]
fn benchmark_writes_beside_perftest() {
    let script = r#"for turn in 1 2 3 4 5; do
          ib_write_bw -d rxe0 -x 1 -s 65536 -n 300 -F > /dev/null & sleep 1
          ib_write_bw -d rxe0 -x 1 -s 65536 -n 300 -F --report_gbits 127.0.0.1 | awk '$1 == 65536 { print "PERFTEST", $4 / 8 }'; wait
          qualify bench rdma --port rxe0 --op write --kib 64 --duration 500ms | awk '/cpu_to_cpu/ { print "OURS", $2 }'
        done"#;
    let driver = "/etc/libibverbs.d/rxe.driver /usr/lib/x86_64-linux-gnu/libibverbs/librxe-*";
    let console = Guest::with(Node::new(0), &format!("{FABRIC}{script}"), "ib_write_bw", driver).boot("Power down");
    let median = |name: &str| {
        let mut rates: Vec<f64> =
            console.lines().filter_map(|line| line.split_once(name)?.1.trim().parse().ok()).collect();
        assert_eq!(rates.len(), 5, "{console}");
        rates.sort_by(f64::total_cmp);
        println!("{name}: {rates:?} GB/s");
        rates[2]
    };
    println!("The ratio of the medians is {:.2}.", median("OURS") / median("PERFTEST"));
}
