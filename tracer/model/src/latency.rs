//! Durations counted in buckets, for percentiles. One can be taken out again, as a row that loses a flow needs.

use std::time::Duration;

/// Buckets in order, each with its count. A bucket is in microseconds with two significant digits, so they are few.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Latencies(Vec<(u64, u64)>);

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
    fn position(&self, bucket: u64) -> Result<usize, usize> {
        self.0.binary_search_by_key(&bucket, |&(known, _)| known)
    }

    fn add_to(&mut self, bucket: u64, count: u64) {
        match self.position(bucket) {
            Ok(position) => self.0[position].1 += count,
            Err(position) => self.0.insert(position, (bucket, count)),
        }
    }

    pub fn add(&mut self, time: Duration) {
        self.add_to(bucket(time), 1);
    }

    pub fn remove(&mut self, time: Duration) {
        match self.position(bucket(time)) {
            Ok(position) if self.0[position].1 > 1 => self.0[position].1 -= 1,
            Ok(position) => _ = self.0.remove(position),
            Err(_) => {}
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|&(bucket, count)| self.add_to(bucket, count));
    }

    /// `None` if it is empty.
    pub fn percentiles(&self) -> Option<Percentiles> {
        let samples: u64 = self.0.iter().map(|(_, count)| count).sum();
        let at = |percent: u64| {
            let mut seen = 0;
            let found = self.0.iter().find(|&(_, count)| {
                seen += count;
                seen * 100 >= samples * percent
            });
            found.map(|&(microseconds, _)| Duration::from_micros(microseconds))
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
