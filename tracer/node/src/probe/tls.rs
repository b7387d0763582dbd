//! A TLS client that trusts nobody and turns nobody away. It looks at the certificate, and sends no secret of its own.

use std::{
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use podpath_model::{Certificate, WebFailure};
use tokio::net::TcpStream;
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        self, ClientConfig, DigitallySignedStruct, SignatureScheme,
        client::{
            ResolvesClientCert,
            danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        },
        crypto::{CryptoProvider, ring},
        pki_types::{CertificateDer, ServerName, UnixTime},
        sign::CertifiedKey,
    },
};
use webpki::{EndEntityCert, KeyUsage};

const MAX_NAMES: usize = 8;

/// What the server has shown and asked for in one handshake.
#[derive(Debug, Default)]
pub struct Peer {
    certificate: OnceLock<CertificateDer<'static>>,
    wants_certificate: AtomicBool,
}

impl Peer {
    pub async fn connect<'a>(
        self: &Arc<Self>,
        stream: &'a mut TcpStream,
        host: &str,
    ) -> io::Result<TlsStream<&'a mut TcpStream>> {
        let config = ClientConfig::builder_with_provider(ciphers().into())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(self.clone())
            .with_client_cert_resolver(self.clone());
        // A name that TLS cannot carry is left out, as an address is.
        let name = ServerName::try_from(host.to_owned()).unwrap_or(std::net::Ipv4Addr::UNSPECIFIED.into());
        TlsConnector::from(Arc::new(config)).connect(name, stream).await
    }

    pub fn wants_certificate(&self) -> bool {
        self.wants_certificate.load(Ordering::Relaxed)
    }

    fn parsed(&self) -> Option<EndEntityCert<'_>> {
        self.certificate.get()?.try_into().ok()
    }

    /// `None` if none came, or it is of version 1.
    pub fn certificate(&self) -> Option<Certificate> {
        let certificate = self.parsed()?;
        let end_of_time = UnixTime::since_unix_epoch(Duration::MAX);
        let expires = match check_at(&certificate, end_of_time) {
            Some(webpki::Error::CertExpired { not_after, .. }) => Some(not_after.as_secs()),
            _ => None,
        };
        Some(Certificate { names: certificate.valid_dns_names().take(MAX_NAMES).map(str::to_owned).collect(), expires })
    }

    /// What every client that checks the certificate would object to, whichever CA it trusts.
    ///
    /// Whoever tests an address knows that the certificate is for a name. Some clients accept one that has only a
    /// common name.
    pub fn flaw(&self, host: &str) -> Option<WebFailure> {
        let certificate = self.parsed()?;
        if let Some(webpki::Error::CertExpired { .. } | webpki::Error::CertNotValidYet { .. }) =
            check_at(&certificate, UnixTime::now())
        {
            return Some(WebFailure::CertificateOutOfDate);
        }
        let name = ServerName::try_from(host).ok().filter(|name| matches!(name, ServerName::DnsName(_)))?;
        let has_names = certificate.valid_dns_names().next().is_some();
        (has_names && certificate.verify_is_valid_for_subject_name(&name).is_err())
            .then_some(WebFailure::CertificateForOthers)
    }
}

#[expect(deprecated, reason = "the API client links ring already, and no secret of ours needs a post-quantum cipher")]
fn ciphers() -> CryptoProvider {
    ring::default_provider()
}

/// With no CA to trust there is always an error. The dates are checked first, and an error about them has the date.
fn check_at(certificate: &EndEntityCert, time: UnixTime) -> Option<webpki::Error> {
    certificate.verify_for_usage(&[], &[], &[], time, KeyUsage::server_auth(), None, None).err()
}

impl ServerCertVerifier for Peer {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.certificate.get_or_init(|| certificate.clone().into_owned());
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let mut schemes = ciphers().signature_verification_algorithms.supported_schemes();
        schemes.push(SignatureScheme::ECDSA_NISTP521_SHA512);
        schemes
    }
}

impl ResolvesClientCert for Peer {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.wants_certificate.store(true, Ordering::Relaxed);
        None
    }

    fn has_certs(&self) -> bool {
        false
    }
}
