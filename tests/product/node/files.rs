//! Captures, logs and reports as input.

use super::tree::Tree;

fn with_drives(name: &str, count: u32) -> Tree {
    let tree = Tree::new();
    tree.write("proc/sys/kernel/hostname", name);
    (1..=count).for_each(|bus| tree.set(&format!("0000:0{bus}:00.0"), "class", "0x010802"));
    tree
}

#[test]
fn a_capture_is_read_whole_or_refused_with_the_place() {
    let tree = with_drives("one", 2);
    tree.qualify(&["capture", "kept"]).exits(0);
    let text = std::fs::read_to_string(tree.path("../kept/capture.json")).unwrap();
    tree.qualify(&["capture", "kept"]).exits(2).says("exists");

    let replay = |text: &str| {
        tree.write("../kept/capture.json", text);
        tree.bare(&["inventory", "--json", "--root", "kept"])
    };
    assert_eq!(replay(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).exits(0).json(), tree.inventory());
    let lines = Vec::from_iter(text.lines().take(7)).join("\n");
    replay(&lines).exits(2).says("kept/capture.json").says("cut short").says("line 7");
    replay(&text.replace("\"format\": 1", "\"format\": 2")).exits(2).says("format 2");
    replay("{}").exits(2).says("not a capture");
}

#[test]
fn most_reports_make_a_profile_and_the_others_are_listed() {
    let nodes = [("one", 4), ("two", 3), ("three", 4)].map(|(name, drives)| with_drives(name, drives));
    let folders = nodes.each_ref().map(|node| node.inspect(&[], 0).folder.display().to_string());
    let from = ["profile", "--from", &folders[0], &folders[1], &folders[2]];
    let outcome = nodes[1].bare(&from).exits(0).says("dissent: drives is 4 on most; two (");
    nodes[1].write("../most.toml", outcome.stdout);
    assert_eq!(nodes[1].inspect(&["--profile", "most.toml"], 1).blames(), ["part-missing drive:0000:04:00.0"]);

    std::fs::write(format!("{}/report.json", folders[2]), "{}").unwrap();
    nodes[1].bare(&from).exits(4).says(&folders[2]);
}

#[test]
fn a_log_is_clean_only_if_it_is_whole() {
    let tree = Tree::new();
    for (text, exit, words) in [
        (&b"6,0,0,-;boot\n6,1,9,-;more\n"[..], 0, "no error was found"),
        (b"6,0,0,-;boot\n6,7,9,-;more\n", 3, "not known to be clean"),
        (b"", 3, "empty"),
        (b"[5.1] NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.", 1, "gpu:0000:3b:00.0"),
        (b"\x1f\x8b\x08\0", 2, "zcat"),
    ] {
        tree.write("../log", text);
        tree.bare(&["logs", "log"]).exits(exit).says(words);
    }
    tree.bare(&["logs", "nothing"]).exits(2).says("nothing");

    let run = || tree.qualify(&["--only", "node.logs", "--out", "out"]).exits(0).says("log-unread");
    run().says("could not be read");
    tree.write("dev/kmsg", "6,900,0,-;later\n");
    run().says("overwritten");
}
