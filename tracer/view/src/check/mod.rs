//! The answer of `check`, as text, Markdown, JSON and JUnit.

mod json;
mod junit;
mod matrix;
mod page;
mod words;

pub use self::{
    json::json,
    junit::junit,
    page::{markdown, text},
    words::pattern,
};

#[cfg(test)]
mod tests;
