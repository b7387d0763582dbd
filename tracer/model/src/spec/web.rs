//! The GET that an `http` or `https` TARGET asks for.

use url::{Position, Url};

use super::tidy;

/// It has neither the URL's user and password nor its fragment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WebRequest {
    pub is_tls: bool,
    /// A name, or an address without brackets.
    pub host: String,
    /// As the `Host` header has it.
    pub authority: String,
    /// With the query. It is percent-encoded, and may hold a secret.
    pub path: String,
}

impl WebRequest {
    /// `None` unless the text is such a URL.
    pub fn of_target(text: &str) -> Option<Self> {
        let text = tidy(text).ok().filter(|text| text.contains("://"))?;
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
        Some(Self {
            is_tls: url.scheme() == "https",
            host: url.host_str()?.trim_matches(['[', ']']).trim_end_matches('.').to_owned(),
            authority: url[Position::BeforeHost..Position::AfterPort].to_owned(),
            path: url[Position::BeforePath..Position::AfterQuery].to_owned(),
        })
    }

    /// The URL up to its path.
    pub fn origin(&self) -> String {
        format!("{}://{}", if self.is_tls { "https" } else { "http" }, self.authority)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn credentials_and_the_fragment_are_left_out() {
        let request = WebRequest::of_target(" 'HTTPS://user:secret@Orders.shop.:8443/a b?x=1#part'").unwrap();
        assert_eq!(
            (&*request.origin(), &*request.host, &*request.path),
            ("https://orders.shop.:8443", "orders.shop", "/a%20b?x=1")
        );
        assert_eq!(["tcp://10.0.0.1:80", "http:80", "10.0.0.1:80"].map(WebRequest::of_target), [None, None, None]);
    }

    proptest! {
        #![proptest_config(crate::seeded!())]

        #[test]
        fn no_url_can_add_a_line_to_the_request(rest in "(?s).{0,40}") {
            if let Some(request) = WebRequest::of_target(&format!("http://host{rest}")) {
                prop_assert!(request.path.bytes().chain(request.authority.bytes()).all(|byte| byte.is_ascii_graphic()));
            }
        }
    }
}
