//! Feeds counts plain events, as a front end would.

mod placing;
mod repeating;
mod retiming;
mod support;
