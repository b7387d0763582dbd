//! Where a session's records come from: this node, the plugin's pods, or a list that is already complete.

use std::pin::Pin;

use anyhow::Result;
use podpath_analysis::{Analysis, ClockOffset, Cluster};
use podpath_model::{Header, Record};

pub type Ready<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

pub trait Source {
    /// One for each node.
    fn headers(&self) -> Vec<Header>;

    /// An analysis for each node, which has that node's clock and filter from its header.
    fn cluster(&self) -> Cluster {
        Cluster::new(self.headers().iter().map(|header| (Analysis::new(header), ClockOffset::default())))
    }

    /// Waits until there may be more to read. Nothing is lost if the future is dropped early.
    fn ready(&mut self) -> Ready<'_>;

    /// Hands over the records that have come, each with the number of its node.
    fn read(&mut self, sink: &mut dyn FnMut(usize, Record)) -> Result<()>;

    /// Acts on what the analysis has made of those records. Other nodes' own analyses do this there.
    fn serve(&mut self, _cluster: &mut Cluster) {}

    /// What the user should be told.
    fn take_notices(&mut self) -> Vec<String> {
        Vec::new()
    }

    /// Asks it to end soon.
    fn stop(&mut self) {}

    fn has_ended(&self) -> bool;
}

/// Records that need no tracing, such as `doctor`'s.
pub struct Collected {
    headers: Vec<Header>,
    records: Vec<Vec<Record>>,
}

impl Collected {
    pub fn new(nodes: Vec<(Header, Vec<Record>)>) -> Self {
        let (headers, records) = nodes.into_iter().unzip();
        Self { headers, records }
    }
}

impl Source for Collected {
    fn headers(&self) -> Vec<Header> {
        self.headers.clone()
    }

    fn ready(&mut self) -> Ready<'_> {
        Box::pin(async { Ok(()) })
    }

    fn read(&mut self, sink: &mut dyn FnMut(usize, Record)) -> Result<()> {
        for (node, records) in self.records.drain(..).enumerate() {
            records.into_iter().for_each(|record| sink(node, record));
        }
        Ok(())
    }

    fn has_ended(&self) -> bool {
        self.records.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use podpath_model::Clock;

    use super::*;

    #[test]
    fn each_analysis_has_its_nodes_clock() {
        let clocks = [7, 9].map(|unix_nanoseconds| Clock { unix_nanoseconds, ..Clock::default() });
        let nodes = clocks.clone().map(|clock| (Header { clock, ..Header::default() }, Vec::new()));
        let cluster = Collected::new(nodes.into()).cluster();
        assert!(cluster.members.iter().map(|member| &member.analysis.state.clock).eq(&clocks));
    }
}
