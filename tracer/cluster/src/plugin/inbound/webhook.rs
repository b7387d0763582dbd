//! Checks a webhook's certificate against its `caBundle`. The API server's proxy checks none, so podpath shakes hands itself.

use std::{io, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::admissionregistration::v1::WebhookClientConfig;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};
use podpath_model::{CertificateFlaw, Endpoint, Service, WebhookCheck};
use tokio::time::timeout;
use tokio_rustls::{
    TlsConnector,
    rustls::{
        self, CertificateError, ClientConfig, RootCertStore,
        pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    },
};
use webpki::{EndEntityCert, KeyUsage};

use crate::{
    api::{Connection, explain},
    launch::AgentPod,
};

/// Each costs a handshake with each backend.
const MAX_BUNDLES: usize = 3;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Webhook {
    configuration: String,
    /// The name that the API server looks for in the certificate.
    dns_name: String,
    ca_bundle: Vec<u8>,
}

/// The admission webhooks that call this port of the Service: one for each `caBundle`.
pub async fn calling(connection: &Connection, service: &Service) -> Result<Vec<Webhook>> {
    let mut webhooks: Vec<Webhook> = Vec::new();
    for kind in ["ValidatingWebhookConfiguration", "MutatingWebhookConfiguration"] {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("admissionregistration.k8s.io", "v1", kind));
        let api = Api::<DynamicObject>::all_with(connection.client.clone(), &resource);
        for configuration in api.list(&ListParams::default()).await.map_err(explain)? {
            for webhook in configuration.data["webhooks"].as_array().into_iter().flatten() {
                let client: WebhookClientConfig = serde_json::from_value(webhook["clientConfig"].clone())?;
                let Some(called) = client.service else { continue };
                let is_this = (&*called.namespace, &*called.name) == (&*service.name.namespace, &*service.name.name)
                    && called.port.unwrap_or(443) == i32::from(service.port);
                let ca_bundle = client.ca_bundle.unwrap_or_default().0;
                if is_this && webhooks.iter().all(|known| known.ca_bundle != ca_bundle) {
                    let configuration = configuration.metadata.name.clone().unwrap_or_default();
                    let dns_name = format!("{}.{}.svc", called.name, called.namespace);
                    webhooks.push(Webhook { configuration, dns_name, ca_bundle });
                }
            }
        }
    }
    webhooks.truncate(MAX_BUNDLES);
    Ok(webhooks)
}

/// Gives the first check that finds a flaw, or else the last.
pub async fn check(webhooks: &[Webhook], pod: &AgentPod, server: Endpoint) -> Result<Option<WebhookCheck>> {
    let mut last = None;
    for webhook in webhooks {
        let flaw = webhook.flaw(pod, server).await?;
        last = Some(WebhookCheck { configuration: webhook.configuration.clone(), flaw });
        if flaw.is_some() {
            break;
        }
    }
    Ok(last)
}

impl Webhook {
    async fn flaw(&self, pod: &AgentPod, server: Endpoint) -> Result<Option<CertificateFlaw>> {
        let bundle: Vec<_> = CertificateDer::pem_slice_iter(&self.ca_bundle).flatten().collect();
        if bundle.is_empty() {
            return Ok(Some(CertificateFlaw::NoCaBundle));
        }
        // Go checks the dates of a CA too, and rustls does not.
        let in_date: Vec<_> = bundle.iter().filter(|authority| is_in_date(authority)).cloned().collect();
        let has_outdated = in_date.len() < bundle.len();
        let flaw = self.handshake(in_date, pod, server).await?;
        if flaw == Some(CertificateFlaw::UnknownIssuer) && has_outdated {
            return Ok(self.handshake(bundle, pod, server).await?.or(Some(CertificateFlaw::IssuerExpired)));
        }
        Ok(flaw)
    }

    async fn handshake(
        &self,
        trusted: Vec<CertificateDer<'static>>,
        pod: &AgentPod,
        server: Endpoint,
    ) -> Result<Option<CertificateFlaw>> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted);
        #[expect(deprecated, reason = "this takes the ciphers that `kube` links already")]
        let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
        let name = ServerName::try_from(self.dns_name.clone())?;
        let (stream, _relay) = pod.container.connect(server).await?;
        let handshake = TlsConnector::from(Arc::new(config)).connect(name, stream);
        match timeout(HANDSHAKE_TIMEOUT, handshake).await.context("the TLS handshake did not end")? {
            Ok(_) => Ok(None),
            Err(error) => flaw_in(&error).map(Some),
        }
    }
}

/// With no CA to trust there is always an error, and the dates are checked first.
fn is_in_date(certificate: &CertificateDer) -> bool {
    let Ok(parsed) = EndEntityCert::try_from(certificate) else { return true };
    let error = parsed.verify_for_usage(&[], &[], &[], UnixTime::now(), KeyUsage::server_auth(), None, None).err();
    !matches!(error, Some(webpki::Error::CertExpired { .. } | webpki::Error::CertNotValidYet { .. }))
}

/// rustls refuses some certificates that Go accepts, such as one that is its own CA. Those are no flaw, and no pass.
fn flaw_in(error: &io::Error) -> Result<CertificateFlaw> {
    use CertificateError::*;
    Ok(match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(problem)) => match problem {
            Expired | ExpiredContext { .. } => CertificateFlaw::Expired,
            NotValidYet | NotValidYetContext { .. } => CertificateFlaw::NotYetValid,
            NotValidForName | NotValidForNameContext { .. } => CertificateFlaw::WrongName,
            // A CA that was made again has the old one's name, and another key.
            UnknownIssuer | BadSignature | UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
                CertificateFlaw::UnknownIssuer
            }
            _ => bail!("podpath cannot judge it ({problem})"),
        },
        Some(rustls::Error::InvalidMessage(_)) => CertificateFlaw::NoTls,
        _ => bail!("the TLS handshake failed ({error})"),
    })
}
