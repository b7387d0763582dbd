//! Redacts the steps of `why`.

use podpath_model::*;

use super::Redactor;

impl Redactor {
    pub(super) fn probe_step(&mut self, mut step: ProbeStep) -> ProbeStep {
        match &mut step {
            ProbeStep::NoAddress { source, destination, reason, protocol: _, has_namespace: _ } => {
                *source = self.text(source);
                *destination = self.target(destination);
                reason.iter_mut().for_each(|reason| *reason = self.message(reason));
            }
            ProbeStep::Attempt(AttemptStart {
                source,
                target,
                backend_of,
                netns: _,
                protocol: _,
                local_port: _,
                started: _,
                timeout: _,
                id: _,
                round: _,
                exemption: _,
            }) => {
                *source = self.text(source);
                *target = self.endpoint(*target);
                *backend_of = backend_of.map(|asked| self.endpoint(asked));
            }
            ProbeStep::Outcome(SocketOutcome::NotSent(error) | SocketOutcome::Failed(error), _) => {
                let SocketError { message, was_refused: _ } = error;
                *message = self.message(message);
            }
            ProbeStep::Checked(_, check) => self.check(check),
            ProbeStep::Sampled { target, listed: _ } => *target = self.endpoint(*target),
            ProbeStep::Lookup { name, server, result } => {
                *name = self.text(name);
                *server = self.endpoint(*server);
                self.lookup(result);
            }
            ProbeStep::Service { label, protocol: _, port: _ } => *label = self.target(label),
            ProbeStep::Inbound(attempt) => self.inbound(std::sync::Arc::make_mut(attempt)),
            ProbeStep::Checkup { pod } => *pod = self.text(pod),
            ProbeStep::Outcome(SocketOutcome::Waiting | SocketOutcome::Answered, _)
            | ProbeStep::Examination
            | ProbeStep::Done => {}
        }
        step
    }

    fn inbound(&mut self, attempt: &mut InboundAttempt) {
        let InboundAttempt {
            from,
            asked,
            name,
            dialled,
            backends,
            outcome,
            webhook,
            client: _,
            local_port: _,
            node_port: _,
            status: _,
        } = attempt;
        from.iter_mut().for_each(|address| *address = self.addresses.ip(*address));
        backends.iter_mut().chain([asked, dialled]).for_each(|endpoint| *endpoint = self.endpoint(*endpoint));
        name.iter_mut().for_each(|name| *name = self.name(name));
        if let SocketOutcome::NotSent(error) | SocketOutcome::Failed(error) = outcome {
            error.message = self.message(&error.message);
        }
        if let Some(WebhookCheck { configuration, flaw: _ }) = webhook {
            *configuration = self.text(configuration);
        }
    }

    fn lookup(&mut self, result: &mut Lookup) {
        match result {
            Lookup::Resolved { whole_name, address } | Lookup::Captured { whole_name, address, ndots: _ } => {
                *whole_name = self.text(whole_name);
                *address = self.addresses.ip(*address);
            }
            Lookup::NoSuchName(names) => names.iter_mut().for_each(|name| *name = self.text(name)),
            Lookup::Error(code) | Lookup::UpstreamFails(Some(code)) => *code = self.message(code),
            Lookup::Undelivered | Lookup::UpstreamFails(None) => {}
        }
    }

    fn check(&mut self, check: &mut Check) {
        match check {
            Check::Web(WebCheck {
                certificate,
                tls_time: _,
                first_byte_time: _,
                status: _,
                is_from_proxy: _,
                failure: _,
            }) => {
                if let Some(Certificate { names, expires }) = certificate {
                    names.iter_mut().for_each(|name| *name = self.text(name));
                    // To the second, it would find the certificate in a public log.
                    const WEEK: u64 = 7 * 24 * 3600;
                    *expires = expires.map(|time| time - time % WEEK);
                }
            }
            Check::Dns(DnsAnswer { name, code, address, is_ipv6: _, time: _, fault: _ }) => {
                *name = self.text(name);
                *code = self.message(code);
                *address = address.map(|address| self.addresses.ip(address));
            }
            Check::SynRepeated(_) | Check::Size(_) => {}
        }
    }
}
