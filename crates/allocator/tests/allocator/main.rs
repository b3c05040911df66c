mod claims;
mod cluster;
mod examples;
mod exhaustive;
mod nodes;
mod policies;
mod properties;
