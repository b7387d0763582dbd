//! Redacts each kind of text that a record can hold.

use std::sync::Arc;

use podpath_model::{ObjectName, Reading};

use super::{Redactor, vocabulary::Vocabulary};

const MAX_REMEMBERED_FUNCTIONS: usize = 10_000;

/// Splits `PREFIX` `NUMBER` `SUFFIX` off the end of the text, and gives what is before it, and the ending itself.
fn split_number<'a>(text: &'a str, prefix: &str, suffix: &str, limit: u32) -> (&'a str, &'a str) {
    match text.strip_suffix(suffix).and_then(|rest| rest.rsplit_once(prefix)) {
        Some((start, number)) if number.parse().is_ok_and(|number: u32| number <= limit) => text.split_at(start.len()),
        _ => (text, ""),
    }
}

impl Redactor {
    /// A name that people have chosen, a label, a DNS name or a comment.
    pub(super) fn text(&mut self, text: &str) -> String {
        self.words.text(text, Vocabulary::Names, &mut self.addresses)
    }

    pub(super) fn name(&mut self, ObjectName { namespace, name }: &ObjectName) -> ObjectName {
        ObjectName::new(self.text(namespace), self.text(name))
    }

    /// The name of a table, a chain, a set, a program, or something in the kernel.
    pub(super) fn identifier(&mut self, name: &str) -> String {
        // In nftables, Calico names a policy's chain after the policy.
        let policy_start = ["cali-pi-", "cali-po-"].iter().find_map(|kind| Some(name.find(kind)? + kind.len()));
        if let Some((kind, policy)) = policy_start.map(|start| name.split_at(start)) {
            return self.words.text(kind, Vocabulary::System, &mut self.addresses) + &self.text(policy);
        }
        // kube-proxy's nftables chains and Calico's profile chains quote a Service or a namespace.
        if name.contains('/') || name.contains("kns.") || name.contains("ksa.") {
            return self.text(name);
        }
        self.words.text(name, Vocabulary::System, &mut self.addresses)
    }

    pub(super) fn device(&mut self, name: &str) -> String {
        self.words.device(name)
    }

    /// It can be in a company's own kernel module.
    pub(super) fn kernel_function(&mut self, name: &Arc<str>) -> Arc<str> {
        if let Some(new) = self.functions.get(name) {
            return new.clone();
        }
        if self.functions.len() >= MAX_REMEMBERED_FUNCTIONS {
            self.functions.clear();
        }
        let new = Arc::<str>::from(self.identifier(name));
        self.functions.insert(name.clone(), new.clone());
        new
    }

    /// An error message, or the text of a Kubernetes event.
    pub(super) fn message(&mut self, text: &str) -> String {
        const MAX_ERRNO: u32 = 133;
        let (text, errno) = split_number(text, " (os error ", ")", MAX_ERRNO);
        self.words.text(text, Vocabulary::Messages, &mut self.addresses) + errno
    }

    /// The value is left to the caller.
    pub(super) fn reading_error<T>(&mut self, reading: &mut Reading<T>) {
        if let Reading::Failed { error } = reading {
            *error = self.message(error);
        }
    }

    /// The TARGET of `why`, which keeps its port.
    pub(super) fn target(&mut self, target: &str) -> String {
        if target.parse::<std::net::IpAddr>().is_ok() || target.parse::<std::net::SocketAddr>().is_ok() {
            return self.text(target);
        }
        let (name, port) = split_number(target, ":", "", u16::MAX.into());
        self.text(name) + port
    }

    /// `NAME (pid N)`, or `pid N, now gone`.
    pub(super) fn process(&mut self, process: &str) -> String {
        if let ("", whole) = split_number(process, "pid ", ", now gone", u32::MAX) {
            return whole.to_owned();
        }
        let (name, pid) = split_number(process, " (pid ", ")", u32::MAX);
        self.text(name) + pid
    }

    /// Its kind, and then a setting as podpath has spelled it, such as `tbf rate 800Kbit`.
    pub(super) fn qdisc(&mut self, description: &str) -> String {
        let splits = [(" rate ", "Kbit"), (" delay ", "ms"), (" limit ", "")]
            .map(|(prefix, suffix)| split_number(description, prefix, suffix, u32::MAX));
        let (kind, setting) = splits.into_iter().find(|(_, setting)| !setting.is_empty()).unwrap_or((description, ""));
        self.identifier(kind) + setting
    }
}
