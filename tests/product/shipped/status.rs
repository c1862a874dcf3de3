//! `status` as the view of a rack, and `recover` beside a run that is ending.

use std::fs::{self, File};
use std::process::Command;
use std::time::{Duration, SystemTime};

use rustix::process::Signal;

use super::node::{IMAGE, Node, wait_until};
use crate::outcome::{names_in, run};

#[test]
#[ignore = "needs the image and tmux"]
fn readers_terminal_shows_forty_nodes_on_one_screen() {
    let node = Node::new(0);
    // They all have one name, as nodes do that boot from one image.
    for number in 0..40 {
        node.write("root/sys/class/dmi/id/product_serial", &format!("CH77{number:02}"));
        node.profile(if number == 7 { "drives = 1" } else { "" });
        node.quick(&["--only", "node.parts", "--allow-no-gpu"]);
    }
    node.write("list", "CH77[00-41]");
    node.qualify(&["status", "out", "--expect", "list"]).exits(1);

    // The terminal ends by itself, with its command.
    let tmux =
        |words: &[&str]| run(Command::new("tmux").args(["-u", "-S", "tmux"]).args(words).current_dir(node.path("")));
    tmux(&[
        "new-session",
        "-d",
        "-x",
        "100",
        "-y",
        "44",
        &format!("timeout 120 {IMAGE} status out --expect list --watch"),
    ])
    .exits(0);
    let screen = || tmux(&["capture-pane", "-p"]).stdout;
    let mut shown = String::new();
    wait_until("the rack is shown", || {
        shown = screen();
        shown.contains("Nodes: 39 passed, 2 silent, 1 failed.")
    });
    let lines = Vec::from_iter(shown.lines());
    assert!(lines[0].starts_with("NODE") && lines[41] == "Expected and silent: CH7740, CH7741.", "{shown}");
    assert!(["CH7707", "failed", "part-missing"].iter().all(|words| lines[40].contains(words)), "{shown}");

    node.write("root/sys/class/dmi/id/product_serial", "CH7740");
    node.quick(&["--only", "node.parts", "--allow-no-gpu"]);
    wait_until("the next node is shown", || screen().contains("Nodes: 40 passed, 1 silent, 1 failed."));
    tmux(&["kill-server"]).exits(0);
    node.qualify(&["status", "out", "--watch"]).exits(1).says("Nodes: 40 passed, 1 failed.");
}

#[test]
#[ignore = "needs the image"]
fn a_node_that_has_failed_or_gone_quiet_is_not_called_running() {
    let node = Node::new(2);
    node.write("list", "stand-in");
    let running = node.start_burning("10m");
    node.wait_for_journal("celsius");
    let rack = |node: &Node| node.qualify(&["status", "out", "--expect", "list"]);
    rack(&node).exits(3).says("Nodes: 1 running.").says("gpu.burn").says(" °C");

    running.signal(Signal::STOP);
    wait_until("it is quiet", || {
        let long_ago = SystemTime::now() - Duration::from_secs(600);
        File::options().append(true).open(&node.journals()[0]).unwrap().set_modified(long_ago).unwrap();
        rack(&node).text.contains("Nodes: 1 quiet.")
    });
    node.qualify(&["status", "out"]).exits(3).says("quiet after").says("its last record is 10m");
    node.kill(running);
    rack(&node).exits(3).says("Nodes: 1 died.");

    node.profile("gpus = 3");
    let _running = node.start(&["--suite", "quick", "--only", "gpu.detect,gpu.burn", "--duration", "10m"]);
    node.wait_for_journal("gpu-count");
    rack(&node).exits(1).says("Nodes: 1 failing.").says("gpu-count node");
}

#[test]
#[ignore = "needs the image"]
fn recover_makes_no_report_for_a_run_that_ends_while_it_waits() {
    let node = Node::new(0);
    let folder = node.quick(&["--only", "node.parts", "--allow-no-gpu"]).report().folder;
    let journal = File::open(folder.join("journal.jsonl")).unwrap();
    journal.lock().unwrap();
    fs::rename(folder.join("SHA512SUMS.sig"), node.path("aside")).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| node.qualify(&["recover", "out"]));
        std::thread::sleep(Duration::from_millis(400));
        fs::rename(node.path("aside"), folder.join("SHA512SUMS.sig")).unwrap();
        drop(journal);
    });
    assert_eq!(names_in(&node.path("out")).len(), 1);
}
