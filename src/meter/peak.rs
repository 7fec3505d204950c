//! The most that a device can do, by dtype.

use std::collections::BTreeMap;
use std::fmt;

use tch::{Device, Kind, TchError, Tensor};

use super::idle_time;
use crate::op::Dtype::{self, Bf16, Fp8, Fp16, Fp32, Fp64, Int8, Tf32};
use crate::sys::{self, Cargo};
use crate::util::with_prefix;
use crate::{Error, Report};

const COLUMNS: [Dtype; 6] = [Fp32, Tf32, Fp16, Bf16, Fp8, Int8];

/// The vendors' dense peaks in TFLOP/s, never the doubled ones for sparsity; 0 where there is none.
/// After its short name, each has those that drivers report.
#[rustfmt::skip]
const DEVICES: &[(&[&str], [f64; 6])] = &[
    // It has no TF32, so work that is allowed to use it runs as fp32.
    (&["V100 SXM", "Tesla V100-SXM2-16GB", "Tesla V100-SXM2-32GB"], [15.7, 15.7, 125., 0., 0., 0.]),
    (&["A100", "NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB", "NVIDIA A100-PCIE-40GB", "NVIDIA A100 80GB PCIe"],
        [19.5, 156., 312., 312., 0., 624.]),
    (&["H100 SXM", "NVIDIA H100 80GB HBM3"], [67., 494.5, 989., 989., 1979., 1979.]),
    (&["H200 SXM", "NVIDIA H200"], [67., 494.5, 989., 989., 1979., 1979.]),
    (&["H100 PCIe", "NVIDIA H100 PCIe"], [51., 378., 756., 756., 1513., 1513.]),
    (&["B200", "NVIDIA B200"], [80., 1125., 2250., 2250., 4500., 4500.]),
    (&["L4", "NVIDIA L4"], [30.3, 60., 121., 121., 0., 242.]),
    (&["L40S", "NVIDIA L40S"], [91.6, 183., 362., 362., 733., 733.]),
    (&["MI300X", "AMD Instinct MI300X"], [163.4, 653.7, 1300., 1300., 2610., 2600.]),
];

pub(crate) fn known_devices() -> Vec<&'static str> {
    DEVICES.iter().map(|(names, _)| names[0]).collect()
}

/// Where a [`Peak`]'s figures come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeakSource {
    /// The user.
    Given,
    /// The data sheet of the device with this name.
    DataSheet(&'static str),
    /// A large matmul on this machine. That is below the data sheet, so MFU against it is higher.
    Measured,
}

/// One device's peak FLOP/s for each dtype. `Display` says where the figures come from.
#[derive(Clone, Debug, PartialEq)]
pub struct Peak {
    source: PeakSource,
    rates: BTreeMap<Dtype, f64>,
}

impl Peak {
    /// Your own figures, in FLOP/s: `[(Dtype::Bf16, 312e12)]`.
    ///
    /// # Errors
    /// There are none, or one is not a number above 0.
    pub fn given(rates: impl IntoIterator<Item = (Dtype, f64)>) -> Result<Self, Error> {
        let rates: BTreeMap<_, _> = rates.into_iter().collect();
        match rates.iter().find(|&(_, &rate)| !(rate.is_finite() && rate > 0.)) {
            Some((dtype, rate)) => {
                Err(Error::invalid(format!("the peak for {dtype} is {rate}; give FLOP/s above 0, such as 312e12")))
            }
            None if rates.is_empty() => {
                Err(Error::invalid("a peak needs at least one dtype; give pairs such as `(Dtype::Bf16, 312e12)`"))
            }
            None => Ok(Self { source: PeakSource::Given, rates }),
        }
    }

    /// The data sheet's dense figures for a device, by its whole name in any case: `H100 SXM`, or what
    /// `nvidia-smi` calls it.
    ///
    /// # Errors
    /// The name is not known. The error lists those that are.
    pub fn of_device(name: &str) -> Result<Self, Error> {
        let device =
            DEVICES.iter().find(|(names, _)| names.iter().any(|known| known.eq_ignore_ascii_case(name.trim())));
        let (names, teraflops) = device.ok_or_else(|| Error::UnknownDevice { name: name.into() })?;
        let rates = COLUMNS
            .into_iter()
            .zip(teraflops)
            .filter(|&(_, &rate)| rate > 0.)
            .map(|(dtype, rate)| (dtype, rate * 1e12));
        Ok(Self { source: PeakSource::DataSheet(names[0]), rates: rates.collect() })
    }

    /// Times large matmuls on `device`, for about a second a dtype. No counter sees them, and no random number is drawn.
    ///
    /// # Errors
    /// A dtype is not fp64, fp32, fp16 or bf16, the device cannot run it, or this is a dry run.
    pub fn measure(device: Device, dtypes: &[Dtype]) -> Result<Self, Error> {
        if Cargo::DryRun.is_carried() {
            return Err(Error::invalid(
                "a dry run does no arithmetic, so it cannot measure a peak; use `Peak::of_device`",
            ));
        }
        let measure = |&dtype: &Dtype| {
            let kind = [(Fp64, Kind::Double), (Fp32, Kind::Float), (Fp16, Kind::Half), (Bf16, Kind::BFloat16)]
                .into_iter()
                .find(|pair| pair.0 == dtype);
            let (_, kind) = kind.ok_or_else(|| {
                Error::invalid(format!(
                    "the peak for {dtype} cannot be measured; use `Peak::given` or `Peak::of_device`"
                ))
            })?;
            Ok((dtype, sys::unseen(|| fastest_matmul(device, kind)).map_err(Error::libtorch)?))
        };
        Ok(Self {
            source: PeakSource::Measured,
            ..Self::given(dtypes.iter().map(measure).collect::<Result<Vec<_>, Error>>()?)?
        })
    }

    /// Where the figures come from.
    pub fn source(&self) -> PeakSource {
        self.source
    }

    /// The peak for one dtype.
    pub fn flops_per_second(&self, dtype: Dtype) -> Option<f64> {
        self.rates.get(&dtype).copied()
    }

    /// The MFU, as a fraction, of `devices` such devices that together do the work of `report` in `seconds`.
    /// Each dtype is weighed by its own peak. `None` if one has no peak.
    pub fn mfu(&self, report: &Report, seconds: f64, devices: u32) -> Option<f64> {
        let (model, _) = self.seconds_at_peak(report).ok()?;
        Some(model / (seconds * f64::from(devices))).filter(|mfu| mfu.is_finite() && *mfu >= 0.)
    }

    /// For the model FLOPs and for the executed FLOPs.
    fn seconds_at_peak(&self, report: &Report) -> Result<(f64, f64), Dtype> {
        report.by_dtype().into_iter().filter(|(_, flops)| flops.executed() > 0).try_fold(
            (0., 0.),
            |(model, executed), (dtype, flops)| {
                let rate = self.flops_per_second(dtype).ok_or(dtype)?;
                Ok((model + flops.model() as f64 / rate, executed + flops.executed() as f64 / rate))
            },
        )
    }

    /// A step's MFU and HFU, or why it has none.
    pub(super) fn utilisation(&self, report: &Report, seconds: f64) -> Result<(f64, f64), String> {
        if report.is_dry_run() || seconds <= 0. {
            return Err("the step did no arithmetic that could be timed, so it has no MFU; meter a real run".into());
        }
        let no_peak = |dtype| {
            format!(
                "the step has {dtype} work and there is no peak for {dtype}, so it has no MFU; give one with `Peak::given`"
            )
        };
        self.seconds_at_peak(report).map(|(model, executed)| (model / seconds, executed / seconds)).map_err(no_peak)
    }
}

/// Doubles the size until one product takes long enough to time, and keeps the best rate.
fn fastest_matmul(device: Device, kind: Kind) -> Result<f64, TchError> {
    let mut best = 0f64;
    for size in (8..=13).map(|power| 1i64 << power) {
        // Varied values, since a device draws less power, and so runs faster, on constant ones.
        let matrix =
            Tensor::f_arange(size * size, (Kind::Float, device))?.f_sin()?.f_view([size, size])?.f_to_kind(kind)?;
        let (output, mut seconds) = (matrix.f_empty_like()?, f64::INFINITY);
        for _ in 0..5 {
            let started = idle_time(device);
            let _ = matrix.f_mm_out(&output, &matrix)?;
            seconds = seconds.min((idle_time(device) - started).as_secs_f64());
        }
        best = best.max(2. * (size as f64).powi(3) / seconds);
        if seconds > 0.03 {
            break;
        }
    }
    Ok(best)
}

impl fmt::Display for Peak {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = match self.source {
            PeakSource::DataSheet(name) => return write!(f, "from the {name} data sheet"),
            PeakSource::Given => "given",
            PeakSource::Measured => "measured",
        };
        let rates: Vec<_> =
            self.rates.iter().map(|(dtype, &rate)| format!("{dtype} {}", with_prefix(rate, "FLOP/s"))).collect();
        write!(f, "{source}: {}", rates.join(", "))
    }
}
