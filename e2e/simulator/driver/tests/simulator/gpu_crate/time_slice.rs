//! Setting the time slice, and reading it back.

use aliquot_api::Interval;
use nvidia_sim_protocol::Timeslice;

use super::assert_fails_with;
use crate::fixture::Node;

#[tokio::test]
async fn each_interval_is_set_on_one_gpu_and_read_back() {
    let node = Node::with_gpus("T4:2");
    let (programs, gpu) = (node.programs(), node.gpu(1));
    for (interval, setting) in [
        (Interval::Short, Timeslice::Short),
        (Interval::Medium, Timeslice::Medium),
        (Interval::Long, Timeslice::Long),
        (Interval::Default, Timeslice::Default),
    ] {
        programs.set_time_slice(&gpu, interval).await.unwrap();
        assert_eq!(node.state().gpus[1].timeslice, setting);
        assert_eq!(programs.time_slice(&gpu).await.unwrap(), Some(interval));
    }
    assert_eq!(node.state().gpus[0].setting_changes, 0);
}

#[tokio::test]
async fn a_refusal_quotes_the_command() {
    let node = Node::with_gpus("T4:1");
    node.sim("fault 0 set-timeslice");
    let (programs, gpu) = (node.programs(), node.gpu(0));
    let words = format!("`nvidia-smi compute-policy -i {gpu} --set-timeslice 3` failed");
    assert_fails_with(programs.set_time_slice(&gpu, Interval::Long).await, &words);
}

#[tokio::test]
async fn an_unclear_listing_is_not_guessed_at() {
    let node = Node::with_gpus("T4:1");
    node.wrap_program("nvidia-smi", "echo 'Timeslice: Short (Default)'");
    assert_eq!(
        node.programs().time_slice(&node.gpu(0)).await.unwrap(),
        None
    );
}
