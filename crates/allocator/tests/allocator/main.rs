mod claims;
mod cluster;
mod examples;
mod exhaustive;
mod managed;
mod nodes;
mod policies;
mod properties;
