//! A client for an X.509 v1 certificate, as MicroK8s 1.34 and a plain `openssl x509 -req` issue them. The API server
//! takes it, and rustls refuses to parse it. Here it is sent without being parsed.

use std::{fs, sync::Arc};

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{client::legacy, rt::TokioExecutor};
use kube::{Client, Config, client::ConfigExt};
use secrecy::ExposeSecret;
use tokio_rustls::rustls::{
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tower::ServiceBuilder;

pub fn is_why(error: &kube::Error) -> bool {
    error.to_string().contains("UnsupportedCertVersion")
}

pub fn client(mut config: Config) -> Result<Client> {
    ensure!(config.proxy_url.is_none(), "an X.509 v1 client certificate does not work through a proxy. Get a v3 one");
    let user = &mut config.auth_info;
    let certificate = read(user.client_certificate_data.take().as_deref(), user.client_certificate.take())?;
    let key = read(user.client_key_data.take().as_ref().map(ExposeSecret::expose_secret), user.client_key.take())?;

    let mut tls = config.rustls_client_config()?;
    let key = tls.crypto_provider().key_provider.load_private_key(PrivateKeyDer::from_pem_slice(&key)?)?;
    let chain = CertificateDer::pem_slice_iter(&certificate).collect::<Result<_, _>>()?;
    tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key)));
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_only();
    if let Some(name) = config.tls_server_name.clone() {
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    let mut tcp = legacy::connect::HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(config.connect_timeout);
    let http = legacy::Client::builder(TokioExecutor::new()).build(https.enable_http1().wrap_connector(tcp));
    let layers = ServiceBuilder::new().layer(config.base_uri_layer()).layer(config.extra_headers_layer()?);
    Ok(Client::new(layers.service(http), config.default_namespace))
}

/// A kubeconfig has PEM either in Base64 or in a file.
fn read(data: Option<&str>, path: Option<String>) -> Result<Vec<u8>> {
    match data {
        Some(data) => Ok(BASE64_STANDARD.decode(data)?),
        None => Ok(fs::read(path.context("the command that gives the credentials gives an X.509 v1 certificate")?)?),
    }
}
