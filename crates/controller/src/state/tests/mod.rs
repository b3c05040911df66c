mod allocation;
mod churn;
mod queueing;
mod world;
