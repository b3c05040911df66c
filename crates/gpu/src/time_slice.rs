//! The length of a GPU's time slice. NVML has no public call for it, so this runs `nvidia-smi`.

use aliquot_api::{GpuUuid, Interval};

use crate::installation::SMI;
use crate::programs::run;
use crate::{Error, Programs};

/// In the order of the numbers that `nvidia-smi` takes for them.
const INTERVALS: [Interval; 4] = [
    Interval::Default,
    Interval::Short,
    Interval::Medium,
    Interval::Long,
];

impl Programs {
    /// The GPU's time slice, or `None` if the listing, whose format is not documented, is unclear.
    pub async fn time_slice(&self, gpu: &GpuUuid) -> Result<Option<Interval>, Error> {
        let listing = self.compute_policy(gpu, &["-l"]).await?;
        let words = listing.split(|c: char| !c.is_ascii_alphabetic());
        let named: Vec<Interval> = words.filter_map(|word| word.parse().ok()).collect();
        Ok(named.first().copied().filter(|_| named.len() == 1))
    }

    pub async fn set_time_slice(&self, gpu: &GpuUuid, interval: Interval) -> Result<(), Error> {
        let number = INTERVALS
            .iter()
            .take_while(|other| **other != interval)
            .count();
        self.compute_policy(gpu, &["--set-timeslice", &number.to_string()])
            .await?;
        Ok(())
    }

    async fn compute_policy(&self, gpu: &GpuUuid, action: &[&str]) -> Result<String, Error> {
        let args = [&["compute-policy", "-i", gpu.as_str()], action].concat();
        let mut command = self.command(SMI)?;
        command.args(&args);
        run(command, &format!("{SMI} {}", args.join(" ")), "").await
    }
}
