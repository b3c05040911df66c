mod cluster;
mod examples;
mod properties;
