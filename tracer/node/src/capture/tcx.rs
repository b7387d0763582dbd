//! Lists the tcx programs that others have attached.

use std::{error::Error, io};

use aya::programs::{SchedClassifier, TcAttachType};
use nix::libc;

use super::error::root_cause;
use crate::kernel::error::{cannot_read, changed_while_read, retry_on_change};

/// The programs' names, without podpath's own. The device must be in the calling thread's namespace.
pub fn tcx_programs(device: &str, on_ingress: bool) -> io::Result<Vec<String>> {
    let direction = if on_ingress { TcAttachType::Ingress } else { TcAttachType::Egress };
    let query = || match SchedClassifier::query_tcx(device, direction) {
        Ok((_, programs)) => Ok(programs),
        Err(error) => match error_number(&error) {
            // The kernel has no tcx, which came in Linux 6.6, or no BPF at all.
            Some(libc::EINVAL | libc::ENOSYS) => Ok(Vec::new()),
            Some(libc::ENODEV) => {
                log::debug!("{device:?} was deleted or renamed while its tc programs were read");
                Ok(Vec::new())
            }
            // A program was unloaded after it was listed.
            Some(libc::ENOENT) => Err(changed_while_read()),
            Some(number) => Err(io::Error::from_raw_os_error(number)),
            None => Err(io::Error::other(error)),
        },
    };
    let programs = retry_on_change(query).map_err(cannot_read("the tcx programs"))?;
    let names = programs.iter().filter_map(|program| program.name_as_str());
    Ok(names.filter(|name| !name.starts_with("pp_tc_")).map(str::to_owned).collect())
}

fn error_number(error: &(dyn Error + 'static)) -> Option<i32> {
    root_cause(error).downcast_ref::<io::Error>()?.raw_os_error()
}
