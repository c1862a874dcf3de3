//! The node's own libraries: stand-ins for NVIDIA's, and the real ONNX Runtime and Mesa.

use serde_json::json;

use super::node::{Node, gpu, gpus};
use crate::outcome::{Outcome, run, value_of};

fn bench(node: &Node, command: &str) -> Outcome {
    run(node.command(&["bench"]).args(command.split(' ')).args(["--root", "root", "--json"]))
}

#[test]
#[ignore = "needs the image"]
fn a_library_that_is_absent_does_not_apply_unless_it_is_required() {
    let (node, checks) = (Node::new(1), ["gpu.blas", "gpu.convolution", "gpu.inference", "gpu.video", "gpu.render"]);
    let report = node.quick(&["--only", &checks.join(",")]).exits(0).report();
    assert!(checks.iter().all(|id| report.check(id)["status"] == "not-applicable"));
    node.profile("software.require = ['cudnn']");
    node.quick(&["--only", "gpu.convolution"]).exits(3).says("image add cudnn=DIR");

    // This one has none of the functions.
    node.install("libonnxruntime.so.1");
    assert_eq!(node.quick(&["--only", "gpu.inference"]).exits(0).report().blames(), ["library-failed node"]);
    node.profile("software.require = ['onnxruntime']");
    node.quick(&["--only", "gpu.inference"]).exits(3);
}

#[test]
#[ignore = "needs the image"]
fn a_wrong_product_or_convolution_is_named() {
    let (mut node, only) = (Node::new(2), ["--only", "gpu.blas,gpu.convolution"]);
    node.install("libcublasLt.so.13");
    node.install("libcudnn.so.9");
    let report = node.quick(&only).exits(0).report();
    for (check, name) in [
        ("gpu.blas", "e5m2_64x64x64"),
        ("gpu.blas", "int8_64x64x64"),
        ("gpu.convolution", "fp16_backward_filter_8x8x8x8x3x1"),
    ] {
        assert_eq!(report.measured(check, name), gpus(0..2));
    }
    assert!(report.message("untested").contains("no product fp64_64x64x64"));
    assert!(report.json["run"]["libraries"].to_string().contains("libcublasLt.so.13"));

    bench(&node, "convolution --shape 2x8x7x16x5x2 --duration 1ms").exits(0);
    node.plant(1, json!({ "wrong_in_libraries": true }));
    let report = node.quick(&only).exits(1).report();
    assert_eq!(report.blames(), [format!("library-wrong {}", gpu(1))]);
    assert_eq!(report.findings().filter(|finding| finding["code"] == "library-wrong").count(), 7 + 6);
}

#[test]
#[ignore = "needs the image"]
fn every_decoded_frame_is_held_against_its_checksum() {
    let (mut node, video) = (Node::new(1), "video --clip own.h264 --duration 1ms");
    node.install("libnvcuvid.so.1");
    node.write("own.h264", b"\0\0\x01first frame.second frame");
    bench(&node, video).exits(2).says("ffmpeg -i CLIP");
    // From `ffmpeg -f rawvideo -pix_fmt nv12 -s 4x2`.
    let checksums = "#tb 0: 1/25\n0, 0, 0, 1, 12, 0x1eab0481\n0, 1, 1, 1, 12, 0x1e9404a7\n";
    node.write("own.h264.framecrc", checksums);
    assert!(
        value_of(&bench(&node, video).exits(0).says("4 streams were decoded on 2 engines").json(), "own.h264") > 0.0
    );
    bench(&node, "video --codec av1").exits(3).says("cannot decode av1");
    node.write("own.h264.framecrc", &checksums.repeat(2));
    bench(&node, video).exits(1).says("it gave 2 frames of 4");
    node.write("own.h264.framecrc", checksums);
    node.plant(0, json!({ "wrong_in_libraries": true }));
    bench(&node, video).exits(1).says("frame 0 has the checksum");
}

#[test]
#[ignore = "needs the image and ONNX Runtime"]
fn onnx_runtime_gives_the_answers_of_the_three_models_and_hides_no_fallback() {
    let (node, library) = (Node::new(1), std::env::var("QUALIFY_ONNX_RUNTIME").expect("`cargo xtask test` names it"));
    std::os::unix::fs::symlink(library, node.path("lib/libonnxruntime.so.1")).unwrap();
    let infer = |options: &str| {
        bench(&node, &format!("inference --batch 2 --sequence 5 --image 32 --warm-up 0 --iterations 4 {options}"))
    };
    let result = infer("--provider cpu --precision fp32 --average 2").exits(0).json();
    for model in ["vgg11", "lstm", "gpt2_small"] {
        assert!(
            value_of(&result, &format!("cpu_fp32_{model}_p99.9"))
                >= value_of(&result, &format!("cpu_fp32_{model}_mean"))
        );
    }
    infer("--provider cpu --model vgg11 --precision fp16,int8")
        .exits(0)
        .says("cpu_fp16_vgg11_p50")
        .says("cpu_int8_vgg11_p50");
    infer("--provider cpu --model vgg11 --precision fp32 --plant").exits(1).says("library-wrong");
    let outcome = infer("--provider cuda,tensorrt --model vgg11 --precision fp32").exits(3);
    assert_eq!(outcome.stdout.matches("provider-fallback").count(), 2, "{}", outcome.text);
    assert_eq!(outcome.json()["metrics"], json!([]));
}

#[test]
#[ignore = "needs the image and Mesa's software Vulkan"]
fn mesa_draws_the_right_picture_and_one_wrong_pixel_is_caught() {
    let node = Node::new(1);
    std::os::unix::fs::symlink("/usr/lib/x86_64-linux-gnu/libvulkan.so.1", node.path("lib/libvulkan.so.1")).unwrap();
    let render = "render --software --width 320 --height 200 --objects 100 --lights 8 --duration 1ms";
    let result = bench(&node, render).exits(0).says("llvmpipe").json();
    assert!(["geometry", "shadow", "lighting"].iter().all(|pass| value_of(&result, pass) > 0.0));
    bench(&node, &format!("{render} --plant")).exits(1).says("1 pixels are wrong; (5, 3)");
    // The software renderer must not stand in for a GPU.
    let report = run(node.with_pack("vulkan=lib/libvulkan.so.1").args(["--only", "gpu.render"])).exits(0).report();
    assert!(report.message("software").contains("pack vulkan"));
    assert!(
        report.check("gpu.render")["status"] == "not-applicable"
            && report.message("untested").contains("No graphics driver")
    );
}
