use anyhow::Result;
#[derive(Clone, Copy)]
pub enum Needs {
    Nothing,
    Host,
    WholeVm,
}
pub const ALL: &[(&str, Needs, fn() -> Result<()>)] = &[];
