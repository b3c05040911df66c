mod allocation;
mod queueing;
mod world;
