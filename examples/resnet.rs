//! Trains one step of an unedited ResNet-18, and prints what each module cost.

use tch::nn::{ModuleT, OptimizerConfig};
use tch::{Device, Kind, Tensor, nn, vision};
use tch_flops::FlopCounter;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let vs = nn::VarStore::new(Device::cuda_if_available());
    let net = vision::resnet::resnet18(&vs.root(), 1000);
    let mut opt = nn::Sgd::default().build(&vs, 0.1)?;
    let x = Tensor::randn([1, 3, 224, 224], (Kind::Float, vs.device()));
    let y = Tensor::zeros([1], (Kind::Int64, vs.device()));

    let guard = FlopCounter::new().with_names(&vs).start()?;
    opt.backward_step(&net.forward_t(&x, true).cross_entropy_for_logits(&y));
    println!("{}", guard.finish()?);
    Ok(())
}
