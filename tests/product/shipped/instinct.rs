//! A stand-in node with AMD GPUs. No real hwmon, RAS or gpu_metrics file has been seen, so these are synthetic.

use std::path::PathBuf;

use serde_json::json;

use super::node::{Node, pci};

const KFD: &str = "root/sys/class/kfd/kfd";

pub fn toolchain(path: &str) -> PathBuf {
    PathBuf::from(std::env::var("QUALIFY_HIP_TOOLCHAIN").expect("`cargo xtask test` names the toolchain")).join(path)
}

/// Revision 7, of a GPU that is at work.
pub fn metrics(change: impl FnOnce(&mut [u16])) -> Vec<u8> {
    let mut table = [0_u16; 172];
    table[..7].copy_from_slice(&[344, 0x0701, 70, 60, 50, 740, 100]);
    table[34..36].copy_from_slice(&[16, 320]);
    table[132..140].copy_from_slice(&[0xffff, 1, 1, 1, 1, 1, 1, 1]);
    change(&mut table);
    table.iter().flat_map(|half| half.to_le_bytes()).collect()
}

impl Node {
    pub fn instinct(gpus: usize, architecture: &str) -> Self {
        let mut node = Self::new(gpus);
        for name in ["libcuda.so.1", "libnvidia-ml.so.1"] {
            std::fs::remove_file(node.path("lib").join(name)).unwrap();
        }
        node.install("libamdhip64.so.6");
        let layouts = std::env::var("QUALIFY_CORPUS").map(|_| crate::node::tree::corpus("amd/mfma-layouts"));
        let (disassembler, layouts) = (toolchain("bin/llvm-objdump-22"), layouts.unwrap_or_default());
        node.set(json!({ "architecture": architecture, "disassembler": disassembler, "layouts": layouts }));
        node.profile("platform = 'none'");
        node.write("root/dev/kfd", "");
        std::fs::create_dir_all(node.path(KFD).join("proc")).unwrap();
        for index in 0..gpus {
            node.add_instinct(index, gpus, architecture);
        }
        node
    }

    fn add_instinct(&self, index: usize, gpus: usize, architecture: &str) {
        let models = [("gfx90a", 90_010, 0x740f), ("gfx942", 90_402, 0x74a1), ("gfx950", 90_500, 0x75a0)];
        let (_, version, device) = models.into_iter().find(|model| model.0 == architecture).unwrap();
        let (folder, bus) =
            (format!("{KFD}/topology/nodes/{index}"), usize::from_str_radix(&pci(index)[5..7], 16).unwrap());
        let (location, minor) = (bus << 8, 128 + index);
        let properties = format!(
            "simd_count 12\ngfx_target_version {version}\ndevice_id {device}\nlocation_id {location}\ndrm_render_minor {minor}\n"
        );
        self.write(format!("{folder}/properties"), &properties);
        self.write(format!("{folder}/gpu_id"), &format!("700{index}\n"));
        self.write(format!("root/dev/dri/renderD{minor}"), "");
        for peer in (0..gpus).filter(|&peer| peer != index) {
            let link = format!("type 11\nnode_to {peer}\nweight 15\nmax_bandwidth 64000\n");
            self.write(format!("{folder}/io_links/{peer}/properties"), &link);
        }
        let files = format!(
            "vendor=0x1002 device={device:#x} class=0x120000 product_name=Stand-in unique_id=a{index} serial_number=S{index} \
             max_link_width=16 max_link_speed=32.0GT/s current_link_width=16 current_link_speed=32.0GT/s \
             current_compute_partition=SPX mem_info_vram_total=9175040 mem_info_vram_used=0 \
             hwmon/hwmon3/power1_cap=750000000 hwmon/hwmon3/power1_cap_default=750000000 hwmon/hwmon3/temp2_label=junction \
             hwmon/hwmon3/temp2_input=70000 hwmon/hwmon3/temp2_crit=100000 hwmon/hwmon3/temp2_emergency=110000 \
             ras/gpu_vram_bad_pages="
        );
        for (file, text) in files.split(' ').map(|pair| pair.split_once('=').unwrap()) {
            self.set_file(index, file, text);
        }
        ["umc", "gfx", "xgmi_wafl"].iter().for_each(|block| self.count_errors(index, block, 0, 0));
        self.set_file(index, "gpu_metrics", metrics(|_| {}));
        self.bind(index, "amdgpu");
    }

    pub fn set_file(&self, index: usize, file: &str, bytes: impl AsRef<[u8]>) {
        self.write(self.device(index).join(file), &bytes);
    }

    pub fn count_errors(&self, index: usize, block: &str, corrected: u32, uncorrectable: u32) {
        self.set_file(index, &format!("ras/{block}_err_count"), format!("ue: {uncorrectable}\nce: {corrected}\n"));
    }
}
