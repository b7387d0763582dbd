//! Durations counted in buckets, for percentiles. One can be taken out again, as a row that loses a flow needs.

use std::{collections::BTreeMap, time::Duration};

/// Each key is in microseconds, with two significant digits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Latencies(BTreeMap<u64, u64>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Percentiles {
    pub samples: u64,
    pub p50: Duration,
    pub p95: Duration,
    pub p99: Duration,
}

fn bucket(time: Duration) -> u64 {
    let microseconds = time.as_micros().min(u32::MAX.into()) as u64;
    let step = 10_u64.pow(microseconds.checked_ilog10().unwrap_or(0).saturating_sub(1));
    (microseconds + step / 2) / step * step
}

impl Latencies {
    pub fn add(&mut self, time: Duration) {
        *self.0.entry(bucket(time)).or_default() += 1;
    }

    pub fn remove(&mut self, time: Duration) {
        match self.0.get_mut(&bucket(time)) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.0.remove(&bucket(time)),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (&bucket, count) in &other.0 {
            *self.0.entry(bucket).or_default() += count;
        }
    }

    /// `None` if it is empty.
    pub fn percentiles(&self) -> Option<Percentiles> {
        let samples: u64 = self.0.values().sum();
        let at = |percent: u64| {
            let mut seen = 0;
            let found = self.0.iter().find(|&(_, count)| {
                seen += count;
                seen * 100 >= samples * percent
            });
            found.map(|(&microseconds, _)| Duration::from_micros(microseconds))
        };
        Some(Percentiles { samples, p50: at(50)?, p95: at(95)?, p99: at(99)? })
    }
}

impl Percentiles {
    pub fn of_one(time: Duration) -> Self {
        Self { samples: 1, p50: time, p95: time, p99: time }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded!())]

        #[test]
        fn a_percentile_is_within_a_twentieth_of_the_true_one(mut times in prop::collection::vec(0..5_000_000u64, 1..200)) {
            let mut latencies = Latencies::default();
            times.iter().chain(&[77]).for_each(|&time| latencies.add(Duration::from_micros(time)));
            latencies.remove(Duration::from_micros(77));
            times.sort_unstable();
            let exact = times[(times.len() * 95).div_ceil(100) - 1];
            prop_assert!((latencies.percentiles().unwrap().p95.as_micros() as u64).abs_diff(exact) * 20 <= exact);
        }
    }
}
