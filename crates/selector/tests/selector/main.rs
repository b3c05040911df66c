#![cfg(test)]

mod classes;
mod fixture;
mod language;
mod limits;
mod memo;
