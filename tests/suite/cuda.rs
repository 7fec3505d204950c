//! What only a GPU can show. Each says that it was skipped if there is none. Dropout is in `tests/random.rs`.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use rstest::rstest;
use tch::nn::{Module, RNN};
use tch::{Cuda, Device, Kind, Tensor, nn};
use tch_flops::{Dtype, FlopCounter, Flops, Meter, checkpoint};

use crate::support::*;

const GPU: Device = Device::Cuda(0);

fn has_gpu() -> bool {
    Cuda::is_available() || {
        skip("no CUDA device");
        false
    }
}

fn gpu_leaf(shape: &[i64], kind: Kind) -> Tensor {
    wave(shape, 0.).to(GPU).to_kind(kind).set_requires_grad(true)
}

#[test]
fn backward_and_recompute_on_the_device_thread_are_placed() {
    if !has_gpu() {
        return;
    }
    let (vs, threads) = (nn::VarStore::new(GPU), Arc::new(Mutex::new(Vec::new())));
    let (block, seen) = (checkpoint(layer(&vs, "fc")), threads.clone());
    let counter =
        FlopCounter::new().with_names(&vs).on_operator(move |_| seen.lock().unwrap().push(std::thread::current().id()));
    let (_, report) = counter.count(|| backward(block.forward(&gpu_leaf(&[4, 16], Kind::Float)))).unwrap();
    assert_eq!(own_work(&report, LAYER), [("fc", 1, 2, 1)]);
    assert_ne!(threads.lock().unwrap().last(), Some(&std::thread::current().id()));
}

#[test]
fn autocast_work_is_in_half_precision() {
    if !has_gpu() {
        return;
    }
    let vs = nn::VarStore::new(GPU);
    let fc = layer(&vs, "fc");
    let report = count_named(&vs, || backward(tch::autocast(true, || fc.forward(&gpu_leaf(&[4, 16], Kind::Float)))));
    assert_eq!(
        (report.by_dtype(), own_work(&report, LAYER)),
        ([(Dtype::Fp16, Flops::new(LAYER, 2 * LAYER, 0))].into(), vec![("fc", 1, 2, 0)])
    );
}

/// tch has no binding for some kernels' forward, so this calls them by name through TorchScript.
#[rstest]
#[case("_scaled_dot_product_flash_attention")]
#[case("_scaled_dot_product_efficient_attention")]
#[case("_scaled_dot_product_cudnn_attention")]
fn each_attention_kernel_costs_the_same(#[case] kernel: &str) {
    if !has_gpu() {
        return;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    stdout_of(
        std::process::Command::new("python3")
            .arg(repo("tests/python/attention_kernel.py"))
            .arg(kernel)
            .arg(file.path()),
    );
    let (module, qkv) =
        (tch::CModule::load(file.path()).unwrap(), [(); 3].map(|()| gpu_leaf(&[2, 4, 128, 64], Kind::Half)));
    let report = count(|| backward(module.forward_ts(&qkv).unwrap()));
    let product = 2 * 2 * 4 * 128 * 128 * 64;
    assert_eq!(
        (report.total(), report.rows()[0].operators()[0].operator()),
        (Flops::new(2 * product, 4 * product, product), &*format!("aten::{kernel}"))
    );
}

#[test]
fn a_cudnn_lstm_is_one_row_with_both_gradients() {
    if !has_gpu() {
        return;
    }
    let vs = nn::VarStore::new(GPU);
    let lstm = nn::lstm(vs.root() / "rnn", 10, 20, Default::default());
    let report = count_named(&vs, || backward(lstm.seq(&gpu_leaf(&[3, 5, 10], Kind::Float)).0));
    assert_eq!(
        (own_work(&report, 72_000), report.get("rnn").unwrap().operators()[0].operator()),
        (vec![("rnn", 1, 2, 0)], "aten::_cudnn_rnn")
    );
}

#[test]
fn a_step_ends_when_the_device_is_idle() {
    if !has_gpu() {
        return;
    }
    let (x, mut meter) = (Tensor::ones([8192, 8192], (Kind::Float, GPU)), Meter::new(FlopCounter::new(), GPU).unwrap());
    drop(x.mm(&x));
    let step = meter.start().unwrap();
    let started = Instant::now();
    (0..20).for_each(|_| drop(x.mm(&x)));
    let seconds = step.finish().unwrap().unwrap().seconds();
    Cuda::synchronize(0);
    // Queuing alone takes a hundredth of the time that the products do.
    assert!(seconds > started.elapsed().as_secs_f64() / 2.);
}
