//! Tests of the product from the outside: through its command line and the files that it writes.

mod cargo_build;
mod formats;
mod logs;
mod node;
mod outcome;
mod shipped;
mod smbios;
